#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "builder/size_arithmetic.hpp"
#include "onnx/ops/stored_weights.hpp"

namespace anybatch::onnx {
namespace {

Value lower_gather(const NodeContext& node) {
  const Value& x = node.input(0);
  const int axis = node.axis(x.rank(), 0);
  const Value indices = wrap_indices(node.input(1), x.dim(axis));
  const std::optional<Sizes> only = indices.size() == 1 ? sizes_in(indices) : std::nullopt;
  if (!only || stored_codes(x) != nullptr) return gather_from_table(node, indices, axis);
  return reshape(slice(x, axis, only->front(), 1),
                 joined({sizes(x, 0, axis), indices.shape(), sizes(x, axis + 1, x.rank())}));
}

/// Whether each run of `length` indices is known to hold one number.
bool repeats_in_runs(const Value& indices, Size length, int axis) {
  if (const auto* view = indices.as<op::View>()) {
    return std::ranges::all_of(axis_range(axis + 1, indices.rank()),
                               [&](int i) { return view->strides[i] == 0 || view->shape[i] == 1; });
  }
  if (indices.constant() == nullptr) return false;
  const std::size_t width = size_of(indices.dtype());
  for (auto rest = indices.constant()->bytes(); !rest.empty(); rest = rest.subspan(length * width)) {
    if (std::memcmp(rest.data(), rest.data() + width, (length - 1) * width) != 0) return false;
  }
  return true;
}

/// The indices of GatherElements or ScatterElements as row numbers of x, with its first `depth` axes flattened. PyTorch
/// selects whole rows by broadcasting each index along them; that is detected, and such rows move whole.
struct Places {
  Places(const NodeContext& node, const Value& x) : depth(x.rank()) {
    Value indices = node.input_of_rank(1, x.rank());
    const int axis = node.axis(x.rank(), 0);
    const Sizes row = sizes(x, axis + 1, x.rank());
    if (indices.size() > 0 && identical(row, sizes(indices, axis + 1, x.rank())) &&
        repeats_in_runs(indices, element_count(row), axis)) {
      depth = axis + 1;
      indices = pick(reshape(indices, joined({sizes(indices, 0, depth), {element_count(row)}})), depth, 0);
    }
    rows = flat_positions(sizes(x, 0, depth), wrap_indices(indices, x.dim(axis)), axis);
  }

  int depth;
  Value rows;
};

Value gather_rows(const Value& x, int depth, const Value& rows) {
  return gather(reshape(x, joined({{size_between(x, 0, depth)}, sizes(x, depth, x.rank())})), rows, 0);
}

Value lower_gather_elements(const NodeContext& node) {
  const Places places(node, node.input(0));
  return gather_rows(node.input(0), places.depth, places.rows);
}

/// For `tuples` [..., k] that index x's axes from `batch_dims` on: the rows of x that they mean, once its first
/// batch_dims + k axes are flattened into one.
Value rows_of_tuples(const Value& x, const Value& tuples, int batch_dims) {
  const int last = tuples.rank() - 1;
  require(batch_dims <= last && tuples.dim(last) <= x.rank() - batch_dims, "the indices do not fit the data's rank");
  const Sizes batch = sizes(x, 0, batch_dims);
  require(batch == sizes(tuples, 0, batch_dims), "the data and the indices differ along the batch axes");
  Value rows = reshape(iota(element_count(batch)), joined({batch, Sizes(last - batch_dims, 1)}));
  for (int i = 0; i < tuples.dim(last); ++i) {
    const Size size = x.dim(batch_dims + i);
    rows = rows * size + wrap_indices(pick(tuples, last, i), size);
  }
  return broadcast_to(rows, sizes(tuples, 0, last));
}

Value lower_gather_nd(const NodeContext& node) {
  const Value& x = node.input(0);
  const int batch_dims = checked_axis(node.integer("batch_dims", 0), x.rank());
  const Value rows = rows_of_tuples(x, node.input(1), batch_dims);
  return gather_rows(x, batch_dims + static_cast<int>(node.input(1).dim(-1)), rows);
}

/// `data` is [rows, n] and `updates` [m, n].
Value scatter_rows(std::string_view reduction, const Value& data, const Value& rows, const Value& updates) {
  if (reduction == "none") return apply(op::Scatter{}, {data, rows, updates});
  if (data.dtype() == DType::boolean) {
    return cast(scatter_rows(reduction, cast(data, DType::i32), rows, cast(updates, DType::i32)), DType::boolean);
  }
  if (reduction == "mean") {
    const DType wide = is_float(data.dtype()) ? DType::f64 : DType::i64;
    const Value total = scatter_rows("add", cast(data, wide), rows, cast(updates, wide));
    const Value count = scatter_rows("add", full(wide, {data.dim(0), 1}, 1), rows, full(wide, {rows.size(), 1}, 1));
    return cast((is_float(wide) ? total : total - modulo(total, count)) / count, data.dtype());
  }
  using enum ReduceOp;
  const ReduceOp function = reduction == "mul" ? product : reduction == "min" ? min : reduction == "max" ? max : sum;
  return apply(op::Scatter{false, function}, {data, rows, updates});
}

/// Writes `updates` to `rows` of x, whose first `depth` axes are taken as one.
Value scatter(const NodeContext& node, const Value& x, int depth, const Value& rows, const Value& updates) {
  const std::string_view reduction = node.choice("reduction", {"none", "add", "mul", "min", "max", "mean"});
  const Sizes expected = joined({rows.shape(), sizes(x, depth, x.rank())});
  if (updates.shape() != expected) {
    throw invalid("the updates have shape {}, but must have {}", to_string(updates.shape()), to_string(expected));
  }
  if (updates.size() == 0) return x;
  const Size width = size_between(x, depth, x.rank());
  return reshape(scatter_rows(reduction, reshape(x, {size_between(x, 0, depth), width}), reshape(rows, {rows.size()}),
                              reshape(updates, {rows.size(), width})),
                 x.shape());
}

Value lower_scatter_elements(const NodeContext& node) {
  const Places places(node, node.input(0));
  return scatter(node, node.input(0), places.depth, places.rows, node.input(2));
}

Value lower_scatter_nd(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value rows = rows_of_tuples(x, node.input(1), 0);
  return scatter(node, x, static_cast<int>(node.input(1).dim(-1)), rows, node.input(2));
}

Value lower_tensor_scatter(const NodeContext& node) {
  const Value& cache = node.input(0);
  const Value& update = node.input_of_rank(1, cache.rank());
  const int axis = node.axis(cache.rank(), -2);
  Value at = along(iota(update.dim(axis)), axis, axis + 1);
  if (node.has_input(2)) at = at + along(node.input(2), 0, axis + 1);
  if (node.choice("mode", {"linear", "circular"}) == "circular") at = modulo(at, integers({cache.dim(axis)}));
  at = stretched(wrap_indices(at, cache.dim(axis)), sizes(update, 0, axis + 1));
  return scatter(node, cache, axis + 1, flat_positions(sizes(cache, 0, axis + 1), at, axis), update);
}

Value lower_one_hot(const NodeContext& node) {
  const Size depth = node.known_size(1);
  const int rank = node.input(0).rank() + 1;
  const int axis = node.axis(rank, -1);
  const Value values = reshape(node.input(2), {2});
  Value indices = unsqueeze(cast(node.input(0), DType::i64), axis);
  if (node.opset() >= 11) indices = where(is_negative(indices), indices + depth, indices);
  return where(equal(indices, along(iota(depth), axis, rank)), pick(values, 0, 1), pick(values, 0, 0));
}

Value lower_reverse_sequence(const NodeContext& node) {
  const Value& x = node.input(0);
  const Axes axes = checked_axes({node.integer("time_axis", 0), node.integer("batch_axis", 1)}, 2);
  const Value lengths = along(wrap_indices(node.input(1), x.dim(axes[0]) + 1), axes[1], 2);
  const Value time = along(iota(x.dim(axes[0])), axes[0], 2);
  const Value from = stretched(where(less(time, lengths), lengths - 1 - time, time), sizes(x, 0, 2));
  return gather_rows(x, 2, flat_positions(from.shape(), from, axes[0]));
}

Operands lower_top_k(const NodeContext& node) {
  const Value& x = node.input(0);
  const int axis = node.axis(x.rank(), -1);
  const int last = x.rank() - 1;
  const Size k = node.opset() >= 10 ? node.known_size(1) : Size(node.integer("k"));
  if (k < 0 || k > x.dim(axis)) throw invalid("k is {}, but the axis has {} elements", k, x.dim(axis));
  const Value moved = move_axis(x, axis, last);
  const Value rows = reshape(moved, {size_between(moved, 0, last), x.dim(axis)});
  const Value best = apply(op::TopK{k, node.flag("largest", true)}, {rows});
  const Value indices = move_axis(reshape(best, joined({sizes(moved, 0, last), {k}})), last, axis);
  return {take_along(x, indices, axis), indices};
}

/// The flat positions of the elements that are not zero.
std::vector<int64_t> true_positions(const Value& x) {
  known(x);
  const Value truths = cast(x, DType::boolean);
  const auto is_set = known(truths).values<bool>();
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (is_set[i]) positions.push_back(i);
  }
  return positions;
}

Value lower_non_zero(const NodeContext& node) {
  const Value& x = node.input(0);
  const std::vector<int64_t> positions = true_positions(x);
  const Sizes shape = x.rank() == 0 ? Sizes{1} : x.shape();
  const Sizes strides = dense_strides(shape);
  std::vector<int64_t> coordinates;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    for (const int64_t position : positions) coordinates.push_back(position / strides[axis] % shape[axis]);
  }
  return reshape(integers(coordinates), {std::ssize(shape), std::ssize(positions)});
}

/// The input and the axis to work along: without the attribute, the input is flattened.
std::pair<Value, int> along_axis_or_flat(const NodeContext& node) {
  const Value& x = node.input(0);
  return node.has("axis") ? std::pair(x, node.axis(x.rank())) : std::pair(reshape(x, {x.size()}), 0);
}

Value lower_compress(const NodeContext& node) {
  const auto [x, axis] = along_axis_or_flat(node);
  std::vector<int64_t> kept = true_positions(node.input_of_rank(1, 1));
  std::erase_if(kept, [size = x.dim(axis)](int64_t position) { return position >= size; });
  return gather(x, integers(kept), axis);
}

/// Integer keys that sort as x's elements do, with all NaNs equal and last.
std::vector<int64_t> sort_keys(const Value& x) {
  if (x.dtype() == DType::u64) return known_integers(cast(x, DType::i64) + scalar(DType::i64, -infinity));
  if (!is_float(x.dtype())) return known_integers(x);
  std::vector<int64_t> keys;
  for (const double value : known_reals(x)) {
    const int64_t magnitude = std::bit_cast<int64_t>(std::abs(value));
    keys.push_back(std::isnan(value) ? INT64_MAX : value < 0 ? -magnitude : magnitude);
  }
  return keys;
}

Operands lower_unique(const NodeContext& node) {
  node.need_all_values();
  const auto [x, axis] = along_axis_or_flat(node);
  const std::vector<int64_t> keys = sort_keys(move_axis(x, axis, 0));
  const int64_t count = x.dim(axis);
  std::map<std::vector<int64_t>, std::vector<int64_t>> places;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t width = x.size() / count;
    places[{keys.begin() + i * width, keys.begin() + (i + 1) * width}].push_back(i);
  }
  std::vector<std::vector<int64_t>> groups;
  groups.reserve(places.size());
  for (auto& [key, group] : places) groups.push_back(std::move(group));
  if (!node.flag("sorted", true)) std::ranges::sort(groups);

  std::vector<int64_t> firsts;
  std::vector<int64_t> group_of(count);
  std::vector<int64_t> counts;
  for (const std::vector<int64_t>& group : groups) {
    for (const int64_t i : group) group_of[i] = std::ssize(firsts);
    firsts.push_back(group.front());
    counts.push_back(std::ssize(group));
  }
  return {gather(x, integers(firsts), axis), integers(firsts), integers(group_of), integers(counts)};
}

}  // namespace

Operators indexing_operators() {
  return {
      {"Compress", lower_compress, "axis", Trait::on_host | Trait::chooses},
      {"Gather", lower_gather, "axis"},
      {"GatherElements", lower_gather_elements, "axis"},
      {"GatherND", lower_gather_nd, "batch_dims"},
      {"NonZero", lower_non_zero, "", Trait::on_host | Trait::chooses},
      {"OneHot", lower_one_hot, "axis", Trait::none, {1}},
      {"ReverseSequence", lower_reverse_sequence, "batch_axis time_axis"},
      {"Scatter", lower_scatter_elements, "axis"},
      {"ScatterElements", lower_scatter_elements, "axis reduction"},
      {"ScatterND", lower_scatter_nd, "reduction"},
      {"TensorScatter", lower_tensor_scatter, "axis mode"},
      {"TopK", lower_top_k, "axis k largest sorted", Trait::chooses, {1}},
      {"Unique", lower_unique, "axis sorted", Trait::on_host | Trait::chooses},
  };
}

}  // namespace anybatch::onnx
