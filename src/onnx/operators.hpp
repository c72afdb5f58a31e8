#pragma once

#include "onnx/limits.hpp"
#include "onnx/linked_model.hpp"

namespace anybatch::onnx {

class NodeContext;

enum class Trait : std::uint16_t {
  none = 0,
  /// Lowers to several operations, so 16-bit floats are widened first and the results rounded once.
  in_f32 = 1,
  /// Needs the values of its operands, so it runs in a host step unless they are constant.
  on_host = 2,
  /// A TensorRT plugin, which is known by its type whatever the domain.
  any_domain = 4,
  /// Draws random numbers, from a key that the linker adds to its inputs.
  random = 8,
  /// Has convolutions or matrix products, and so a precision to choose.
  multiplies = 16,
  /// Picks among values, so that the least error in them may change its whole result.
  chooses = 32,
  /// Brings scales of its own.
  quantized = 64,
  /// Takes a quantization scale from the whole of its input.
  finds_scale = 128,
  /// Pools regions of its first input, which needs no host step if it has a `sampling_ratio` and takes averages.
  pools_regions = 256,
};
constexpr Trait operator|(Trait a, Trait b) { return static_cast<Trait>(static_cast<int>(a) | static_cast<int>(b)); }

/// How one kind of node is lowered.
struct Operator {
  using OneResult = Value (*)(const NodeContext&);
  using ManyResults = Operands (*)(const NodeContext&);

  /// "Type" or "domain:Type".
  std::string_view name;
  std::variant<OneResult, ManyResults> lower;
  /// The attributes that are implemented, separated by spaces. A node with any other is refused.
  std::string_view attributes;
  Trait traits = Trait::none;
  /// The inputs that must be constant for the node to be part of a device stage.
  std::vector<int> shape_inputs;
  /// For an operator that a host step leaves to the device when it is large: about how many multiply-adds it takes.
  double (*work)(const NodeContext&) = nullptr;
  /// For an operator that meant something else in early opsets, the last of those.
  int last_opset = latest_opset;

  bool is(Trait trait) const { return (static_cast<int>(traits) & static_cast<int>(trait)) != 0; }
  bool takes(std::string_view attribute) const;
};
using Operators = std::vector<Operator>;

struct Family {
  std::string_view title;
  Operators operators;
};

const std::vector<Family>& families();
/// Null if it is not supported.
const Operator* find_operator(std::string_view domain, std::string_view type, int opset = latest_opset);
/// Calls the node's `callable`.
const Operator& callable_operator();
/// One number from all the elements of all its inputs and the attribute "salt".
const Operator& hash_operator();

// One for each file in ops/.
Operators attention_operators();
Operators block_quantized_operators();
Operators control_operators();
Operators convolution_operators();
Operators detection_operators();
Operators elementwise_operators();
Operators fused_attention_operators();
Operators fused_layer_operators();
Operators indexing_operators();
Operators legacy_operators();
Operators matrix_operators();
Operators normalization_operators();
Operators packing_operators();
Operators plugin_operators();
Operators pooling_operators();
Operators quantized_operators();
Operators random_operators();
Operators recurrent_operators();
Operators reduction_operators();
Operators resize_operators();
Operators sampling_operators();
Operators shape_operators();
Operators signal_operators();

}  // namespace anybatch::onnx
