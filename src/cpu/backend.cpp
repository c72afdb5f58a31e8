#include "cpu/backend.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <set>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/overflow_check.hpp"
#include "cpu/routine.hpp"

namespace anybatch::cpu {
namespace {

/// What the executables of one backend have in common.
struct Resources {
  int threads = 1;
  int64_t max_memory = 0;
  WeightStore weights;
  ArenaPool arenas;
};

double seconds_taken(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// A rough estimate of the CPU cycles that one sample takes.
int64_t cycles_of(const Plan& plan) {
  int64_t cycles = 0;
  for (const Kernel& kernel : plan.kernels) {
    cycles += 200 + multiply_adds(kernel) / 16 + plan.buffers[buffer_written(kernel)].elements;
  }
  return cycles;
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Plan& plan, std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)),
        buffers_(plan.buffers),
        inputs_(plan.inputs),
        outputs_(plan.outputs),
        arena_bytes_(std::max(round_up(plan.arena_bytes, buffer_alignment), buffer_alignment)),
        cycles_(cycles_of(plan)),
        routines_(plan.kernels.size()) {
    with_threads(resources_->threads, [&] {
      parallel_for(std::ssize(routines_),
                   [&](int64_t i) { routines_[i] = make_routine(plan, plan.kernels[i], resources_->weights); });
    });
    for (const Kernel& kernel : plan.kernels) {
      const LoopNest* nest = nest_of(kernel);
      checks_.push_back(nest != nullptr && nest->overflow_check ? std::optional(OverflowCheck(*nest)) : std::nullopt);
    }
    const int64_t weights = held_weight_bytes();
    const int64_t available = resources_->max_memory > 0 ? resources_->max_memory : weights + free_memory();
    arena_limit_ = available - weights;
    if (arena_limit_ < arena_bytes_) {
      throw Error(ErrorKind::out_of_memory,
                  fmt::format("one sample needs {} bytes on the CPU ({} of weights and {} of working memory), but only "
                              "{} are available",
                              weights + arena_bytes_, weights, arena_bytes_, available),
                  "raise max_memory, or use smaller inputs or a lower precision");
    }
    // Samples that run together reuse the weights while they are in cache, but evict one another's activations.
    constexpr int64_t always_cached = 512 << 10;
    samples_at_once_ = std::max<int64_t>(std::max(always_cached, weights / 16) / arena_bytes_, 1);
  }

  void run(const Bindings& bindings) const override {
    // Waking threads takes longer than a run of this many cycles.
    constexpr int64_t too_short_to_share = 100'000;
    const int threads = bindings.batch * cycles_ < too_short_to_share ? 1 : resources_->threads;
    const int64_t fitting = arena_limit_ / arena_bytes_;
    // Whole samples for each thread need no barrier between kernels. For the remainder, threads split each kernel.
    const int64_t apart = fitting >= threads ? bindings.batch / threads * threads : 0;
    const auto run_all = [&] {
      run_samples(bindings, 0, apart, threads, 1);
      run_samples(bindings, apart, bindings.batch, 1, threads);
    };
    threads == 1 ? run_all() : with_threads(threads, run_all);
  }

  std::vector<double> time_runs(const Bindings& bindings, int repeats) const override {
    std::vector<double> seconds(repeats);
    for (double& time : seconds) time = seconds_taken([&] { run(bindings); });
    return seconds;
  }

  std::vector<double> time_kernels(const Bindings& bindings) const override {
    std::vector<double> seconds(routines_.size());
    const int64_t samples = std::min({bindings.batch, samples_at_once_, arena_limit_ / arena_bytes_});
    const ArenaPool::Loan arena = resources_->arenas.borrow(samples * arena_bytes_, arena_limit_);
    with_threads(resources_->threads, [&] {
      for (int64_t first = 0; first < bindings.batch; first += samples) {
        const int64_t count = std::min(samples, bindings.batch - first);
        const std::vector<SampleArray> buffers = locate_buffers(bindings, first, count, arena->data());
        for (std::size_t i = 0; i < routines_.size(); ++i) {
          seconds[i] += seconds_taken([&] { routines_[i]->run({buffers, count, first, resources_->threads}); });
        }
      }
    });
    return seconds;
  }

  std::vector<std::string> kernel_names(int64_t /*batch*/) const override {
    std::vector<std::string> names(routines_.size());
    std::ranges::transform(routines_, names.begin(), &Routine::name);
    return names;
  }

 private:
  /// Tied weights are held once.
  int64_t held_weight_bytes() const {
    std::set<const void*> seen;
    int64_t bytes = 0;
    for (const auto& routine : routines_) {
      if (routine->weights() != nullptr && seen.insert(routine->weights()).second) bytes += routine->weights()->bytes();
    }
    for (const Buffer& buffer : buffers_) {
      if (seen.insert(buffer.constant.bytes().data()).second) bytes += std::ssize(buffer.constant.bytes());
    }
    return bytes;
  }

  void run_kernels(const SampleRange& range, std::span<std::optional<int>> failed_checks) const {
    for (std::size_t i = 0; i < routines_.size(); ++i) {
      routines_[i]->run(range);
      if (checks_[i] && !failed_checks.empty()) checks_[i]->run(range, failed_checks);
    }
  }

  /// Runs the samples [first, last) in ranges, `workers` ranges at a time, each of them on `threads` threads.
  void run_samples(const Bindings& bindings, int64_t first, int64_t last, int workers, int threads) const {
    const int64_t samples = last - first;
    if (samples == 0) return;
    const int64_t most = std::min(samples_at_once_ * threads, arena_limit_ / arena_bytes_ / workers);
    const int64_t ranges = round_up(ceil_div(samples, most), workers);
    const int64_t worker_bytes = ceil_div(samples, ranges) * arena_bytes_;
    const ArenaPool::Loan arena = resources_->arenas.borrow(workers * worker_bytes, arena_limit_);
    std::atomic<int64_t> next = 0;
    parallel_for(workers, [&](int64_t worker) {
      for (int64_t i = next++; i < ranges; i = next++) {
        const Share share(samples, ranges, i);
        const std::vector<SampleArray> buffers =
            locate_buffers(bindings, first + share.first, share.size(), arena->data() + worker * worker_bytes);
        run_kernels({buffers, share.size(), first + share.first, threads}, bindings.failed_checks);
      }
    });
  }

  std::vector<SampleArray> locate_buffers(const Bindings& bindings, int64_t first, int64_t samples,
                                          std::byte* arena) const {
    std::vector<SampleArray> arrays;
    arrays.reserve(buffers_.size());
    for (const Buffer& buffer : buffers_) {
      const bool is_constant = buffer.role == Buffer::Role::constant;
      arrays.push_back({is_constant ? buffer.constant.bytes().data() : arena + samples * buffer.arena_offset,
                        buffer.shared ? 0 : buffer.bytes()});
    }
    const auto bind = [&](int buffer, const std::byte* data) {
      arrays[buffer].first = data + first * arrays[buffer].stride;
    };
    for (std::size_t i = 0; i < inputs_.size(); ++i) bind(inputs_[i], bindings.inputs[i].data);
    for (std::size_t i = 0; i < outputs_.size(); ++i) bind(outputs_[i], bindings.outputs[i].data);
    return arrays;
  }

  std::shared_ptr<Resources> resources_;
  std::vector<Buffer> buffers_;
  std::vector<int> inputs_;
  std::vector<int> outputs_;
  int64_t arena_bytes_;  ///< For one sample.
  int64_t cycles_;
  std::vector<std::unique_ptr<Routine>> routines_;
  std::vector<std::optional<OverflowCheck>> checks_;  ///< For each routine.
  int64_t arena_limit_ = 0;                           ///< For all runs together.
  int64_t samples_at_once_ = 1;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendSettings& settings) {
    resources_->threads = std::clamp(settings.threads, 1, available_threads());
    resources_->max_memory = settings.max_memory;
  }

  std::string device_name() const override {
    return fmt::format("cpu ({}{}, {} thread{})", instruction_set(), has_byte_dot_product() ? " VNNI" : "",
                       resources_->threads, resources_->threads == 1 ? "" : "s");
  }

  std::string device_kind() const override { return "cpu"; }
  Target target() const override { return {}; }

  std::unique_ptr<Executable> compile(const Plan& plan, bool /*sizes_vary*/, const Listener& /*listener*/) override {
    return std::make_unique<CpuExecutable>(plan, resources_);
  }

  KernelCache cache() const override { return {}; }

 private:
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendSettings& settings) {
  return std::make_unique<CpuBackend>(settings);
}

}  // namespace anybatch::cpu
