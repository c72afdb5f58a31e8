// One element of each core operator. Constant folding, the CPU's strips and the CUDA source all follow from this.
#include "graph/element.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "graph/affine.hpp"

namespace anybatch {
namespace {

using Element = std::optional<int>;

/// The operator whose element is being written, and where.
struct Site {
  std::span<const Type> operands;
  const Type& result;
  const Index& at;
  NestWriter& writer;
  const OperandReader& read;

  std::optional<std::vector<Affine>> coordinates() const {
    return at.coordinates ? at.coordinates : coordinates_of(at.position, result.shape, writer.nest().loops);
  }

  Index index_into(int operand, std::vector<Affine> coordinates) const {
    Affine position = position_in(dense_view(operands[operand].shape), coordinates, writer.nest().loops.size());
    return {std::move(position), std::move(coordinates), at.guards};
  }
};

bool is_multiple(Size size, Size of) { return identical(formal_quotient(size, of) * of, size); }

/// Whether an operand that is broadcast to `result` has the same element wherever the displacement leads.
bool ignores(const Displacement& displacement, const Sizes& operand, const Sizes& result) {
  const Sizes strides = dense_strides(result);
  return std::ranges::all_of(axis_range(0, static_cast<int>(result.size())), [&](int axis) {
    return identical(operand[axis], 1) || is_multiple(displacement.unit, strides[axis] * result[axis]) ||
           is_multiple(strides[axis], displacement.block);
  });
}

Element element(const op::Map& op, const Site& site) {
  // Where the guards fail, the index is not one that the model computed, so it must not fail the run.
  if (op.function == ScalarOp::wrap_index && !site.at.guards.empty()) return std::nullopt;
  std::vector<Index> indices;
  for (const Type& operand : site.operands) {
    if (identical(operand.shape, site.result.shape)) {
      indices.push_back(site.at);
      continue;
    }
    const auto position = site.writer.locate(broadcast_view(operand.shape, site.result.shape), site.at);
    if (!position || (site.at.displacement && !ignores(*site.at.displacement, operand.shape, site.result.shape)))
      return std::nullopt;
    indices.push_back({.position = *position, .guards = site.at.guards});
  }
  Step step{op.function, op.dtype};
  for (int i = 0; i < std::ssize(indices); ++i) step.operands.push_back(site.read(i, indices[i]));
  return site.writer.add(std::move(step));
}

Element element(const op::View& op, const Site& site) {
  const auto position = site.writer.locate(op, site.at);
  if (!position) return std::nullopt;
  return site.read(0, {.position = *position, .guards = site.at.guards});
}

Element element(const op::Pad& op, const Site& site) {
  const Sizes& shape = site.operands[0].shape;
  if (element_count(shape) == 0) return site.writer.add(op.fill);
  auto coordinates = site.coordinates();
  if (!coordinates) return std::nullopt;
  step::Inside inside;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    (*coordinates)[axis].offset -= op.before[axis];
    if (!identical(op.before[axis] + op.after[axis], 0)) inside.bounds.push_back({(*coordinates)[axis], shape[axis]});
  }
  Index inner = site.index_into(0, *coordinates);
  inner.guards.insert(inner.guards.end(), inside.bounds.begin(), inside.bounds.end());
  return site.writer.add({ScalarOp::select,
                          op.fill.dtype,
                          {site.writer.add({inside, DType::boolean}), site.read(0, inner), site.writer.add(op.fill)}});
}

Element element(const op::Gather& op, const Site& site) {
  const Sizes& data = site.operands[0].shape;
  const Size before = element_count(Sizes(data.begin(), data.begin() + op.axis));
  const Size after = element_count(Sizes(data.begin() + op.axis + 1, data.end()));
  const Sizes blocks{before, element_count(site.operands[1].shape), after};
  const Sizes& loops = site.writer.nest().loops;
  const auto in_indices = through({blocks, {0, 1, 0}}, site.at.position, loops);
  const auto in_data = through({blocks, {data[op.axis] * after, 0, 1}}, site.at.position, loops);
  if (!in_indices || !in_data || !site.at.guards.empty()) return std::nullopt;
  const std::optional<Displacement>& outer = site.at.displacement;
  if (outer && !is_multiple(after, outer->block)) return std::nullopt;
  int displacement = site.read(1, {*in_indices});
  if (after > 1) displacement = site.writer.add({ScalarOp::mul, DType::i64, {displacement, site.writer.add(after)}});
  if (outer) displacement = site.writer.add({ScalarOp::add, DType::i64, {displacement, outer->step}});
  const Displacement moved{displacement, outer ? outer->unit : after, data[op.axis] * after};
  return site.read(0, {.position = *in_data, .displacement = moved});
}

Element element(const op::Reduce& op, const Site& site) {
  const Sizes& shape = site.operands[0].shape;
  if (element_count(shape) == 0) return site.writer.add(identity(op.function, site.result.dtype));
  const Sizes& loops = site.writer.nest().loops;
  int loop = site.writer.nest().outer_loops();
  const auto moves = [](Size stride) { return stride != 0; };
  auto coordinates = site.coordinates();
  if (!coordinates || !site.at.guards.empty() ||
      !identical(Sizes(loops.begin() + loop, loops.end()), reduced_sizes(op, shape)) ||
      std::any_of(site.at.position.strides.begin() + loop, site.at.position.strides.end(), moves)) {
    return std::nullopt;
  }
  const Sizes sizes(loops.begin() + loop, loops.end());
  for (const int axis : op.axes) {
    (*coordinates)[axis] = {0, Sizes(loops.size(), 0)};
    if (shape[axis] > 1) (*coordinates)[axis].strides[loop++] = 1;
  }
  const int term = site.read(0, site.index_into(0, *coordinates));
  return sizes.empty() ? term : site.writer.add({step::Reduce{op.function}, site.result.dtype, {term}});
}

/// The other operators have kernels of their own.
template <class Other>
Element element(const Other& /*op*/, const Site& /*site*/) {
  return std::nullopt;
}

Sizes at_least_one_loop(Sizes loops) {
  if (loops.empty()) loops.push_back(1);
  return loops;
}

}  // namespace

NestWriter::NestWriter(Sizes loops, int inner_loops) : nest_{std::move(loops), inner_loops} {}

Index NestWriter::counting(const Sizes& shape, const Axes& loop_of_axis) const {
  std::vector<Affine> coordinates(shape.size(), {0, Sizes(nest_.loops.size(), 0)});
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) coordinates[axis].strides[loop_of_axis[axis]] = 1;
  }
  return {position_in(dense_view(shape), coordinates, nest_.loops.size()), coordinates};
}

std::optional<Affine> NestWriter::locate(const op::View& view, const Index& at) const {
  if (at.coordinates) return position_in(view, *at.coordinates, nest_.loops.size());
  return through(view, at.position, nest_.loops);
}

int NestWriter::add(Step step) {
  const auto number = static_cast<int>(std::ranges::find(nest_.steps, step) - nest_.steps.begin());
  if (number == std::ssize(nest_.steps)) nest_.steps.push_back(std::move(step));
  return number;
}

int NestWriter::add(Size size) {
  return size.is_free() ? add(Step{step::FreeSize{size}, DType::i64}) : add({.dtype = DType::i64, .integer = size});
}

int NestWriter::load(const Access& from, DType dtype, const Index& at) {
  Step step{step::Load{from, at.guards}, dtype};
  if (at.displacement) step.operands.push_back(at.displacement->step);
  return add(std::move(step));
}

LoopNest NestWriter::finish(int result, Access store) const {
  std::vector<bool> needed(result + 1, false);
  needed[result] = true;
  for (int i = result; i >= 0; --i) {
    for (const int operand : nest_.steps[i].operands) needed[operand] = needed[operand] || needed[i];
  }
  LoopNest nest{nest_.loops, nest_.inner_loops, {}, std::move(store)};
  std::vector<int> numbers(result + 1);
  for (int i = 0; i <= result; ++i) {
    if (!needed[i]) continue;
    numbers[i] = static_cast<int>(nest.steps.size());
    nest.steps.push_back(nest_.steps[i]);
    for (int& operand : nest.steps.back().operands) operand = numbers[operand];
  }
  return nest;
}

std::optional<int> write_element(const Op& op, std::span<const Type> operands, const Type& result, const Index& at,
                                 NestWriter& writer, const OperandReader& read) {
  if (at.displacement && !std::holds_alternative<op::Gather>(op) && !std::holds_alternative<op::Map>(op))
    return std::nullopt;
  return std::visit([&](const auto& specific) { return element(specific, {operands, result, at, writer, read}); }, op);
}

Sizes reduced_sizes(const op::Reduce& op, const Sizes& operand) {
  Sizes sizes = element_count(operand) == 0 ? Sizes{} : select_axes(operand, op.axes);
  std::erase_if(sizes, [](Size size) { return size == 1; });
  return sizes;
}

std::vector<op::View> regions_of(const op::Concat& op, std::span<const Type> parts, const Sizes& result) {
  const Sizes strides = dense_strides(result);
  std::vector<op::View> regions;
  Size offset = 0;
  for (const Type& part : parts) {
    regions.push_back({part.shape, strides, offset});
    offset += part.shape[op.axis] * strides[op.axis];
  }
  return regions;
}

std::vector<LoopNest> nests_of(const Op& op, std::span<const Type> operands) {
  const Type result = infer(op, operands);
  const int result_buffer = static_cast<int>(operands.size());
  const Axes in_order = axis_range(0, static_cast<int>(result.shape.size()));
  std::vector<LoopNest> nests;

  if (const auto* concat = std::get_if<op::Concat>(&op)) {
    const std::vector<op::View> regions = regions_of(*concat, operands, result.shape);
    for (int part = 0; part < result_buffer; ++part) {
      const op::View& region = regions[part];
      if (element_count(region.shape) == 0) continue;
      NestWriter writer(region.shape, 0);
      const Index at = writer.counting(region.shape, in_order);
      const int copy = writer.load({part, at.position}, result.dtype, at);
      nests.push_back(with_fewest_loops(writer.finish(copy, {result_buffer, {region.offset, region.strides}})));
    }
    return nests;
  }

  const auto* reduce = std::get_if<op::Reduce>(&op);
  const Sizes inner = reduce != nullptr ? reduced_sizes(*reduce, operands[0].shape) : Sizes{};
  Sizes loops = at_least_one_loop(result.shape);
  loops.insert(loops.end(), inner.begin(), inner.end());
  NestWriter writer(loops, static_cast<int>(inner.size()));
  const Index at = writer.counting(result.shape, in_order);
  const Element step = write_element(op, operands, result, at, writer, [&](int operand, const Index& index) {
    return writer.load({operand, index.position}, operands[operand].dtype, index);
  });
  ensure(step.has_value(), "an operator can be written in loops over its own result");
  nests.push_back(with_fewest_loops(writer.finish(step.value_or(0), {result_buffer, at.position})));
  return nests;
}

}  // namespace anybatch
