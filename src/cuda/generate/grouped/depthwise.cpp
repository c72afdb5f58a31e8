#include <algorithm>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"
#include "plan/target.hpp"

namespace anybatch::cuda {
namespace {

constexpr int64_t threads = 128;
constexpr int64_t longest_reach = 128;
// A patch's inputs must fit in registers. So only small filters and strides get patches of several rows, and a patch
// of over two pixels across may read only so many.
constexpr int64_t largest_compact_filter = 5;
constexpr int64_t largest_compact_stride = 2;
constexpr int64_t longest_reach_of_wide_patch = 32;

/// What one thread computes.
struct Patch {
  int64_t height;
  int64_t width;
  int64_t lanes;
};

/// A larger patch needs fewer loads for each result. A width of 7 divides the feature maps of 224-pixel images.
constexpr std::array<Patch, 5> patches{{{1, 2, 4}, {1, 7, 4}, {2, 4, 4}, {4, 2, 4}, {4, 7, 2}}};

/// [tap][channel], in the accumulator's type so that the kernel converts nothing.
Tensor weights_by_tap(const Tensor& weights, DType element) {
  const int64_t channels = weights.shape()[0];
  const int64_t taps = weights.size() / channels;
  Tensor packed(is_byte(element) ? DType::i32 : DType::f32, {taps, channels});
  for (int64_t i = 0; i < packed.size(); ++i) {
    const Literal weight = element_of(weights, i % channels * taps + i / channels);
    if (is_byte(element)) {
      packed.mutable_values<std::int32_t>()[i] = static_cast<std::int32_t>(weight.integer);
    } else {
      const auto value = static_cast<float>(weight.real);
      packed.mutable_values<float>()[i] = element == DType::f16 ? to_float(to_f16(value)) : value;
    }
  }
  return packed;
}

}  // namespace

std::string_view obstacle_to_depthwise(const kernel::Conv& conv) {
  const int64_t width = conv.weights.shape()[2];
  if (conv.geometry.groups != conv.image[3] || conv.result[3] != conv.image[3])
    return "it takes one filter for each channel";
  if (conv.geometry.arithmetic == Arithmetic::bf16) return "it takes no bf16";
  const bool fits = width <= widest_depthwise_window &&
                    width * conv.geometry.dilation[1] + 4 * conv.geometry.stride[1] <= longest_reach;
  return fits ? "" : "a row of the window is too wide for its registers";
}

std::optional<Candidates> depthwise(const kernel::Conv& conv, const Setting& setting) {
  const int64_t channels = conv.image[3];
  const int64_t filter_height = conv.weights.shape()[1];
  const int64_t filter_width = conv.weights.shape()[2];
  if (!obstacle_to_depthwise(conv).empty()) return std::nullopt;
  const DType element = element_type(conv, setting.plan);
  const DType source = setting.plan.buffers[conv.input.buffer].dtype;
  const int64_t most_lanes = common_alignment({channels, conv.input.first, conv.input.pitch}, 4);
  const bool is_compact = conv.geometry.dilation == op::Conv{}.dilation &&
                          std::max(filter_height, filter_width) <= largest_compact_filter &&
                          std::ranges::max(conv.geometry.stride) <= largest_compact_stride;

  Candidates candidates{.weights = [&conv, element] { return weights_by_tap(weights_of(conv), element); }};
  for (Patch patch : patches) {
    const int64_t reach = patch.width * conv.geometry.stride[1] + filter_width * conv.geometry.dilation[1];
    if ((patch.height > 1 && !is_compact) || (patch.width > 2 && reach > longest_reach_of_wide_patch)) continue;
    patch.lanes = std::min(patch.lanes, most_lanes);
    Printer out(setting);
    print_filter(out, conv);
    print_extent(out, conv, false);
    out.constants({{"threads", threads},
                   {"channels", channels},
                   {"pitch", conv.input.pitch},
                   {"lanes", patch.lanes},
                   {"patch_height", patch.height},
                   {"patch_width", patch.width}});
    out.line("using Source = {};", stored_name(source));
    out.line("INLINE const Source* image_of(const Frame& f) {{ return {} + {}; }}", out.pointer(conv.input.buffer),
             conv.input.first);
    print_epilogue(out, conv.epilogue, conv_layout(out, conv, channels), element);
    out.include("depthwise.cuh");

    const auto work = [=, result = conv.result](const Arguments& at) {
      return at.size(result[0]) * ceil_div(at.size(result[1]), patch.height) *
             ceil_div(at.size(result[2]), patch.width) * channels / patch.lanes;
    };
    const std::string name = fmt::format("depthwise {}x{}x{}", patch.height, patch.width, patch.lanes);
    candidates.variants.push_back(out.finish(name, [=](const Arguments& at) {
      return Launch{ceil_div(at.head.batch * work(at), threads), threads};
    }));
    candidates.variants.back().cost = [=](int64_t) {
      return static_cast<double>(work({}) * (patch.height * patch.width + 1) * patch.lanes);
    };
  }
  return candidates;
}

}  // namespace anybatch::cuda
