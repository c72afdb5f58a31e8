#include "cpu/executable.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <set>

#include "base/error.hpp"
#include "base/system/cgroup.hpp"
#include "base/system/threads.hpp"

namespace anybatch::cpu {
namespace {

double seconds_taken(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

CompiledKernel::CompiledKernel(const Plan& plan, const Kernel& kernel, LayerWeights& weights)
    : routine(make_routine(plan, kernel, weights)),
      cycles(200 + multiply_adds(kernel) / 16 + plan.buffers[buffer_written(kernel)].elements) {
  if (const LoopNest* nest = nest_of(kernel); nest != nullptr && nest->overflow_check) check.emplace(*nest);
}

CpuExecutable::CpuExecutable(Plan plan, CompiledKernels kernels, std::shared_ptr<Resources> resources)
    : resources_(std::move(resources)),
      buffers_(std::move(plan.buffers)),
      inputs_(std::move(plan.inputs)),
      outputs_(std::move(plan.outputs)),
      kernels_(std::move(kernels)),
      arena_bytes_(std::max(round_up(plan.arena_bytes, buffer_alignment), buffer_alignment)) {
  for (const auto& kernel : kernels_) cycles_ += kernel->cycles;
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
  cached_bytes_ = std::max(always_cached, weights / 16);
}

void CpuExecutable::run(const Bindings& bindings) const {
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

std::vector<double> CpuExecutable::time_runs(const Bindings& bindings, int repeats) const {
  std::vector<double> seconds(repeats);
  for (double& time : seconds) time = seconds_taken([&] { run(bindings); });
  return seconds;
}

std::vector<double> CpuExecutable::time_kernels(const Bindings& bindings) const {
  std::vector<double> seconds(kernels_.size());
  const int64_t samples = std::min({bindings.batch, samples_at_once(), arena_limit_ / arena_bytes_});
  const ArenaPool::Loan arena = resources_->arenas.borrow(samples * arena_bytes_, arena_limit_);
  with_threads(resources_->threads, [&] {
    for (int64_t first = 0; first < bindings.batch; first += samples) {
      const int64_t count = std::min(samples, bindings.batch - first);
      const std::vector<SampleArray> buffers = locate_buffers(bindings, first, count, arena->data());
      for (std::size_t i = 0; i < kernels_.size(); ++i) {
        seconds[i] += seconds_taken([&] { kernels_[i]->routine->run({buffers, count, first, resources_->threads}); });
      }
    }
  });
  return seconds;
}

std::vector<std::string> CpuExecutable::kernel_names(int64_t /*batch*/) const {
  std::vector<std::string> names(kernels_.size());
  std::ranges::transform(kernels_, names.begin(), [](const auto& kernel) { return kernel->routine->name(); });
  return names;
}

int64_t CpuExecutable::held_weight_bytes() const {
  std::set<const void*> seen;  // Tied weights are held once.
  int64_t bytes = 0;
  for (const auto& kernel : kernels_) {
    const Memory* weights = kernel->routine->weights();
    if (weights != nullptr && seen.insert(weights).second) bytes += weights->bytes();
  }
  for (const Buffer& buffer : buffers_) {
    if (seen.insert(buffer.constant.bytes().data()).second) bytes += std::ssize(buffer.constant.bytes());
  }
  return bytes;
}

void CpuExecutable::run_samples(const Bindings& bindings, int64_t first, int64_t last, int workers, int threads) const {
  const int64_t samples = last - first;
  if (samples == 0) return;
  const int64_t most = std::min(samples_at_once() * threads, arena_limit_ / arena_bytes_ / workers);
  const int64_t ranges = round_up(ceil_div(samples, most), workers);
  const int64_t worker_bytes = ceil_div(samples, ranges) * arena_bytes_;
  const ArenaPool::Loan arena = resources_->arenas.borrow(workers * worker_bytes, arena_limit_);
  std::atomic<int64_t> next = 0;
  parallel_for(workers, [&](int64_t worker) {
    for (int64_t i = next++; i < ranges; i = next++) {
      const Share share(samples, ranges, i);
      const std::vector<SampleArray> buffers =
          locate_buffers(bindings, first + share.first, share.size(), arena->data() + worker * worker_bytes);
      const SampleRange range{buffers, share.size(), first + share.first, threads};
      for (const auto& kernel : kernels_) {
        kernel->routine->run(range);
        if (kernel->check && !bindings.failed_checks.empty()) kernel->check->run(range, bindings.failed_checks);
      }
    }
  });
}

std::vector<SampleArray> CpuExecutable::locate_buffers(const Bindings& bindings, int64_t first, int64_t samples,
                                                       std::byte* arena) const {
  std::vector<SampleArray> arrays;
  arrays.reserve(buffers_.size());
  for (const Buffer& buffer : buffers_) {
    const bool is_scratch = buffer.role == Buffer::Role::scratch;
    arrays.push_back({is_scratch ? arena + samples * buffer.arena_offset : buffer.constant.bytes().data(),
                      buffer.shared ? 0 : buffer.bytes().number()});
  }
  const auto bind = [&](int buffer, const std::byte* data) {
    arrays[buffer].first = data + first * arrays[buffer].stride;
  };
  for (std::size_t i = 0; i < inputs_.size(); ++i) bind(inputs_[i], bindings.inputs[i].data);
  for (std::size_t i = 0; i < outputs_.size(); ++i) bind(outputs_[i], bindings.outputs[i].data);
  return arrays;
}

}  // namespace anybatch::cpu
