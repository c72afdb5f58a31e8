#include "cuda/generate/wgmma/layer.hpp"

#include <algorithm>

#include "cuda/generate/product.hpp"
#include "cuda/generate/tiled/coded_weights.hpp"

namespace anybatch::cuda::wgmma {
namespace {

constexpr int64_t most_channel_values = 4;
/// The largest N of one wgmma instruction.
constexpr int64_t most_chained_columns = 256;
// The limits of TMA's im2col mode.
constexpr int64_t most_im2col_stride = 8;
constexpr int64_t most_im2col_offset = 127;
/// The terms in an FP8 accumulator. Nine times as many are no faster, and err by 0.7% where all have one sign.
constexpr int64_t longest_fp8_sum = 128;

/// Whether they are numbers, and multiples of 16 bytes.
bool is_tma_aligned(std::initializer_list<Size> elements, DType dtype) {
  return std::ranges::none_of(elements, &Size::is_free) && common_alignment(elements, 16) * bytes_of(dtype) >= 16;
}

bool fits_tma_im2col(const kernel::Conv& conv) {
  const op::Conv& geometry = conv.geometry;
  const auto within_limits = [&](int axis) {
    const int64_t reach = (conv.weights.shape()[axis + 1] - 1) * geometry.dilation.at(axis);
    return geometry.stride.at(axis) <= most_im2col_stride && reach <= most_im2col_offset &&
           geometry.pad_before.at(axis) <= most_im2col_offset && geometry.pad_after.at(axis) <= most_im2col_offset;
  };
  return within_limits(0) && within_limits(1);
}

/// wgmma takes 32 bytes of K at a time. Pixels of 16 bytes fill that if each is read together with the one to its
/// right.
kernel::Conv with_pixels_paired(kernel::Conv conv, DType element) {
  const Shape filter = conv.weights.shape();
  op::Conv& geometry = conv.geometry;
  if (conv.input.pitch * bytes_of(element) != 16 || conv.input.pitch != filter[3] || filter[2] % 2 != 0 ||
      geometry.dilation[1] != 1 || geometry.stride[1] != 1 ||
      !identical(geometry.pad_before[1] + geometry.pad_after[1], 0)) {
    return conv;
  }
  conv.weights = conv.weights.reshaped({filter[0], filter[1], filter[2] / 2, 2 * filter[3]});
  conv.image[2] -= 1;
  conv.image[3] *= 2;
  geometry.dilation[1] = 2;
  return conv;
}

/// Whether TMA can move an access over `loops` = {rows, columns}, with the batch as more rows.
bool is_matrix(const Access& access, const Sizes& loops, const Plan& plan) {
  const Buffer& buffer = plan.buffers[access.buffer];
  const Sizes& strides = access.at.strides;
  return is_tma_aligned({access.at.offset, strides[0], loops[1]}, buffer.dtype) && identical(strides[1], 1) &&
         strides[0] >= loops[1] && identical(strides[0] * loops[0], buffer.sample_stride());
}

const step::Load* as_plain_load(const Step& step) {
  const auto* load = std::get_if<step::Load>(&step.action);
  return load != nullptr && load->guards.empty() && step.operands.empty() ? load : nullptr;
}

/// Apart from one operand, the nest may read only what is the same for every pixel, since that is cheap to load.
std::optional<Prologue> as_prologue(const LoopNest& nest, const Layer& layer, const Plan& plan) {
  const Columns& input = layer.conv.input;
  const Sizes loops{layer.conv.epilogue.loops[0], layer.conv.image[3]};
  if (!identical(nest.loops, loops) || nest.store.at != Affine{input.first, {input.pitch, 1}}) return std::nullopt;
  std::optional<Prologue> prologue;
  for (int i = 0; i < std::ssize(nest.steps); ++i) {
    const Step& step = nest.steps[i];
    if (std::holds_alternative<Literal>(step.action) || std::holds_alternative<ScalarOp>(step.action)) continue;
    const step::Load* load = as_plain_load(step);
    if (load == nullptr) return std::nullopt;
    if (identical(load->from.at.strides[0], 0)) continue;
    const bool has_type = is_byte(layer.element) ? is_byte(step.dtype) : step.dtype == layer.element;
    if (prologue || !has_type || !is_matrix(load->from, loops, plan)) return std::nullopt;
    prologue = {nest, i};
  }
  return prologue;
}

std::optional<Borrowed> as_borrowed(const LoopNest& nest, const Layer& layer, const Plan& plan) {
  if (is_free(layer.conv.image) || is_free(nest.loops)) return std::nullopt;
  const Shape image = layer.conv.image;
  const Columns& input = layer.conv.input;
  const step::Load* load = as_plain_load(nest.steps.front());
  const auto keeps_value = [&](const Step& step) {
    return step.action == decltype(Step::action)(ScalarOp::cast) &&
           (step.dtype == layer.element || step.dtype == DType::f32);
  };
  if (load == nullptr || nest.overflow_check || nest.steps.front().dtype != layer.element ||
      !std::all_of(nest.steps.begin() + 1, nest.steps.end(), keeps_value) || image[0] != 1 ||
      nest.loops != Shape{image[1], image[2], nest.loops.back()} ||
      nest.store.at.strides != Strides{layer.row_pitch, input.pitch, 1}) {
    return std::nullopt;
  }
  const int64_t start = nest.store.at.offset - input.first;
  const int64_t end = start + nest.loops.back();
  const int64_t chunk = layer.chunk_bytes / bytes_of(layer.element);
  const bool fills_chunks =
      start >= 0 && start % chunk == 0 && (end == image[3] || (end < image[3] && end % chunk == 0));

  const Affine& at = load->from.at;
  const Size sample_stride = plan.buffers[load->from.buffer].sample_stride();
  const bool is_image = is_tma_aligned({at.offset, at.strides[0], at.strides[1], sample_stride}, layer.element) &&
                        identical(at.strides[2], 1) &&
                        std::min({at.strides[0], at.strides[1], sample_stride}) >= end - start;
  return fills_chunks && is_image ? std::optional(Borrowed{load->from, sample_stride, start, end}) : std::nullopt;
}

}  // namespace

std::string_view obstacle_to(const kernel::Conv& conv, const Plan& plan) {
  const DType element = element_type(conv, plan);
  if (element == DType::f32 && conv.geometry.arithmetic != Arithmetic::tf32) return "tensor cores have no fp32";
  if (conv.geometry.groups > 1) return "it takes no groups";
  if (codes_of(conv) != nullptr) return "the weights are codes of a few bits, which TMA cannot widen";
  if (plan.buffers[conv.input.buffer].dtype != element)
    return "the input is stored in a wider type, which TMA cannot convert";
  if (!is_tma_aligned({conv.input.first, conv.input.pitch}, element))
    return "it needs pixels that are aligned to 16 bytes";
  return fits_tma_im2col(conv) ? "" : "it takes strides up to 8, and windows and padding up to 127";
}

std::optional<Layer> layer_of(const kernel::Conv& conv, const Setting& setting) {
  const Plan& plan = setting.plan;
  const DType element = element_type(conv, plan);
  if (setting.gpu.tier != Tier::wgmma || !obstacle_to(conv, plan).empty()) return std::nullopt;
  Layer layer{with_pixels_paired(conv, element), element, conv.epilogue.steps.back().dtype,
              conv.image[2] * conv.input.pitch, is_pointwise(conv)};
  const int64_t pixel_bytes = layer.conv.image[3] * bytes_of(element);
  layer.chunk_bytes = pixel_bytes <= 32 ? 32 : pixel_bytes <= 64 ? 64 : 128;
  layer.chunks = ceil_div(pixel_bytes, layer.chunk_bytes);
  if (is_fp8(conv) && layer.chunks * layer.taps() * layer.chunk_bytes > longest_fp8_sum)
    layer.promotion_period = longest_fp8_sum / layer.chunk_bytes;

  const auto is_staged = [&](const Access& access, DType dtype) {
    return size_of(dtype) <= 2 && size_of(dtype) == size_of(layer.stored) &&
           is_matrix(access, conv.epilogue.loops, plan);
  };
  layer.staged_result = is_staged(conv.epilogue.store, layer.stored);
  for (int i = 0; i < std::ssize(conv.epilogue.steps); ++i) {
    const Step& step = conv.epilogue.steps[i];
    const auto* load = std::get_if<step::Load>(&step.action);
    if (load == nullptr) continue;
    if (plan.buffers[load->from.buffer].role == Buffer::Role::constant && step.dtype == DType::f32 &&
        (identical(load->from.at.strides[0], 0) || identical(conv.epilogue.loops[0], 1)) &&
        std::ssize(layer.channel_values) < most_channel_values) {
      layer.channel_values.push_back(i);
    } else if (layer.staged_result && !layer.staged_residual && is_staged(load->from, step.dtype)) {
      layer.staged_residual = i;
    }
  }
  return layer;
}

bool is_private(int buffer, const Setting& setting) {
  return setting.plan.buffers[buffer].role == Buffer::Role::scratch && setting.reader_counts[buffer] == 1;
}

std::optional<Layer> fed_by(const LoopNest& nest, Layer layer, const Setting& setting) {
  Columns& input = layer.conv.input;
  if (!layer.is_pointwise || nest.inner_loops > 0 || nest.store.buffer != input.buffer ||
      !is_private(input.buffer, setting) || std::ranges::count(buffers_read({layer.conv.epilogue}), input.buffer) > 0)
    return std::nullopt;
  layer.borrowed = as_borrowed(nest, layer, setting.plan);
  if (layer.borrowed) return layer;

  layer.prologue =
      layer.element == DType::f32 || is_fp8(layer.conv) ? std::nullopt : as_prologue(nest, layer, setting.plan);
  if (!layer.prologue) return std::nullopt;
  const Access& operand = std::get<step::Load>(nest.steps[layer.prologue->operand].action).from;
  input = {operand.buffer, operand.at.offset, operand.at.strides[0]};
  return layer;
}

bool feeds(const Layer& layer, const Layer& next) {
  const Access& result = layer.conv.epilogue.store;
  const Columns& input = next.conv.input;
  return result == Access{input.buffer, {input.first, {input.pitch, 1}}} && next.is_pointwise &&
         identical(next.conv.epilogue.loops[0], layer.conv.epilogue.loops[0]) &&
         next.conv.image[3] == layer.columns() &&
         std::ranges::count(buffers_read({next.conv.epilogue}), result.buffer) == 0;
}

bool can_chain(const Layer& layer, const Layer& next) {
  // A layer whose K needs padding is not chained, so that fused and unfused kernels add the same terms.
  const bool fills_chunks = next.chunks * next.chunk_bytes == layer.columns() * bytes_of(layer.stored);
  return feeds(layer, next) && !is_fp8(layer.conv) && !is_fp8(next.conv) && layer.staged_result && fills_chunks &&
         next.columns() <= std::min(layer.columns(), most_chained_columns);
}

Tensor packed_weights(const Layer& layer) {
  const int64_t channels = layer.conv.image[3];
  const int64_t chunk = layer.chunk_bytes / bytes_of(layer.element);
  std::vector<int64_t> source;
  for (int64_t first = 0; first < channels; first += chunk) {
    for (int64_t i = 0; i < layer.taps() * chunk; ++i) {
      const int64_t channel = first + i % chunk;
      source.push_back(channel < channels ? i / chunk * channels + channel : -1);
    }
  }
  const std::vector<int64_t> in_order = padded_sequence(layer.columns(), 16);
  std::vector<int64_t> filters = in_order;
  if (size_of(layer.stored) != 2) {
    // Thread q accumulates weight rows 2q, 2q + 1, 2q + 8 and 2q + 9 of each 16. Making those four adjacent filters
    // lets it store them as one vector.
    for (std::size_t row = 0; row < filters.size(); ++row)
      filters[row] = in_order[row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2];
  }
  return pack_weights(weights_of(layer.conv), layer.element, filters, source);
}

}  // namespace anybatch::cuda::wgmma
