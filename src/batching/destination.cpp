#include "batching/destination.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/text.hpp"

namespace anybatch::engine {
namespace {

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return !a.empty() && !b.empty() && before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

Tensor view_of(const std::string& name, const OutputBuffer& buffer, DType dtype, const Shape& shape, bool ragged) {
  const std::size_t needed = element_count(shape) * size_of(dtype);
  if (buffer.dtype == dtype && (ragged ? buffer.bytes.size() >= needed : buffer.bytes.size() == needed)) {
    return {TensorView(dtype, shape, buffer.bytes.first(needed), buffer.memory), nullptr};
  }
  throw Error(ErrorKind::bad_input,
              fmt::format("output '{}' has {} values of {} for this batch, but its buffer holds {} of {}", name,
                          element_count(shape), name_of(dtype), buffer.bytes.size() / size_of(buffer.dtype),
                          name_of(buffer.dtype)),
              "give a buffer of that size and type, or none, and the output is allocated");
}

void check_buffer(const OutputBuffer& buffer, const Destination& destination, const Batch& batch) {
  batch.gpu.check(buffer.bytes, buffer.memory);
  const auto is_input = [&](const Given& given) {
    return std::ranges::any_of(given.tensors, [&](const Tensor& x) { return overlap(x.bytes(), buffer.bytes); });
  };
  const auto is_other = [&](const auto& entry) {
    return &entry.second != &buffer && overlap(entry.second.bytes, buffer.bytes);
  };
  if (std::ranges::none_of(batch.inputs, is_input) && std::ranges::none_of(destination.buffers, is_other)) return;
  throw Error(ErrorKind::bad_input, "it overlaps an input or another output", "give each output memory of its own");
}

}  // namespace

void check_destination(const Destination& destination, const BatchRule& rule, const Batch& batch) {
  batch.gpu.check({}, destination.memory);
  for (const auto& [name, buffer] : destination.buffers) {
    const auto is_named = [&, &name = name](const OutputRule& output) {
      return name == output.name || (output.ragged && name == output.name + ".shape");
    };
    if (std::ranges::none_of(rule.outputs, is_named)) {
      throw Error(ErrorKind::bad_input, fmt::format("the model has no output '{}'", name),
                  "its outputs are " + quoted_list(rule.outputs, &OutputRule::name));
    }
    try {
      check_buffer(buffer, destination, batch);
    } catch (const Error& error) {
      throw error.within(fmt::format("the buffer for output '{}'", name));
    }
  }
}

std::vector<Tensor> outputs_in_place(const Destination& destination, const CompiledStage& stage, int64_t count,
                                     const GpuAccess& gpu) {
  std::vector<Tensor> outputs;
  const std::vector<std::string>& names = stage.stage.results;
  for (std::size_t i = 0; i < stage.outputs.size(); ++i) {
    const DType dtype = stage.outputs[i].dtype;
    const Shape shape = with_axis(stage.outputs[i].shape, 0, count);
    const auto given = destination.buffers.find(names[i]);
    const bool has_buffer = given != destination.buffers.end() && &*std::ranges::find(names, names[i]) == &names[i];
    outputs.push_back(has_buffer ? view_of(names[i], given->second, dtype, shape, false)
                                 : gpu.allocate(dtype, shape, destination.memory));
  }
  return outputs;
}

Outputs deliver(const Outputs& outputs, const Destination& destination, const GpuAccess& gpu) {
  std::vector<Outputs::Entry> delivered;
  for (const auto& [name, tensor] : outputs) {
    const auto given = destination.buffers.find(name);
    delivered.emplace_back(
        name, given == destination.buffers.end()
                  ? gpu.moved_to(destination.memory, tensor)
                  : view_of(name, given->second, tensor.dtype(), tensor.shape(), outputs.contains(name + ".shape")));
  }
  for (const auto& [name, place] : delivered) {
    if (!destination.buffers.contains(name)) continue;
    if (const Tensor& tensor = outputs.at(name); tensor.bytes().data() != place.bytes().data()) gpu.copy(tensor, place);
  }
  return Outputs(std::move(delivered));
}

}  // namespace anybatch::engine
