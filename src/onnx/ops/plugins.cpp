#include <algorithm>
#include <cmath>

#include "onnx/ops/common.hpp"

// Plugins that mean what some standard operators do. Those for NMS are with the other detection operators.
namespace anybatch::onnx {
namespace {

/// The name that an attribute's number stands for.
std::string named(const NodeContext& node, std::string_view attribute, int64_t fallback,
                  std::initializer_list<std::string_view> names) {
  const int64_t number = node.integer(attribute, fallback);
  if (number < 0 || number >= std::ssize(names)) throw unsupported("{}={} is not supported", attribute, number);
  return std::string(*std::next(names.begin(), number));
}

Value lower_grid_sampler(const NodeContext& node) {
  return node.as("GridSample", {node.operand(0), node.operand(1)},
                 {{"mode", named(node, "interpolation_mode", 0, {"linear", "nearest", "cubic"})},
                  {"padding_mode", named(node, "padding_mode", 0, {"zeros", "border", "reflection"})}});
}

Value lower_bicubic(const NodeContext& node) {
  const std::vector<double> factors = node.reals("scale_factor");
  require(!factors.empty(), "it needs a scale_factor");
  const Value scales = numbers(DType::f32, {1, 1, factors.front(), factors.back()}, {4});
  return node.as(
      "Resize", {node.input_of_rank(0, 4), {}, scales},
      {{"mode", "cubic"},
       {"coordinate_transformation_mode", named(node, "align_corners", 0, {"half_pixel", "align_corners"})}});
}

/// `inputs` are in the order of DeformConv's.
Value deformable_conv(const NodeContext& node, const Operands& inputs) {
  // Of four amounts, each of the two is written twice.
  const std::vector<int64_t> padding = node.integers("padding", {0});
  require(!padding.empty(), "the padding is empty");
  return node.as("DeformConv", inputs,
                 {{"strides", node.attribute("stride")},
                  {"dilations", node.attribute("dilation")},
                  {"pads", std::vector{padding.front(), padding.back(), padding.front(), padding.back()}},
                  {"group", node.attribute("groups")},
                  {"offset_group", node.attribute("deform_groups")}});
}

Value lower_deform_conv(const NodeContext& node) {
  return deformable_conv(node, {node.operand(0), node.operand(2), node.operand(1)});
}

Value lower_modulated_deform_conv(const NodeContext& node) {
  return deformable_conv(node, {node.operand(0), node.operand(3), node.operand(1), node.optional(4), node.operand(2)});
}

/// (values [n, pixels, heads, c], the levels' heights and widths, their starts, points [n, queries, heads, levels,
/// points, 2], their weights) to [n, queries, heads, c]. The levels lie end to end, so the starts say nothing more.
Value lower_deformable_attention(const NodeContext& node) {
  const Value& values = node.input_of_rank(0, 4);
  const Value& points = node.input_of_rank(3, 6);
  const Value weights = stretched(node.input_of_rank(4, 5), sizes(points, 0, 5));
  const Sizes extents = node.known_sizes(1);
  require(std::ssize(extents) == 2 * points.dim(3) && !extents.empty(), "each level needs a height and a width");
  Sizes areas;
  for (std::size_t i = 0; i < extents.size(); i += 2) areas.push_back(element_count(Sizes{extents[i], extents[i + 1]}));
  const Size maps = values.dim(0) * values.dim(2);
  const auto by_head = [&](const Value& x, const Sizes& rest) {
    return reshape(move_axis(x, 2, 1), joined({{maps}, rest}));
  };

  Value total;
  for (int level = 0; const Value& pixels : split(values, 1, areas)) {
    const Value image = by_head(pixels, {extents.at(2L * level), extents.at(2L * level + 1), values.dim(3)});
    const Value grid = by_head(pick(points, 3, level), {points.dim(1), points.dim(4), 2}) * 2 - 1;
    const Value sampled = channels_last(node.as("GridSample", {channels_first(image), grid}));
    const Value part = sum(sampled * by_head(pick(weights, 3, level), {points.dim(1), points.dim(4), 1}), {2});
    total = total ? total + part : part;
    ++level;
  }
  return move_axis(reshape(total, {values.dim(0), values.dim(2), points.dim(1), values.dim(3)}), 1, 2);
}

Value lower_joined_deformable_attention(const NodeContext& node) {
  const Value y = lower_deformable_attention(node);
  return reshape(y, {y.dim(0), y.dim(1), y.dim(2) * y.dim(3)});
}

std::string pixel_centres(const NodeContext& node, std::string_view attribute) {
  return named(node, attribute, 1, {"output_half_pixel", "half_pixel"});
}

Value lower_tensorrt_roi_align(const NodeContext& node) {
  return node.as("RoiAlign", {node.operand(0), node.operand(1), node.operand(2)},
                 {{"mode", named(node, "mode", 1, {"max", "avg"})},
                  {"coordinate_transformation_mode", pixel_centres(node, "coordinate_transformation_mode")}});
}

/// A region is its image's number, then its corners.
Value averaged_regions(const NodeContext& node, const Value& features, const Value& regions, double scale) {
  require(regions.rank() == 2 && regions.dim(1) == 5, "each region must be five numbers");
  return node.as("RoiAlign", {features, slice(regions, 1, 1, 4), cast(pick(regions, 1, 0), DType::i64)},
                 {{"spatial_scale", static_cast<float>(scale)},
                  {"coordinate_transformation_mode", pixel_centres(node, "aligned")}});
}

Value lower_mmcv_roi_align(const NodeContext& node) {
  node.choice("mode", {"avg"});  // Its maximum is of the interpolated points, which ONNX's is not.
  return averaged_regions(node, node.input(0), node.input(1), node.real("spatial_scale", 1));
}

/// Each region is pooled from the level that suits its size.
Value lower_multi_level_roi_align(const NodeContext& node) {
  if (node.integer("pool_mode", 1) != 1) throw unsupported("pool_mode={} is not supported", node.integer("pool_mode"));
  const std::vector<double> strides = node.reals("featmap_strides");
  const int levels = node.input_count() - 1;
  require(levels > 0 && std::ssize(strides) == levels, "it needs a stride for each level");
  const Size count = node.input_of_rank(0, 2).dim(0);
  node.need_all_values(
      {{node.input(1).dtype(),
        {count, node.input(1).dim(1), node.count("output_height", 1), node.count("output_width", 1)}}});

  const Value regions = cast(reshape(node.input(0), {count, 5}), DType::f32);
  Value low = slice(regions, 1, 1, 2);
  Value high = slice(regions, 1, 3, 2);
  const std::vector<double> areas = known_reals(reduce(ReduceOp::product, high - low, {1}));
  if (const double factor = node.real("roi_scale_factor", 0); factor > 0) {
    const Value centre = (low + high) / 2;
    const Value half = (high - low + 1) * (factor / 2) - 0.5;
    low = centre - half;
    high = centre + half;
  }
  const Value pooled_regions = concat({slice(regions, 1, 0, 1), low, max(low, high)}, 1);

  std::vector<Shape> members(levels);
  const auto finest = static_cast<double>(node.count("finest_scale", 56));
  for (int64_t i = 0; i < std::ssize(areas); ++i) {
    const double level = std::log2(std::sqrt(areas[i]) / finest + 1e-6);
    members[level > 0 ? static_cast<std::size_t>(std::min(level, levels - 1.0)) : 0].push_back(i);
  }
  std::vector<Value> parts;
  Shape places(areas.size());
  for (int64_t level = 0, next = 0; level < levels; ++level) {
    const Value own = gather(pooled_regions, integers(members[level]), 0);
    parts.push_back(averaged_regions(node, node.input(static_cast<int>(1 + level)), own, 1 / strides[level]));
    for (const int64_t member : members[level]) places[member] = next++;
  }
  return gather(concat(parts, 0), integers(places), 0);
}

/// Along the last axis of the indices, whose other axes are the data's first.
Value lower_gather_top_k(const NodeContext& node) {
  const Value& indices = node.input(1);
  return node.as("GatherND", {node.operand(0), unsqueeze(cast(indices, DType::i64), indices.rank())},
                 {{"batch_dims", int64_t{indices.rank() - 1}}});
}

Value lower_tensorrt_instance_norm(const NodeContext& node) {
  const auto weights = [&](std::string_view name) {
    if (std::holds_alternative<TensorProto>(node.attribute(name))) return constant(node.tensor(name));
    return numbers(DType::f32, node.reals(name), {std::ssize(node.reals(name))});
  };
  const Value y = node.as("InstanceNormalization", {node.operand(0), weights("scales"), weights("bias")});
  return node.flag("relu") ? where(is_negative(y), y * node.real("alpha", 0), y) : y;
}

Value lower_tensorrt_group_norm(const NodeContext& node) {
  const auto flat = [&](int i) { return reshape(node.input(i), {node.input(i).size()}); };
  return node.as("GroupNormalization", {node.operand(0), flat(1), flat(2)},
                 {{"epsilon", node.attribute("eps")}, {"num_groups", node.count("num_groups", 1)}});
}

}  // namespace

Operators plugin_operators() {
  using N = const NodeContext&;
  constexpr Trait plugin = Trait::any_domain;
  constexpr Trait in_f32 = plugin | Trait::in_f32;
  constexpr Trait on_host = plugin | Trait::on_host;
  return {
      {"GatherTopk", lower_gather_top_k, "", plugin},
      {"grid_sampler", lower_grid_sampler, "align_corners interpolation_mode padding_mode", plugin},
      {"GroupNormalizationPlugin", lower_tensorrt_group_norm, "eps num_groups plugin_namespace plugin_version", plugin},
      {"InstanceNormalization_TRT", lower_tensorrt_instance_norm,
       "alpha bias epsilon plugin_namespace plugin_version relu scales", in_f32},
      {"MMCVDeformConv2d", lower_deform_conv, "bias deform_groups dilation groups im2col_step padding stride",
       plugin | Trait::multiplies},
      {"MMCVModulatedDeformConv2d", lower_modulated_deform_conv, "deform_groups dilation groups padding stride",
       plugin | Trait::multiplies},
      {"MMCVMultiLevelRoiAlign", lower_multi_level_roi_align,
       "aligned featmap_strides finest_scale output_height output_width pool_mode roi_scale_factor sampling_ratio",
       on_host},
      {"MMCVMultiScaleDeformableAttention", lower_joined_deformable_attention, "im2col_step", in_f32, {1}},
      {"MMCVRoiAlign", lower_mmcv_roi_align, "aligned mode output_height output_width sampling_ratio spatial_scale",
       on_host | Trait::pools_regions},
      {"MultiscaleDeformableAttnPlugin_TRT",
       lower_deformable_attention,
       "plugin_namespace plugin_version",
       in_f32,
       {1}},
      {"ROIAlign_TRT", lower_tensorrt_roi_align,
       "coordinate_transformation_mode mode output_height output_width plugin_namespace plugin_version sampling_ratio "
       "spatial_scale",
       on_host | Trait::pools_regions},
      {"TRTBicubicInterpolate", lower_bicubic, "align_corners scale_factor", plugin},
      {"TRTInstanceNormalization",
       +[](N n) {
         return n.as("InstanceNormalization", {n.operand(0), n.operand(1), n.operand(2)});
       },
       "epsilon", plugin},
  };
}

}  // namespace anybatch::onnx
