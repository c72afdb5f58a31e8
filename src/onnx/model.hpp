#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/shape.hpp"

namespace anybatch::onnx {

/// Bytes that `owner` keeps alive. A model's weights point into them wherever they are aligned.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;

  static Bytes owning(std::string bytes);
};

/// All that a model is read from.
struct Files {
  Bytes model;
  std::map<std::string, Bytes> external;  ///< By the location that the model gives.
};

/// A declared size.
struct Dim {
  std::optional<int64_t> size;  ///< None if it is free.
  std::string symbol;           ///< The name of a free size, if it has one.
};

/// An input or output as the model declares it.
struct Declaration {
  std::string name;
  std::optional<DType> dtype;            ///< Every input has one.
  std::optional<std::vector<Dim>> dims;  ///< None if even the rank is left open.
  bool decides_shape = false;            ///< A small input whose value, if lowering is given it, settles a shape.
};

/// A node of the main graph, by names alone.
struct NodeOutline {
  std::string origin;  ///< Unique, and what Value::origin gives.
  std::string type;
  std::vector<std::string> inputs;  ///< With what its subgraphs read.
  std::vector<std::string> outputs;
  /// The traits of its operator, or of any in its subgraphs.
  bool multiplies = false;
  bool chooses = false;
  bool is_quantized = false;
};

struct LinkedModel;

/// A checked ONNX model, all of whose operators can be lowered. Immutable, and cheap to copy.
class Model {
 public:
  /// Also reads the model's external weights, which must lie in its folder.
  static Model read(const std::filesystem::path& path);
  static Model parse(Files files);

  const Files& files() const;
  /// Without the initializers that old models list among their inputs.
  const std::vector<Declaration>& inputs() const;
  const std::vector<Declaration>& outputs() const;
  /// In running order, with functions inlined and each initializer as a Constant.
  std::vector<NodeOutline> outline() const;

  const std::shared_ptr<const LinkedModel>& linked() const { return linked_; }

 private:
  explicit Model(std::shared_ptr<const LinkedModel> linked) : linked_(std::move(linked)) {}

  std::shared_ptr<const LinkedModel> linked_;
};

}  // namespace anybatch::onnx
