#pragma once

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include "interpreter/strip/ops.hpp"
#include "interpreter/strip/shape.hpp"

// A nest's scalar program as instructions on strips. See program.hpp.
namespace anybatch::strip {

/// The axes of the block along which a value varies, and so which elements its strip holds.
enum class Extent : std::uint8_t { uniform = 0, per_row = 1, per_column = 2, full = 3 };

constexpr Extent operator|(Extent a, Extent b) {
  return static_cast<Extent>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}
constexpr bool includes(Extent a, Extent b) { return (a | b) == a; }

/// The bytes of one element of any type.
using Element = std::uint64_t;

namespace action {

struct Constant {
  std::array<Element, unit> strip{};
};

/// Reads elements as they are stored. Its operand, if any, is added to their positions.
struct Load {
  Access from;
  std::vector<Bound> guards;
  Element outside = 0;
};

struct Accumulator {};

struct Inside {
  std::vector<Bound> bounds;
};

/// Broadcasts its operand to a larger extent.
struct Spread {};

struct Apply {
  Compute compute = nullptr;
};

/// Takes (accumulators, strip), updates the accumulators in place and gives them. Max pooling has no strip operand: it
/// reads `loads` straight into the accumulators.
struct Reduce {
  Fold fold = nullptr;
  std::optional<Load> loads;
  Move keep_greater = nullptr;
};

struct Store {
  Affine at;
};

}  // namespace action

struct Node {
  std::variant<action::Constant, action::Load, action::Accumulator, action::Inside, action::Spread, action::Apply,
               action::Reduce, action::Store>
      action;
  DType dtype = DType::f32;
  Extent extent = Extent::uniform;
  /// Whether it changes from one block of the inner loops to the next.
  bool repeats = false;
  int arity = 0;
  std::array<int, most_operands> operands{};
  /// Whether its readers take rows at any pitch, so that a Load or a Spread need not copy them into a strip.
  bool may_be_view = false;
  int64_t element_size = 0;
  Move move = nullptr;  ///< For elements of that size.
};

struct Instruction {
  int node = 0;
  int64_t scratch_offset = 0;  ///< Of its strip, in bytes.
};

/// Instructions that run once for each block of the outer loops or, if `repeats`, for each of the inner loops as well.
struct Pass {
  bool repeats = false;
  std::vector<Instruction> instructions;
};

struct Code {
  Shape loops;
  int outer_loops = 0;
  Block block;
  std::vector<Node> nodes;  ///< The last is the store.
  std::vector<Pass> passes;
  int64_t scratch_bytes = 0;
};

Code compile(const LoopNest& nest, const Block& block);

}  // namespace anybatch::strip
