#include "diagnostics/explain.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "cuda/backend.hpp"
#include "cuda/generate/typical_gpu.hpp"
#include "engine/engine_state.hpp"
#include "run/device.hpp"

namespace anybatch::engine {
namespace {

std::vector<Explanation::Variant> variants_of(const cuda::Setting& setting, int64_t batch) {
  std::vector<Explanation::Variant> variants;
  for (std::size_t first = 0; first < setting.plan.kernels.size(); ++first) {
    for (const cuda::Candidates& candidates : cuda::candidates_for(first, setting)) {
      for (const cuda::Variant& variant : candidates.variants)
        variants.push_back({first, candidates.kernels, variant.name, variant.cost(batch), variant.source});
    }
  }
  return variants;
}

std::vector<Explanation::Declined> paths_declined(const cuda::Setting& setting) {
  Obstacles attentions = setting.plan.expanded_attentions;
  std::vector<Explanation::Declined> all;
  for (std::size_t i = 0; i < setting.plan.kernels.size(); ++i) {
    const Kernel& kernel = setting.plan.kernels[i];
    const std::string layer = kernel.origins.empty() ? summary_of(kernel) : kernel.origins.front();
    if (std::holds_alternative<kernel::MatMul>(kernel.work) && attentions.contains(layer))
      all.push_back({i, layer, "fused attention", attentions.extract(layer).mapped()});
    if (const auto declined = cuda::path_declined(kernel, setting))
      all.push_back({i, layer, std::string(declined->path), std::string(declined->reason)});
  }
  return all;
}

}  // namespace

Explanation explain(const Engine& engine, std::optional<int> architecture) {
  const EngineState& state = EngineState::of(engine);
  const Blueprint& blueprint = state.blueprint();
  const BatchRule& rule = state.rule();
  const std::optional<cuda::Gpu> gpu = architecture ? std::optional(cuda::typical_gpu(*architecture)) : std::nullopt;
  if (!rule.example) {
    throw Error(ErrorKind::bad_option, "a plan is for given sizes, and the model takes none of the usual ones",
                "give sizes with shapes");
  }
  Explanation explained;
  const PassObserver observe = [&](std::string_view pass, const std::string& text) {
    explained.passes.push_back({std::string(pass), text});
  };
  state.with_own_threads([&] {
    const Target target = gpu ? cuda::target_for(*gpu) : state.backend().target();
    const onnx::Counting counting = counting_for(gpu || state.backend().gpu_memory() != nullptr);
    Signature signature = rule.signature(*rule.example);
    SizeTrace trace;
    const bool is_traced = rule.sizes_vary() && state.runner().stages().first(signature, {})->family() != nullptr;
    if (is_traced) signature = with_symbols(blueprint.model, signature, trace);
    const onnx::Stage stage = onnx::lower(blueprint.model, signature, {}, counting);
    explained.has_later_stages = stage.rest != nullptr;
    observe("lower", to_string(stage.graph));
    const Plan plan = planner_for(blueprint.precisions, {}, observe)(stage.graph, target).plan;
    explained.plan = to_string(plan);
    const std::vector<int64_t>& batches = blueprint.options.tune_batch;
    if (!gpu) return;
    const cuda::Setting setting(plan, *gpu, is_traced ? trace.has_pins() : rule.sizes_vary());
    explained.variants = variants_of(setting, batches.empty() ? 1 : std::ranges::max(batches));
    explained.declined = paths_declined(setting);
  });
  return explained;
}

}  // namespace anybatch::engine
