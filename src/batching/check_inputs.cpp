#include <algorithm>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/text.hpp"
#include "batching/batch.hpp"
#include "data/convert.hpp"

namespace anybatch::engine {
namespace {

/// The declared shape of one sample, without its batch axis.
Shape sample_shape(const InputRule& input) {
  const bool has_axis = input.rank_known && input.batch_axis.kind == BatchAxis::Kind::declared;
  return has_axis ? without_axis(input.shape, input.batch_axis.axis) : input.shape;
}

bool is_sample(const InputRule& input, const Shape& shape) {
  return input.rank_known && shape_fits(shape, sample_shape(input));
}

bool is_batch(const InputRule& input, const Shape& shape) {
  const int axis = input.batch_axis.axis;
  return axis < std::ssize(shape) && (!input.rank_known || is_sample(input, without_axis(shape, axis)));
}

Error wrong_shape(const InputRule& input, const Shape& shape) {
  std::string hint = "give that shape, or set batch_axis if the samples lie along another axis";
  if (input.shared()) {
    hint = fmt::format("all samples share this input; to give each its own, set batch_axis to {}:new", input.name);
  } else if (is_sample(input, shape)) {
    hint = fmt::format("this is one sample: add axis {} (the batch_axis), or give it in a list", input.batch_axis.axis);
  } else if (is_batch(input, shape)) {
    hint = "each entry of a list is one sample, of size 1 on the batch_axis: give a batch as a single tensor";
  } else if (std::string layout = layout_hint(shape, input.shape); !layout.empty()) {
    hint = std::move(layout);
  }
  return {ErrorKind::bad_input,
          fmt::format("got the shape {}, but the model takes {}", to_string(shape), expected_shape(input)), hint};
}

/// Checks the type. The result does not own its memory, which the caller keeps alive through the run.
Tensor borrow(const InputRule& input, const TensorView& given) {
  if (given.dtype() == input.dtype) return {given, nullptr};
  throw Error(
      ErrorKind::bad_input, fmt::format("got {}, but the model takes {}", name_of(given.dtype()), name_of(input.dtype)),
      given.dtype() == DType::u8 ? "convert it first, or pass images and let preprocess do it" : "convert it first");
}

/// Checks one entry of a list, and returns it with a batch axis of size 1.
Tensor check_sample(const InputRule& input, const TensorView& given) {
  Tensor tensor = borrow(input, given);
  const Shape& shape = given.shape();
  const int axis = input.batch_axis.axis;
  const bool batch_of_one = is_batch(input, shape) && shape[axis] == 1;
  if (batch_of_one && (input.rank_known || !input.stacked())) return tensor;
  if (is_sample(input, shape) || (!input.rank_known && axis <= std::ssize(shape))) {
    return tensor.reshaped(with_axis(shape, axis, 1));
  }
  throw wrong_shape(input, shape);
}

std::vector<Tensor> tensors_of(const InputRule& input, const std::vector<Image>& images,
                               const std::optional<Preprocess>& preprocess, const Resampler& resampler) {
  if (!preprocess) {
    throw Error(ErrorKind::bad_input, "got images, but the engine does not know how the model wants them",
                "set preprocess, such as to imagenet or yolo");
  }
  const Preprocessor preprocessor(*preprocess, input.dtype, sample_shape(input));
  std::vector<Tensor> tensors = resample_in_parallel(
      std::ssize(images), [&](int64_t i) { return preprocessor.prepare(images[i]); }, resampler);
  for (Tensor& tensor : tensors) tensor = tensor.reshaped(with_axis(tensor.shape(), input.batch_axis.axis, 1));
  return tensors;
}

Given check_input(const InputRule& input, const Input& given, const std::optional<Preprocess>& preprocess,
                  const Resampler& resampler) {
  const int axis = input.batch_axis.axis;
  if (const auto* whole = std::get_if<TensorView>(&given)) {
    const Tensor tensor = borrow(input, *whole);
    const Shape& shape = tensor.shape();
    if (input.shared() ? !input.rank_known || is_sample(input, shape) : is_batch(input, shape)) return {{tensor}, axis};
    if (input.stacked() && is_sample(input, shape)) return {{tensor.reshaped(with_axis(shape, 0, 1))}};
    throw wrong_shape(input, shape);
  }
  if (input.shared()) {
    throw Error(ErrorKind::bad_input, "got a list of samples, but all samples share this input",
                fmt::format("give one tensor, or set batch_axis to {}:new", input.name));
  }
  if (const auto* images = std::get_if<std::vector<Image>>(&given)) {
    return {tensors_of(input, *images, preprocess, resampler), axis, true};
  }
  Given list{{}, axis, true};
  for (const TensorView& sample : std::get<std::vector<TensorView>>(given)) {
    try {
      list.tensors.push_back(check_sample(input, sample));
    } catch (const Error& error) {
      throw error.within(fmt::format("sample {}", list.tensors.size()));
    }
  }
  return list;
}

std::vector<const Input*> in_model_order(const BatchRule& rule, const Inputs& inputs) {
  std::vector<const Input*> ordered(rule.inputs.size());
  for (const auto& [name, given] : inputs) {
    const std::size_t i = rule.input_index(name);
    if (ordered[i] != nullptr) {
      throw Error(ErrorKind::bad_input, fmt::format("input '{}' is given twice", rule.inputs[i].name));
    }
    ordered[i] = &given;
  }
  const auto missing = std::ranges::find(ordered, nullptr);
  if (missing == ordered.end()) return ordered;
  throw Error(ErrorKind::bad_input, fmt::format("input '{}' is missing", rule.inputs[missing - ordered.begin()].name),
              "the model takes " + quoted_list(rule.inputs, &InputRule::name));
}

Tensor repeated(const Tensor& one, int axis, int64_t count) {
  Tensor all(one.dtype(), resized(one.shape(), axis, count));
  for (int64_t i = 0; i < count; ++i) copy_row(one, 0, all, i, axis);
  return all;
}

int64_t samples_in(const Given& given) {
  return given.listed ? std::ssize(given.tensors) : given.tensors.front().shape()[given.axis];
}

/// Counts the samples, and broadcasts the inputs that were given as one row for all of them.
void count_samples(const BatchRule& rule, Batch& batch) {
  const auto serves_all = [&](std::size_t i) {
    return rule.inputs[i].broadcasts && !batch.inputs[i].listed && samples_in(batch.inputs[i]) == 1;
  };
  const InputRule* counted = nullptr;
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
    const InputRule& input = rule.inputs[i];
    if (input.shared() || serves_all(i)) continue;
    const int64_t samples = samples_in(batch.inputs[i]);
    if (counted != nullptr && samples != batch.samples) {
      throw Error(ErrorKind::bad_input,
                  fmt::format("the inputs disagree on the batch: '{}' has {} samples, but '{}' has {}", counted->name,
                              batch.samples, input.name, samples),
                  "give each input one row for each sample, or set batch_axis: NAME:none for one that all share, or "
                  "new if these are the whole tensors of one sample");
    }
    batch.samples = samples;
    batch.rows_are_samples = batch.rows_are_samples || (input.has_rows() && input.rows() == 1);
    counted = &input;
  }
  for (std::size_t i = 0; i < rule.inputs.size() && batch.samples != 1; ++i) {
    if (!serves_all(i)) continue;
    Tensor& tensor = batch.inputs[i].tensors.front();
    tensor = repeated(batch.gpu.moved_to(Memory::host, tensor), batch.inputs[i].axis, batch.samples);
  }
}

}  // namespace

Error mixed_rows(const BatchRule& rule, int64_t rows) {
  const auto is_free = [](const InputRule& input) { return input.has_rows() && input.rows() < 0; };
  const auto found = std::ranges::find_if(rule.inputs, is_free);
  const InputRule& input = found != rule.inputs.end() ? *found : rule.inputs.front();
  return {ErrorKind::bad_input,
          fmt::format("input '{}' has {} rows on axis {}, and the model does not keep them apart, so they may be "
                      "samples or the parts of one",
                      input.name, rows, input.batch_axis.axis),
          fmt::format("set batch_axis when building: new if the tensors as given are one sample, such as the boxes of "
                      "a picture or the tokens of a text; none to run the model once on them, as ONNX defines it; {} "
                      "to run each row alone; or NAME:AXIS if the samples lie along another axis",
                      input.batch_axis.axis)};
}

Batch check_inputs(const BatchRule& rule, const Inputs& inputs, const std::optional<Preprocess>& preprocess,
                   const GpuAccess& gpu, const Resampler& resampler) {
  const std::vector<const Input*> ordered = in_model_order(rule, inputs);
  Batch batch{.samples = 1, .gpu = gpu};
  for (std::size_t i = 0; i < ordered.size(); ++i) {
    const InputRule& input = rule.inputs[i];
    try {
      batch.inputs.push_back(check_input(input, *ordered[i], preprocess, resampler));
      for (const Tensor& tensor : batch.inputs.back().tensors) gpu.check(tensor.bytes(), tensor.memory());
    } catch (const Error& error) {
      throw error.within(fmt::format("input '{}'", input.name));
    }
    const auto* whole = std::get_if<TensorView>(ordered[i]);
    batch.bare = batch.bare || (whole != nullptr && whole->shape().size() < batch.inputs[i].tensors[0].shape().size());
  }
  count_samples(rule, batch);
  if (rule.batching == Batching::one_only && batch.samples > 1 && !batch.rows_are_samples) {
    throw mixed_rows(rule, batch.samples);
  }
  return batch;
}

}  // namespace anybatch::engine
