#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/ops.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/softmax.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

constexpr int64_t block = strip::terms_in_a_tree;
constexpr int vectors = block / lanes;

/// exp(x) for x <= 0, in fewer steps. What would be subnormal is 0.
HWY_INLINE Floats weight_of(Floats x) {
  const auto vanishes = x < splat(-87.33F);
  const auto [n, fraction] = exponential(hn::IfThenZeroElse(vanishes, x));
  const Floats scale = power_of_two(n);
  return hn::IfThenZeroElse(vanishes, hn::MulAdd(fraction, scale, scale));
}

/// The four passes over a row, in blocks. The last is in `tail_`, padded with minus infinity, whose weight is 0.
template <bool Logarithm>
class Row {
 public:
  HWY_INLINE void start(const float* x, float* results, int64_t length) {
    x_ = x;
    results_ = results;
    whole_ = length / block * block;
    rest_ = length - whole_;
    if (rest_ == 0) return;
    tail_.fill(-std::numeric_limits<float>::infinity());
    std::copy_n(x + whole_, rest_, tail_.begin());
  }

  /// It may miss a NaN, which then reaches the whole row through the sum.
  HWY_INLINE void find_largest() {
    std::array<Floats, vectors> tops{};
    tops.fill(splat(x_[0]));
    for_each_block([&](const float* from, float* /*to*/) HWY_ATTR {
      for (int v = 0; v < vectors; ++v) tops[v] = hn::Max(tops[v], hn::LoadU(floats, from + v * lanes));
    });
    for (const Floats top : tops) tops[0] = hn::Max(tops[0], top);
    largest_ = hn::GetLane(hn::MaxOfLanes(floats, tops[0]));
  }

  HWY_INLINE void weigh() {
    const Floats largest = splat(largest_);
    Floats ties = hn::Zero(floats);
    for_each_block([&](const float* from, float* to) HWY_ATTR {
      for (int64_t i = 0; i < block; i += lanes) {
        const Floats shifted = hn::LoadU(floats, from + i) - largest;
        const auto is_top = shifted == hn::Zero(floats);
        hn::StoreU(Logarithm ? hn::IfThenZeroElse(is_top, weight_of(shifted)) : weight_of(shifted), floats, to + i);
        if constexpr (Logarithm) ties += hn::IfThenElseZero(is_top, splat(1.F));
      }
    });
    if constexpr (Logarithm) ties_ = tree_of_lanes(floats, ties);
  }

  /// Apart from the pass before, whose chain of dependent steps is long enough.
  HWY_INLINE void add_up() {
    double total = 0;
    for_each_block([&](const float* /*from*/, float* to) HWY_ATTR {
      total +=
          tree_of_lanes(floats, tree<vectors>([&](int64_t v) HWY_ATTR { return hn::LoadU(floats, to + v * lanes); }));
    });
    const auto sum = static_cast<float>(total);
    by_ = Logarithm ? std::log1p(sum + (ties_ - 1)) : 1 / sum;
  }

  HWY_INLINE void finish() {
    const Floats largest = splat(largest_);
    const Floats by = splat(by_);
    for_each_block([&](const float* from, float* to) HWY_ATTR {
      for (int64_t i = 0; i < block; i += lanes) {
        hn::StoreU(Logarithm ? hn::LoadU(floats, from + i) - largest - by : hn::LoadU(floats, to + i) * by, floats,
                   to + i);
      }
    });
    std::copy_n(tail_results_.begin(), rest_, results_ + whole_);
  }

 private:
  template <class Work>
  HWY_INLINE void for_each_block(const Work& work) {
    float* to = results_;
    for (const float *from = x_, *end = x_ + whole_; from != end; from += block, to += block) work(from, to);
    if (rest_ > 0) work(tail_.data(), tail_results_.data());
  }

  const float* x_ = nullptr;
  float* results_ = nullptr;
  int64_t whole_ = 0;
  int64_t rest_ = 0;
  float largest_ = 0;
  float ties_ = 0;
  float by_ = 0;
  std::array<float, block> tail_{};
  std::array<float, block> tail_results_{};
};

/// Each pass waits for the end of the one before, so short rows take it in turns.
template <bool Logarithm>
void softmax_in_turns(const float* x, float* results, int64_t rows, int64_t length, int64_t pitch) {
  std::array<Row<Logarithm>, 4> all;
  const int64_t at_once = length <= strip::capacity ? std::ssize(all) : 1;
  for (int64_t r = 0; r < rows;) {
    const std::span group(all.data(), std::min(at_once, rows - r));
    for (auto& row : group) {
      row.start(x + r * pitch, results + r * pitch, length);
      ++r;
    }
    for (auto& row : group) row.find_largest();
    for (auto& row : group) row.weigh();
    for (auto& row : group) row.add_up();
    for (auto& row : group) row.finish();
  }
}

}  // namespace

void softmax_rows(const float* x, float* results, int64_t rows, int64_t length, int64_t pitch, bool logarithm) {
  (logarithm ? softmax_in_turns<true> : softmax_in_turns<false>)(x, results, rows, length, pitch);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(softmax_rows);

void cpu::softmax_rows(const float* x, float* results, int64_t rows, int64_t length, int64_t pitch, bool logarithm) {
  HWY_DYNAMIC_DISPATCH(softmax_rows)(x, results, rows, length, pitch, logarithm);
}

}  // namespace anybatch
#endif
