#include <algorithm>
#include <cmath>

#include "base/system/mapped_file.hpp"
#include "builder/size_arithmetic.hpp"
#include "onnx/limits.hpp"
#include "onnx/ops/stored_weights.hpp"

namespace anybatch::onnx {
namespace {

/// A model's list of sizes or amounts, small enough to add and multiply by a rank.
Sizes bounded(Sizes amounts) {
  if (std::ssize(amounts) > 2 * int64_t{max_rank}) throw unsupported("a shape passes the limit of {} axes", max_rank);
  for (const Size amount : amounts) {
    if (amount < -max_elements || amount > max_elements) throw invalid("a size of {} passes the limit of 2^40", amount);
  }
  return amounts;
}

/// Weights that are in memory only while something reads them.
Value mapped_constant(const TensorProto& tensor, std::string name) {
  const auto make = [tensor] {
    const Tensor loaded = tensor.load();
    const auto release = [data = tensor.data] { MappedFile::release(std::as_bytes(std::span(data.view))); };
    release();  // For one that is not aligned, and so was copied.
    return Tensor(loaded, {nullptr, [loaded, release](const void*) { release(); }});
  };
  return lazy_constant({dtype_from_code(tensor.type_code), tensor.shape}, {std::move(name), make});
}

Value tensor_constant(const NodeContext& node) {
  const AttributeValue value = node.attribute("value");
  const auto* tensor = std::get_if<TensorProto>(&value);
  if (tensor == nullptr || !node.wants_output(0)) return constant(node.tensor("value"));
  const std::string name = fmt::format("slot {}", node.node().outputs[0]);
  const NarrowType* narrow = narrow_type(tensor->type_code);
  if (narrow == nullptr) return node.flag("is_mapped") ? mapped_constant(*tensor, name) : constant(tensor->load());
  const std::span bytes = std::as_bytes(std::span(tensor->data.view));
  return narrow_constant(*narrow, Tensor({DType::u8, {std::ssize(bytes)}, bytes}, tensor->data.owner), tensor->shape,
                         name);
}

Value lower_constant(const NodeContext& node) {
  if (node.has("value_float")) return scalar(DType::f32, node.real("value_float"));
  if (node.has("value_int")) return reshape(integers({node.integer("value_int")}), {});
  if (node.has("value_ints")) return integers(node.integers("value_ints"));
  if (!node.has("value_floats")) return tensor_constant(node);
  const std::vector<double> values = node.reals("value_floats");
  return numbers(DType::f32, values, {std::ssize(values)});
}

Value lower_constant_of_shape(const NodeContext& node) {
  const Value fill = node.has("value") ? reshape(constant(node.tensor("value")), {}) : scalar(DType::f32, 0);
  return broadcast_to(fill, bounded(node.known_sizes(0)));
}

Size length_of_range(const NodeContext& node) {
  const auto whole = [&](int i) { return sizes_in(node.scalar_input(i)); };
  if (whole(0) && whole(1) && whole(2) && (node.known_size(0).is_free() || node.known_size(1).is_free())) {
    const Sizes ends = bounded({node.known_size(0), node.known_size(1)});
    const int64_t step = node.known_integer(2);
    require(step != 0, "the range has no end");
    return ceil_div(std::max<Size>(step < 0 ? ends[0] - ends[1] : ends[1] - ends[0], 0), abs(bounded({step})[0]));
  }
  const double count = std::ceil((node.known_real(1) - node.known_real(0)) / node.known_real(2));
  require(node.known_real(2) != 0 && count <= static_cast<double>(max_elements), "the range has no end");
  return static_cast<int64_t>(std::max(count, 0.0));
}

Value lower_range(const NodeContext& node) {
  const DType dtype = node.input(0).dtype();
  const Value start = widened(node.scalar_input(0));
  const Value delta = widened(node.scalar_input(2));
  return cast(start + cast(iota(length_of_range(node)), start.dtype()) * delta, dtype);
}

/// How far each element of a matrix lies to the right of the main diagonal.
Value diagonal_offsets(const Value& x) { return along(iota(x.dim(-1)), 1, 2) - along(iota(x.dim(-2)), 0, 2); }

Value lower_eye_like(const NodeContext& node) {
  const Value& x = node.input_of_rank(0, 2);
  const DType dtype = node.has("dtype") ? dtype_from_code(node.integer("dtype")) : x.dtype();
  return cast(equal(diagonal_offsets(x), integers({node.integer("k", 0)})), dtype);
}

Value lower_trilu(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value k = node.has_input(1) ? node.scalar_input(1) : scalar(DType::i64, 0);
  const Value offsets = diagonal_offsets(x);
  return where(node.flag("upper", true) ? less_equal(k, offsets) : less_equal(offsets, k), x, like(x, 0));
}

Value lower_shape(const NodeContext& node) {
  const Value& x = node.input(0);
  const auto bound = [&](int64_t axis) {
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + x.rank() : axis, 0, x.rank()));
  };
  return integers(sizes(x, bound(node.integer("start", 0)), bound(node.integer("end", x.rank()))));
}

Value lower_reshape(const NodeContext& node) {
  const Value& x = node.input(0);
  const Sizes asked = bounded(node.known_sizes(1));
  const auto misfit = [&] { return invalid("cannot reshape {} to {}", to_string(x.shape()), to_string(asked)); };
  Sizes shape = asked;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] < -1) throw misfit();
    if (shape[axis] == 0 && !node.flag("allowzero")) shape[axis] = x.dim(axis);
  }
  if (std::ranges::count(shape, -1) > 1) throw misfit();
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    // For an empty tensor, as when a detector finds nothing, the nonzero sizes determine the -1, as in ONNX Runtime.
    const auto count_of = [empty = element_count(shape) == 0](Sizes sizes) {
      if (empty) std::erase(sizes, Size());
      return element_count(sizes);
    };
    *free = count_of(x.shape()) / count_of(shape);
  }
  if (element_count(shape) != x.size()) throw misfit();
  return reshape(x, shape);
}

Value lower_flatten(const NodeContext& node) {
  const Value& x = node.input(0);
  const int axis = node.integer("axis", 1) == x.rank() ? x.rank() : node.axis(x.rank(), 1);
  return reshape(x, {size_between(x, 0, axis), size_between(x, axis, x.rank())});
}

Value lower_squeeze(const NodeContext& node) {
  const Value& x = node.input(0);
  const Axes axes = checked_axes(node.integers_or_input("axes", 1), x.rank());
  Sizes shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool dropped = axes.empty() ? x.dim(axis) == 1 : std::ranges::count(axes, axis) > 0;
    if (dropped && x.dim(axis) != 1) throw invalid("axis {} of {} does not have size 1", axis, to_string(x.shape()));
    if (!dropped) shape.push_back(x.dim(axis));
  }
  return reshape(x, shape);
}

Value lower_unsqueeze(const NodeContext& node) {
  Sizes shape = node.input(0).shape();
  const Sizes given = bounded(node.integers_or_input("axes", 1));
  Axes axes = checked_axes(given, static_cast<int>(shape.size() + given.size()));
  std::ranges::sort(axes);
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return reshape(node.input(0), shape);
}

Value lower_transpose(const NodeContext& node) {
  const Value& x = node.input(0);
  Axes order = axis_range(0, x.rank());
  std::ranges::reverse(order);
  if (node.has("perm")) order = checked_axes(node.integers("perm"), x.rank());
  if (std::ssize(order) != x.rank()) throw invalid("perm does not list all the axes of {}", to_string(x.shape()));
  return permute(x, order);
}

Value lower_expand(const NodeContext& node) {
  return broadcast_to(node.input(0), broadcast_shape(node.input(0).shape(), bounded(node.known_sizes(1))));
}

Value lower_tile(const NodeContext& node) {
  Value x = node.input(0);
  const Sizes repeats = bounded(node.known_sizes(1));
  require(std::ssize(repeats) == x.rank(), "it needs one repeat count for each axis");
  for (int axis = 0; axis < x.rank(); ++axis) {
    Sizes shape = x.shape();
    const Value copies = repeat(unsqueeze(x, axis), axis, repeats[axis]);
    shape[axis] *= repeats[axis];
    x = reshape(copies, shape);
  }
  return x;
}

Value lower_concat(const NodeContext& node) {
  std::vector<Value> parts = node.inputs();
  // Exporters join empty tensors whose other sizes are arbitrary.
  const auto is_empty = [](const Value& part) { return part.size() == 0; };
  if (!std::ranges::all_of(parts, is_empty)) std::erase_if(parts, is_empty);
  return concat(parts, node.axis(parts.front().rank()));
}

Operands lower_split(const NodeContext& node) {
  const Value& x = node.input(0);
  const int axis = node.axis(x.rank(), 0);
  Sizes lengths = node.integers_or_input("split", 1);
  if (lengths.empty()) {
    const int parts = node.output_count();
    require(parts > 0 && node.integer("num_outputs", parts) == parts, "num_outputs is not the number of outputs");
    require(node.opset() >= 18 || x.dim(axis) % parts == 0, "the axis does not divide into equal parts");
    const Size length = ceil_div(x.dim(axis), parts);
    for (int i = 0; i < parts; ++i) lengths.push_back(std::clamp<Size>(x.dim(axis) - i * length, 0, length));
  }
  const auto parts = split(x, axis, lengths);
  return {parts.begin(), parts.end()};
}

Value lower_slice(const NodeContext& node) {
  Value x = node.input(0);
  const Sizes starts = node.integers_or_input("starts", 1);
  const Sizes ends = node.integers_or_input("ends", 2);
  const std::vector<int64_t> steps = node.has_input(4) ? node.known_integers(4) : Shape(starts.size(), 1);
  Axes axes = checked_axes(node.integers_or_input("axes", 3), x.rank());
  if (axes.empty()) axes = axis_range(0, static_cast<int>(starts.size()));
  require(ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
          "starts, ends, axes and steps differ in length");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    require(steps[i] != 0, "a step is 0");
    const Size size = x.dim(axes[i]);
    if (size == 0) continue;
    const Size step = std::clamp<Size>(steps[i], -size, size);
    const int64_t back = step < 0 ? 1 : 0;
    // Exporters write the lowest integer for "before the start", and no formula could hold its sum with a size.
    const auto from_start = [&](Size at) { return at < -max_elements ? Size(-1) : at < 0 ? at + size : at; };
    const Size first = std::clamp<Size>(from_start(starts[i]), 0, size - back);
    // Models made for ONNX Runtime rely on the largest integer meaning "to the end" backwards too.
    const bool to_the_end = step < 0 && (ends[i] == INT32_MAX || ends[i] == INT64_MAX);
    const Size end = to_the_end ? Size(-1) : std::clamp<Size>(from_start(ends[i]), -back, size - back);
    const Size count = ceil_div(std::max<Size>(step < 0 ? first - end : end - first, 0), abs(step));
    x = slice(x, axes[i], count > 0 ? first : Size(), count, step);
  }
  return x;
}

/// Reflect, edge and wrap padding, which repeat elements of x.
Value pad_from_within(const Value& x, int axis, Size before, Size after, std::string_view mode) {
  const Size size = x.dim(axis);
  require(size > 0, "an empty axis has nothing to repeat");
  const Value at = iota(before + size + after) - before;
  if (mode == "edge" || size == 1) return gather(x, min(max(at, 0), size_as(DType::i64, size - 1)), axis);
  if (mode == "wrap") return gather(x, modulo(at, integers({size})), axis);
  const Value period = integers({2 * (size - 1)});
  return gather(x, min(modulo(at, period), modulo(-at, period)), axis);
}

Value lower_pad(const NodeContext& node) {
  Value x = node.input(0);
  const Sizes pads = bounded(node.integers_or_input("pads", 1));
  const Axes axes = node.has_input(3) ? checked_axes(node.known_integers(3), x.rank()) : axis_range(0, x.rank());
  require(pads.size() == 2 * axes.size(), "pads must hold two amounts for each axis");
  Sizes before(x.rank(), 0);
  Sizes after(x.rank(), 0);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  const std::string_view mode = node.choice("mode", {"constant", "reflect", "edge", "wrap"});
  if (mode == "constant") {
    const bool given = node.has_input(2) && node.input(2).size() > 0;
    return pad_with(x, before, after, given ? node.scalar_input(2) : like(x, node.real("value", 0)));
  }
  for (const int axis : axes) {
    x = pad_axis(x, axis, std::min<Size>(before[axis], 0), std::min<Size>(after[axis], 0));
    if (before[axis] <= 0 && after[axis] <= 0) continue;
    x = pad_from_within(x, axis, std::max<Size>(before[axis], 0), std::max<Size>(after[axis], 0), mode);
  }
  return x;
}

Value lower_center_crop_pad(const NodeContext& node) {
  Value x = node.input(0);
  const Sizes shape = bounded(node.known_sizes(1));
  const Axes axes = node.has("axes") ? checked_axes(node.integers("axes"), x.rank()) : axis_range(0, x.rank());
  require(shape.size() == axes.size(), "it needs one size for each axis");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Size growth = shape[i] - x.dim(axes[i]);
    x = pad_axis(x, axes[i], growth / 2, growth - growth / 2);
  }
  return x;
}

Value lower_depth_to_space(const NodeContext& node) {
  const Value& x = node.input_of_rank(0, 4);
  const int64_t b = node.count("blocksize");
  const int64_t c = x.dim(1) / (b * b);
  const Value blocks = node.choice("mode", {"DCR", "CRD"}) == "DCR"
                           ? permute(reshape(x, {x.dim(0), b, b, c, x.dim(2), x.dim(3)}), {0, 3, 4, 1, 5, 2})
                           : permute(reshape(x, {x.dim(0), c, b, b, x.dim(2), x.dim(3)}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {x.dim(0), c, x.dim(2) * b, x.dim(3) * b});
}

Value lower_space_to_depth(const NodeContext& node) {
  const Value& x = node.input_of_rank(0, 4);
  const int64_t b = node.count("blocksize");
  const Value blocks = reshape(x, {x.dim(0), x.dim(1), x.dim(2) / b, b, x.dim(3) / b, b});
  const Axes order = node.choice("mode", {"DCR", "CRD"}) == "DCR" ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4};
  return reshape(permute(blocks, order), {x.dim(0), x.dim(1) * b * b, x.dim(2) / b, x.dim(3) / b});
}

}  // namespace

Operators shape_operators() {
  constexpr Trait none = Trait::none;
  return {
      {"CenterCropPad", lower_center_crop_pad, "axes", none, {1}},
      {"Concat", lower_concat, "axis"},
      {"Constant", lower_constant, "value value_float value_floats value_int value_ints"},
      {"ConstantOfShape", lower_constant_of_shape, "value", none, {0}},
      {"DepthToSpace", lower_depth_to_space, "blocksize mode"},
      {"Expand", lower_expand, "", none, {1}},
      {"EyeLike", lower_eye_like, "dtype k"},
      {"Flatten", lower_flatten, "axis"},
      {"Identity", +[](const NodeContext& node) { return Operands{node.operand(0)}; }},
      {"Pad", lower_pad, "mode pads value", none, {1, 3}},
      {"Range", lower_range, "stash_type", none, {0, 1, 2}},
      {"Reshape", lower_reshape, "allowzero", none, {1}},
      {"Shape", lower_shape, "start end"},
      {"Size", +[](const NodeContext& node) { return reshape(integers({node.input(0).size()}), {}); }},
      {"Slice", lower_slice, "starts ends axes", none, {1, 2, 3, 4}},
      {"SpaceToDepth", lower_space_to_depth, "blocksize mode"},
      {"Split", lower_split, "axis split num_outputs", none, {1}},
      {"Squeeze", lower_squeeze, "axes", none, {1}},
      {"Tile", lower_tile, "", none, {1}},
      {"Transpose", lower_transpose, "perm"},
      {"Trilu", lower_trilu, "upper"},
      {"Unsqueeze", lower_unsqueeze, "axes", none, {1}},
  };
}

}  // namespace anybatch::onnx
