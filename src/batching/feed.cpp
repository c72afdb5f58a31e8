#include "batching/feed.hpp"

#include <algorithm>

#include "base/rows.hpp"

namespace anybatch::engine {

InputSlot slot_of(const TensorInfo& input) {
  InputSlot slot{input.name, input.dtype, input.shape, 0};
  if (input.batch_axis.kind == BatchAxis::Kind::none) slot.batch_axis.reset();
  if (input.batch_axis.kind == BatchAxis::Kind::declared) {
    slot.batch_axis = input.batch_axis.axis;
    slot.any_rank = input.shape.empty();
    if (!slot.any_rank) slot.sample.erase(slot.sample.begin() + input.batch_axis.axis);
  }
  return slot;
}

std::optional<Preprocess> preprocess_from(const std::string& text) {
  if (text.empty()) return std::nullopt;
  return parse_preprocess(text);
}

Dataset open_dataset(const std::vector<std::string>& sources, const std::vector<TensorInfo>& inputs,
                     const std::string& preprocess, const Listener& listener, const Resampler& resampler) {
  std::vector<InputSlot> slots(inputs.size());
  std::ranges::transform(inputs, slots.begin(), slot_of);
  return {parse_sources(sources), slots, preprocess_from(preprocess), listener, resampler};
}

Inputs inputs_of(const Dataset& dataset, std::span<const Sample> samples) {
  Inputs inputs;
  for (std::size_t i = 0; i < dataset.slots().size(); ++i) {
    const InputSlot& slot = dataset.slots()[i];
    if (slot.batch_axis) {
      std::vector<TensorView> list(samples.size());
      std::ranges::transform(samples, list.begin(), [&](const Sample& sample) {
        // The batch axis is added, since a sample of unknown rank is ambiguous without it.
        const Tensor& tensor = sample.tensors[i];
        return TensorView(tensor.reshaped(with_axis(tensor.shape(), *slot.batch_axis, 1)));
      });
      inputs[slot.name] = list;
    } else {
      inputs[slot.name] = TensorView(dataset.shared(i));
    }
  }
  return inputs;
}

int batch_axis_of(const Engine& engine, const std::string& name) {
  const auto output = std::ranges::find(engine.outputs(), name, &TensorInfo::name);
  const bool declared = output != engine.outputs().end() && output->batch_axis.kind == BatchAxis::Kind::declared;
  return declared ? output->batch_axis.axis : 0;
}

std::vector<Outputs::Entry> row_of(const Engine& engine, const Outputs& outputs, std::int64_t i) {
  std::vector<Outputs::Entry> row;
  for (const TensorInfo& output : engine.outputs()) {
    Tensor tensor = sample_of(outputs.at(output.name), batch_axis_of(engine, output.name), i);
    if (outputs.contains(output.name + ".shape")) {
      const Tensor sizes = sample_of(outputs.at(output.name + ".shape"), 0, i);
      tensor = with_shape(tensor, {sizes.values<std::int64_t>().begin(), sizes.values<std::int64_t>().end()});
    }
    row.emplace_back(output.name, tensor);
  }
  return row;
}

}  // namespace anybatch::engine
