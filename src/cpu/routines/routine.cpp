#include "cpu/routines/routine.hpp"

#include <algorithm>

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

#include "base/system/threads.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/routines/recurrence.hpp"
#include "interpreter/arithmetic.hpp"
#include "interpreter/ordered.hpp"
#include "plan/backend.hpp"

namespace anybatch::cpu {
namespace {

#if defined(__x86_64__)
class SubnormalsAsZero {
 public:
  SubnormalsAsZero() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  SubnormalsAsZero(const SubnormalsAsZero&) = delete;
  SubnormalsAsZero& operator=(const SubnormalsAsZero&) = delete;
  ~SubnormalsAsZero() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
};
#else
struct SubnormalsAsZero {};
#endif

class NestRoutine final : public Routine {
 public:
  NestRoutine(const LoopNest& nest, std::string node)
      : program_(nest), result_(nest.store.buffer), node_(std::move(node)) {}

  void run(const SampleRange& range) const override {
    const int64_t blocks = program_.blocks();
    const int64_t total = range.samples * blocks;
    const int64_t tasks = std::min(total, range.tasks_wanted(range.samples * program_.cycles()));
    range.run_tasks(tasks, [&](int64_t task) {
      const Share share(total, tasks, task);
      for (int64_t sample = share.first / blocks; sample * blocks < share.last; ++sample) {
        try {
          const auto [first, last] = share.within(sample, blocks);
          program_.run(range.memory(result_, sample), first, last);
        } catch (const IndexOutOfRange&) {
          throw IndexError(node_, range.first_sample + sample);
        }
      }
    });
  }

  std::string name() const override { return "strips"; }

 private:
  StripProgram program_;
  int result_;
  std::string node_;  ///< The ONNX node to name if an index is out of range.
};

class SoftmaxRoutine final : public Routine {
 public:
  explicit SoftmaxRoutine(kernel::Ordered work) : work_(std::move(work)) {}

  void run(const SampleRange& range) const override {
    const int64_t rows = work_.operand_types[0].shape[0];
    const int64_t length = work_.operand_types[0].shape[1];
    const bool logarithm = std::get<op::Normalize>(work_.op).kind == op::Normalize::Kind::log_softmax;
    const int64_t total = range.samples * rows;
    const int64_t tasks = std::min(total, range.tasks_wanted(2 * total * length));
    range.run_tasks(tasks, [&](int64_t task) {
      const Share share(total, tasks, task);
      for (int64_t sample = share.first / rows; sample * rows < share.last; ++sample) {
        const auto [first, last] = share.within(sample, rows);
        softmax_rows(reinterpret_cast<const float*>(range.read(work_.operands[0], sample)) + first * length,
                     reinterpret_cast<float*>(range.write(work_.result, sample)) + first * length, last - first, length,
                     length, logarithm);
      }
    });
  }

  std::string name() const override { return "softmax"; }

 private:
  kernel::Ordered work_;
};

class OrderedRoutine final : public Routine {
 public:
  explicit OrderedRoutine(kernel::Ordered work) : work_(std::move(work)) {}

  void run(const SampleRange& range) const override {
    range.run_tasks(range.samples, [&](int64_t sample) {
      std::vector<const std::byte*> operands(work_.operands.size());
      std::ranges::transform(work_.operands, operands.begin(), [&](int buffer) { return range.read(buffer, sample); });
      run_ordered(work_.op, work_.operand_types, operands, range.write(work_.result, sample));
    });
  }

  std::string name() const override { return "in order"; }

 private:
  kernel::Ordered work_;
};

}  // namespace

int64_t SampleRange::tasks_wanted(int64_t cycles) const {
  // Handing a task to another thread takes some thousands of cycles.
  constexpr int64_t least_cycles = 16'000;
  constexpr int64_t per_thread = 4;
  const int64_t worthwhile = std::max<int64_t>(cycles / least_cycles, 1);
  if (threads == 1) return 1;
  return worthwhile < threads ? worthwhile : threads * std::min(worthwhile / threads, per_thread);
}

void SampleRange::run_tasks(int64_t count, const std::function<void(int64_t)>& task) const {
  if (threads > 1) return parallel_for(count, task);
  for (int64_t i = 0; i < count; ++i) task(i);
}

void SampleRange::run_product_tasks(int64_t count, const std::function<void(int64_t)>& task) const {
  run_tasks(count, [&](int64_t i) {
    [[maybe_unused]] const SubnormalsAsZero for_this_task;
    task(i);
  });
}

void Routine::run_packed(std::span<const Member> members) const {
  members.front().range->run_tasks(std::ssize(members), [&](int64_t i) { members[i].routine->run(*members[i].range); });
}

std::unique_ptr<Routine> make_routine(const Plan& plan, const Kernel& kernel, LayerWeights& store) {
  if (const auto* conv = std::get_if<kernel::Conv>(&kernel.work)) {
    if (conv->geometry.arithmetic == Arithmetic::bf16) return make_gemm_conv(plan, *conv, store);
    if (auto routine = make_depthwise_conv(plan, *conv, store)) return routine;
    if (auto routine = make_winograd_conv(plan, *conv, store)) return routine;
    return make_gemm_conv(plan, *conv, store);
  }
  if (const auto* matmul = std::get_if<kernel::MatMul>(&kernel.work)) return make_matmul(plan, *matmul);
  if (const auto* attention = std::get_if<kernel::Attention>(&kernel.work)) return make_attention(plan, *attention);
  if (const auto* work = std::get_if<kernel::Ordered>(&kernel.work)) {
    if (is_composite(work->op)) return std::make_unique<SoftmaxRoutine>(*work);
    if (std::holds_alternative<op::Recurrence>(work->op)) return make_recurrence(plan, *work, store);
    return std::make_unique<OrderedRoutine>(*work);
  }
  if (auto routine = make_norm(std::get<LoopNest>(kernel.work))) return routine;
  return std::make_unique<NestRoutine>(std::get<LoopNest>(kernel.work), kernel.checks_indices_of);
}

}  // namespace anybatch::cpu
