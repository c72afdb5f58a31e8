#pragma once

#include "onnx/ops/common.hpp"

namespace anybatch::onnx {

/// How a window moves over the spatial axes, of which there may be any number.
struct Geometry {
  std::vector<Window> windows;
  Sizes before;
  Sizes after;

  int rank() const { return static_cast<int>(windows.size()); }
  Sizes kernel() const;
  bool pads() const;
  /// x with its spatial axes, which begin at `first_axis`, padded with `fill`.
  Value padded(const Value& x, int first_axis, const Value& fill) const;
};

/// The length of input that one position of the window covers.
constexpr int64_t extent(const Window& window) { return (window.size - 1) * window.dilation + 1; }

/// From the attributes strides, dilations and pads.
Geometry explicit_geometry(const NodeContext& node, const Sizes& kernel);
/// From those and auto_pad, for an input of the spatial sizes `image`.
Geometry geometry_of(const NodeContext& node, const Sizes& image, const Sizes& kernel);
/// The spatial sizes of ONNX weights [k, c, ...], which the attribute kernel_shape may repeat.
Sizes kernel_of(const NodeContext& node, const Value& weights);

/// (image [n, ..., c], weights [k, ..., c / groups]) to [n, ..., k].
Value convolve(const Value& image, const Value& weights, const Geometry& geometry, int64_t groups);

/// Multiply-adds of a convolution whose weights are the given input.
template <int weights>
double convolution_work(const NodeContext& node) {
  const Value& x = node.input(0);
  return static_cast<double>(x.dim(0) * size_between(x, 2, x.rank())) * static_cast<double>(node.input(weights).size());
}

/// Multiply-adds of a product of input 0 and the given input.
template <int right>
double product_work(const NodeContext& node) {
  const Value& a = node.input(0);
  const Value& b = node.input(right);
  const int64_t columns = b.rank() < 2 ? Size(1) : b.dim(node.flag("transB") ? -2 : -1);
  return static_cast<double>(a.size()) * static_cast<double>(columns);
}

}  // namespace anybatch::onnx
