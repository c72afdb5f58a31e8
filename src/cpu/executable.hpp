#pragma once

#include "cpu/overflow_check.hpp"
#include "plan/backend.hpp"

namespace anybatch::cpu {

/// What the executables of one back end have in common.
struct Resources {
  int threads = 1;
  int64_t max_memory = 0;
  WeightStore weights;
  ArenaPool arenas;
};

struct CompiledKernel {
  /// Of `plan` it reads only the buffers.
  CompiledKernel(const Plan& plan, const Kernel& kernel, LayerWeights& weights);

  std::unique_ptr<Routine> routine;
  std::optional<OverflowCheck> check;
  int64_t cycles;  ///< A rough estimate, for one sample.
};
using CompiledKernels = std::vector<std::shared_ptr<const CompiledKernel>>;

/// A plan at one size.
class CpuExecutable final : public Executable {
 public:
  /// `kernels` stand for those of the plan.
  CpuExecutable(Plan plan, CompiledKernels kernels, std::shared_ptr<Resources> resources);

  void run(const Bindings& bindings) const override;
  std::vector<double> time_runs(const Bindings& bindings, int repeats) const override;
  std::vector<double> time_kernels(const Bindings& bindings) const override;
  std::vector<std::string> kernel_names(int64_t batch) const override;

  const CompiledKernels& kernels() const { return kernels_; }
  // For one sample.
  int64_t arena_bytes() const { return arena_bytes_; }
  int64_t cycles() const { return cycles_; }
  /// The memory that the arenas of all runs may take together.
  int64_t arena_limit() const { return arena_limit_; }
  /// The arena up to which samples gain by going through the plan together on one thread.
  int64_t cached_bytes() const { return cached_bytes_; }

  /// Where each buffer is for `samples` samples, from number `first` of the run on.
  std::vector<SampleArray> locate_buffers(const Bindings& bindings, int64_t first, int64_t samples,
                                          std::byte* arena) const;

 private:
  int64_t held_weight_bytes() const;
  int64_t samples_at_once() const { return std::max<int64_t>(cached_bytes_ / arena_bytes_, 1); }
  /// Runs the samples [first, last) in ranges, `workers` ranges at a time, each of them on `threads` threads.
  void run_samples(const Bindings& bindings, int64_t first, int64_t last, int workers, int threads) const;

  std::shared_ptr<Resources> resources_;
  std::vector<Buffer> buffers_;
  std::vector<int> inputs_;
  std::vector<int> outputs_;
  CompiledKernels kernels_;
  int64_t arena_bytes_;
  int64_t cycles_ = 0;
  int64_t arena_limit_ = 0;
  int64_t cached_bytes_ = 0;
};

/// Waking threads takes longer than a run of this many cycles.
constexpr int64_t too_short_to_share = 100'000;

}  // namespace anybatch::cpu
