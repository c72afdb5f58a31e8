#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "anybatch/operators.hpp"
#include "base/shape.hpp"

namespace anybatch {
class MappedFile;
}

namespace anybatch::onnx {

/// From this many bytes on, weights are not copied where that can be helped.
constexpr std::size_t large_file = 512 << 20;

/// Bytes that `owner` keeps alive. A model's weights point into them wherever they are aligned.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;
  const MappedFile* file = nullptr;  ///< The owner, if it is one.

  static Bytes owning(std::string bytes);
  /// A large file is mapped. Any other is copied, so that its user is free to write to it again.
  static Bytes of_file(const std::filesystem::path& path);
  Bytes part(std::string_view within) const { return {within, owner, file}; }
};

/// All that a model is read from.
struct Files {
  Bytes model;
  std::map<std::string, Bytes> external;  ///< By the location that the model gives.

  std::size_t size() const;
  /// Throws if one that is mapped has been written to.
  void check_unchanged() const;
};

/// What the user changes in a model, as the options of these names say.
struct LinkOptions {
  std::vector<std::string> outputs;
  std::vector<Bytes> functions;  ///< Files that each hold a function, or a model that has some.
  std::map<std::string, OperatorCallable> callables;
  std::uint64_t seed = 0;
  bool is_quiet = false;  ///< Each random operator draws one number, for all elements and whatever the inputs.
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
  static Model read(const std::filesystem::path& path, LinkOptions options = {});
  static Model parse(Files files, LinkOptions options = {});

  const Files& files() const;
  /// With only the callables that the model uses.
  const LinkOptions& options() const;
  /// Whether it has random operators, whose values depend on all of a call's inputs.
  bool is_random() const;
  /// The same model with `is_quiet` set. In that, rows mix only where the rest of the graph mixes them.
  Model quiet() const;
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

/// The model's bytes and its external weights, whatever operators it has.
Files read_files(const std::filesystem::path& path);
/// A file for LinkOptions::functions, checked.
Bytes read_functions(const std::filesystem::path& path);

}  // namespace anybatch::onnx
