#include "cuda/backend.hpp"

#include <set>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "cuda/execute/executable.hpp"
#include "cuda/execute/gpu_memory.hpp"
#include "cuda/tune/tuner.hpp"

namespace anybatch::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(int ordinal, BackendSettings settings)
      : ordinal_(ordinal), resources_(std::make_shared<Resources>(ordinal, std::move(settings))) {}

  std::string device_name() const override { return fmt::format("cuda:{} ({})", ordinal_, resources_->device.name()); }
  std::string device_kind() const override { return resources_->device.name(); }
  Target target() const override { return target_for(resources_->gpu().tier); }
  void require_compiler() const override { resources_->compiler.require_nvrtc(); }
  KernelCache cache() const override { return resources_->store.kept(); }
  std::shared_ptr<GpuMemory> gpu_memory() const override { return memory_; }

  std::unique_ptr<Executable> compile(const Plan& plan, bool sizes_vary, const Listener& listener) override {
    const Handle current = resources_->device.make_current();
    const Setting setting(plan, resources_->gpu(), sizes_vary);
    std::vector<std::vector<Candidates>> by_kernel(plan.kernels.size());
    with_threads(resources_->settings.threads, [&] {
      parallel_for(std::ssize(by_kernel), [&](int64_t i) { by_kernel[i] = candidates_for(i, setting); });
    });

    TunedPlan tuned(plan);
    for (const Buffer& buffer : plan.buffers) {
      tuned.constants.push_back(buffer.role == Buffer::Role::constant ? resources_->upload(buffer.constant) : nullptr);
    }
    for (std::vector<Candidates>& of_kernel : by_kernel) {
      const auto& weights =
          tuned.weights.emplace_back(resources_->upload(std::exchange(of_kernel.front().weights, {})));
      tuned.weight_addresses.push_back(weights->address());
    }
    limit_submissions(tuned, setting.largest_batch());
    choose_variants(tuned, by_kernel, sizes_vary, *resources_, listener);
    if (!plan.checks.empty()) tuned.report.emplace(setting, *resources_);
    return make_executable(std::move(tuned), resources_);
  }

  std::unique_ptr<Family> compile_family(const Plan& /*plan*/, SizeTrace& /*trace*/,
                                         const Listener& /*listener*/) override {
    return nullptr;
  }

 private:
  void limit_submissions(TunedPlan& tuned, int64_t largest_batch) const {
    std::set<std::shared_ptr<const DeviceMemory>> held(tuned.weights.begin(), tuned.weights.end());
    held.insert(tuned.constants.begin(), tuned.constants.end());
    int64_t weight_bytes = 0;  // Tied weights are on the GPU once.
    for (const auto& memory : held) weight_bytes += memory ? memory->size() : 0;
    const int64_t budget = resources_->settings.max_memory;
    const int64_t one_sample = Layout(tuned.plan, 1).bytes;
    if (budget > 0 && weight_bytes + one_sample > budget) {
      throw Error(ErrorKind::out_of_memory,
                  fmt::format("the weights and one sample need {} bytes, but max_memory allows {}",
                              weight_bytes + one_sample, budget),
                  "raise max_memory, or use a lower precision or a smaller input");
    }
    const int64_t samples = (budget > 0 ? budget - weight_bytes : Device::free_bytes()) / one_sample;
    tuned.has_room_for_two_workspaces = samples >= 2;
    tuned.largest_submission = std::clamp<int64_t>(samples / 2, 1, largest_batch);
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
