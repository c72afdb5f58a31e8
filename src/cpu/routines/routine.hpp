#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>

#include "cpu/memory.hpp"
#include "interpreter/strip/program.hpp"
#include "plan/plan.hpp"

namespace anybatch::cpu {

/// The samples of a run that go through the plan together.
struct SampleRange {
  std::span<const SampleArray> buffers;  ///< For each buffer of the plan.
  int64_t samples = 0;
  int64_t first_sample = 0;  ///< Within the run.
  int threads = 1;

  const std::byte* read(int buffer, int64_t sample = 0) const { return buffers[buffer].of(sample); }
  std::byte* write(int buffer, int64_t sample = 0) const { return const_cast<std::byte*>(read(buffer, sample)); }
  NestMemory memory(int result, int64_t sample) const { return {buffers, write(result, sample), sample}; }

  /// How many tasks keep the threads evenly busy, given that the work takes about this many cycles.
  int64_t tasks_wanted(int64_t cycles) const;
  /// Calls `task(i)` for each i in [0, count).
  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) const;
  /// The same with subnormal floats flushed to 0. They vanish in a product's accumulators anyway, but trained weights
  /// contain them, and on x86 each costs a hundred cycles.
  void run_product_tasks(int64_t count, const std::function<void(int64_t)>& task) const;
};

/// One kernel of a plan, ready to run.
class Routine {
 public:
  /// Samples of one size, and the routine that a kernel is at that size.
  struct Member {
    const Routine* routine;
    const SampleRange* range;
  };

  virtual ~Routine() = default;

  virtual void run(const SampleRange& range) const = 0;
  /// Runs this kernel at several sizes, of which the first is this routine's. All the ranges have the same threads.
  virtual void run_packed(std::span<const Member> members) const;
  virtual std::string name() const = 0;
  /// Its packed weights, which layers with tied weights share.
  virtual const Memory* weights() const { return nullptr; }
};

/// An interval [first, last).
struct Share {
  Share(int64_t first, int64_t last) : first(first), last(last) {}
  /// The i-th of `parts` nearly equal parts of [0, size).
  Share(int64_t size, int64_t parts, int64_t i) : first(size * i / parts), last(size * (i + 1) / parts) {}

  int64_t size() const { return last - first; }
  /// Its overlap with [i * length, (i + 1) * length), relative to the start of that interval.
  std::pair<int64_t, int64_t> within(int64_t i, int64_t length) const {
    return {std::max<int64_t>(first - i * length, 0), std::min(last - i * length, length)};
  }

  int64_t first;
  int64_t last;
};

std::unique_ptr<Routine> make_routine(const Plan& plan, const Kernel& kernel, LayerWeights& store);

/// Null unless the nest is a norm of dense rows, with at most a scale and a bias after it.
std::unique_ptr<Routine> make_norm(const LoopNest& nest);

// The algorithms for a product. The choice depends on the layer alone, so the batch cannot change a bit.

std::unique_ptr<Routine> make_matmul(const Plan& plan, const kernel::MatMul& matmul);
std::unique_ptr<Routine> make_attention(const Plan& plan, const kernel::Attention& attention);
/// Takes any convolution.
std::unique_ptr<Routine> make_gemm_conv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store);
/// Null unless each channel has one filter of its own, or groups are so small that a vector holds several.
std::unique_ptr<Routine> make_depthwise_conv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store);
/// Null unless Winograd applies and is estimated to be faster than the direct method.
std::unique_ptr<Routine> make_winograd_conv(const Plan& plan, const kernel::Conv& conv, LayerWeights& store);

}  // namespace anybatch::cpu
