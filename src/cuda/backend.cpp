#include "cuda/backend.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "cuda/execute/executable.hpp"
#include "cuda/execute/gpu_memory.hpp"
#include "cuda/execute/run.hpp"
#include "cuda/generate/report.hpp"
#include "cuda/tune/tuner.hpp"

namespace anybatch::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(int ordinal, BackendSettings settings)
      : ordinal_(ordinal), resources_(std::make_shared<Resources>(ordinal, std::move(settings))) {}

  std::string device_name() const override { return fmt::format("cuda:{} ({})", ordinal_, resources_->device.name()); }
  std::string device_kind() const override { return resources_->device.name(); }
  Target target() const override { return target_for(resources_->gpu()); }
  void require_compiler() const override { resources_->compiler.require_nvrtc(); }
  KernelCache cache() const override { return resources_->store.kept(); }
  std::shared_ptr<GpuMemory> gpu_memory() const override { return memory_; }

  std::unique_ptr<Executable> compile(const Plan& plan, bool sizes_vary, const Listener& listener) override {
    return make_family(tune(plan, sizes_vary, nullptr, listener), resources_)->at({});
  }

  std::unique_ptr<Family> compile_family(const Plan& plan, SizeTrace& trace, const Listener& listener) override {
    return make_family(tune(plan, trace.has_pins(), &trace, listener), resources_);
  }

 private:
  /// `trace` is that of the plan's free sizes, if it has any.
  std::shared_ptr<const TunedPlan> tune(const Plan& plan, bool sizes_vary, SizeTrace* trace,
                                        const Listener& listener) const {
    const Handle current = resources_->device.make_current();
    const Setting setting(plan, resources_->gpu(), sizes_vary);
    const auto tuned = std::make_shared<TunedPlan>(plan, target().longest_joint);
    std::vector<std::vector<Candidates>> by_kernel(plan.kernels.size());
    with_threads(trace != nullptr ? 1 : resources_->settings.threads, [&] {  // A trace takes one thread at a time.
      parallel_for(std::ssize(by_kernel), [&](int64_t i) { by_kernel[i] = candidates_for(i, setting); });
    });
    const auto checks_indices = [](const Kernel& kernel) { return !kernel.checks_indices_of.empty(); };
    if (!plan.checks.empty() || std::ranges::any_of(plan.kernels, checks_indices))
      tuned->report.emplace(report_kernel(setting), plan, *resources_);
    const SizedPlan example(*tuned, trace != nullptr ? trace->seal() : SizeValues());

    upload(*tuned, by_kernel);
    require_room(*tuned, Layout({{&example, nullptr, 0, 1}}).bytes, resources_->settings);
    tuned->schedules = choose_variants(example, by_kernel, sizes_vary, *resources_, listener);
    return tuned;
  }

  void upload(TunedPlan& tuned, const std::vector<std::vector<Candidates>>& by_kernel) const {
    const auto hold = [&](const Tensor& tensor) {
      return (*tuned.held.insert(resources_->upload(tensor)).first)->address();
    };
    for (const Buffer& buffer : tuned.plan.buffers)
      tuned.constants.push_back(buffer.role == Buffer::Role::constant ? hold(buffer.constant) : 0);
    std::vector<Tensor> packed(by_kernel.size());
    with_threads(resources_->settings.threads, [&] {
      parallel_for(std::ssize(packed), [&](int64_t i) { packed[i] = by_kernel[i].front().weights(); });
    });
    for (Tensor& weights : packed) {
      tuned.weight_sizes.push_back(std::ssize(weights.bytes()));
      tuned.weights.push_back(hold(std::exchange(weights, {})));
    }

    int64_t held_bytes = 0;
    for (const auto& memory : tuned.held) held_bytes += memory->size();
    const int64_t budget = resources_->settings.max_memory;
    tuned.room = budget > 0 ? budget - held_bytes : resources_->device.spare_bytes();
  }

  int ordinal_;
  std::shared_ptr<Resources> resources_;
  std::shared_ptr<GpuMemory> memory_ = make_gpu_memory(ordinal_, resources_);
};

}  // namespace

std::unique_ptr<Backend> make_backend(int ordinal, BackendSettings settings) {
  return std::make_unique<CudaBackend>(ordinal, std::move(settings));
}

}  // namespace anybatch::cuda
