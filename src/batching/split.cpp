#include <algorithm>
#include <map>
#include <numeric>

#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "batching/batch.hpp"

namespace anybatch::engine {
namespace {

using Members = std::vector<int64_t>;

/// Samples of the same sizes, in the order in which each size first comes.
std::vector<Members> group_by_shape(const Batch& batch) {
  if (std::ranges::none_of(batch.inputs, &Given::listed)) {
    Members all(batch.samples);
    std::iota(all.begin(), all.end(), 0);
    return {std::move(all)};
  }
  std::vector<Members> groups;
  std::map<std::vector<Shape>, std::size_t> places;
  for (int64_t sample = 0; sample < batch.samples; ++sample) {
    std::vector<Shape> shapes;
    for (const Given& given : batch.inputs) {
      if (given.listed) shapes.push_back(given.tensors[sample].shape());
    }
    const auto [place, is_new] = places.try_emplace(std::move(shapes), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(sample);
  }
  return groups;
}

/// One input for calls that have `slots` rows each and serve `per_call` of `members` each. Spare rows repeat a sample.
Tensor gather(const Given& given, const Members& members, int64_t slots, int64_t per_call, const GpuAccess& gpu) {
  const int64_t count = std::ssize(members);
  const Tensor& first = given.tensors[given.listed ? members.front() : 0];
  const Shape shape = with_axis(resized(first.shape(), given.axis, slots), 0, ceil_div(count, per_call));
  const bool holds_just_these = first.shape()[given.axis] == count && count == shape[0] * slots;
  const bool batch_is_outermost = element_count(Shape(first.shape().begin(), first.shape().begin() + given.axis)) == 1;
  if (holds_just_these && per_call == slots && (batch_is_outermost || shape[0] == 1)) return first.reshaped(shape);

  const auto source_of = [&](int64_t call, int64_t slot) {
    const int64_t sample = members[std::min({call * per_call + slot, (call + 1) * per_call - 1, count - 1})];
    return given.listed ? std::pair(sample, int64_t{0}) : std::pair(int64_t{0}, sample);
  };
  if (is_on_gpu(first) && batch_is_outermost) {
    Tensor calls = gpu.allocate(first.dtype(), shape, Memory::gpu);
    const int64_t size = calls.size() / std::max<int64_t>(shape[0] * slots, 1);
    std::vector<Tensor> sources;
    for (int64_t i = 0; i < shape[0] * slots; ++i) {
      const auto [tensor, position] = source_of(i / slots, i % slots);
      const Tensor& source = given.tensors[tensor];
      sources.push_back(gpu.moved_to(Memory::gpu, row(source.reshaped({source.shape()[given.axis], size}), position)));
    }
    if (!sources.empty()) gpu.memory->gather(calls.mutable_bytes(), sources, gpu.stream);
    return calls;
  }

  const Tensor whole = given.listed ? Tensor() : gpu.moved_to(Memory::host, first);
  Tensor calls(first.dtype(), shape);
  parallel_for(shape[0], [&](int64_t call) {
    Tensor target = row(calls, call);
    for (int64_t slot = 0; slot < slots; ++slot) {
      const auto [tensor, position] = source_of(call, slot);
      copy_row(given.listed ? gpu.moved_to(Memory::host, given.tensors[tensor]) : whole, position, target, slot,
               given.axis);
    }
  });
  return calls;
}

Group group_of(const BatchRule& rule, const Batch& batch, const Members& members, int64_t per_call) {
  Group group{.gpu = batch.gpu};
  for (int64_t i = 0; i < std::ssize(members); i += per_call) group.calls.push_back(members[i]);
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
    const InputRule& input = rule.inputs[i];
    const Given& given = batch.inputs[i];
    if (input.shared()) {
      const Tensor& given_tensor = given.tensors.front();
      const Tensor tensor = input.joins_plan_key() ? batch.gpu.moved_to(Memory::host, given_tensor) : given_tensor;
      group.inputs.push_back(tensor.reshaped(with_axis(tensor.shape(), 0, 1)));
      group.signature.push_back(rule.stage_input(i, tensor.shape(), &tensor));
      continue;
    }
    Tensor calls = gather(given, members, input.stacked() ? 1 : rule.model_batch, per_call, batch.gpu);
    if (input.stacked()) calls = calls.reshaped(without_axis(calls.shape(), 1));
    group.signature.push_back(rule.stage_input(i, without_axis(calls.shape(), 0)));
    group.inputs.push_back(std::move(calls));
  }
  return group;
}

}  // namespace

Calls split(const BatchRule& rule, const Batch& batch) {
  const int64_t per_call = rule.samples_per_call();
  Calls calls;
  if (per_call > 1) calls.next_sample.assign(batch.samples, -1);
  for (const Members& members : group_by_shape(batch)) {
    calls.groups.push_back(group_of(rule, batch, members, per_call));
    for (int64_t i = 1; per_call > 1 && i < std::ssize(members); ++i) {
      if (i % per_call != 0) calls.next_sample[members[i - 1]] = members[i];
    }
  }
  return calls;
}

}  // namespace anybatch::engine
