// Convolution in which each channel has one filter of its own, or each small group a few: vectors run along the
// channels, and taps that fall in the padding are left out.
#include <algorithm>

#include "cpu/routines/epilogue.hpp"
#include "cpu/routines/layer.hpp"

namespace anybatch::cpu {
namespace {

/// Roughly how many accumulators are buffered before the epilogue runs on them.
constexpr int64_t sums_at_once = 1024;
/// An epilogue applied in registers needs no such buffer, so only load balancing limits the size of a piece.
constexpr int64_t results_at_once = 16 * sums_at_once;

/// [channels, taps] as [taps, channels] in the words that the kernel takes.
Memory pack(const Tensor& weights) {
  const int64_t channels = weights.shape()[0];
  const int64_t taps = weights.size() / channels;
  Memory packed(weights.size() * word_bytes);
  std::vector<std::uint32_t> shorts;
  const void* words = weights.bytes().data();
  if (weights.dtype() == DType::i8) {
    for (const std::int8_t weight : weights.values<std::int8_t>()) shorts.push_back(static_cast<std::uint16_t>(weight));
    words = shorts.data();
  }
  strip::move_for(word_bytes)(packed.data(), {channels, 1}, words, {1, taps}, taps, channels);
  return packed;
}

/// [filters, taps, size] in the order that `small_group_kernel` takes.
Memory pack_groups(const Tensor& weights) {
  const int64_t channels = weights.shape()[0];
  const int64_t size = weights.shape()[3];
  const int64_t taps = weights.size() / channels / size;
  const std::span from = weights.values<float>();
  Memory packed(weights.size() * word_bytes);
  auto* to = reinterpret_cast<float*>(packed.data());
  for (int64_t first = 0; first < channels; first += group_block) {
    for (int64_t row = 0; row < taps * size; ++row) {
      for (int64_t c = first; c < first + group_block; ++c)
        *to++ = from[((c ^ (row % size)) * taps + row / size) * size + c % size];
    }
  }
  return packed;
}

/// A whole row of the filter if a microkernel can slide that, else a single tap.
Comb comb_for(const Layer& layer) {
  const ConvAxis& x = layer.x;
  const Comb line{x.taps, x.stride};
  const bool always_reaches_image = x.input_at(0, x.taps - 1) >= 0 && x.input_at(x.outputs - 1, 0) < x.inputs;
  const bool fits = layer.group_channels() == 1 && x.dilation == 1 && always_reaches_image && layer.fills_a_vector();
  return fits && depthwise_kernel(layer.dtype, line) != nullptr ? line : Comb{};
}

class DepthwiseConv final : public Routine {
 public:
  DepthwiseConv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store)
      : layer_(plan, conv),
        comb_(comb_for(layer_)),
        kernel_(is_grouped() ? small_group_kernel(layer_.group_channels()) : depthwise_kernel(layer_.dtype, comb_)),
        epilogue_(plan, conv.epilogue),
        weights_(store.packed(conv.weights, "depthwise",
                              [&] { return is_grouped() ? pack_groups(conv.weights) : pack(conv.weights); })) {}

  void run(const SampleRange& range) const override {
    const int64_t at_once = kernel_finishes() ? results_at_once : sums_at_once;
    const int64_t piece_pixels = round_up(ceil_div(at_once, layer_.channels), DepthwiseRun::pixels_at_once);
    const int64_t per_line = ceil_div(layer_.x.outputs, piece_pixels);
    const int64_t lines = range.samples * layer_.images * layer_.y.outputs;
    const int64_t products =
        lines * layer_.x.outputs * layer_.channels * layer_.y.taps * layer_.x.taps * layer_.group_channels();
    const int64_t tasks = std::min(range.tasks_wanted(products / 8), lines * per_line);
    range.run_product_tasks(tasks, [&](int64_t task) {
      const Share share(lines * per_line, tasks, task);
      for (int64_t piece = share.first; piece < share.last; ++piece) {
        const int64_t line = piece / per_line;
        run_pixels(range, line / layer_.y.outputs, line % layer_.y.outputs,
                   Share(layer_.x.outputs, per_line, piece % per_line));
      }
    });
  }

  std::string name() const override { return is_grouped() ? "small groups" : "depthwise"; }
  const Memory* weights() const override { return weights_.get(); }

 private:
  bool is_grouped() const { return layer_.group_channels() > 1; }
  int64_t tap_weights() const { return is_grouped() ? layer_.group_channels() * group_block : layer_.channels; }
  bool kernel_finishes() const { return epilogue_.is_short() && layer_.fills_a_vector(); }

  void run_pixels(const SampleRange& range, int64_t image, int64_t line, Share pixels) const {
    const ConvAxis& x = layer_.x;
    const int64_t channels = layer_.channels;
    std::byte* sums = scratch_bytes(Scratch::sums, pixels.size() * channels * word_bytes);
    // The first output whose window reaches into the right padding.
    const int64_t whole_end = ceil_div(x.inputs - x.input_at(0, x.taps - 1), x.stride);
    for (int64_t pixel = pixels.first; pixel < pixels.last;) {
      const int64_t left = x.input_at(pixel, 0);
      // With single taps, one call can only cover pixels that have the same taps inside the image.
      const int64_t end_of_alike = left >= 0 && pixel < whole_end ? whole_end : pixel + 1;
      const int64_t count = std::min(comb_.taps > 1 ? x.outputs : end_of_alike, pixels.last) - pixel;
      const int64_t output = layer_.output_pixel(image, line, pixel);
      kernel_({layer_.pixel(range, image, 0, 0), x.stride / comb_.stride * layer_.pitch, combs_inside(line, pixel),
               -left, x.inputs - left, weights_->data(), layer_.y.taps * layer_.x.taps * tap_weights(), count, channels,
               sums + (pixel - pixels.first) * channels * word_bytes, epilogue_.result_rows(range, output, 0),
               kernel_finishes() ? epilogue_.as_short(range, output, 0) : std::nullopt});
      pixel += count;
    }
    if (kernel_finishes()) return;
    epilogue_.run(range, layer_.output_pixel(image, line, pixels.first), 0, {sums, channels, pixels.size(), channels});
  }

  std::span<const Tap> combs_inside(int64_t line, int64_t pixel) const {
    Tap* taps = scratch<Tap>(Scratch::rows, layer_.y.taps * layer_.x.taps);
    std::size_t count = 0;
    for (int64_t r = 0; r < layer_.y.taps; ++r) {
      for (int64_t s = 0; s < layer_.x.taps; s += comb_.taps) {
        const int64_t row = layer_.y.input_at(line, r);
        const int64_t column = layer_.x.input_at(pixel, s);
        if (!layer_.y.is_inside(row) || column + comb_.taps <= 0 || column >= layer_.x.inputs) continue;
        taps[count++] = {(row * layer_.x.inputs + column) * layer_.pitch, (r * layer_.x.taps + s) * tap_weights()};
      }
    }
    return {taps, count};
  }

  Layer layer_;
  Comb comb_;
  DepthwiseKernel kernel_;
  Epilogue epilogue_;
  std::shared_ptr<const Memory> weights_;
};

}  // namespace

std::unique_ptr<Routine> make_depthwise_conv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store) {
  const Layer layer(plan, conv);
  const bool has_small_groups = layer.dtype == DType::f32 && layer.channels % group_block == 0 &&
                                small_group_kernel(layer.group_channels()) != nullptr;
  if (conv.lazy_weights || layer.filters != layer.channels || (layer.group_channels() > 1 && !has_small_groups))
    return nullptr;
  return std::make_unique<DepthwiseConv>(plan, conv, store);
}

}  // namespace anybatch::cpu
