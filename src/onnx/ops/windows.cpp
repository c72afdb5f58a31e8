#include "onnx/ops/windows.hpp"

#include <algorithm>

namespace anybatch::onnx {
namespace {

Sizes checked_list(Sizes values, std::string_view name, std::size_t count, int64_t least) {
  const auto in_range = [&](int64_t value) { return value >= least && value <= INT32_MAX; };
  if (values.size() != count || !std::ranges::all_of(values, in_range)) {
    throw invalid("{} is {}, but must be {} numbers from {} up", name, to_string(values), count, least);
  }
  return values;
}

Sizes list_of(const NodeContext& node, std::string_view name, std::size_t count, int64_t least) {
  const Sizes given = node.integers(name);
  return given.empty() ? Sizes(count, least) : checked_list(given, name, count, least);
}

/// A convolution over more than two axes, as one over fewer.
Value convolve_by_planes(const Value& image, const Value& weights, Geometry geometry, int64_t groups) {
  const Window depth = geometry.windows.front();
  const Geometry along_depth{{depth, {}}, {geometry.before.front(), 0}, {geometry.after.front(), 0}};
  const Value padded = pad_axis(image, 1, geometry.before.front(), geometry.after.front());
  require(padded.dim(1) >= extent(depth), "the kernel is larger than the padded input");
  const Size planes = (padded.dim(1) - extent(depth)) / depth.stride + 1;
  geometry.windows.erase(geometry.windows.begin());
  geometry.before.erase(geometry.before.begin());
  geometry.after.erase(geometry.after.begin());
  const int last = image.rank() - 1;
  const Sizes plane = sizes(image, 2, last);

  // A filter that moves only along the depth sees each plane as one line.
  const auto is_point = [](const Window& window) { return window.size == 1 && window.stride == 1; };
  if (!geometry.pads() && std::ranges::all_of(geometry.windows, is_point)) {
    const Value lines = reshape(image, {image.dim(0), image.dim(1), element_count(plane), image.dim(last)});
    const Value filters = reshape(weights, {weights.dim(0), depth.size, 1, weights.dim(last)});
    return reshape(convolve(lines, filters, along_depth, groups),
                   joined({{image.dim(0), planes}, plane, {weights.dim(0)}}));
  }

  const Sizes pixels = joined({{image.dim(0) * planes}, plane});
  Value total;
  if (groups == 1) {  // The planes under the filter are more channels.
    const Sizes channels{depth.size * image.dim(last)};
    const Value stacked = move_axis(sliding_windows(padded, 1, {depth}), last + 1, last);
    const Value filters = move_axis(weights, 1, last - 1);
    total = convolve(reshape(stacked, joined({pixels, channels})),
                     reshape(filters, joined({sizes(filters, 0, last - 1), channels})), geometry, groups);
  } else {  // A sum over the taps, which keeps a depthwise convolution depthwise.
    for (int64_t tap = 0; tap < depth.size; ++tap) {
      const Value taken = slice(padded, 1, tap * depth.dilation, planes, depth.stride);
      const Value part =
          convolve(reshape(taken, joined({pixels, {image.dim(last)}})), pick(weights, 1, tap), geometry, groups);
      total = total ? total + part : part;
    }
  }
  return reshape(total, joined({{image.dim(0), planes}, sizes(total, 1, total.rank())}));
}

}  // namespace

Sizes Geometry::kernel() const {
  Sizes kernel;
  for (const Window& window : windows) kernel.push_back(window.size);
  return kernel;
}

bool Geometry::pads() const { return !identical(before, Sizes(before.size(), 0)) || !identical(after, before); }

Value Geometry::padded(const Value& x, int first_axis, const Value& fill) const {
  if (!pads()) return x;
  const Sizes leading(first_axis, 0);
  const Sizes trailing(x.rank() - first_axis - rank(), 0);
  return pad_with(x, joined({leading, before, trailing}), joined({leading, after, trailing}), fill);
}

Geometry explicit_geometry(const NodeContext& node, const Sizes& kernel) {
  const std::size_t rank = kernel.size();
  require(rank > 0, "the input has no spatial axes");
  checked_list(kernel, "the kernel's shape", rank, 1);
  const Sizes strides = list_of(node, "strides", rank, 1);
  const Sizes dilations = list_of(node, "dilations", rank, 1);
  const Sizes pads = list_of(node, "pads", 2 * rank, 0);
  Geometry geometry;
  for (std::size_t i = 0; i < rank; ++i) {
    geometry.windows.push_back({kernel[i], strides[i], dilations[i]});
    geometry.before.push_back(pads[i]);
    geometry.after.push_back(pads[rank + i]);
  }
  return geometry;
}

Geometry geometry_of(const NodeContext& node, const Sizes& image, const Sizes& kernel) {
  if (image.size() != kernel.size()) {
    throw invalid("the kernel {} does not suit an image of {}", to_string(kernel), to_string(image));
  }
  Geometry geometry = explicit_geometry(node, kernel);
  const std::string_view mode = node.choice("auto_pad", {"NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"});
  if (mode == "NOTSET" || mode.empty()) return geometry;
  for (int i = 0; i < geometry.rank(); ++i) {
    const Window& window = geometry.windows[i];
    const Size covered = (ceil_div(image[i], window.stride) - 1) * window.stride + extent(window);
    const Size total = mode == "VALID" ? Size() : std::max<Size>(covered - image[i], 0);
    geometry.before[i] = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
    geometry.after[i] = total - geometry.before[i];
  }
  return geometry;
}

Sizes kernel_of(const NodeContext& node, const Value& weights) {
  Sizes kernel = sizes(weights, 2, weights.rank());
  require(node.integers("kernel_shape", kernel) == kernel, "kernel_shape is not the shape of the weights");
  return kernel;
}

Value convolve(const Value& image, const Value& weights, const Geometry& geometry, int64_t groups) {
  if (image.dim(-1) != weights.dim(-1) * groups || weights.dim(0) % groups != 0) {
    throw invalid("the input has {} channels, but the weights take {} to {} in {} group(s)", image.dim(-1),
                  weights.dim(-1) * groups, weights.dim(0), groups);
  }
  if (geometry.rank() > 2) return convolve_by_planes(image, weights, geometry, groups);
  op::Conv plane{.groups = groups};
  for (int i = 0; i < geometry.rank(); ++i) {
    const int axis = i + 2 - geometry.rank();
    plane.stride.at(axis) = geometry.windows[i].stride;
    plane.dilation.at(axis) = geometry.windows[i].dilation;
    plane.pad_before.at(axis) = geometry.before[i];
    plane.pad_after.at(axis) = geometry.after[i];
  }
  if (geometry.rank() == 2) return conv(image, weights, plane);
  return pick(conv(unsqueeze(image, 1), unsqueeze(weights, 1), plane), 1, 0);
}

}  // namespace anybatch::onnx
