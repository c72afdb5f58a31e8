#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/ops.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/norm.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::NormRows;

constexpr int64_t block = strip::terms_in_a_tree;

/// The mean of a row, or of its squared distances from `centre`. The second finds the row in cache, and meanwhile
/// prefetches `upcoming`.
template <bool Squares>
HWY_INLINE float mean_of(const float* x, int64_t length, float centre, const float* upcoming) {
  const Floats shift = splat(centre);
  const auto sum_of_block = [&](const float* from) HWY_ATTR {
    return tree_of_lanes(floats, tree<block / lanes>([&](int64_t v) HWY_ATTR {
                           const Floats term = hn::LoadU(floats, from + v * lanes);
                           return Squares ? (term - shift) * (term - shift) : term;
                         }));
  };
  double total = 0;
  int64_t i = 0;
  for (; i + block <= length; i += block) {
    if constexpr (Squares) prefetch<block * cpu::word_bytes>(upcoming + i);
    total += sum_of_block(x + i);
  }
  if (i < length) {
    std::array<float, block> tail{};
    tail.fill(centre);
    std::copy(x + i, x + length, tail.begin());
    total += sum_of_block(tail.data());
  }
  return static_cast<float>(total) / static_cast<float>(length);
}

/// A row of factors or of terms, which may be one number.
class Parameters {
 public:
  HWY_INLINE Parameters(const NormRows::Parameters& all, int64_t row)
      : first_(all.first + row * all.row_step), one_(splat(*first_)), vary_(all.vary_along_row) {}
  HWY_INLINE Floats at(int64_t i) const { return vary_ ? hn::LoadU(floats, first_ + i) : one_; }

 private:
  const float* first_;
  Floats one_;
  bool vary_;
};

/// The last vector overlaps the one before.
HWY_INLINE void write_row(const NormRows& norm, int64_t row, float mean, float factor) {
  const float* x = norm.x + row * norm.pitch;
  float* results = norm.results + row * norm.result_pitch;
  const Parameters scale(norm.scale, row);
  const Parameters bias(norm.bias, row);
  const auto write = [&](int64_t i) HWY_ATTR {
    hn::StoreU((hn::LoadU(floats, x + i) - splat(mean)) * splat(factor) * scale.at(i) + bias.at(i), floats,
               results + i);
  };
  for (int64_t i = 0; i < norm.length - lanes; i += lanes) write(i);
  write(norm.length - lanes);
}

}  // namespace

/// Each pass waits for the end of the one before, so short rows take it in turns.
void normalize_rows(const NormRows& given, int64_t first, int64_t last) {
  const NormRows norm = given;  // A local copy, so that stores cannot alias it.
  std::array<float, 4> means{};
  std::array<float, 4> factors{};
  const int64_t at_once = norm.length <= strip::capacity ? std::ssize(means) : 1;
  for (; first < last; first += at_once) {
    const int64_t count = std::min(at_once, last - first);
    const float* x = norm.x + first * norm.pitch;
    for (int64_t r = 0; norm.centres && r < count; ++r)
      means[r] = mean_of<false>(x + r * norm.pitch, norm.length, 0, x);
    for (int64_t r = 0; r < count; ++r, x += norm.pitch)
      factors[r] = 1 / std::sqrt(mean_of<true>(x, norm.length, means[r], x + count * norm.pitch) + norm.epsilon);
    for (int64_t r = 0; r < count; ++r) write_row(norm, first + r, means[r], factors[r]);
  }
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(normalize_rows);

void cpu::normalize_rows(const NormRows& norm, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(normalize_rows)(norm, first, last);
}

}  // namespace anybatch
#endif
