#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/depthwise.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::Comb;
using cpu::DepthwiseRun;

/// One vector of channels of some pixels. `Narrow` says that there are too few channels to fill it.
template <class T, int Taps, int Stride, int Pixels, bool Narrow>
HWY_INLINE void sum_taps(const DepthwiseRun& run, int64_t pixel, int64_t channel) {
  using Product = std::conditional_t<std::is_same_v<T, float>, FloatProduct, ShortProducts>;
  using Lane = typename Product::Lane;
  constexpr int columns = (Pixels - 1) * Stride + Taps;
  const Tag<Lane> tag;
  const int64_t left = pixel * Stride;
  std::array<Vector<Lane>, Pixels> sums{};
  sums.fill(hn::Zero(tag));
  for (const cpu::Tap& comb : run.combs) {
    std::array<Vector<Lane>, Taps> weights{};
#pragma GCC unroll 8
    for (int t = 0; t < Taps; ++t) {
      weights[t] = hn::LoadU(tag, static_cast<const Lane*>(run.weights) + comb.weights + t * run.channels + channel);
    }
    int64_t at = comb.input + left * run.column_step + channel;
#pragma GCC unroll 24
    for (int c = 0; c < columns; ++c, at += run.column_step) {
      // Only the outer columns can be padding, so the others are not even tested.
      if (c < Taps - 1 && c < run.first_column - left) continue;
      if (c > columns - Taps && c >= run.last_column - left) continue;
      const T* from = static_cast<const T*>(run.input) + at;
      const Vector<Lane> x = Narrow ? load_widened(from, run.channels) : load_widened(from);
#pragma GCC unroll 8
      for (int p = 0; p < Pixels; ++p) {
        if (const int t = c - p * Stride; t >= 0 && t < Taps) sums[p] = Product::add(sums[p], x, weights[t]);
      }
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    if (run.finish) {
#pragma GCC unroll 8
      for (int p = 0; p < Pixels; ++p) finish_vector(*run.finish, sums[p], pixel + p, channel);
      return;
    }
  }
#pragma GCC unroll 8
  for (int p = 0; p < Pixels; ++p) {
    if constexpr (std::is_same_v<T, float>) prefetch(run.result.at(pixel + p) + channel * cpu::word_bytes);
    hn::StoreU(sums[p], tag, static_cast<Lane*>(run.sums) + (pixel + p) * run.channels + channel);
  }
}

/// The last vector of channels overlaps the one before, so no tail loop is needed.
template <class T, int Taps, int Stride, int Pixels>
HWY_NOINLINE void sum_pixels(const DepthwiseRun& given, int64_t pixel) {
  const DepthwiseRun run = given;  // A local copy, so that stores cannot alias it.
  if constexpr (Taps == 1) {
    if (run.channels < lanes) return sum_taps<T, Taps, Stride, Pixels, true>(run, pixel, 0);
  }
  for (int64_t c = 0; c < run.channels; c += lanes) {
    sum_taps<T, Taps, Stride, Pixels, false>(run, pixel, std::min(c, run.channels - lanes));
  }
}

/// Computes from `pixel` on. The remainder goes to successively smaller tiles.
template <class T, int Taps, int Stride, int Pixels>
void depthwise(const DepthwiseRun& run, int64_t pixel) {
  for (; pixel + Pixels <= run.pixels; pixel += Pixels) sum_pixels<T, Taps, Stride, Pixels>(run, pixel);
  if constexpr (Pixels > 1) depthwise<T, Taps, Stride, (Pixels + 1) / 2>(run, pixel);
}

template <class T, int Taps, int Stride>
void slide(const DepthwiseRun& run) {
  depthwise<T, Taps, Stride, DepthwiseRun::pixels_at_once>(run, 0);
}

template <class T>
cpu::DepthwiseKernel kernel_for(Comb comb) {
  if (comb == Comb{1, 1}) return slide<T, 1, 1>;
  if (comb == Comb{3, 1}) return slide<T, 3, 1>;
  if (comb == Comb{3, 2}) return slide<T, 3, 2>;
  if (comb == Comb{5, 1}) return slide<T, 5, 1>;
  if (comb == Comb{5, 2}) return slide<T, 5, 2>;
  return comb == Comb{7, 1} ? slide<T, 7, 1> : nullptr;
}

/// One vector of channels of some pixels. Each channel is a depthwise filter for every filter of its group, so lanes
/// are exchanged only once, after all the taps.
template <int Size, int Pixels>
HWY_INLINE void sum_groups(const DepthwiseRun& run, int64_t pixel, int64_t channel) {
  const float* block = static_cast<const float*>(run.weights) + channel / cpu::group_block * run.block_weights +
                       channel % cpu::group_block;
  std::array<Floats, Pixels * Size> sums{};
  sums.fill(hn::Zero(floats));
  for (const cpu::Tap& tap : run.combs) {
    const float* from = static_cast<const float*>(run.input) + tap.input + pixel * run.column_step + channel;
    std::array<Floats, Pixels> x{};
#pragma GCC unroll 8
    for (int p = 0; p < Pixels; ++p) x[p] = hn::LoadU(floats, from + p * run.column_step);
#pragma GCC unroll 8
    for (int j = 0; j < Size; ++j) {
      const Floats weight = hn::LoadU(floats, block + tap.weights + j * cpu::group_block);
#pragma GCC unroll 8
      for (int p = 0; p < Pixels; ++p) sums[p * Size + j] = FloatProduct::add(sums[p * Size + j], x[p], weight);
    }
  }
#pragma GCC unroll 8
  for (int p = 0; p < Pixels; ++p) {
    Floats total = sums[p * Size];
#pragma GCC unroll 8
    for (int j = 1; j < Size; ++j)
      total += hn::TableLookupLanes(sums[p * Size + j], hn::IndicesFromVec(floats, hn::Iota(ints, 0) ^ splat(j)));
    if (run.finish) {
      finish_vector(*run.finish, total, pixel + p, channel);
    } else {
      hn::StoreU(total, floats, static_cast<float*>(run.sums) + (pixel + p) * run.channels + channel);
    }
  }
}

constexpr int most_accumulators = cpu::GemmKernels::max_rows * max_vectors;

template <int Size, int Pixels = std::min(most_accumulators / Size, max_vectors + 2)>
void small_groups(const DepthwiseRun& given, int64_t pixel) {
  const DepthwiseRun run = given;  // A local copy, so that stores cannot alias it.
  for (; pixel + Pixels <= run.pixels; pixel += Pixels) {
    for (int64_t c = 0; c < run.channels; c += lanes) sum_groups<Size, Pixels>(run, pixel, c);
  }
  if constexpr (Pixels > 1) small_groups<Size, Pixels / 2>(run, pixel);
}

template <int Size>
cpu::DepthwiseKernel kernel_for_groups(int64_t size) {
  if constexpr (Size < lanes) {
    if (size == Size) return [](const DepthwiseRun& run) { small_groups<Size>(run, 0); };
    return kernel_for_groups<2 * Size>(size);
  }
  return nullptr;
}

}  // namespace

cpu::DepthwiseKernel small_group_kernel(int64_t size) { return kernel_for_groups<2>(size); }

cpu::DepthwiseKernel depthwise_kernel(DType input, Comb comb) {
  if (input == DType::f32) return kernel_for<float>(comb);
  return input == DType::u8 ? kernel_for<std::uint8_t>(comb) : kernel_for<std::int8_t>(comb);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(depthwise_kernel);
HWY_EXPORT(small_group_kernel);

cpu::DepthwiseKernel cpu::small_group_kernel(int64_t size) { return HWY_DYNAMIC_DISPATCH(small_group_kernel)(size); }

cpu::DepthwiseKernel cpu::depthwise_kernel(DType input, Comb comb) {
  return HWY_DYNAMIC_DISPATCH(depthwise_kernel)(input, comb);
}

}  // namespace anybatch
#endif
