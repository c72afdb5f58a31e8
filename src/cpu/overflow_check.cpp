#include "cpu/overflow_check.hpp"

#include <cmath>

namespace anybatch::cpu {
namespace {

/// The smallest value that rounds to infinity in f16: halfway from the largest f16 to the next power of two.
constexpr float least_overflow = 65520;

}  // namespace

OverflowCheck::OverflowCheck(const LoopNest& nest) : number_(*nest.overflow_check), stores_{nest.loops} {
  stores_.store = nest.store;
  for (std::size_t loop = 0; loop < nest.loops.size(); ++loop) {
    if (nest.store.at.strides[loop] == 0) stores_.loops[loop] = 1;
  }
  stores_ = with_fewest_loops(std::move(stores_));
}

void OverflowCheck::run(const SampleRange& range, std::span<std::optional<int>> failed) const {
  range.run_tasks(range.samples, [&](int64_t sample) {
    const auto* results = reinterpret_cast<const float*>(range.read(stores_.store.buffer, sample));
    std::optional<int>& first = failed[range.first_sample + sample];
    if (!first && overflows(results + stores_.store.at.offset, 0)) first = number_;
  });
}

bool OverflowCheck::overflows(const float* results, std::size_t loop) const {
  const int64_t count = stores_.loops[loop];
  const int64_t stride = stores_.store.at.strides[loop];
  int found = 0;  // With no early exit, so that the innermost loop is vectorised.
  if (loop + 1 < stores_.loops.size()) {
    for (int64_t i = 0; i < count; ++i) found |= static_cast<int>(overflows(results + i * stride, loop + 1));
  } else {
    for (int64_t i = 0; i < count; ++i) found |= static_cast<int>(std::abs(results[i * stride]) >= least_overflow);
  }
  return found != 0;
}

}  // namespace anybatch::cpu
