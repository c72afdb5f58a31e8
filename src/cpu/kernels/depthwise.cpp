#include "cpu/kernels/kernels.hpp"
#include "eval/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/depthwise.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::DepthwiseRun;

/// One vector of channels of some pixels. `Narrow` says that there are too few channels to fill it.
template <class T, int Pixels, bool Narrow>
HWY_INLINE void sum_taps(const DepthwiseRun& run, int64_t pixel, int64_t channel) {
  using Product = std::conditional_t<std::is_same_v<T, float>, FloatProduct, ShortProducts>;
  using Lane = typename Product::Lane;
  const Tag<Lane> tag;
  const T* input = static_cast<const T*>(run.input) + pixel * run.input_step + channel;
  std::array<Vector<Lane>, Pixels> sums{};
  sums.fill(hn::Zero(tag));
  for (const cpu::Tap& tap : run.taps) {
    const Vector<Lane> weights = hn::LoadU(tag, static_cast<const Lane*>(run.weights) + tap.weights + channel);
#pragma GCC unroll 8
    for (int p = 0; p < Pixels; ++p) {
      const T* from = input + tap.input + p * run.input_step;
      sums[p] = Product::add(sums[p], Narrow ? load_widened(from, run.channels) : load_widened(from), weights);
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
    if constexpr (std::is_same_v<T, float>) prefetch(run.touched.at(pixel + p) + channel * cpu::word_bytes);
    hn::StoreU(sums[p], tag, static_cast<Lane*>(run.sums) + (pixel + p) * run.channels + channel);
  }
}

/// The last channels overlap those before them, and are simply computed twice.
template <class T, int Pixels>
void sum_pixels(const DepthwiseRun& given, int64_t pixel) {
  const DepthwiseRun run = given;  // A copy, which no store can change.
  if (run.channels < lanes) return sum_taps<T, Pixels, true>(run, pixel, 0);
  for (int64_t c = 0; c < run.channels; c += lanes) {
    sum_taps<T, Pixels, false>(run, pixel, std::min(c, run.channels - lanes));
  }
}

template <class T>
void depthwise(const DepthwiseRun& run) {
  static constexpr std::array by_count{sum_pixels<T, 1>, sum_pixels<T, 2>, sum_pixels<T, 3>,
                                       sum_pixels<T, 4>, sum_pixels<T, 5>, sum_pixels<T, 6>};
  for (int64_t pixel = 0; pixel < run.pixels; pixel += std::ssize(by_count)) {
    by_count[std::min(run.pixels - pixel, std::ssize(by_count)) - 1](run, pixel);
  }
}

}  // namespace

cpu::DepthwiseKernel depthwise_kernel(DType input) {
  if (input == DType::f32) return depthwise<float>;
  return input == DType::u8 ? depthwise<std::uint8_t> : depthwise<std::int8_t>;
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(depthwise_kernel);

cpu::DepthwiseKernel cpu::depthwise_kernel(DType input) { return HWY_DYNAMIC_DISPATCH(depthwise_kernel)(input); }

}  // namespace anybatch
#endif
