#include "engine/feed.hpp"

#include <algorithm>

namespace anybatch::engine {

InputSlot slot_of(const TensorInfo& input) {
  InputSlot slot{input.name, input.dtype, input.shape, 0};
  if (input.batch_axis.kind == BatchAxis::Kind::none) slot.batch_axis.reset();
  if (input.batch_axis.kind == BatchAxis::Kind::declared) {
    slot.batch_axis = input.batch_axis.axis;
    // An input whose rank the model leaves open has no sizes at all.
    if (!slot.sample.empty()) slot.sample.erase(slot.sample.begin() + input.batch_axis.axis);
  }
  return slot;
}

std::optional<Preprocess> preprocess_from(const std::string& text) {
  if (text.empty()) return std::nullopt;
  return parse_preprocess(text);
}

Dataset open_dataset(const std::vector<std::string>& sources, const std::vector<TensorInfo>& inputs,
                     const std::string& preprocess, const Listener& listener) {
  std::vector<InputSlot> slots(inputs.size());
  std::ranges::transform(inputs, slots.begin(), slot_of);
  return {parse_sources(sources), slots, preprocess_from(preprocess), listener};
}

Inputs inputs_of(const Dataset& dataset, std::span<const Sample> samples) {
  Inputs inputs;
  for (std::size_t i = 0; i < dataset.slots().size(); ++i) {
    const InputSlot& slot = dataset.slots()[i];
    if (slot.batch_axis) {
      std::vector<TensorView> list(samples.size());
      std::ranges::transform(samples, list.begin(),
                             [&](const Sample& sample) { return TensorView(sample.tensors[i]); });
      inputs[slot.name] = list;
    } else {
      inputs[slot.name] = TensorView(dataset.shared(i));
    }
  }
  return inputs;
}

}  // namespace anybatch::engine
