// A routine is only loop bounds and pointers to packed weights, so each size gets its own. What is dear is shared: the
// plan, the weights, and the routines that no free size touches, which in a decoder's step are most of them.
#include "cpu/family.hpp"

#include <deque>

#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "cpu/packed_run.hpp"
#include "plan/free_sizes.hpp"
#include "plan/lifetimes.hpp"

namespace anybatch::cpu {
namespace {

class CpuFamily final : public Family {
 public:
  CpuFamily(Plan plan, const SizeValues& sizes, std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)), plan_(std::move(plan)), lifetimes_(plan_, 1), fixed_(plan_.kernels.size()) {
    for (std::size_t i = 0; i < plan_.kernels.size(); ++i) weights_.emplace_back(resources_->weights);
    fixed_ = kernels_at(Plan{at_sizes(plan_.buffers, sizes)}, sizes);
    for (std::size_t i = 0; i < plan_.kernels.size(); ++i) {
      if (has_free_sizes(plan_, plan_.kernels[i])) fixed_[i] = nullptr;
      auto* conv = std::get_if<kernel::Conv>(&plan_.kernels[i].work);
      if (conv == nullptr) continue;
      // Another size may want another layout, such as Winograd's, unless the filters are 1x1.
      const Shape shape = conv->weights.shape();
      const bool may_repack = !fixed_[i] && shape[1] * shape[2] > 1;
      conv->weights = may_repack ? resources_->weights.unpacked(conv->weights)
                                 : Tensor(conv->weights.dtype(), resized(shape, 0, 0));
    }
  }

  const Plan& plan() const override { return plan_; }

  std::unique_ptr<Executable> at(const SizeValues& sizes) const override {
    Plan sized{.buffers = at_sizes(plan_.buffers, sizes), .inputs = plan_.inputs, .outputs = plan_.outputs};
    sized.arena_bytes = lifetimes_.place(sized.buffers);
    CompiledKernels kernels = kernels_at(sized, sizes);
    return std::make_unique<CpuExecutable>(std::move(sized), std::move(kernels), resources_);
  }

  void run(std::span<const Member> members) const override { run_packed(members, *resources_); }

 private:
  CompiledKernels kernels_at(const Plan& sized, const SizeValues& sizes) const {
    CompiledKernels kernels = fixed_;
    with_threads(resources_->threads, [&] {
      parallel_for(std::ssize(kernels), [&](int64_t i) {
        if (kernels[i]) return;
        kernels[i] = std::make_shared<CompiledKernel>(sized, at_sizes(plan_.kernels[i], sizes), weights_[i]);
      });
    });
    return kernels;
  }

  std::shared_ptr<Resources> resources_;
  Plan plan_;
  Lifetimes lifetimes_;
  // For each kernel.
  mutable std::deque<LayerWeights> weights_;
  CompiledKernels fixed_;  ///< Null for one that has free sizes.
};

}  // namespace

std::unique_ptr<Family> make_family(const Plan& plan, const SizeValues& sizes, std::shared_ptr<Resources> resources) {
  return std::make_unique<CpuFamily>(plan, sizes, std::move(resources));
}

}  // namespace anybatch::cpu
