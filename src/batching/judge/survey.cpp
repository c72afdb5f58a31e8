#include "batching/judge/survey.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "onnx/free_sizes.hpp"

namespace anybatch::engine {
namespace {

/// A sound needs 4,096 samples to leave several frames, and a plan that is made for one frame serves no longer sound.
constexpr std::array<int64_t, 13> likely_sizes = {128, 224, 64, 32, 256, 16, 320, 4096, 640, 8, 4, 3, 2};
constexpr int64_t most_example_elements = int64_t{1} << 22;

/// Sets every free size to `size`, but an image's free channel count to `channels` unless that is 0.
std::optional<CallShapes> guess(const BatchRule& rule, int64_t size, int64_t channels) {
  CallShapes shapes;
  for (const InputRule& input : rule.inputs) {
    if (!input.rank_known) return std::nullopt;
    Shape shape = input.shape;
    if (input.batch_axis.kind == BatchAxis::Kind::declared) shape[input.batch_axis.axis] = rule.model_batch;
    if (channels > 0 && shape.size() == 4 && shape[1] < 0) shape[1] = channels;
    double elements = 1;
    for (int64_t& extent : shape) {
      if (extent < 0) extent = size;
      elements *= static_cast<double>(extent);
    }
    if (input.has_free_size() && elements > most_example_elements) return std::nullopt;
    shapes.push_back(std::move(shape));
  }
  return shapes;
}

Tensor filled(const Type& type, int64_t value) {
  const Tensor element = to_tensor(literal(type.dtype, static_cast<double>(value)));
  Tensor tensor(type.dtype, type.shape);
  for (auto next = tensor.mutable_bytes().begin(); next != tensor.mutable_bytes().end();) {
    next = std::ranges::copy(element.bytes(), next).out;
  }
  return tensor;
}

using OutputTypes = std::vector<Survey::Output>;

/// With each shared input that decides a shape filled with `value`.
Signature filled_with(Signature signature, const BatchRule& rule, int64_t value) {
  for (std::size_t i = 0; i < signature.size(); ++i) {
    const Type& type = signature[i].type;
    if (!rule.inputs[i].joins_plan_key()) continue;
    signature[i].value = filled(type, type.dtype == DType::boolean ? value % 2 : value);
  }
  return signature;
}

/// Guesses in which one named size is the sum of others, as a decoder's mask spans its cache and its new tokens.
std::vector<CallShapes> guess_sums(const BatchRule& rule) {
  constexpr int64_t size = 8;
  constexpr std::size_t most_names = 4;
  const std::optional<CallShapes> equal = guess(rule, size, 0);
  if (!equal) return {};
  std::map<std::string, std::vector<std::pair<std::size_t, std::size_t>>> places_by_name;
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
    const InputRule& input = rule.inputs[i];
    for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
      const bool is_batch = input.has_rows() && std::cmp_equal(axis, input.batch_axis.axis);
      if (input.shape[axis] < 0 && !is_batch) places_by_name[input.dim_names[axis]].emplace_back(i, axis);
    }
  }
  if (places_by_name.size() < 2 || places_by_name.size() > most_names) return {};
  std::vector<CallShapes> all;
  for (const int64_t sum : {2 * size, size + 1}) {
    for (const auto& [name, places] : places_by_name) {
      CallShapes& shapes = all.emplace_back(*equal);
      for (const auto& [i, axis] : places) shapes[i][axis] = sum;
    }
  }
  return all;
}

/// The sizes that are given or fixed, else all that are worth trying.
std::vector<CallShapes> sizes_to_try(const BatchRule& rule, const Options& options) {
  if (!options.shapes.empty()) return {rule.call_shapes(options.shapes.front())};
  if (!rule.sizes_vary()) return {rule.call_shapes({})};
  std::vector<CallShapes> all;
  const auto add_guesses = [&](std::span<const int64_t> sizes) {
    for (const int64_t channels : {3, 1, 0}) {
      for (const int64_t size : sizes) {
        std::optional<CallShapes> shapes = guess(rule, size, channels);
        if (shapes && std::ranges::count(all, *shapes) == 0) all.push_back(std::move(*shapes));
      }
    }
  };
  add_guesses(likely_sizes);
  std::ranges::move(guess_sums(rule), std::back_inserter(all));
  add_guesses(Shape{1});  // Last, since by broadcasting it fits where the model means something else.
  return all;
}

/// Sets to -1 each output size that depends on a free input size. Where the analysis is unsure, the declared shape
/// decides.
void mark_free_sizes(OutputTypes& types, const onnx::Model& model, const BatchRule& rule, const Signature& signature) {
  std::vector<std::vector<onnx::Follows>> free_axes;
  for (std::size_t i = 0; i < signature.size(); ++i) {
    const InputRule& input = rule.inputs[i];
    std::vector<onnx::Follows>& axes = free_axes.emplace_back();
    for (int axis = 0; axis < std::ssize(signature[i].type.shape); ++axis) {
      const bool is_batch = input.has_rows() && input.batch_axis.axis == axis;
      axes.push_back(!is_batch && (!input.rank_known || input.shape[axis] < 0) ? onnx::Follows::yes
                                                                               : onnx::Follows::no);
    }
  }
  const auto marks = onnx::follow_free_sizes(model, signature, free_axes);
  for (std::size_t i = 0; i < types.size(); ++i) {
    std::optional<Type>& type = types[i].type;
    const std::vector<onnx::Dim> declared = model.outputs()[i].dims.value_or(std::vector<onnx::Dim>());
    for (std::size_t axis = 0; type && axis < type->shape.size(); ++axis) {
      const onnx::Follows follows = axis < marks[i].size() ? marks[i][axis] : onnx::Follows::perhaps;
      const bool as_declared = declared.size() == type->shape.size() && declared[axis].size == type->shape[axis];
      if (follows == onnx::Follows::yes || (follows == onnx::Follows::perhaps && !as_declared)) type->shape[axis] = -1;
    }
  }
}

OutputTypes types_of(const onnx::Model& model, const BatchRule& rule, const Signature& signature,
                     const onnx::Stage& stage) {
  OutputTypes types;
  for (const onnx::Declaration& output : model.outputs()) {
    const auto found = std::ranges::find(stage.results, output.name);
    if (found != stage.results.end()) {
      types.push_back({stage.graph.outputs[found - stage.results.begin()].type()});
    } else if (stage.later_types.contains(output.name)) {
      types.push_back({stage.later_types.at(output.name)});
    } else {
      types.push_back({.late = true});
    }
  }
  if (rule.sizes_vary()) mark_free_sizes(types, model, rule, signature);
  return types;
}

/// Leaves in `types` only what `others` agrees with.
void keep_common(OutputTypes& types, const OutputTypes& others) {
  for (std::size_t i = 0; i < types.size(); ++i) {
    std::optional<Type>& type = types[i].type;
    const std::optional<Type>& other = others[i].type;
    if (!type || !other || type->shape.size() != other->shape.size()) {
      types[i] = {.late = true};
      continue;
    }
    for (std::size_t axis = 0; axis < type->shape.size(); ++axis) {
      if (type->shape[axis] != other->shape[axis]) type->shape[axis] = -1;
    }
  }
}

/// The output types that hold for two trial values of the shared inputs that decide shapes. Nothing unless the model
/// accepts both.
std::optional<OutputTypes> types_for_any_values(const onnx::Model& model, const BatchRule& rule,
                                                const CallShapes& shapes) {
  std::vector<OutputTypes> found;
  for (const int64_t value : {1, 2}) {
    const Signature signature = filled_with(rule.signature(shapes), rule, value);
    const std::optional<onnx::Stage> stage = try_lowering(model, signature);
    if (!stage) return std::nullopt;
    found.push_back(types_of(model, rule, signature, *stage));
  }
  keep_common(found.front(), found.back());
  return found.front();
}

/// Lowers one row. The error of a failure adds that the free axis may not be a batch.
onnx::Stage lower_one_call(const onnx::Model& model, const BatchRule& rule, const Signature& signature) {
  try {
    return onnx::lower(model, signature);
  } catch (const Error& error) {
    if (!rule.is_guessed() || (error.kind() != ErrorKind::bad_model && error.kind() != ErrorKind::bad_input)) throw;
    throw Error(error.kind(), "with one row on its free axis, " + error.message(),
                "if that axis holds no samples, set batch_axis to new, or to the axis that does");
  }
}

/// SplitMix64, whose numbers are the same with every standard library.
std::uint64_t next_random(std::uint64_t& state) {
  std::uint64_t z = state += 0x9E37'79B9'7F4A'7C15;
  z = (z ^ (z >> 30)) * 0xBF58'476D'1CE4'E5B9;
  z = (z ^ (z >> 27)) * 0x94D0'49BB'1331'11EB;
  return z ^ (z >> 31);
}

}  // namespace

std::optional<onnx::Stage> try_lowering(const onnx::Model& model, const Signature& signature) {
  try {
    return onnx::lower(model, signature);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::internal) throw;
    return std::nullopt;
  }
}

Survey survey(const onnx::Model& model, const BatchRule& rule, const Options& options) {
  const std::vector<CallShapes> sizes = sizes_to_try(rule, options);
  if (std::ranges::any_of(rule.inputs, &InputRule::joins_plan_key)) {
    for (const CallShapes& shapes : sizes) {
      if (std::optional<OutputTypes> types = types_for_any_values(model, rule, shapes)) return {shapes, *types};
    }
  }
  const bool guessing = rule.sizes_vary() && options.shapes.empty();
  for (const CallShapes& shapes : sizes) {
    const Signature signature = rule.signature(shapes);
    try {
      return {shapes, types_of(model, rule, signature, lower_one_call(model, rule, signature))};
    } catch (const Error& error) {
      if (!guessing || error.kind() == ErrorKind::unsupported || error.kind() == ErrorKind::internal) throw;
    }
  }
  return {.outputs = OutputTypes(model.outputs().size())};
}

std::vector<Signature> examples_for(const onnx::Model& model, const BatchRule& rule, const Options& options) {
  const std::vector<CallShapes> sizes = sizes_to_try(rule, options);
  std::vector<Signature> examples;
  if (std::ranges::any_of(rule.inputs, &InputRule::joins_plan_key)) {
    for (const CallShapes& shapes : sizes) {
      for (const int64_t value : {1, 2, 0}) {
        Signature signature = filled_with(rule.signature(shapes), rule, value);
        if (try_lowering(model, signature)) examples.push_back(std::move(signature));
      }
      if (!examples.empty()) return examples;
    }
  }
  for (const CallShapes& shapes : sizes) {
    if (sizes.size() == 1 || try_lowering(model, rule.signature(shapes))) return {rule.signature(shapes)};
  }
  return examples;
}

Tensor example_tensor(const Type& type, int64_t seed, const ValueRange& range) {
  Tensor tensor(type.dtype, type.shape);
  std::uint64_t state = seed;
  visit_dtype(type.dtype, [&]<class T>(std::type_identity<T>) {
    for (T& element : tensor.mutable_values<T>()) {
      const std::uint64_t bits = next_random(state);
      const float real = range.low + (range.high - range.low) * static_cast<float>(bits >> 40) / (1 << 24);
      if constexpr (std::is_same_v<T, Float16>) {
        element = to_f16(real);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        element = to_bf16(real);
      } else if constexpr (std::is_floating_point_v<T>) {
        element = real;
      } else if constexpr (std::is_same_v<T, bool>) {
        element = (bits & 1) != 0;
      } else {
        const auto index = range.first + static_cast<int64_t>(bits % (range.last - range.first + 1));
        element = static_cast<T>(is_byte(type.dtype) ? static_cast<int64_t>(bits & 0xFF) : index);
      }
    }
  });
  return tensor;
}

}  // namespace anybatch::engine
