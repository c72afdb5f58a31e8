#include "cli/trtexec/inputs.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/system/files.hpp"
#include "batching/judge/survey.hpp"
#include "data/convert.hpp"
#include "data/formats.hpp"
#include "engine/access.hpp"

namespace anybatch::cli {
namespace {

/// By the name of each input that a pattern matches. An exact name beats a wildcard.
template <class Value>
std::map<std::string, Value> resolved(const std::map<std::string, Value>& given, std::string_view flag,
                                      const onnx::Model& model) {
  std::vector<std::string> names(model.inputs().size());
  std::ranges::transform(model.inputs(), names.begin(), &onnx::Declaration::name);
  std::map<std::string, Value> result;
  for (const auto& [pattern, value] : given) {
    bool used = false;
    for (const std::string& name : names) {
      if (!name_matches(pattern, name)) continue;
      used = true;
      if (pattern == name || !given.contains(name)) result[name] = value;
    }
    if (used) continue;
    throw Error(ErrorKind::bad_option, fmt::format("--{}: the model has no input '{}'", flag, pattern),
                fmt::format("its inputs are '{}'", fmt::join(names, "', '")));
  }
  return result;
}

/// What one flag of shapes says. For an input that is itself a shape, trtexec's numbers are its values.
struct Profile {
  Profile(const TrtexecFlags& flags, std::string_view flag, const onnx::Model& model)
      : shapes(resolved(flags.shapes(flag), flag, model)) {
    for (const onnx::Declaration& input : model.inputs()) {
      const auto given = shapes.find(input.name);
      if (given == shapes.end() || !input.decides_shape || is_float(*input.dtype)) continue;
      if (!input.dims || input.dims->size() > 1) continue;
      const Shape numbers = given->second;
      const Shape shape(input.dims->size(), std::ssize(numbers));
      if ((input.dims->empty() ? 1 : input.dims->front().size) != std::ssize(numbers)) continue;
      values[input.name] = convert_input(Tensor::copy_of({std::span(numbers), shape}), *input.dtype);
      given->second = shape;
    }
  }

  std::map<std::string, Shape> shapes;
  std::map<std::string, Tensor> values;
};

Tensor loaded(const std::string& file, const std::string& name, const Tensor& like) {
  try {
    require_raw(file, like.dtype());
    const std::string bytes = read_file(file);
    if (bytes.size() == like.bytes().size()) {
      return Tensor::copy_of({like.dtype(), like.shape(), std::as_bytes(std::span(bytes))});
    }
    throw Error(ErrorKind::bad_input, fmt::format("'{}' has {}", file, bytes.size()),
                "a raw file has no header and holds the input's own type; --shapes gives its sizes");
  } catch (const Error& error) {
    throw error.within(fmt::format("--loadInputs: '{}' is {} {} and takes {} bytes", name, name_of(like.dtype()),
                                   to_string(like.shape()), like.bytes().size()));
  }
}

}  // namespace

std::vector<std::map<std::string, Shape>> shapes_to_compile(const TrtexecFlags& flags, const onnx::Model& model) {
  std::vector<std::map<std::string, Shape>> shapes;
  for (const char* flag : {"optShapes", "shapes", "minShapes", "maxShapes"}) {
    if (flags.has(flag)) shapes.push_back(Profile(flags, flag, model).shapes);
  }
  return shapes;
}

std::map<std::string, Tensor> make_inputs(const TrtexecFlags& flags, const Engine& engine, const Listener& listener) {
  const onnx::Model& model = engine::model_of(engine);
  const auto& built_for = engine::options_of(engine).shapes;
  auto [shapes, tensors] = Profile(flags, "shapes", model);
  if (!built_for.empty()) shapes.insert(built_for[0].begin(), built_for[0].end());
  tensors.merge(Profile(flags, "optShapes", model).values);
  for (int64_t seed = 0; const TensorInfo& input : engine.inputs()) {
    Shape shape = input.shape;
    if (flags.has("batch") && input.batch_axis.kind == BatchAxis::Kind::declared && !shape.empty()) {
      shape[input.batch_axis.axis] = static_cast<int64_t>(flags.number("batch", 1));
    }
    if (shapes.contains(input.name)) shape = shapes.at(input.name);
    if (std::ranges::count(shape, -1) > 0) {
      std::ranges::replace(shape, -1, 1);
      listener.warning(fmt::format("No shape was given for {}, so it is {}", input.name, fmt::join(shape, "x")));
    }
    tensors.try_emplace(input.name, engine::example_tensor({input.dtype, shape}, seed++));
  }
  engine::shrink_into_range(tensors, engine);
  const auto files = flags.named_values("loadInputs");
  for (const auto& [name, file] : resolved<std::string>({files.rbegin(), files.rend()}, "loadInputs", model)) {
    tensors[name] = loaded(file, name, tensors[name]);
  }
  return tensors;
}

}  // namespace anybatch::cli
