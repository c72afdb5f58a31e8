#include "cuda/backend.hpp"

#include <set>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "cuda/executable.hpp"
#include "cuda/gpu_memory.hpp"
#include "cuda/tuner.hpp"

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
    std::vector<std::vector<Recipe>> recipes(plan.kernels.size());
    with_threads(resources_->settings.threads,
                 [&] { parallel_for(std::ssize(recipes), [&](int64_t i) { recipes[i] = recipes_for(i, setting); }); });

    Program program(plan);
    for (const Buffer& buffer : plan.buffers) {
      program.constants.push_back(buffer.role == Buffer::Role::constant ? resources_->upload(buffer.constant)
                                                                        : nullptr);
    }
    for (std::vector<Recipe>& of_kernel : recipes) {
      const auto& weights =
          program.weights.emplace_back(resources_->upload(std::exchange(of_kernel.front().weights, {})));
      program.weight_addresses.push_back(weights->address());
    }
    limit_parts(program, setting.largest_batch());
    choose_variants(program, recipes, sizes_vary, *resources_, listener);
    if (!plan.checks.empty()) program.report.emplace(setting, *resources_);
    return make_executable(std::move(program), resources_);
  }

 private:
  void limit_parts(Program& program, int64_t largest_batch) const {
    std::set<std::shared_ptr<const DeviceMemory>> held(program.weights.begin(), program.weights.end());
    held.insert(program.constants.begin(), program.constants.end());
    int64_t weight_bytes = 0;  // Tied weights are on the GPU once.
    for (const auto& memory : held) weight_bytes += memory ? memory->size() : 0;
    const int64_t budget = resources_->settings.max_memory;
    const int64_t one_sample = Layout(program.plan, 1).bytes;
    if (budget > 0 && weight_bytes + one_sample > budget) {
      throw Error(ErrorKind::out_of_memory,
                  fmt::format("the weights and one sample need {} bytes, but max_memory allows {}",
                              weight_bytes + one_sample, budget),
                  "raise max_memory, or use a lower precision or a smaller input");
    }
    const int64_t samples = (budget > 0 ? budget - weight_bytes : Device::free_bytes()) / one_sample;
    program.has_room_for_two_lanes = samples >= 2;
    program.largest_part = std::clamp<int64_t>(samples / 2, 1, largest_batch);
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
