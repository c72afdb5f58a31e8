#include <algorithm>
#include <memory>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/wgmma/joints.hpp"
#include "cuda/generate/wgmma/source.hpp"

namespace anybatch::cuda {
namespace {

using namespace wgmma;

/// TMA's im2col bounding box, in which a window's first pixel may lie, as {x, y} offsets from the image's corners.
std::array<std::array<int, 2>, 2> corners_of(const kernel::Conv& conv, const Arguments& at) {
  std::array<std::array<int, 2>, 2> corners{};
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t reach = (conv.weights.shape()[axis + 1] - 1) * conv.geometry.dilation.at(axis);
    corners[0].at(1 - axis) = static_cast<int>(-at.size(conv.geometry.pad_before.at(axis)));
    corners[1].at(1 - axis) = static_cast<int>(at.size(conv.geometry.pad_after.at(axis)) - reach);
  }
  return corners;
}

TensorMapSpec matrix_map(Address start, DType dtype, int64_t rows, int64_t width, int64_t pitch, int64_t box_rows,
                         int64_t box_row_bytes) {
  return {start, dtype, {width, rows}, {pitch * bytes_of(dtype)}, box_row_bytes, box_rows};
}

/// In the order of the kernel's Maps. A slot that the kernel does not use is left empty.
std::vector<TensorMapSpec> tensor_maps(const Layer& layer, const Tiling& tiling, const Arguments& at, Address packed) {
  const kernel::Conv& conv = layer.conv;
  const int64_t rows = at.total(conv.epilogue.loops[0]);
  const int64_t bytes = bytes_of(layer.element);
  TensorMapSpec image = matrix_map(at.buffers[conv.input.buffer] + conv.input.first * bytes, layer.element, rows,
                                   conv.image[3], conv.input.pitch, tiling.image_rows, layer.chunk_bytes);
  if (!layer.is_pointwise) {
    const auto [lower, upper] = corners_of(conv, at);
    const int64_t height = at.size(conv.image[1]);
    const int64_t row_bytes = at.size(layer.row_pitch) * bytes;
    image.sizes = {conv.image[3], at.size(conv.image[2]), height, at.total(conv.image[0])};
    image.stride_bytes = {conv.input.pitch * bytes, row_bytes, height * row_bytes};
    image.lower_corner = lower;
    image.upper_corner = tiling.halo_pitch > 0 ? std::array{0, 0} : upper;
    image.step = {conv.geometry.stride[1], conv.geometry.stride[0]};
  }
  const int64_t depth = layer.chunks * layer.taps() * layer.chunk_bytes / bytes;
  const TensorMapSpec weights =
      matrix_map(packed, layer.element, round_up(layer.columns(), 16), depth, depth, tiling.columns, layer.chunk_bytes);
  const auto blocks_of = [&](const Access& access) {
    return matrix_map(at.buffers[access.buffer] + access.at.offset * bytes_of(layer.stored), layer.stored, rows,
                      layer.columns(), access.at.strides[0], 16, tiling.block_row_bytes(layer.stored));
  };
  const auto pixels_of = [&](const Borrowed& borrowed) {
    const Access& from = borrowed.from;
    return TensorMapSpec{at.buffers[from.buffer] + from.at.offset.number() * bytes,
                         layer.element,
                         {borrowed.end - borrowed.start, conv.image[2], conv.image[1], at.head.batch},
                         {from.at.strides[1] * bytes, from.at.strides[0] * bytes, borrowed.sample_stride * bytes},
                         layer.chunk_bytes,
                         tiling.image_rows};
  };
  return {image, weights, layer.staged_result ? blocks_of(conv.epilogue.store) : TensorMapSpec(),
          layer.staged_residual
              ? blocks_of(std::get<step::Load>(conv.epilogue.steps[*layer.staged_residual].action).from)
              : TensorMapSpec(),
          layer.borrowed ? pixels_of(*layer.borrowed) : TensorMapSpec()};
}

/// `chain` is null for a layer on its own.
Variant variant_of(const Printer& out, const std::shared_ptr<const Layer>& layer, const Tiling& tiling,
                   const std::shared_ptr<const Chain>& chain) {
  const Gpu gpu = out.setting().gpu;
  const Size rows = rows_of_a_sample(*layer, tiling);
  const auto shape = [=](const Arguments& at) {
    Launch launch{block_count(*layer, tiling, gpu, at.total(rows)), tiling.threads()};
    launch.maps = tensor_maps(*layer, tiling, at, at.weights[layer->own_kernel()]);
    if (chain) {
      std::ranges::copy(tensor_maps(chain->next, chain->next_tiling, at, at.weights[layer->kernels()]),
                        std::back_inserter(launch.maps));
    }
    return launch;
  };
  // Tensor maps are for one size, and a persistent block takes tiles from all over M.
  Variant variant = out.finish(tiling.name(), shape, Packing::apart);
  variant.shared_bytes = chain ? chain->next_tiling.shared_bytes : tiling.shared_bytes;
  variant.cost = [=](int64_t batch) { return estimated_cycles(*layer, tiling, gpu, batch * example_of(rows)); };
  return variant;
}

Candidates one_layer(const std::shared_ptr<const Layer>& layer, const Setting& setting) {
  Printer common(setting);
  print_layer(common, *layer, "layer");
  Candidates candidates{.kernels = layer->kernels(), .doubt = layer->pool ? doubt_with_a_pool : doubt_of_estimates};
  for (const Tiling& tiling : tilings_of(*layer, setting)) {
    Printer out = common;
    print_tiling(out, *layer, tiling, "layer", "wgmma_ring.cuh");
    out.include("wgmma_conv.cuh");
    candidates.variants.push_back(variant_of(out, layer, tiling, nullptr));
  }
  return candidates;
}

Candidates two_layers(const std::shared_ptr<const Layer>& layer, const Layer& next, const Setting& setting) {
  Candidates candidates{.kernels = layer->kernels() + 1, .doubt = doubt_of_estimates};
  for (const Chain& chain : chains_of(*layer, next, setting.gpu)) {
    Printer out(setting);
    print_layer(out, *layer, "layer");
    print_tiling(out, *layer, chain.tiling, "layer", "wgmma_ring.cuh");
    print_layer(out, chain.next, "next");
    print_tiling(out, chain.next, chain.next_tiling, "next", "wgmma_epilogue.cuh");
    out.include("wgmma_chain.cuh");
    candidates.variants.push_back(variant_of(out, layer, chain.tiling, std::make_shared<const Chain>(chain)));
  }
  return candidates;
}

}  // namespace

std::optional<Candidates> wgmma_conv(const kernel::Conv& conv, const Setting& setting) {
  const std::optional<Layer> layer = layer_of(conv, setting);
  if (!layer) return std::nullopt;
  const auto shared = std::make_shared<const Layer>(*layer);
  Candidates candidates = one_layer(shared, setting);
  candidates.weights = [shared] { return packed_weights(*shared); };
  return candidates;
}

std::vector<Candidates> wgmma_joints(std::span<const Kernel> kernels, const Setting& setting) {
  const auto layer_at = [&](std::size_t i) {
    const auto* conv = i < kernels.size() ? std::get_if<kernel::Conv>(&kernels[i].work) : nullptr;
    return conv != nullptr ? layer_of(*conv, setting) : std::nullopt;
  };
  const auto* nest = std::get_if<LoopNest>(&kernels.front().work);
  std::optional<Layer> found = layer_at(nest != nullptr ? 1 : 0);
  if (found && nest != nullptr) found = fed_by(*nest, *found, setting);
  if (!found || !kernels.front().checks_indices_of.empty()) return {};

  const auto layer = std::make_shared<const Layer>(*found);
  std::vector<Candidates> joints;
  if (nest != nullptr) joints.push_back(one_layer(layer, setting));
  const std::optional<Layer> next = layer_at(layer->kernels());
  if (next && can_chain(*layer, *next)) joints.push_back(two_layers(layer, *next, setting));
  if (nest != nullptr || kernels.size() == 1 || !kernels[1].checks_indices_of.empty()) return joints;

  if (auto both = next ? squeeze_and_excite(*layer, *next, setting) : std::nullopt) joints.push_back(std::move(*both));
  const auto* pool = std::get_if<LoopNest>(&kernels[1].work);
  if (auto pooled = pool != nullptr ? pooled_by(*pool, *layer, setting) : std::nullopt)
    joints.push_back(one_layer(std::make_shared<const Layer>(std::move(*pooled)), setting));
  return joints;
}

}  // namespace anybatch::cuda
