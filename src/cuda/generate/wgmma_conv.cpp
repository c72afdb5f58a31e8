#include <algorithm>
#include <memory>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"
#include "cuda/generate/wgmma_tiling.hpp"

namespace anybatch::cuda {
namespace {

using wgmma::Layer;
using wgmma::Tiling;

constexpr int64_t most_channel_values = 4;

int64_t bytes_of(DType dtype) { return static_cast<int64_t>(size_of(dtype)); }

bool on_copy_grid(std::initializer_list<int64_t> elements, DType dtype) {
  return common_alignment(elements, 16) * bytes_of(dtype) >= 16;
}

/// The corners of the box in which a window's first pixel may lie, as offsets from the image's own. {x, y}.
std::array<std::array<int, 2>, 2> corners_of(const kernel::Conv& conv) {
  std::array<std::array<int, 2>, 2> corners{};
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t reach = (conv.weights.shape()[axis + 1] - 1) * conv.geometry.dilation.at(axis);
    corners[0].at(1 - axis) = static_cast<int>(-conv.geometry.pad_before.at(axis));
    corners[1].at(1 - axis) = static_cast<int>(conv.geometry.pad_after.at(axis) - reach);
  }
  return corners;
}

/// The limits of the copy engine's im2col mode.
bool can_be_copied(const kernel::Conv& conv, DType element) {
  const op::Conv& geometry = conv.geometry;
  const auto within_limits = [&](int axis) {
    const int64_t reach = (conv.weights.shape()[axis + 1] - 1) * geometry.dilation.at(axis);
    return geometry.stride.at(axis) <= 8 &&
           std::max({reach, geometry.pad_before.at(axis), geometry.pad_after.at(axis)}) <= 127;
  };
  return within_limits(0) && within_limits(1) && on_copy_grid({conv.input.first, conv.input.pitch}, element);
}

/// A step of depth is 32 bytes. Pixels of 16 fill it if each is read together with its right neighbour.
kernel::Conv with_pixels_paired(kernel::Conv conv, DType element) {
  const Shape filter = conv.weights.shape();
  op::Conv& geometry = conv.geometry;
  if (conv.input.pitch * bytes_of(element) != 16 || conv.input.pitch != filter[3] || filter[2] % 2 != 0 ||
      geometry.dilation[1] != 1 || geometry.stride[1] != 1 || geometry.pad_before[1] + geometry.pad_after[1] != 0) {
    return conv;
  }
  conv.weights = conv.weights.reshaped({filter[0], filter[1], filter[2] / 2, 2 * filter[3]});
  conv.image[2] -= 1;
  conv.image[3] *= 2;
  geometry.dilation[1] = 2;
  return conv;
}

Layer layer_of(const kernel::Conv& conv, const Plan& plan) {
  const DType element = element_type(conv, plan);
  Layer layer{with_pixels_paired(conv, element), element, conv.epilogue.steps.back().dtype,
              conv.image[2] * conv.input.pitch};
  const int64_t pixel_bytes = layer.conv.image[3] * bytes_of(element);
  layer.chunk_bytes = pixel_bytes <= 32 ? 32 : pixel_bytes <= 64 ? 64 : 128;
  layer.chunks = ceil_div(pixel_bytes, layer.chunk_bytes);

  const auto is_staged = [&](const Access& access, DType dtype) {
    const Strides& strides = access.at.strides;
    return size_of(dtype) <= 2 && size_of(dtype) == size_of(layer.stored) && strides[1] == 1 &&
           strides[0] >= layer.columns() &&
           strides[0] * conv.epilogue.loops[0] == plan.buffers[access.buffer].sample_stride() &&
           on_copy_grid({access.at.offset, strides[0], layer.columns()}, dtype);
  };
  layer.staged_result = is_staged(conv.epilogue.store, layer.stored);
  for (int i = 0; i < std::ssize(conv.epilogue.steps); ++i) {
    const Step& step = conv.epilogue.steps[i];
    const auto* load = std::get_if<step::Load>(&step.action);
    if (load == nullptr) continue;
    if (plan.buffers[load->from.buffer].role == Buffer::Role::constant && step.dtype == DType::f32 &&
        (load->from.at.strides[0] == 0 || conv.epilogue.loops[0] == 1) &&
        std::ssize(layer.channel_values) < most_channel_values) {
      layer.channel_values.push_back(i);
    } else if (layer.staged_result && !layer.staged_residual && is_staged(load->from, step.dtype)) {
      layer.staged_residual = i;
    }
  }
  return layer;
}

/// [filter][chunk][tap][channel of the chunk].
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
    // Thread q holds the sums of rows 2q, 2q + 1, 2q + 8 and 2q + 9 of each 16: let those be four neighbouring filters.
    for (std::size_t row = 0; row < filters.size(); ++row)
      filters[row] = in_order[row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2];
  }
  return pack_weights(layer.conv.weights, layer.element, filters, source);
}

/// All that the variants of a layer have in common.
Printer print_layer(const Layer& layer, const Setting& setting) {
  const kernel::Conv& conv = layer.conv;
  const LoopNest& epilogue = conv.epilogue;
  Printer out(setting);
  print_filter(out, conv);
  print_extent(out, conv);
  out.constants({{"columns", layer.columns()},
                 {"chunk_bytes", layer.chunk_bytes},
                 {"chunks", layer.chunks},
                 {"pointwise", layer.is_pointwise() ? 1 : 0},
                 {"staged_result", layer.staged_result ? 1 : 0},
                 {"staged_residual", layer.staged_residual ? 1 : 0},
                 {"channel_value_count", std::ssize(layer.channel_values)}});

  KnownSteps known;
  out.line("INLINE f32 channel_value(const Frame& f, int value, int column) {{");
  for (int value = 0; value < std::ssize(layer.channel_values); ++value) {
    const int step = layer.channel_values[value];
    const Access& from = std::get<step::Load>(epilogue.steps[step].action).from;
    out.line("  if (value == {}) return *({});", value, out.address(from, {"0", {"0", "column"}}));
    known.emplace(step, fmt::format("channel[{}][i]", value));
  }
  out.line("  return 0;\n}}");
  if (layer.staged_residual) known.emplace(*layer.staged_residual, "widen(residual[i])");
  out.line("using Residual = {};",
           stored_name(layer.staged_residual ? epilogue.steps[*layer.staged_residual].dtype : layer.stored));
  print_epilogue(out, epilogue, conv_layout(out, conv, layer.columns()), layer.element,
                 ", const Pack<f32, n>* channel, const Pack<Residual, n>& residual", known);
  return out;
}

/// sums += a * b for 64 rows and 32 bytes of depth. It is printed because the instruction names each sum's register.
void print_multiply(Printer& out, DType element, int64_t columns) {
  const int64_t count = columns / 2;
  std::string registers;
  std::string sums;
  for (int64_t i = 0; i < count; ++i) {
    registers += fmt::format("{}%{}", i > 0 ? ", " : "", i);
    sums += fmt::format("{}\"+{}\"(sums[{}])", i > 0 ? ", " : "", is_byte(element) ? 'r' : 'f', i);
  }
  static const std::map<DType, std::pair<std::string_view, std::string_view>> types_and_flags{
      {DType::u8, {"k32.s32.u8.s8", ""}},
      {DType::i8, {"k32.s32.s8.s8", ""}},
      {DType::f16, {"k16.f32.f16.f16", ", 1, 1, 0, 0"}},
      {DType::f32, {"k8.f32.tf32.tf32", ", 1, 1"}}};
  const auto [types, flags] = types_and_flags.at(element);
  out.line("INLINE void multiply(Sum (&sums)[{}], u64 a, u64 b, int adds) {{", count);
  out.line(
      R"(  asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, %{}, %{}, adds{};}}")",
      count + 2, columns, types, registers, count, count + 1, flags);
  out.line("               : {} : \"l\"(a), \"l\"(b), \"r\"(adds));\n}}", sums);
}

void print_tiling(Printer& out, const Tiling& tiling) {
  const bool two = tiling.warpgroups() == 2;
  out.constants({{"row_blocks", tiling.row_blocks},
                 {"team_size", tiling.team_size},
                 {"teams", tiling.teams},
                 {"tile_columns", tiling.columns},
                 {"threads", tiling.threads()},
                 {"blocks_per_sm", tiling.blocks_per_sm},
                 {"consumer_registers", tiling.moves_registers() ? (two ? 232 : 160) : 0},
                 {"producer_registers", two ? 40 : 32},
                 {"halo_pitch", tiling.halo_pitch},
                 {"image_rows", tiling.image_rows},
                 {"resident_weights", tiling.resident_weights ? 1 : 0},
                 {"fixed_columns", tiling.fixed_columns ? 1 : 0},
                 {"stages", tiling.stages},
                 {"staging_blocks", tiling.staging_blocks},
                 {"image_stage_bytes", tiling.image_stage_bytes},
                 {"weights_offset", tiling.weights_offset},
                 {"staging_offset", tiling.staging_offset},
                 {"channel_values_offset", tiling.channel_values_offset},
                 {"barriers_offset", tiling.barriers_offset}});
}

TensorMapSpec matrix_map(Address start, DType dtype, int64_t rows, int64_t width, int64_t pitch, int64_t box_rows,
                         int64_t box_row_bytes) {
  return {start, dtype, {width, rows}, {pitch * bytes_of(dtype)}, box_row_bytes, box_rows};
}

/// In the order of the kernel's Maps. One that the kernel never uses repeats another.
std::vector<TensorMapSpec> tensor_maps(const Layer& layer, const Tiling& tiling, const Addresses& at) {
  const kernel::Conv& conv = layer.conv;
  const int64_t rows = at.batch * conv.epilogue.loops[0];
  const int64_t bytes = bytes_of(layer.element);
  TensorMapSpec image = matrix_map(at.buffers->at(conv.input.buffer) + conv.input.first * bytes, layer.element, rows,
                                   conv.image[3], conv.input.pitch, tiling.image_rows, layer.chunk_bytes);
  if (!layer.is_pointwise()) {
    const auto [lower, upper] = corners_of(conv);
    image.sizes = {conv.image[3], conv.image[2], conv.image[1], at.batch * conv.image[0]};
    image.stride_bytes = {conv.input.pitch * bytes, layer.row_pitch * bytes, conv.image[1] * layer.row_pitch * bytes};
    image.lower_corner = lower;
    image.upper_corner = tiling.halo_pitch > 0 ? std::array{0, 0} : upper;
    image.step = {conv.geometry.stride[1], conv.geometry.stride[0]};
  }
  const int64_t depth = layer.chunks * layer.taps() * layer.chunk_bytes / bytes;
  const TensorMapSpec weights = matrix_map(at.weights, layer.element, round_up(layer.columns(), 16), depth, depth,
                                           tiling.columns, layer.chunk_bytes);
  const auto blocks_of = [&](const Access& access) {
    return matrix_map(at.buffers->at(access.buffer) + access.at.offset * bytes_of(layer.stored), layer.stored, rows,
                      layer.columns(), access.at.strides[0], 16, tiling.block_row_bytes(layer.stored));
  };
  return {image, weights, layer.staged_result ? blocks_of(conv.epilogue.store) : weights,
          layer.staged_residual
              ? blocks_of(std::get<step::Load>(conv.epilogue.steps[*layer.staged_residual].action).from)
              : weights};
}

}  // namespace

std::optional<Recipe> wgmma_conv(const kernel::Conv& conv, const Setting& setting) {
  const DType element = element_type(conv, setting.plan);
  if (setting.gpu.tier != Tier::wgmma || (element == DType::f32 && conv.geometry.arithmetic != Arithmetic::tf32) ||
      setting.plan.buffers[conv.input.buffer].dtype != element || conv.geometry.groups > 1 ||
      !can_be_copied(conv, element)) {
    return std::nullopt;
  }
  const auto layer = std::make_shared<const Layer>(layer_of(conv, setting.plan));
  const Printer common = print_layer(*layer, setting);
  Recipe recipe{.weights = packed_weights(*layer)};
  for (const Tiling& tiling : tilings_of(*layer, setting)) {
    Printer out = common;
    print_tiling(out, tiling);
    print_multiply(out, element, tiling.columns);
    out.include("wgmma_conv.cuh");
    Variant variant = out.finish(tiling.name(), [layer, tiling, gpu = setting.gpu](const Addresses& at) {
      return Launch{block_count(*layer, tiling, gpu, at.batch), tiling.threads(), {}, tensor_maps(*layer, tiling, at)};
    });
    variant.shared_bytes = tiling.shared_bytes;
    variant.cost = [layer, tiling, gpu = setting.gpu](int64_t batch) {
      return estimated_cycles(*layer, tiling, gpu, batch);
    };
    recipe.variants.push_back(std::move(variant));
  }
  return recipe;
}

}  // namespace anybatch::cuda
