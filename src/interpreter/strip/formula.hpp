#pragma once

#include <optional>
#include <span>
#include <vector>

#include "interpreter/strip/ops.hpp"

// A cheap step spends its time on loading and storing its strips, so common runs of steps have one loop for all. Each
// step still rounds as it does alone.
namespace anybatch::strip {

/// Steps on f32, as a tree. A `select` may choose between any 32-bit values.
struct Formula {
  std::optional<ScalarOp> op;
  std::vector<Formula> terms;
  int operand = 0;  ///< Which one it is, if it has no `op`.
};

inline Formula operator+(const Formula& a, const Formula& b) { return {ScalarOp::add, {a, b}}; }
inline Formula operator-(const Formula& a, const Formula& b) { return {ScalarOp::sub, {a, b}}; }
inline Formula operator*(const Formula& a, const Formula& b) { return {ScalarOp::mul, {a, b}}; }
inline Formula operator<(const Formula& a, const Formula& b) { return {ScalarOp::less, {a, b}}; }
inline Formula maximum(const Formula& a, const Formula& b) { return {ScalarOp::max, {a, b}}; }
inline Formula equal_or_nan(const Formula& a, const Formula& b) {
  return {ScalarOp::bit_or, {{ScalarOp::equal, {a, b}}, {ScalarOp::bit_not, {{ScalarOp::equal, {a, a}}}}}};
}
inline Formula choose(const Formula& test, const Formula& a, const Formula& b) {
  return {ScalarOp::select, {test, a, b}};
}

struct FusedCompute {
  Formula formula;
  Compute compute;
};

/// The longest come first.
std::span<const FusedCompute> fused_computes();

}  // namespace anybatch::strip
