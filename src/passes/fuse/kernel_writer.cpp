#include "passes/fuse/kernel_writer.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "passes/fuse/loops.hpp"

namespace anybatch::fusion {
namespace {

/// Recomputing an element up to this many times costs less than storing and loading it, except inside a window.
constexpr int64_t most_repeats = 4;

/// How many gathers of its own size the elementwise work of `value` takes in. Nothing if it takes in `product`.
std::optional<int> gathers_under(const Value& value, const Value& product, const Storage& storage) {
  int count = 0;
  ValueSet seen;
  for (std::vector<Value> waiting{value}; !waiting.empty();) {
    const Value next = waiting.back();
    waiting.pop_back();
    if (next == product) return std::nullopt;
    if (storage.is_stored(next) || !identical(next.size(), value.size()) || !seen.insert(next).second) continue;
    if (next.as<op::Gather>() != nullptr) ++count;
    if (next.as<op::Map>() != nullptr || next.as<op::View>() != nullptr)
      std::ranges::copy(next.operands(), std::back_inserter(waiting));
  }
  return count;
}

}  // namespace

KernelWriter KernelWriter::for_value(Storage& storage, const Value& value, bool may_load) {
  const bool loads = may_load && storage.is_stored(value);
  const Loops loops = loads ? plain_loops(value) : loops_for(value, storage);
  KernelWriter kernel(storage, loops.sizes, loops.inner);
  kernel.at_ = loops.at;
  const std::optional<int> result = may_load ? kernel.read(value, kernel.at_) : kernel.expand(value, kernel.at_);
  ensure(result.has_value(), "a value can be written in loops over its own elements");
  kernel.result_ = result.value_or(0);
  return kernel;
}

KernelWriter KernelWriter::for_epilogue(Storage& storage, const Value& product, const Value& end, bool take_gathers) {
  const Sizes loops = epilogue_loops(product);
  KernelWriter kernel(storage, loops, 0);
  kernel.product_ = product;
  kernel.takes_gathers_ = take_gathers;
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
  const bool suits_epilogue = value.as<op::Map>() != nullptr ? !value.is(ScalarOp::wrap_index)
                                                             : takes_gathers_ && value.as<op::Gather>() != nullptr;
  if (product_ && !suits_epilogue) return false;
  // Where it takes no gather, a sum of several is stored as one term.
  if (product_ && !takes_gathers_ && gathers_under(value, product_, *storage_) > 1) return false;
  if (value.as<op::Pad>() != nullptr) return true;
  const auto outer = writer_.nest().outer_loops();
  const bool changes_inside = std::any_of(at.position.strides.begin() + outer, at.position.strides.end(),
                                          [](Size stride) { return stride != 0; });
  const Size turns = element_count(Sizes(loops().begin(), changes_inside ? loops().end() : loops().begin() + outer));
  if (value.as<op::Reduce>() != nullptr) return !tends_to_exceed(turns, value.size());
  // Up to half as many turns again are taken for padding, such as a reflection or the end of a reduction's last chunk.
  if (at.displacement && value.as<op::Map>() != nullptr)
    return !tends_to_exceed(2 * turns, 3 * value.size()) && is_elementwise_from_buffers(value, *storage_);
  if (!changes_inside) return !tends_to_exceed(turns, value.size() * most_repeats);
  return !tends_to_exceed(2 * turns, value.size() * (at.guards.empty() ? 2 : 3));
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
