#include "anybatch/detect.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "base/text.hpp"
#include "batching/feed.hpp"
#include "batching/image_list.hpp"
#include "data/image_facts.hpp"
#include "detect/decoder.hpp"
#include "engine/access.hpp"

namespace anybatch {
namespace {

/// The number of the one input that takes the images themselves.
std::size_t image_input(const std::vector<InputSlot>& slots) {
  if (std::ssize(slots) - std::ranges::count_if(slots, follows_from_image) == 1)
    return std::ranges::find_if_not(slots, follows_from_image) - slots.begin();
  throw Error(ErrorKind::bad_input,
              "detect gives only images, but the model has the inputs " + quoted_list(slots, &InputSlot::name),
              "run it with each input by name");
}

Preprocessor preprocessor_for(const InputSlot& slot, const Engine& engine) {
  const std::optional<Preprocess>& preprocess = engine::preprocess_of(engine);
  if (!preprocess) {
    throw Error(ErrorKind::bad_input, "detect: the engine does not know how the model wants its images",
                "set preprocess, such as to yolo");
  }
  try {
    return {*preprocess, slot.dtype, slot.sample};
  } catch (const Error& error) {
    throw error.within(fmt::format("input '{}'", slot.name));
  }
}

}  // namespace

std::vector<std::vector<Detection>> detect(const Engine& engine, const std::vector<Image>& images,
                                           const DetectOptions& options, const Listener& listener) {
  const Decoder decoder(engine, options);
  if (images.empty()) return {};
  std::vector<InputSlot> slots(engine.inputs().size());
  std::ranges::transform(engine.inputs(), slots.begin(), engine::slot_of);
  const std::size_t pixels = image_input(slots);
  const Preprocessor preprocessor = preprocessor_for(slots[pixels], engine);
  const std::int64_t each = engine::images_at_a_time(engine.inputs()[pixels], *engine::preprocess_of(engine));
  std::vector<std::vector<Detection>> objects(images.size());
  for (std::int64_t first = 0; first < std::ssize(images); first += each) {
    listener.progress("detecting", first, std::ssize(images));
    std::vector<Sample> samples(std::min(each, std::ssize(images) - first));
    const auto prepare = [&](std::int64_t i) {
      const Image image = images[first + i].decoded();
      samples[i].placement = preprocessor.place(image);
      return preprocessor.prepare(image);
    };
    std::vector<Tensor> tensors;
    engine::with_threads_of(
        engine, [&] { tensors = resample_in_parallel(std::ssize(samples), prepare, engine::resampler_of(engine)); });
    Inputs inputs;
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      std::vector<TensorView> list;
      for (std::size_t i = 0; i < samples.size(); ++i) {
        Sample& sample = samples[i];
        sample.tensors.push_back(slot == pixels ? tensors[i] : fact_of_image(slots[slot], *sample.placement));
        list.push_back(sample.tensors.back());
      }
      inputs[slots[slot].name] = std::move(list);
    }
    const Outputs outputs = engine.run(inputs, listener);
    engine::with_threads_of(engine, [&] {
      parallel_for(std::ssize(samples), [&](std::int64_t i) {
        objects[first + i] = decoder.decode(engine::row_of(engine, outputs, i), samples[i]).objects;
      });
    });
  }
  return objects;
}

}  // namespace anybatch
