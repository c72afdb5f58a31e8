#include "interpreter/strip/code.hpp"

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "interpreter/strip/formula.hpp"

namespace anybatch::strip {
namespace {

template <class T>
T stored_as(const Literal& value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_f16(static_cast<float>(value.real));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bf16(static_cast<float>(value.real));
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value.real);
  } else {
    return static_cast<T>(value.integer);
  }
}

Element element_in(DType dtype, const Literal& value) {
  Element element = 0;
  visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
    const T stored = stored_as<T>(value);
    std::memcpy(&element, &stored, sizeof stored);
  });
  return element;
}

/// Whether the result can leave the range of an integer type that is narrower than its lanes.
bool can_overflow(ScalarOp op) {
  using enum ScalarOp;
  return std::ranges::count(std::array{neg, abs, bit_not, add, sub, mul, div, pow, shift_left, fma}, op) != 0;
}

/// Lowers a nest's steps to nodes, making every conversion and broadcast explicit. It leaves dead nodes behind.
class Lowering {
 public:
  Lowering(const LoopNest& nest, const Block& block) : nest_(nest), block_(block) {
    for (int loop = nest.outer_loops(); loop < std::ssize(nest.loops); ++loop) {
      if (nest.loops[loop] > block.turns_of(loop)) repeating_loops_.push_back(loop);
    }
    for (const auto& [loop, side] :
         {std::pair(block.row_loop, Extent::per_row), std::pair(block.column_loop, Extent::per_column)}) {
      if (loop == no_loop) continue;
      Extent& kind = loop < nest.outer_loops() ? outer_sides_ : inner_side_;
      kind = kind | side;
    }
    nodes_.reserve(2 * nest.steps.size() + 2);
  }

  std::vector<Node> nodes() && {
    for (const Step& step : nest_.steps) {
      node_of_step_.push_back(std::visit([&](const auto& action) { return lower(action, step); }, step.action));
    }
    const int result = node_of_step_.back();
    const Extent extent = outer_sides_ | nodes_[result].extent | extent_of(nest_.store.at);
    const DType dtype = nest_.steps.back().dtype;
    const int store = add({action::Store{nest_.store.at}, dtype, extent}, {spread(narrowed(result, dtype), extent)});
    nodes_[store].repeats |= repeats(nest_.store.at);
    return std::move(nodes_);
  }

 private:
  int lower(const Literal& value, const Step&) { return constant(value); }

  int lower(const step::FreeSize& free, const Step&) { return constant({DType::i64, 0, free.size}); }

  int lower(const step::Accumulator&, const Step& step) { return add({action::Accumulator{}, step.dtype, whole()}); }

  int lower(const step::Inside& inside, const Step&) {
    Node node{action::Inside{inside.bounds}, DType::i32};
    for (const Bound& bound : inside.bounds) follow(node, bound.position);
    return add(std::move(node));
  }

  int lower(const step::Load& load, const Step& step) { return lower_load(load, step, 0); }

  int lower(const step::Reduce& reduce, const Step& step) {
    if (const int pooled = max_pooling(reduce, step); pooled >= 0) return pooled;
    const DType lane = lane_type(step.dtype);
    const bool sums_in_f64 = reduce.function == ReduceOp::sum && lane == DType::f32;
    const int start = constant(identity(reduce.function, sums_in_f64 ? DType::f64 : step.dtype));
    const DType total = nodes_[start].dtype;
    const int totals = add({action::Spread{}, total, outer_sides_}, {start});
    const TotalPer per = inner_side_ == Extent::per_column ? TotalPer::row : TotalPer::column;
    // A block that spans only outer loops is accumulated elementwise, as one long row.
    int result = add({action::Reduce{fold_for(reduce.function, lane, per)}, total, outer_sides_},
                     {totals, spread(operand(step, 0), whole())});
    nodes_[result].repeats = false;
    if (outer_sides_ == Extent::uniform) result = add({action::Spread{}, total}, {result});
    return is_float(step.dtype) ? converted(result, lane) : rounded(result, step.dtype);
  }

  int lower(ScalarOp op, const Step& step) {
    const int x = operand(step, 0);
    if (op == ScalarOp::cast) return cast(x, step.dtype);
    if (op == ScalarOp::saturate) return apply(saturation(step.dtype), DType::i32, {x});
    if (op == ScalarOp::bit_not && step.dtype == DType::boolean) return is_zero(x);
    if (op == ScalarOp::select) {
      if (const int load = padded_load(step); load >= 0) return load;
    }
    const DType lane = lane_type(step.dtype);
    std::vector<int> operands;
    Extent extent = Extent::uniform;
    for (const int each : step.operands) {
      operands.push_back(node_of_step_[each]);
      extent = extent | nodes_[operands.back()].extent;
    }
    for (const auto& [formula, compute] : fused_computes()) {
      if (std::vector<int> found; matches(formula, step, extent, found)) return apply(compute, lane, found);
    }
    const int result = apply(compute_for(op, nodes_[operands.back()].dtype), lane, operands);
    return !is_float(step.dtype) && can_overflow(op) ? rounded(result, step.dtype) : result;
  }

  /// Whether the formula gives `step`. It notes the node of each operand in `found`, or else leaves that as it was.
  /// Steps of a smaller extent are left out of it, since they are cheaper to compute once.
  bool matches(const Formula& formula, const Step& step, Extent extent, std::vector<int>& found) const {
    using enum ScalarOp;
    const auto* op = std::get_if<ScalarOp>(&step.action);
    if (op == nullptr || *op != formula.op) return false;
    const DType lane = nodes_[node_of_step_[step.operands.back()]].dtype;
    if (*op == select || *op == bit_or || *op == bit_not ? size_of(lane) != 4 : lane != DType::f32) return false;

    const auto term_matches = [&](const Formula& term, int number) {
      const int node = node_of_step_[number];
      if (term.op) return nodes_[node].extent == extent && matches(term, nest_.steps[number], extent, found);
      if (term.operand >= std::ssize(found)) found.resize(term.operand + 1, -1);
      if (found[term.operand] < 0) found[term.operand] = node;
      return found[term.operand] == node;
    };
    const std::vector<int> before = found;
    if (std::ranges::equal(formula.terms, step.operands, term_matches)) return true;
    found = before;
    const bool commutes = *op == ScalarOp::add || *op == mul;
    if (commutes && term_matches(formula.terms[0], step.operands[1]) &&
        term_matches(formula.terms[1], step.operands[0]))
      return true;
    found = before;
    return false;
  }

  int lower_load(const step::Load& load, const Step& step, Element outside) {
    Node node{action::Load{load.from, load.guards, outside}, step.dtype};
    follow(node, load.from.at);
    for (const Bound& guard : load.guards) follow(node, guard.position);
    if (step.operands.empty()) return widened(add(std::move(node)));
    int index = operand(step, 0);
    node.extent = node.extent | nodes_[index].extent;
    if (nodes_[index].extent == Extent::per_column) index = spread(index, node.extent);
    return widened(add(std::move(node), {index}));
  }

  /// Lowers select(Inside, a load with the same guards, a literal) to one load, else gives -1. Pooling is mostly this.
  int padded_load(const Step& select) {
    const Step& loading = nest_.steps[select.operands[1]];
    const auto* inside = std::get_if<step::Inside>(&nest_.steps[select.operands[0]].action);
    const auto* load = std::get_if<step::Load>(&loading.action);
    const auto* fill = std::get_if<Literal>(&nest_.steps[select.operands[2]].action);
    if (inside == nullptr || load == nullptr || fill == nullptr || inside->bounds != load->guards) return -1;
    return lower_load(*load, loading, element_in(loading.dtype, *fill));
  }

  /// Lowers a maximum over loads with dense rows, in their stored type and without a copy, else gives -1.
  int max_pooling(const step::Reduce& reduce, const Step& step) {
    const Move keep_greater = keep_greater_for(step.dtype);
    if (reduce.function != ReduceOp::max || keep_greater == nullptr || inner_side_ != Extent::uniform) return -1;
    const Node term = nodes_[narrowed(operand(step, 0), step.dtype)];
    const auto* load = std::get_if<action::Load>(&term.action);
    const Literal lowest = identity(reduce.function, step.dtype);
    if (load == nullptr || term.arity != 0 || load->from.at.strides[block_.column_loop] != 1) return -1;
    if (!load->guards.empty() && load->outside != element_in(step.dtype, lowest)) return -1;
    const int totals = add({action::Spread{}, step.dtype, outer_sides_}, {narrowed(constant(lowest), step.dtype)});
    return widened(add({action::Reduce{nullptr, *load, keep_greater}, step.dtype, outer_sides_}, {totals}));
  }

  int cast(int x, DType dtype) {
    if (dtype == DType::boolean) return is_zero(is_zero(x));
    return rounded(converted(x, lane_type(dtype)), dtype);
  }

  int is_zero(int x) {
    const DType lane = nodes_[x].dtype;
    return apply(compute_for(ScalarOp::equal, lane), DType::i32, {x, constant({lane})});
  }

  int constant(const Literal& value) {
    const DType lane = lane_type(value.dtype);
    Element element = element_in(lane, value);
    if (size_of(lane) == 4) element |= element << 32;
    action::Constant constant;
    constant.strip.fill(element);
    return add({constant, lane});
  }

  int converted(int x, DType to) { return nodes_[x].dtype == to ? x : apply(conversion(nodes_[x].dtype, to), to, {x}); }
  int widened(int x) { return converted(x, lane_type(nodes_[x].dtype)); }
  int rounded(int x, DType dtype) { return widened(narrowed(x, dtype)); }

  int narrowed(int x, DType dtype) {
    const Node& node = nodes_[x];
    // Only a widening has an operand that is not of a lane type, and narrowing it again gives that operand.
    const bool was_widened = dtype != node.dtype && node.arity == 1 && nodes_[node.operands[0]].dtype == dtype;
    return was_widened ? node.operands[0] : converted(x, dtype);
  }

  int spread(int x, Extent extent) {
    return nodes_[x].extent == extent ? x : add({action::Spread{}, nodes_[x].dtype, extent}, {x});
  }

  int apply(Compute compute, DType dtype, const std::vector<int>& operands) {
    Node node{action::Apply{compute}, dtype};
    for (const int x : operands) node.extent = node.extent | nodes_[x].extent;
    for (const int x : operands) {
      node.operands[node.arity++] = nodes_[x].extent == Extent::uniform ? x : spread(x, node.extent);
    }
    return add(std::move(node));
  }

  int add(Node node, std::initializer_list<int> operands = {}) {
    for (const int x : operands) node.operands[node.arity++] = x;
    for (const int x : std::span(node.operands).first(node.arity)) node.repeats |= nodes_[x].repeats;
    // The last block of an inner loop may be narrower than the others.
    node.repeats |= !repeating_loops_.empty() && !includes(outer_sides_, node.extent);
    node.element_size = static_cast<int64_t>(size_of(node.dtype));
    node.move = move_for(node.element_size);
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  void follow(Node& node, const Affine& at) const {
    node.extent = node.extent | extent_of(at);
    node.repeats |= repeats(at);
  }

  Extent extent_of(const Affine& at) const {
    return (stride_along(at, block_.row_loop) != 0 ? Extent::per_row : Extent::uniform) |
           (stride_along(at, block_.column_loop) != 0 ? Extent::per_column : Extent::uniform);
  }

  bool repeats(const Affine& at) const {
    return std::ranges::any_of(repeating_loops_, [&](int loop) { return at.strides[loop] != 0; });
  }

  Extent whole() const { return outer_sides_ | inner_side_; }
  int operand(const Step& step, int i) const { return node_of_step_[step.operands[i]]; }

  const LoopNest& nest_;
  const Block& block_;
  std::vector<int> repeating_loops_;  ///< The inner loops that take more than one block.
  Extent outer_sides_ = Extent::uniform;
  Extent inner_side_ = Extent::uniform;
  std::vector<Node> nodes_;
  std::vector<int> node_of_step_;
};

/// Marks `root` and its transitive operands, visiting only the nodes that `follow` accepts.
template <class Follow>
std::vector<bool> needed_for(const std::vector<Node>& nodes, int root, Follow follow) {
  std::vector<bool> needed(root + 1);
  needed[root] = true;
  for (int n = root; n >= 0; --n) {
    for (int i = 0; needed[n] && i < nodes[n].arity; ++i) {
      if (follow(nodes[nodes[n].operands[i]])) needed[nodes[n].operands[i]] = true;
    }
  }
  return needed;
}

/// A Load with several readers is copied, since its rows may map to the same cache sets.
void mark_views(std::vector<Node>& nodes, const std::vector<bool>& live) {
  std::vector<int> readers(nodes.size());
  for (Node& node : nodes) node.may_be_view = node.extent == Extent::full;
  for (std::size_t n = 0; n < nodes.size(); ++n) {
    const Node& reader = nodes[n];
    const bool applies = std::holds_alternative<action::Apply>(reader.action);
    const bool stores = std::holds_alternative<action::Store>(reader.action);
    for (const int x : std::span(reader.operands).first(live[n] ? reader.arity : 0)) {
      const bool is_spread = std::holds_alternative<action::Spread>(nodes[x].action);
      nodes[x].may_be_view &= is_spread ? applies : (applies || stores) && ++readers[x] == 1;
    }
  }
}

/// Each reduction gets a pass over the inner loops, and so does a store that moves along them. Values that vary along
/// those loops are recomputed in each pass. If one block covers them, a single pass does everything.
std::vector<Pass> schedule(const std::vector<Node>& nodes, const std::vector<bool>& live, bool inner_loops_repeat) {
  const int store = static_cast<int>(nodes.size()) - 1;
  std::vector<Pass> passes;
  for (int n = 0; n <= store; ++n) {
    if (!live[n]) continue;
    const bool reduces = std::holds_alternative<action::Reduce>(nodes[n].action);
    if ((reduces && inner_loops_repeat) || (n == store && nodes[n].repeats)) {
      const std::vector<bool> needed = needed_for(nodes, n, [](const Node& node) { return node.repeats; });
      Pass& pass = passes.emplace_back(Pass{true, {}});
      for (int m = 0; m <= n; ++m) {
        if (needed[m]) pass.instructions.push_back({m});
      }
    } else if (!nodes[n].repeats) {
      if (passes.empty() || passes.back().repeats) passes.emplace_back();
      passes.back().instructions.push_back({n});
    }
  }
  return passes;
}

/// The nodes whose strips a node reads. A reduction's accumulators are left out, since they stay live as its result.
std::vector<int> strips_read(const std::vector<Node>& nodes, const Node& node) {
  std::vector<int> read;
  for (int i = std::holds_alternative<action::Reduce>(node.action) ? 1 : 0; i < node.arity; ++i) {
    const Node& operand = nodes[read.emplace_back(node.operands[i])];
    if (operand.may_be_view && std::holds_alternative<action::Spread>(operand.action))
      read.push_back(operand.operands[0]);
  }
  return read;
}

/// Register allocation: gives each instruction a strip, reusing dead ones. Returns their total size in bytes.
int64_t allocate_strips(const std::vector<Node>& nodes, std::vector<Pass>& passes) {
  // The padding lets loops run past the end, and keeps strips from mapping to the same cache sets.
  constexpr int64_t strip_bytes = (capacity + unit + 8) * sizeof(Element);
  int64_t bytes = 0;
  std::vector<int64_t> unused;
  std::vector<int64_t> offset_of(nodes.size());
  for (Pass& pass : passes) {
    std::vector<int> last_reader(nodes.size());
    for (const Instruction& instruction : pass.instructions) {
      for (const int x : strips_read(nodes, nodes[instruction.node])) last_reader[x] = instruction.node;
    }
    for (Instruction& instruction : pass.instructions) {
      if (unused.empty()) unused.push_back(std::exchange(bytes, bytes + strip_bytes));
      instruction.scratch_offset = offset_of[instruction.node] = unused.back();
      unused.pop_back();
      for (const int x : strips_read(nodes, nodes[instruction.node])) {
        const bool is_local = nodes[x].repeats || passes.size() == 1;
        if (!is_local || last_reader[x] != instruction.node) continue;
        unused.push_back(offset_of[x]);
        last_reader[x] = -1;
      }
    }
  }
  return bytes;
}

}  // namespace

Code compile(const LoopNest& nest, const Block& block) {
  Code code{nest.loops, nest.outer_loops(), block, Lowering(nest, block).nodes()};
  bool inner_loops_repeat = false;
  for (int loop = code.outer_loops; loop < std::ssize(code.loops); ++loop) {
    inner_loops_repeat |= code.loops[loop] > block.turns_of(loop);
  }
  const std::vector<bool> live =
      needed_for(code.nodes, static_cast<int>(code.nodes.size()) - 1, [](const Node&) { return true; });
  mark_views(code.nodes, live);
  code.passes = schedule(code.nodes, live, inner_loops_repeat);
  code.scratch_bytes = allocate_strips(code.nodes, code.passes);
  return code;
}

}  // namespace anybatch::strip
