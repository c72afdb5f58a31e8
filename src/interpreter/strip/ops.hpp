#pragma once

#include "base/shape.hpp"
#include "graph/scalar.hpp"

// The interpreter's primitives. Each is a vector loop over a strip: a small dense array that stays in the L1 cache.
namespace anybatch::strip {

/// The most elements in a strip.
constexpr int64_t capacity = 1024;
/// A strip can be read and written up to the next multiple of this many elements, so no loop needs a tail.
constexpr int64_t unit = 16;

/// A sum of floats takes this many terms at a time, adds their second half to their first until one is left, and adds
/// that to an f64 total. Rows and columns of vectors can both do so, and missing terms count as 0. So the order
/// depends on each term's position alone: not on the length, the layout or the instruction set.
constexpr int64_t terms_in_a_tree = 32;

/// The type of the SIMD lanes in which elements of `dtype` are computed. Booleans are 0 or 1.
constexpr DType lane_type(DType dtype) {
  if (is_half(dtype)) return DType::f32;
  if (dtype == DType::u32) return DType::i64;
  return dtype < DType::u32 ? DType::i32 : dtype;
}

/// Element i of a row is at i & mask. A mask of 0 broadcasts a value, of which `unit` copies are stored.
struct Operand {
  const void* data = nullptr;
  int64_t mask = 0;
  int64_t pitch = 0;  ///< From row to row, in elements. 0 broadcasts a row.

  template <class T>
  const T* at(int64_t row, int64_t i) const {
    return static_cast<const T*>(data) + row * pitch + (i & mask);
  }
};
constexpr int most_operands = 5;

/// Where a step's values go. Rows are written in order, so one may run over into the next.
struct Results {
  void* data = nullptr;
  int64_t pitch = 0;
  int64_t rows = 1;
  int64_t columns = 0;

  template <class T>
  T* at(int64_t row, int64_t i) const {
    return static_cast<T*>(data) + row * pitch + i;
  }
};

/// Strides, in elements.
struct Pitches {
  int64_t row = 0;
  int64_t column = 0;
};

using Compute = void (*)(const Results& results, const Operand* operands);
/// Reduces a strip into the accumulators `totals`, one for each of its rows or for each of its columns.
using Fold = void (*)(void* totals, const void* strip, int64_t rows, int64_t columns);
using Move = void (*)(void* to, Pitches to_pitches, const void* from, Pitches from_pitches, int64_t rows,
                      int64_t columns);

enum class TotalPer : std::uint8_t { row, column };

/// `lane` is the lane type of the last operand. Not for cast or saturate.
Compute compute_for(ScalarOp op, DType lane);
/// From one lane type to another, or between a type and its lane type.
Compute conversion(DType from, DType to);
/// ScalarOp::saturate, from f32 to the i32 lanes of `to`.
Compute saturation(DType to);
/// The totals have the type of the lanes, except that those of a sum of f32 are f64.
Fold fold_for(ReduceOp op, DType lane, TotalPer per);
Move move_for(std::size_t element_size);
/// A Move of dense rows that computes to = max(to, from). Null for most types.
Move keep_greater_for(DType dtype);

/// The dot products of one row with each of `count` consecutive rows of weights. Any instruction set gives equal bits.
void multiply_row(const float* row, const float* weights, int64_t length, int64_t count, float* results);

/// Scalar fallbacks for what has no vector code: 64-bit lanes and rare functions.
Compute scalar_compute_for(ScalarOp op, DType lane);
Compute scalar_conversion(DType from, DType to);
Fold scalar_fold_for(ReduceOp op, DType lane, TotalPer per);

}  // namespace anybatch::strip
