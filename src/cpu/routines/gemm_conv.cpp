// Convolution as an implicit GEMM: M is the output pixels, N the filters, and K the taps times the channels. Rows of A
// are read in place, with no im2col. A patch of the image is copied first only if it needs padding or another type.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.hpp"
#include "cpu/routines/amx_gemm.hpp"
#include "cpu/routines/coded_weights.hpp"
#include "cpu/routines/epilogue.hpp"
#include "cpu/routines/gemm.hpp"
#include "cpu/routines/layer.hpp"
#include "cpu/routines/plain_weights.hpp"

namespace anybatch::cpu {
namespace {

/// A patch of the input should stay in the L2 cache while all the weights stream past.
constexpr int64_t patch_bytes = 256 << 10;
constexpr int64_t fewest_pixels = 64;
constexpr int64_t most_pixels = 256;
/// Weights up to this size stay in the L2 cache from one patch to the next.
constexpr int64_t cached_weight_bytes = 512 << 10;

/// Products of bytes take unsigned inputs on x86 and signed ones on Arm. Inputs of the other kind are shifted by this,
/// and the initial accumulators compensate for it.
constexpr int signed_bias = 128;

/// Consecutive output pixels: part of a line, some whole lines, or some whole images.
struct Patch {
  Share images;
  Share lines;
  Share columns;

  int64_t pixels() const { return images.size() * lines.size() * columns.size(); }
};

/// The number of patches along each axis of the output.
struct Patches {
  Patches(int64_t image_count, int64_t height, int64_t width, int64_t pixels)
      : sizes{image_count, height, width},
        cuts{ceil_div(image_count, std::max<int64_t>(pixels / (height * width), 1)),
             ceil_div(height, std::max<int64_t>(pixels / width, 1)), ceil_div(width, pixels)} {}

  int64_t count() const { return cuts[0] * cuts[1] * cuts[2]; }
  Patch operator[](int64_t i) const {
    return {{sizes[0], cuts[0], i / cuts[2] / cuts[1]},
            {sizes[1], cuts[1], i / cuts[2] % cuts[1]},
            {sizes[2], cuts[2], i % cuts[2]}};
  }

  std::array<int64_t, 3> sizes;
  std::array<int64_t, 3> cuts;
};

template <class From, class To, int Bias = 0>
void convert(const std::byte* from, int64_t count, std::byte* to) {
  std::transform(reinterpret_cast<const From*>(from), reinterpret_cast<const From*>(from) + count,
                 reinterpret_cast<To*>(to), [](From x) { return static_cast<To>(x + Bias); });
}

void copy_bytes(const std::byte* from, int64_t count, std::byte* to) { std::memcpy(to, from, count); }

/// How the microkernel is fed from an image of some type.
struct Feed {
  Word word = Word::one_float;
  int64_t element_size = word_bytes;
  /// Turns bytes of the image into what the microkernel reads.
  void (*convert)(const std::byte* from, int64_t count, std::byte* to) = copy_bytes;
  int bias = 0;
};

Feed feed_for(DType dtype, const kernel::Conv& conv, LayerWeights& store) {
  using std::int16_t, std::int8_t, std::uint8_t;
  if (conv.geometry.arithmetic == Arithmetic::bf16) {
    // The other half of a last word would be whatever follows, and zero times NaN is NaN.
    ensure(conv.weights.shape()[3] % 2 == 0, "a bf16 convolution fills its words");
    return {Word::two_bf16, 2, narrow_to_bf16};
  }
  if (dtype == DType::f32) return {};
  const auto largest = [&] {
    return conv.lazy_weights ? store.largest_code(*conv.lazy_weights) : store.largest_code(conv.weights);
  };
  const bool takes_bytes = has_byte_dot_product() || (has_byte_pair_product() && largest() <= largest_small_weight);
  const Word word = has_byte_dot_product() ? Word::four_bytes : Word::two_byte_pairs;
  if (!takes_bytes) {
    return {Word::two_shorts, 2, dtype == DType::u8 ? convert<uint8_t, int16_t> : convert<int8_t, int16_t>};
  }
#ifdef __aarch64__
  if (dtype == DType::i8) return {word, 1};
  return {word, 1, convert<uint8_t, int8_t, -signed_bias>, -signed_bias};
#else
  if (dtype == DType::u8) return {word, 1};
  return {word, 1, convert<int8_t, uint8_t, signed_bias>, signed_bias};
#endif
}

/// Where the microkernel finds the inputs of a pixel: in the image, or in a copy of a patch. Steps are in bytes.
struct Source {
  Source(const Layer& layer, const Feed& feed) {
    const int64_t group_channels = layer.group_channels();
    const int64_t per_pixel = layer.channels * feed.element_size;
    patch_pixels = std::clamp(patch_bytes / per_pixel, fewest_pixels, most_pixels);
    // The microkernel reads whole words, so in place it would read past a segment that ends within one.
    is_copy = layer.y.is_padded() || layer.x.is_padded() || feed.convert != copy_bytes ||
              group_channels * feed.element_size % word_bytes != 0;
    pixel_step = is_copy ? per_pixel : layer.pitch * feed.element_size;
    line_step = pixel_step * (is_copy ? layer.x.reach(std::min(layer.x.outputs, patch_pixels)) : layer.x.inputs);
    // If dilation or stride skips input lines, the copy holds only the lines that each output line reads, in turn.
    skips_lines = is_copy && (layer.y.dilation > 1 || layer.y.stride > layer.y.taps);

    const bool joins_taps = layer.x.dilation == 1 && pixel_step == group_channels * feed.element_size;
    segment_elements = joins_taps ? layer.x.taps * group_channels : group_channels;
    for (int64_t r = 0; r < layer.y.taps; ++r) {
      for (int64_t s = 0; s < (joins_taps ? 1 : layer.x.taps); ++s) {
        segments.push_back({r * (skips_lines ? 1 : layer.y.dilation) * line_step + s * layer.x.dilation * pixel_step,
                            ceil_div(segment_elements * feed.element_size, word_bytes)});
      }
    }
  }

  int64_t patch_pixels;
  bool is_copy;
  bool skips_lines;
  int64_t pixel_step;
  int64_t line_step;
  int64_t segment_elements;
  std::vector<Segment> segments;
};

class GemmConv final : public Routine {
 public:
  GemmConv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store)
      : layer_(plan, conv),
        feed_(feed_for(layer_.dtype, conv, store)),
        source_(layer_, feed_),
        gemm_(feed_.word, layer_.filters, layer_.groups, source_.segments),
        amx_(AmxGemm::of(gemm_, feed_.word, source_.segments, layer_.filters / layer_.groups,
                         layer_.group_channels() * feed_.element_size)),
        epilogue_(plan, conv.epilogue) {
    const LazyTensor* lazy = conv.lazy_weights.get();
    if (lazy != nullptr && (feed_.word == Word::one_float || feed_.word == Word::two_shorts)) {
      if (!lazy->recipe().codes) {
        weights_ = plain_.emplace(conv, gemm_, store).packed;
        return;
      }
      coded_.emplace(gemm_, *lazy->recipe().codes);
    }
    const std::string layout = fmt::format("gemm {} {} {} {} {}", layer_.groups, source_.segment_elements,
                                           feed_.element_size, feed_.bias, lazy != nullptr ? lazy->recipe().name : "");
    weights_ = store.packed(conv.weights, layout, [&] { return lazy != nullptr ? pack(*lazy) : pack(conv.weights); });
  }

  void run(const SampleRange& range) const override {
    const int64_t pixels = pixels_in(range);
    const int64_t size = patch_size(range, pixels);
    // A pointwise convolution has no spatial structure, so all its pixels are treated as one line.
    const Patches patches = is_pointwise()
                                ? Patches(1, 1, pixels, size)
                                : Patches(range.samples * layer_.images, layer_.y.outputs, layer_.x.outputs, size);
    share_out(range, pixels, patches.count(), [&](int64_t patch, std::span<const Panel> panels, bool has_weights) {
      multiply(std::array{Part{this, &range, patches[patch]}}, panels, has_weights);
    });
  }

  /// The pixels of all the members are one line, so each weight is fetched once for a patch that spans many samples.
  void run_packed(std::span<const Member> members) const override {
    Shape starts{0};
    for (const auto& [routine, range] : members) {
      const auto* conv = dynamic_cast<const GemmConv*>(routine);
      if (conv == nullptr || !conv->is_pointwise()) return Routine::run_packed(members);
      starts.push_back(starts.back() + conv->pixels_in(*range));
    }
    const SampleRange& any = *members.front().range;
    const int64_t pixels = starts.back();
    const int64_t patches = ceil_div(pixels, patch_size(any, pixels));
    share_out(any, pixels, patches, [&](int64_t patch, std::span<const Panel> panels, bool has_weights) {
      const Share share(pixels, patches, patch);
      std::vector<Part> parts;
      for (auto i = std::ranges::upper_bound(starts, share.first) - starts.begin() - 1; starts[i] < share.last; ++i) {
        const Share own(std::max(share.first, starts[i]) - starts[i], std::min(share.last, starts[i + 1]) - starts[i]);
        parts.push_back({static_cast<const GemmConv*>(members[i].routine), members[i].range, {{0, 1}, {0, 1}, own}});
      }
      multiply(parts, panels, has_weights);
    });
  }

  std::string name() const override {
    if (amx_) return "gemm amx bf16";
    if (widening() != nullptr && feed_.word == Word::one_float) return "gemm " + gemm_.tile_name() + " halves";
    constexpr std::array kinds{"", " i16", " vnni", " pairs", " bf16"};
    return "gemm " + gemm_.tile_name() + (coded_ ? " codes" : kinds.at(static_cast<std::size_t>(feed_.word)));
  }

  const Memory* weights() const override { return weights_.get(); }

 private:
  /// A patch of samples of one size, and the routine for that size.
  struct Part {
    const GemmConv* conv;
    const SampleRange* range;
    Patch patch;

    int64_t first_pixel() const {
      return conv->layer_.output_pixel(patch.images.first, patch.lines.first, patch.columns.first);
    }
  };

  bool is_pointwise() const { return layer_.y.is_pointwise() && layer_.x.is_pointwise(); }
  int64_t panel_bytes() const { return gemm_.padded_columns() * gemm_.depth() * word_bytes; }
  strip::Compute widening() const { return plain_ ? plain_->widen : nullptr; }

  Memory pack(const LazyTensor& lazy) const {
    return coded_ ? coded_->pack(lazy.recipe().codes->make()) : pack(lazy.made());
  }

  /// Packs the panels, followed by the initial accumulator of each column.
  Memory pack(const Tensor& weights) const {
    Memory packed(panel_bytes() + gemm_.padded_columns() * word_bytes);
    std::memset(packed.data() + panel_bytes(), 0, packed.bytes() - panel_bytes());
    if (feed_.word == Word::one_float) {
      gemm_.pack(weights.bytes().data(), gemm_.depth(), packed.data());
      return packed;
    }
    if (feed_.word == Word::two_bf16) {
      std::vector<std::byte> words(weights.bytes().size() / 2);
      narrow_to_bf16(weights.bytes().data(), std::ssize(weights.bytes()), words.data());
      if (amx_) return amx_->pack(words.data());
      gemm_.pack(words.data(), gemm_.depth(), packed.data());
      return packed;
    }
    const int64_t length = source_.segment_elements;
    const int64_t segment_bytes = source_.segments[0].words * word_bytes;
    const auto widen = feed_.word == Word::two_shorts ? convert<std::int8_t, std::int16_t> : copy_bytes;
    std::vector<std::byte> words(layer_.filters * gemm_.depth() * word_bytes);
    for (int64_t i = 0; i < weights.size() / length; ++i) {
      widen(&weights.bytes()[i * length], length, &words[i * segment_bytes]);
    }
    gemm_.pack(words.data(), gemm_.depth(), packed.data());

    auto* starts = reinterpret_cast<std::uint32_t*>(packed.data() + panel_bytes());
    const int64_t per_filter = weights.size() / layer_.filters;
    for (const Panel& panel : gemm_.panels()) {
      for (int64_t c = 0; c < panel.columns; ++c) {
        const auto filter = weights.values<std::int8_t>().subspan((panel.first + c) * per_filter, per_filter);
        starts[panel.width_before + c] = -feed_.bias * std::accumulate(filter.begin(), filter.end(), int64_t{0});
      }
    }
    return packed;
  }

  int64_t pixels_in(const SampleRange& range) const {
    return range.samples * layer_.images * layer_.y.outputs * layer_.x.outputs;
  }

  int64_t patch_size(const SampleRange& range, int64_t pixels) const {
    const int64_t wanted = range.tasks_wanted(pixels * gemm_.cycles_per_row());
    return std::clamp<int64_t>(pixels * std::ssize(gemm_.panels()) / wanted, 1, source_.patch_pixels);
  }

  /// Shares the patches and their panels among tasks, each of which calls `work(patch, panels, has_weights)`.
  template <class Work>
  void share_out(const SampleRange& range, int64_t pixels, int64_t patches, const Work& work) const {
    const int64_t panels = std::ssize(gemm_.panels());
    const int64_t tasks = std::min(range.tasks_wanted(pixels * gemm_.cycles_per_row()), patches * panels);
    range.run_product_tasks(tasks, [&](int64_t task) {
      const Share share(patches * panels, tasks, task);
      for (int64_t patch = share.first / panels; patch * panels < share.last; ++patch) {
        const bool has_weights = patch * panels > share.first && panel_bytes() <= cached_weight_bytes;
        const auto [first, last] = share.within(patch, panels);
        work(patch, std::span(gemm_.panels()).subspan(first, last - first), has_weights);
      }
    });
  }

  /// Multiplies the pixels of all the parts, as the rows of one A, by some panels.
  void multiply(std::span<const Part> parts, std::span<const Panel> panels, bool has_weights) const {
    if (amx_) {
      return amx_->multiply(rows_of(parts), panels, *weights_, [&](int64_t row, int64_t column, const SumTile& tile) {
        finish(parts, row, column, tile);
      });
    }
    const std::span rows = rows_of(parts);
    if (rows.size() == 1 && source_.segments.size() == 1 && !coded_ && widening() == nullptr)
      return multiply_row(parts, rows, panels);
    const Part& last = parts.back();
    // If the weights are already in cache, the microkernel prefetches the next input instead.
    const auto next_input =
        has_weights ? last.conv->input_after(*last.range, last.patch) : std::span<const std::byte>();
    for (const Panel& panel : panels) {
      if (coded_ && source_.segments.size() == 1 && coded_->multiplies(rows.size())) {
        finish(parts, 0, panel.first, coded_->multiply(*weights_, panel, rows));
        continue;
      }
      const std::byte* weights = coded_ ? coded_->widened(*weights_, panel) : weights_of(panel);
      const std::optional<ShortFinish> short_finish =
          parts.size() == 1 ? last.conv->epilogue_.as_short(*last.range, last.first_pixel(), panel.first)
                            : std::nullopt;
      gemm_.multiply({rows, group_offset(panel), &panel, weights, start_of(panel), share_of(next_input, panel),
                      short_finish, widening()},
                     [&](int64_t row, const SumTile& tile) { finish(parts, row, panel.first, tile); });
    }
  }

  /// A single pixel. Its epilogue runs once for all the columns that no padding parts.
  void multiply_row(std::span<const Part> parts, std::span<const std::byte*> row, std::span<const Panel> panels) const {
    std::byte* sums = scratch_bytes(Scratch::sums, gemm_.padded_columns() * word_bytes);
    const auto sums_of = [&](const Panel& panel) { return sums + panel.width_before * word_bytes; };
    for (const Panel* unfinished = panels.data(); !panels.empty();) {
      const Panel& panel = panels.front();
      const int64_t together = gemm_.row_panels(panels);
      if (together > 0) {
        gemm_.multiply_row(row[0] + group_offset(panel), weights_of(panel), sums_of(panel));
      } else {
        gemm_.multiply({row, group_offset(panel), &panel, weights_of(panel), start_of(panel)}, Rows{sums_of(panel)});
      }
      const Panel& last = panels[std::max<int64_t>(together, 1) - 1];
      panels = panels.subspan(&last + 1 - &panel);
      if (last.columns == last.width && !panels.empty()) continue;
      const int64_t columns = last.first + last.columns - unfinished->first;
      finish(parts, 0, unfinished->first, {sums_of(*unfinished), columns, 1, columns});
      unfinished = &last + 1;
    }
  }

  const std::byte* weights_of(const Panel& panel) const {
    return plain_ ? plain_->of(panel) : weights_->data() + panel.width_before * gemm_.depth() * word_bytes;
  }
  const std::byte* start_of(const Panel& panel) const {
    return coded_ || plain_ ? nullptr : weights_->data() + panel_bytes() + panel.width_before * word_bytes;
  }
  /// Where the panel's group starts in a row of A.
  int64_t group_offset(const Panel& panel) const {
    return panel.first / (layer_.filters / layer_.groups) * layer_.group_channels() * feed_.element_size;
  }

  static std::span<const std::byte*> rows_of(std::span<const Part> parts) {
    int64_t pixels = 0;
    int64_t bytes = 0;
    for (const Part& part : parts) {
      pixels += part.patch.pixels();
      bytes += part.conv->bytes_copied(part.patch);
    }
    const std::span rows(scratch<const std::byte*>(Scratch::rows, pixels), pixels);
    std::byte* copy = scratch_bytes(Scratch::operand, bytes);
    const std::byte** row = rows.data();
    for (const Part& part : parts) {
      part.conv->find_rows(*part.range, part.patch, copy, row);
      row += part.patch.pixels();
      copy += part.conv->bytes_copied(part.patch);
    }
    return rows;
  }

  /// Gives each part's epilogue its own rows of a tile that starts at `row` of A.
  static void finish(std::span<const Part> parts, int64_t row, int64_t channel, SumTile tile) {
    int64_t left = tile.rows;
    for (auto part = parts.begin(); left > 0; ++part) {
      tile.rows = std::min(left, part->patch.pixels() - row);
      if (tile.rows <= 0) {
        row -= part->patch.pixels();
        continue;
      }
      part->conv->epilogue_.run(*part->range, part->first_pixel() + std::exchange(row, 0), channel, tile);
      tile.sums = static_cast<const std::byte*>(tile.sums) + tile.rows * tile.pitch * word_bytes;
      left -= tile.rows;
    }
  }

  /// Roughly the input that the next patch reads and this one does not.
  std::span<const std::byte> input_after(const SampleRange& range, const Patch& patch) const {
    const int64_t line = layer_.y.input_at(patch.lines.last - 1, layer_.y.taps - 1);
    return {layer_.pixel(range, patch.images.last - 1, line, patch.columns.last * layer_.x.stride),
            static_cast<std::size_t>(patch.pixels() * layer_.y.stride * layer_.x.stride * layer_.pitch *
                                     layer_.element_size)};
  }

  std::span<const std::byte> share_of(std::span<const std::byte> bytes, const Panel& panel) const {
    const Share share(std::ssize(bytes), std::ssize(gemm_.panels()), &panel - gemm_.panels().data());
    return bytes.subspan(share.first, share.size());
  }

  int64_t lines_read(const Patch& patch) const {
    return source_.skips_lines ? patch.lines.size() * layer_.y.taps : layer_.y.reach(patch.lines.size());
  }

  int64_t bytes_copied(const Patch& patch) const {
    if (!source_.is_copy) return 0;
    const int64_t width = layer_.x.reach(patch.columns.size());
    return patch.images.size() * ((lines_read(patch) - 1) * source_.line_step + width * source_.pixel_step);
  }

  /// Fills the indirection buffer: each row of A points to its pixel's first tap, in the image or in `copy`.
  void find_rows(const SampleRange& range, const Patch& patch, std::byte* copy, const std::byte** row) const {
    const ConvAxis& y = layer_.y;
    const int64_t lines = lines_read(patch);
    const int64_t width = layer_.x.reach(patch.columns.size());
    const int64_t image_bytes = bytes_copied(patch) / patch.images.size();
    const int64_t top = y.input_at(patch.lines.first, 0);
    const int64_t left = layer_.x.input_at(patch.columns.first, 0);
    for (int64_t image = patch.images.first; image < patch.images.last; ++image) {
      const std::byte* corner = source_.is_copy ? copy : layer_.pixel(range, image, top, left);
      if (source_.is_copy) {
        for (int64_t i = 0; i < lines; ++i) {
          const int64_t line = source_.skips_lines ? y.input_at(patch.lines.first + i / y.taps, i % y.taps) : top + i;
          copy_line(range, image, line, left, width, copy + i * source_.line_step);
        }
        copy += image_bytes;
      }
      for (int64_t i = 0; i < patch.lines.size(); ++i) {
        const std::byte* line = corner + i * (source_.skips_lines ? y.taps : y.stride) * source_.line_step;
        for (int64_t j = 0; j < patch.columns.size(); ++j) *row++ = line + j * layer_.x.stride * source_.pixel_step;
      }
    }
  }

  void copy_line(const SampleRange& range, int64_t image, int64_t line, int64_t left, int64_t width,
                 std::byte* to) const {
    const int64_t step = source_.pixel_step;
    const int64_t first = std::clamp<int64_t>(-left, 0, width);
    int64_t last = is_pointwise() ? width : std::clamp(layer_.x.inputs - left, first, width);
    if (!layer_.y.is_inside(line)) last = first;
    std::memset(to, feed_.bias, first * step);
    std::memset(to + last * step, feed_.bias, (width - last) * step);
    const int64_t at_once = layer_.pitch == layer_.channels ? last - first : 1;
    for (int64_t i = first; i < last; i += at_once) {
      feed_.convert(layer_.pixel(range, image, line, left + i), at_once * layer_.channels * layer_.element_size,
                    to + i * step);
    }
  }

  Layer layer_;
  Feed feed_;
  Source source_;
  Gemm gemm_;
  std::optional<AmxGemm> amx_;
  Epilogue epilogue_;
  std::optional<CodedWeights> coded_;
  std::optional<PlainWeights> plain_;
  std::shared_ptr<const Memory> weights_;
};

}  // namespace

std::unique_ptr<Routine> make_gemm_conv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store) {
  return std::make_unique<GemmConv>(plan, conv, store);
}

}  // namespace anybatch::cpu
