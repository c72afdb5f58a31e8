#include "passes/fuse/kernel_writer.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace anybatch::fusion {
namespace {

/// A row that is reduced and then written whole (a softmax, a norm) is read several times, so it should stay in cache.
constexpr int64_t longest_fused_row = 16384;
/// Recomputing an element up to this many times costs less than storing and loading it, except inside a window.
constexpr int64_t most_repeats = 4;

/// The nearest reduction that a kernel for `value` would have to compute.
Value reduction_in(const Value& value, const Storage& storage) {
  std::vector<Value> pending{value};
  ValueSet seen;
  for (std::size_t i = 0; i < pending.size(); ++i) {
    Value next = pending[i];
    if (next.as<op::Reduce>() != nullptr) return next;
    for (const Value& operand : next.operands()) {
      if (!storage.is_stored(operand) && seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return {};
}

/// Loops over a value's elements, and the loop that counts each of its axes.
struct Loops {
  Sizes sizes;
  int inner = 0;
  Axes of_axis;
};

Loops loops_for(const Value& value, const Value& reduction) {
  Loops loops{value.shape(), 0, axis_range(0, value.rank())};
  if (loops.sizes.empty()) loops.sizes.push_back(1);
  if (!reduction) return loops;

  const op::Reduce& reduce = *reduction.as<op::Reduce>();
  const Sizes& terms = reduction.operand(0).shape();
  const Sizes inner = reduced_sizes(reduce, terms);
  if (!identical(reduction.size(), value.size())) {
    const int first = reduce.axes.front();
    const Size row = element_count(inner);
    const bool reduces_rows =
        identical(value.shape(), terms) && identical(row, element_count(Sizes(terms.begin() + first, terms.end())));
    if (!reduces_rows || row > longest_fused_row) return loops;
    loops.sizes.resize(first);
    loops.sizes.push_back(1);
    for (int axis = first, loop = first; axis < value.rank(); ++axis)
      loops.of_axis[axis] = terms[axis] > 1 ? ++loop : first;
  }
  loops.sizes.insert(loops.sizes.end(), inner.begin(), inner.end());
  loops.inner = static_cast<int>(inner.size());
  return loops;
}

}  // namespace

KernelWriter KernelWriter::for_value(Storage& storage, const Value& value, bool may_load) {
  const bool loads = may_load && storage.is_stored(value);
  const Loops loops = loops_for(value, loads ? Value{} : reduction_in(value, storage));
  KernelWriter kernel(storage, loops.sizes, loops.inner);
  kernel.at_ = kernel.writer_.counting(value.shape(), loops.of_axis);
  const std::optional<int> result = may_load ? kernel.read(value, kernel.at_) : kernel.expand(value, kernel.at_);
  ensure(result.has_value(), "a value can be written in loops over its own elements");
  kernel.result_ = result.value_or(0);
  return kernel;
}

KernelWriter KernelWriter::for_epilogue(Storage& storage, const Value& product, const Value& end) {
  const Sizes loops = epilogue_loops(product);
  KernelWriter kernel(storage, loops, 0);
  kernel.product_ = product;
  kernel.note(product);
  kernel.at_ = {.position = {0, dense_strides(loops)}};
  const std::optional<int> result = kernel.expand(end, kernel.at_);
  ensure(result.has_value(), "an epilogue can be written in its product's loops");
  kernel.result_ = result.value_or(0);
  return kernel;
}

Kernel KernelWriter::kernel(decltype(Kernel::work) work) const {
  return {std::move(work), origins_, checks_indices_of_};
}

int KernelWriter::read(const Value& value, const Index& at) {
  if (is_reshape(value)) return read(value.operand(0), {at.position, std::nullopt, at.guards, at.displacement});
  for (const auto& [index, step] : steps_[value]) {
    if (index == at) return step;
  }
  const bool expands = !storage_->is_stored(value) && is_worth_expanding(value, at);
  const std::optional<int> expanded = expands ? expand(value, at) : std::nullopt;
  const int step = expanded ? *expanded : load(value, at);
  steps_[value].emplace_back(at, step);
  return step;
}

std::optional<int> KernelWriter::expand(const Value& value, const Index& at) {
  if (value == product_) return writer_.add({step::Accumulator{}, value.dtype()});
  const std::optional<int> step =
      write_element(value.op(), operand_types(value), value.type(), at, writer_,
                    [&](int operand, const Index& index) { return read(value.operand(operand), index); });
  if (step) note(value);
  return step;
}

bool KernelWriter::is_worth_expanding(const Value& value, const Index& at) const {
  if (is_free(value) || value == product_) return true;
  if (product_ && (value.as<op::Map>() == nullptr || value.is(ScalarOp::wrap_index))) return false;
  if (value.as<op::Pad>() != nullptr) return true;
  const auto outer = writer_.nest().outer_loops();
  const bool changes_inside = std::any_of(at.position.strides.begin() + outer, at.position.strides.end(),
                                          [](Size stride) { return stride != 0; });
  const Size turns = element_count(Sizes(loops().begin(), changes_inside ? loops().end() : loops().begin() + outer));
  return !tends_to_exceed(turns,
                          value.size() * (value.as<op::Reduce>() != nullptr || changes_inside ? 1 : most_repeats));
}

int KernelWriter::load(const Value& value, const Index& at) {
  if (value.constant() != nullptr && value.size() == 1 && !at.displacement)
    return writer_.add(element_of(*value.constant(), 0));
  if (at.displacement) return writer_.load({storage_->whole_buffer(value), at.position}, value.dtype(), at);
  const Place& place = storage_->place_of(value);
  // Under a pad only the coordinates say where an element lies in a concat.
  const auto direct = identical(place.view.shape, value.shape()) ? writer_.locate(place.view, at) : std::nullopt;
  return writer_.load(direct ? Access{place.buffer, *direct} : storage_->locate(value, at.position, loops()),
                      value.dtype(), at);
}

void KernelWriter::note(const Value& value) {
  if (value.is(ScalarOp::wrap_index) && checks_indices_of_.find(value.origin()) == std::string::npos) {
    checks_indices_of_ += (checks_indices_of_.empty() ? "" : "' or '") + value.origin();
  }
  if (!value.origin().empty() && std::ranges::count(origins_, value.origin()) == 0) origins_.push_back(value.origin());
}

}  // namespace anybatch::fusion
