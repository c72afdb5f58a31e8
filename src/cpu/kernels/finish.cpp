#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/finish.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::Activation;
using cpu::FinishKernel;
using cpu::FinishTile;

HWY_INLINE Floats as_floats(Floats x) { return x; }
HWY_INLINE Floats as_floats(Ints x) { return hn::ConvertTo(floats, x); }
HWY_INLINE Floats as_floats(Floats x, Ints /*offset*/) { return x; }
HWY_INLINE Floats as_floats(Ints x, Ints offset) { return as_floats(x + offset); }

/// What follows the activation, for one vector. `Residual` may be void.
template <class Sum, class Residual, class Result, bool Whole>
HWY_INLINE void store_result(const FinishTile& tile, Floats x, int64_t row, int64_t column) {
  if constexpr (!std::is_void_v<Residual>) {
    const auto* from = static_cast<const Residual*>(tile.residual) + row * tile.residual_pitch + column;
    const Floats residual = as_floats(Whole ? load_widened(from) : load_widened(from, tile.columns));
    x = hn::MulAdd(residual, splat(tile.residual_scale), x);
  }
  x = at_most(at_least(x, splat(tile.lowest)), splat(tile.highest));
  Vector<Result> y;
  if constexpr (sizeof(Result) == 1) {
    if (std::is_same_v<Sum, float> || std::is_same_v<Residual, float>) x = hn::IfThenZeroElse(hn::IsNaN(x), x);
    y = low_bytes(hn::BitCast(ints, x + splat(rounding_shift)) + splat(tile.zero_point));
  } else {
    y = x;
  }
  Result* to = static_cast<Result*>(tile.result) + row * tile.result_pitch + column;
  Whole ? hn::StoreU(y, Tag<Result>(), to) : store_first(y, to, tile.columns);
}

/// Finishes one vector of columns in `Rows` rows. `Whole` says that the tile's columns fill the vector.
template <class Sum, class Residual, class Result, bool Whole, int Rows>
HWY_INLINE void finish_rows(const FinishTile& tile, Ints offset, Floats scale, Floats bias, int64_t row,
                            int64_t column) {
  std::array<Floats, Rows> xs{};
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    const Sum* sums = static_cast<const Sum*>(tile.sums) + (row + r) * tile.sums_pitch + column;
    xs[r] = hn::MulAdd(as_floats(load_widened(sums), offset), scale, bias);
  }
  if (tile.activation == Activation::swish) {
#pragma GCC unroll 4
    for (Floats& x : xs) x = swish(x);
  } else if (tile.activation == Activation::gelu) {
#pragma GCC unroll 4
    for (Floats& x : xs) x = gelu(x);
  } else if (tile.activation == Activation::gelu_tanh) {
#pragma GCC unroll 4
    for (Floats& x : xs) x = gelu_tanh(x);
  } else if (tile.activation == Activation::hard_swish) {
    const auto [slope, start, lowest, highest] = tile.ramp;
#pragma GCC unroll 4
    for (Floats& x : xs)
      x *= at_most(at_least(hn::MulAdd(x, splat(slope), splat(start)), splat(lowest)), splat(highest));
  } else if (tile.activation == Activation::leaky) {
    const Floats leak = hn::LoadU(floats, tile.leak + column);
#pragma GCC unroll 4
    for (Floats& x : xs) x = hn::IfThenElse(x < hn::Zero(floats), x * leak, x);
  }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) store_result<Sum, Residual, Result, Whole>(tile, xs[r], row + r, column);
}

/// The last vector of columns overlaps the one before, so no tail loop is needed.
template <class Sum, class Residual, class Result, bool Whole, int Rows>
HWY_INLINE void finish_tile(const FinishTile& tile) {
  for (int64_t next = 0; next < tile.columns; next += lanes) {
    const int64_t column = Whole ? std::min(next, tile.columns - lanes) : 0;
    const Ints offset = tile.offset != nullptr ? hn::LoadU(ints, tile.offset + column) : hn::Zero(ints);
    const Floats scale = tile.has_one_scale ? splat(*tile.scale) : hn::LoadU(floats, tile.scale + column);
    const Floats bias = hn::LoadU(floats, tile.bias + column);
    int64_t row = 0;
    for (; row + Rows <= tile.rows; row += Rows) {
      finish_rows<Sum, Residual, Result, Whole, Rows>(tile, offset, scale, bias, row, column);
    }
    for (; Rows > 1 && row < tile.rows; ++row) {
      finish_rows<Sum, Residual, Result, Whole, 1>(tile, offset, scale, bias, row, column);
    }
  }
}

template <class Sum, class Residual, class Result>
void finish(const FinishTile& given) {
  const FinishTile tile = given;  // A local copy, so that stores cannot alias it.
  if (tile.columns < lanes) return finish_tile<Sum, Residual, Result, false, 1>(tile);
  if (tile.activation == Activation::none) return finish_tile<Sum, Residual, Result, true, 1>(tile);
  // An activation is one long dependency chain, so several rows are interleaved to hide its latency.
  finish_tile<Sum, Residual, Result, true, 4>(tile);
}

/// Signed and unsigned results differ only in their limits.
template <class Sum, class Residual>
FinishKernel finish_to(DType result) {
  return result == DType::f32 ? finish<Sum, Residual, float> : finish<Sum, Residual, std::uint8_t>;
}

template <class Sum>
FinishKernel finish_with(std::optional<DType> residual, DType result) {
  if (!residual) return finish_to<Sum, void>(result);
  if (*residual == DType::f32) return finish_to<Sum, float>(result);
  return *residual == DType::u8 ? finish_to<Sum, std::uint8_t>(result) : finish_to<Sum, std::int8_t>(result);
}

}  // namespace

FinishKernel finish_kernel(DType sums, std::optional<DType> residual, DType result) {
  return sums == DType::f32 ? finish_with<float>(residual, result) : finish_with<std::int32_t>(residual, result);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(finish_kernel);

cpu::FinishKernel cpu::finish_kernel(DType sums, std::optional<DType> residual, DType result) {
  return HWY_DYNAMIC_DISPATCH(finish_kernel)(sums, residual, result);
}

}  // namespace anybatch
#endif
