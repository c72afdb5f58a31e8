// Winograd's 3x3 convolution. A tile of 2x2 or 4x4 outputs takes 16 or 36 products for each pair of channels instead
// of 36 or 144: inputs and filters are transformed to as many points, multiplied point by point, and transformed back.
// A tile of 3x3 is one of 4x4 without the points that only its last line and column need, which leaves 25.
// For 8-bit layers it is done in integers, and is exact. Lazy filters are transformed as they are used, since their
// points would take up to four times the room.
#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "cpu/routines/epilogue.hpp"
#include "cpu/routines/gemm.hpp"
#include "cpu/routines/layer.hpp"
#include "cpu/routines/plain_weights.hpp"
#include "graph/lazy_tensor.hpp"

namespace anybatch::cpu {
namespace {

/// The transformed inputs of a block of tiles should stay in the L2 cache while all the weights stream past.
constexpr int64_t block_bytes = 512 << 10;
constexpr int64_t fewest_tiles = 50;
constexpr int64_t most_points = 36;
constexpr int64_t tiles_finished_at_once = 4;

/// Winograd's matrix G: for each point, the coefficients of a filter's three taps along one axis.
using FilterTransform = std::vector<std::array<float, 3>>;

/// G times the 2 or 24 that makes its entries integers.
FilterTransform integer_transform(int64_t side) {
  if (side == 2) return {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
  if (side == 3) return {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}};
  return {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}};
}

FilterTransform float_transform(int64_t side) {
  FilterTransform transform = integer_transform(side);
  for (auto& taps : transform) {
    for (float& tap : taps) tap /= side == 2 ? 2 : 24;
  }
  return transform;
}

/// [outer, 3, inner] to [outer, points, inner].
void transform_axis(const FilterTransform& transform, const float* from, int64_t outer, int64_t inner, float* to) {
  for (int64_t o = 0; o < outer; ++o, from += 3 * inner) {
    for (const auto [a, b, c] : transform) {
      for (int64_t i = 0; i < inner; ++i) *to++ = a * from[i] + b * from[inner + i] + c * from[2 * inner + i];
    }
  }
}

/// How many words the channels of one point take.
int64_t point_words(const Layer& layer) { return layer.dtype == DType::f32 ? layer.channels : layer.channels / 2; }

/// With dilation, a tile's outputs lie that far apart, and so that many tiles interleave.
int64_t tiles_along(const ConvAxis& axis, int64_t side) {
  const int64_t span = side * axis.dilation;
  return axis.outputs / span * axis.dilation + std::min(axis.outputs % span, axis.dilation);
}

int64_t first_output(const ConvAxis& axis, int64_t side, int64_t tile) {
  return tile / axis.dilation * axis.dilation * side + tile % axis.dilation;
}

class WinogradConv final : public Routine {
 public:
  WinogradConv(const Plan& plan, const kernel::Conv& conv, int side, LayerWeights& store)
      : layer_(plan, conv),
        side_(side),
        points_((side_ + 2) * (side_ + 2)),
        kernel_side_(round_up(side_, 2)),
        tiles_down_(tiles_along(layer_.y, side)),
        tiles_across_(tiles_along(layer_.x, side)),
        kernels_(winograd_kernels(layer_.dtype, static_cast<int>(kernel_side_))),
        gemm_(is_float() ? Word::one_float : Word::two_shorts, layer_.filters, 1, {{0, point_words(layer_)}}),
        epilogue_(plan, conv.epilogue),
        zeros_(layer_.channels * layer_.element_size),
        transform_(is_float() ? float_transform(side) : integer_transform(side)),
        weights_(conv.lazy_weights ? plain_.emplace(conv, gemm_, store).packed
                                   : store.packed(conv.weights, fmt::format("winograd {}", side),
                                                  [&] { return pack(conv.weights); })) {}

  void run(const SampleRange& range) const override {
    const int64_t tiles = range.samples * layer_.images * tiles_down_ * tiles_across_;
    const int64_t wanted = range.tasks_wanted(tiles * points_ * gemm_.cycles_per_row());
    const int64_t panels = std::ssize(gemm_.panels());
    const int64_t most_tiles = std::max(block_bytes / (points_ * gemm_.depth() * word_bytes), fewest_tiles);
    // Tasks that share a block each repeat its input transform, so blocks are split only until every thread has a task.
    const int64_t threads = std::min<int64_t>(wanted, range.threads);
    int64_t blocks = std::max(ceil_div(tiles, most_tiles), std::min(ceil_div(threads, panels), tiles));
    if (blocks > threads) blocks = std::min(round_up(blocks, threads), tiles);
    const int64_t splits = std::min(panels, ceil_div(threads, blocks));
    range.run_product_tasks(blocks * splits, [&](int64_t task) {
      run_block(range, Share(tiles, blocks, task / splits), Share(panels, splits, task % splits));
    });
  }

  std::string name() const override { return fmt::format("winograd {0}x{0}", side_); }
  const Memory* weights() const override { return weights_.get(); }

 private:
  /// The first output pixel of a tile.
  struct Place {
    int64_t image;
    int64_t line;
    int64_t column;
  };

  Place place_of(int64_t tile) const {
    return {tile / tiles_across_ / tiles_down_, first_output(layer_.y, side_, tile / tiles_across_ % tiles_down_),
            first_output(layer_.x, side_, tile % tiles_across_)};
  }

  bool is_float() const { return layer_.dtype == DType::f32; }

  /// A point's number among those of the transforms.
  int64_t slot_of(int64_t point) const { return point / (side_ + 2) * (kernel_side_ + 2) + point % (side_ + 2); }
  int64_t slots() const { return (kernel_side_ + 2) * (kernel_side_ + 2); }

  /// Packs the transformed filters, with points x channels as K. f32 holds those of integer filters exactly.
  Memory pack(const Tensor& weights) const {
    const int64_t channels = layer_.channels;
    const int64_t depth = points_ * gemm_.depth();
    Memory packed(gemm_.padded_columns() * depth * word_bytes);
    std::vector<float> filters;
    std::vector<float> lines;
    std::vector<float> points;
    std::vector<std::int16_t> shorts;
    for (const Panel& panel : gemm_.panels()) {
      const auto take = [&](auto all) {
        const auto own = all.subspan(panel.first * 9 * channels, panel.columns * 9 * channels);
        filters.assign(own.begin(), own.end());
      };
      is_float() ? take(weights.values<float>()) : take(weights.values<std::int8_t>());
      lines.resize(panel.columns * 3 * (side_ + 2) * channels);
      points.resize(panel.columns * points_ * channels);
      transform_axis(transform_, filters.data(), panel.columns * 3, channels, lines.data());
      transform_axis(transform_, lines.data(), panel.columns, (side_ + 2) * channels, points.data());
      if (!is_float()) shorts.assign(points.begin(), points.end());
      const auto words = is_float() ? std::as_bytes(std::span(points)) : std::as_bytes(std::span(shorts));
      Gemm::pack(panel, words.data(), {1, depth}, depth, packed.data() + panel.width_before * depth * word_bytes);
    }
    return packed;
  }

  /// The stride between points is an odd number of cache lines, or they would all map to one cache set.
  static int64_t point_pitch(int64_t words) { return round_up(words * word_bytes, 2 * cache_line) + cache_line; }

  // These call `use(point, its weights, what to prefetch meanwhile)`.

  template <class Use>
  void for_each_packed_point(const Panel& panel, const Use& use) const {
    for (int64_t point = 0; point < points_; ++point)
      use(point, weights_->data() + (panel.width_before * points_ + point * panel.width) * gemm_.depth() * word_bytes,
          {});
  }

  template <class Use>
  void for_each_fresh_point(const Panel& panel, const Use& use) const {
    const int64_t count = gemm_.depth() * panel.width;
    const auto* filters = reinterpret_cast<const float*>(as_words(plain_->widen, plain_->of(panel), 9 * count));
    const int64_t pitch = point_pitch(count);
    std::byte* line = scratch_bytes(Scratch::filter_points, (side_ + 2) * pitch);
    const std::byte* next_panel = plain_->of(panel) + panel.width * plain_->column_bytes;
    const int64_t share = panel.width * plain_->column_bytes / points_;
    for (int64_t point = 0; point < points_; ++point) {
      if (point % (side_ + 2) == 0) kernels_.filters(filters, count, transform_, point / (side_ + 2), line, pitch);
      use(point, line + point % (side_ + 2) * pitch, {next_panel + point * share, static_cast<std::size_t>(share)});
    }
  }

  void run_block(const SampleRange& range, Share tiles, Share panels) const {
    const int64_t depth = gemm_.depth();
    const int64_t input_pitch = point_pitch(tiles.size() * depth);
    std::byte* inputs = scratch_bytes(Scratch::operand, slots() * input_pitch);
    const std::span rows(scratch<const std::byte*>(Scratch::rows, tiles.size()), tiles.size());
    for (int64_t i = 0; i < tiles.size(); ++i) {
      std::byte* row = inputs + i * depth * word_bytes;
      transform_input(range, place_of(tiles.first + i), row, input_pitch);
      rows[i] = row;
    }
    for (const Panel& panel : std::span(gemm_.panels()).subspan(panels.first, panels.size())) {
      const int64_t sum_pitch = point_pitch(tiles.size() * panel.width);
      std::byte* sums = scratch_bytes(Scratch::sums, slots() * sum_pitch);
      const auto multiply = [&](int64_t point, const std::byte* weights, std::span<const std::byte> upcoming) {
        gemm_.multiply({rows, slot_of(point) * input_pitch, &panel, weights, nullptr, upcoming},
                       Rows{sums + slot_of(point) * sum_pitch, panel.width * word_bytes});
      };
      plain_ ? for_each_fresh_point(panel, multiply) : for_each_packed_point(panel, multiply);
      finish(range, tiles, panel, sums, sum_pitch);
    }
  }

  void transform_input(const SampleRange& range, Place place, std::byte* points, int64_t pitch) const {
    std::array<const std::byte*, most_points> pixels{};
    const std::byte** next = pixels.data();
    for (int64_t r = 0; r < kernel_side_ + 2; ++r) {
      for (int64_t s = 0; s < kernel_side_ + 2; ++s) {
        const int64_t row = layer_.y.input_at(place.line, r);
        const int64_t column = layer_.x.input_at(place.column, s);
        const bool is_inside = std::max(r, s) < side_ + 2 && layer_.y.is_inside(row) && layer_.x.is_inside(column);
        *next++ = is_inside ? layer_.pixel(range, place.image, row, column) : zeros_.data();
      }
    }
    kernels_.input(pixels.data(), layer_.channels, points, pitch);
  }

  void finish(const SampleRange& range, Share tiles, const Panel& panel, const std::byte* sums, int64_t pitch) const {
    const int64_t pixel_bytes = panel.width * word_bytes;
    const int64_t line_pitch = tiles_finished_at_once * kernel_side_ * pixel_bytes;
    std::byte* pixels = scratch_bytes(Scratch::pixels, kernel_side_ * line_pitch);
    for (int64_t tile = tiles.first; tile < tiles.last;) {
      const Place place = place_of(tile);
      const bool is_dense = layer_.x.dilation == 1;
      const int64_t count =
          std::min({is_dense ? tiles_finished_at_once : 1, tiles.last - tile, tiles_across_ - tile % tiles_across_});
      for (int64_t i = 0; i < count; ++i, ++tile, sums += pixel_bytes) {
        kernels_.output(sums, pitch, panel.width, pixels + i * side_ * pixel_bytes, line_pitch);
      }
      const int64_t width = std::min(count * side_, ceil_div(layer_.x.outputs - place.column, layer_.x.dilation));
      const int64_t adjacent = is_dense ? width : 1;
      for (int64_t r = 0, line = place.line; r < side_ && line < layer_.y.outputs; ++r, line += layer_.y.dilation) {
        for (int64_t s = 0; s < width; s += adjacent) {
          epilogue_.run(range, layer_.output_pixel(place.image, line, place.column + s * layer_.x.dilation),
                        panel.first, {pixels + r * line_pitch + s * pixel_bytes, panel.width, adjacent, panel.columns});
        }
      }
    }
  }

  Layer layer_;
  int64_t side_;
  int64_t points_;
  int64_t kernel_side_;  ///< Of the tiles that the transforms take.
  int64_t tiles_down_;
  int64_t tiles_across_;
  WinogradKernels kernels_;
  Gemm gemm_;
  Epilogue epilogue_;
  std::vector<std::byte> zeros_;
  FilterTransform transform_;
  std::optional<PlainWeights> plain_;
  std::shared_ptr<const Memory> weights_;
};

/// The cost of one sample, in multiply-adds. A `side` of 1 stands for the direct method.
int64_t estimated_cost(const Layer& layer, int side, bool is_lazy) {
  // Winograd's weights are up to four times as large, so with few tiles the layer is memory-bound. Fetching one weight
  // takes as long as 16 multiply-adds with AVX2, and 32 with AVX-512.
  const int64_t to_fetch_a_weight = std::max<int64_t>(2 * gemm_kernels(Word::one_float).lanes, 16);
  constexpr int64_t to_transform_a_point = 40;
  constexpr int64_t to_transform_a_weight = 10;
  const int64_t points = (side + 2) * (side + 2);
  const int64_t tiles = layer.images * tiles_along(layer.y, side) * tiles_along(layer.x, side);
  const int64_t of_a_weight = is_lazy && side > 1 ? tiles + to_transform_a_weight * ceil_div(tiles, fewest_tiles)
                                                  : std::max(tiles, to_fetch_a_weight);
  const int64_t products = points * layer.channels * layer.filters * of_a_weight;
  const int64_t transformed = side == 3 ? most_points : points;
  return products + (side == 1 ? 0 : to_transform_a_point * tiles * transformed * (layer.channels + layer.filters));
}

/// Whether every accumulator that 8-bit inputs can give still fits 32 bits when multiplied by `factor`.
bool has_headroom(const Tensor& weights, int64_t factor) {
  const int64_t length = weights.size() / weights.shape()[0];
  for (int64_t first = 0; first < weights.size(); first += length) {
    int64_t positive = 0;
    int64_t negative = 0;
    for (const std::int8_t weight : weights.values<std::int8_t>().subspan(first, length)) {
      positive += std::max(+weight, 0);
      negative += std::max(-weight, 0);
    }
    if (256 * std::max(positive, negative) * factor > std::numeric_limits<std::int32_t>::max()) return false;
  }
  return true;
}

}  // namespace

std::unique_ptr<Routine> make_winograd_conv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store) {
  const Layer layer(plan, conv);
  const auto fits = [](const ConvAxis& axis) { return axis.taps == 3 && axis.stride == 1; };
  if (layer.groups != 1 || !fits(layer.y) || !fits(layer.x) || !layer.fills_a_vector()) return nullptr;
  if (conv.lazy_weights && conv.lazy_weights->recipe().codes) return nullptr;
  std::vector sides{1, 2, 4, 3};
  if (layer.dtype != DType::f32) {
    // Winograd multiplies i16. VNNI's byte products are four times as fast, which cancels all that Winograd could gain.
    if (has_byte_dot_product() || layer.channels % 2 != 0) return nullptr;
    // The output transform ends with a right shift by 2 or 6 bits, so accumulators need that much headroom.
    std::erase_if(sides, [&](int side) { return side > 1 && !has_headroom(conv.weights, side == 2 ? 4 : 64); });
  }
  const int side = std::ranges::min(
      sides, {}, [&](int candidate) { return estimated_cost(layer, candidate, conv.lazy_weights != nullptr); });
  return side == 1 ? nullptr : std::make_unique<WinogradConv>(plan, conv, side, store);
}

}  // namespace anybatch::cpu
