#include "engine/survey.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"

namespace anybatch::engine {
namespace {

constexpr std::array<int64_t, 13> likely_sizes = {128, 224, 64, 32, 256, 16, 320, 640, 8, 4, 3, 2, 1};
constexpr int64_t most_example_elements = int64_t{1} << 22;

/// Each free size as `size`; an image's free channel count as `channels`, where that is not 0.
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

/// Inputs whose value decides a shape are filled with `value`, or are left unknown.
OutputTypes lower_at(const onnx::Model& model, const BatchRule& rule, const CallShapes& shapes,
                     std::optional<int64_t> value = std::nullopt) {
  std::vector<onnx::StageInput> signature = rule.signature(shapes);
  for (std::size_t i = 0; value && i < shapes.size(); ++i) {
    const Type& type = signature[i].type;
    if (rule.inputs[i].joins_plan_key())
      signature[i].value = filled(type, type.dtype == DType::boolean ? *value % 2 : *value);
  }
  const onnx::Stage stage = onnx::lower(model, signature);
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
  return types;
}

/// Nothing if the model does not take these sizes or values.
template <class Lower>
std::optional<OutputTypes> attempt(const Lower& lower) {
  try {
    return lower();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::unsupported || error.kind() == ErrorKind::internal) throw;
    return std::nullopt;
  }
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

OutputTypes types_at(const onnx::Model& model, const BatchRule& rule, const CallShapes& shapes) {
  if (std::ranges::any_of(rule.inputs, &InputRule::joins_plan_key)) {
    std::optional<OutputTypes> ones = attempt([&] { return lower_at(model, rule, shapes, 1); });
    const std::optional<OutputTypes> twos = attempt([&] { return lower_at(model, rule, shapes, 2); });
    if (ones && twos) {
      keep_common(*ones, *twos);
      return *ones;
    }
  }
  return lower_at(model, rule, shapes);
}

bool uses_size(const BatchRule& rule, const CallShapes& shapes, int64_t size) {
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const Shape& declared = rule.inputs[i].shape;
    for (std::size_t axis = 0; axis < declared.size(); ++axis) {
      if (declared[axis] < 0 && shapes[i][axis] == size) return true;
    }
  }
  return false;
}

/// SplitMix64, whose numbers are the same with every standard library.
std::uint64_t next_random(std::uint64_t& state) {
  std::uint64_t z = state += 0x9E37'79B9'7F4A'7C15;
  z = (z ^ (z >> 30)) * 0xBF58'476D'1CE4'E5B9;
  z = (z ^ (z >> 27)) * 0x94D0'49BB'1331'11EB;
  return z ^ (z >> 31);
}

}  // namespace

Survey survey(const onnx::Model& model, const BatchRule& rule, const Options& options) {
  Survey found{.outputs = OutputTypes(model.outputs().size())};
  if (!rule.sizes_vary() || !options.shapes.empty()) {
    const CallShapes shapes = options.shapes.empty() ? rule.call_shapes({}) : rule.call_shapes(options.shapes.front());
    found = {shapes, types_at(model, rule, shapes)};
    if (!rule.sizes_vary()) return found;
  }
  std::vector<CallShapes> tried;
  for (const int64_t channels : {3, 1, 0}) {
    for (const int64_t size : likely_sizes) {
      const std::optional<CallShapes> shapes = guess(rule, size, channels);
      if (!shapes || std::ranges::count(tried, *shapes) > 0) continue;
      if (found.example && uses_size(rule, *found.example, size)) continue;
      tried.push_back(*shapes);
      const std::optional<OutputTypes> types = attempt([&] { return types_at(model, rule, *shapes); });
      if (!types) continue;
      if (found.example) {
        keep_common(found.outputs, *types);
        return found;
      }
      found = {shapes, *types};
    }
  }
  return found;
}

Tensor example_tensor(const Type& type, int64_t sample) {
  // Floats come in several ranges, so that a statistic taken across samples shows. Wider integers may be indices.
  constexpr std::array<std::pair<float, float>, 3> ranges = {{{0, 1}, {-2, 2}, {0, 8}}};
  const float low = ranges.at(sample % ranges.size()).first;
  const float width = ranges.at(sample % ranges.size()).second - low;
  Tensor tensor(type.dtype, type.shape);
  std::uint64_t state = sample;
  visit_dtype(type.dtype, [&]<class T>(std::type_identity<T>) {
    for (T& element : tensor.mutable_values<T>()) {
      const std::uint64_t bits = next_random(state);
      const float real = low + width * static_cast<float>(bits >> 40) / (1 << 24);
      if constexpr (std::is_same_v<T, Float16>) {
        element = to_f16(real);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        element = to_bf16(real);
      } else if constexpr (std::is_floating_point_v<T>) {
        element = real;
      } else {
        element = static_cast<T>(is_byte(type.dtype) ? bits & 0xFF : bits & 1);
      }
    }
  });
  return tensor;
}

}  // namespace anybatch::engine
