#include "run/stage_cache.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "onnx/stages/body.hpp"
#include "plan/free_sizes.hpp"
#include "plan/target.hpp"

namespace anybatch::engine {
namespace {

/// Of each kind.
constexpr int64_t most_stages_kept = 64;
/// On a GPU a stage of a family is only a few tables, and a list of texts has more lengths than that. This many count
/// as one.
constexpr int64_t light_stages_per_stage = 16;

PlanSummary summarize(const Plan& plan, int64_t weight_bytes) {
  PlanSummary summary{{}, weight_bytes, bytes_per_sample(plan)};
  for (const Kernel& kernel : plan.kernels) {
    summary.layers.push_back(
        {kernel.origins, summary_of(kernel), precision_of(plan, kernel), "", multiply_adds(kernel)});
  }
  return summary;
}

/// Makes a stage from its family, which compiles nothing.
void instantiate(CompiledStage& compiled, const SizeValues& sizes, const Target& target) {
  const TracedStage& traced = *compiled.traced;
  compiled.executable = traced.family->at(sizes);
  compiled.stage = traced.stage;
  compiled.outputs = traced.outputs;
  for (Type& type : compiled.outputs) type.shape = sizes(type.shape);
  compiled.watched = traced.watched;
  for (auto& [name, type] : compiled.watched) type.shape = sizes(type.shape);
  compiled.checks = {compiled.traced, &traced.family->plan().checks};
  compiled.summary = [&traced, sizes, target] {
    return summarize(at_sizes(traced.family->plan(), sizes, target.longest_joint), traced.weight_bytes);
  };
}

}  // namespace

void Nestings::note(const std::string& node, const Nesting& nesting) {
  const std::scoped_lock lock(mutex_);
  Nesting& noted = by_node_.try_emplace(node, nesting).first->second;
  // Of an If's two branches, the one that leaves more to the host says more.
  if (noted.body && (!nesting.body || (nesting.body->stage.rest && !noted.body->stage.rest))) noted = nesting;
}

std::map<std::string, Nestings::Nesting> Nestings::by_node() const {
  const std::scoped_lock lock(mutex_);
  return by_node_;
}

std::vector<Type> CompiledStage::written() const {
  std::vector<Type> types = outputs;
  for (const auto& [name, type] : watched) types.push_back(type);
  return types;
}

std::vector<Tensor> CompiledStage::allocate(int64_t count) const {
  std::vector<Tensor> tensors;
  tensors.reserve(outputs.size() + watched.size());
  for (const Type& type : written()) tensors.emplace_back(type.dtype, with_axis(type.shape, 0, count));
  return tensors;
}

struct StageCache::Entry {
  Key key;
  std::optional<int64_t> parent;
  std::mutex compiling;
  std::atomic<bool> ready = false;
  CompiledStage compiled;  ///< Until it is ready, only the holder of `compiling` may touch more than its id.
};

StageCache::StageCache(Setup setup)
    : setup_(std::move(setup)),
      traces_(*setup_.backend, setup_.planner),
      wider_traces_(*setup_.backend, setup_.wider_planner) {}

StageCache::Source StageCache::first_source(std::span<const onnx::StageInput> signature,
                                            std::optional<onnx::Counting> counting) const {
  const onnx::Counting where = counting.value_or(setup_.counting);
  const auto lower = [this, signature, where] {
    try {
      return onnx::lower(setup_.model, signature, setup_.taps, where);
    } catch (const Error& error) {
      if (!setup_.sizes_vary || error.kind() != ErrorKind::bad_model) throw;
      std::string sizes;
      for (std::size_t i = 0; i < signature.size(); ++i) {
        sizes += fmt::format("{}'{}' {}", i == 0 ? "" : ", ", setup_.model.inputs()[i].name,
                             to_string(signature[i].type.shape));
      }
      throw Error(ErrorKind::bad_input, fmt::format("the model cannot take {}: {}", sizes, error.message()),
                  "give the sizes that the model was made for; if an axis 0 holds no samples, say so with batch_axis");
    }
  };
  Source source{{Kind::first, key_of(signature, where)}, lower};
  if (setup_.sizes_vary)
    source.traceable = [this, signature, where] { return traceable(setup_.model, signature, setup_.taps, where); };
  return source;
}

StageCache::Source StageCache::next_source(const CompiledStage& parent, const onnx::HostStep& step) {
  return {{Kind::later, step.pattern + to_string(step.counts)},
          [&step] { return onnx::lower(step); },
          [&step] { return traceable(step); },
          parent.id};
}

StageCache::Source StageCache::body_source(const onnx::Trip& trip, bool grows) const {
  // Whatever a body leaves to the host is paid for on every trip.
  const onnx::Counting counting =
      setup_.counting == onnx::Counting::on_host ? setup_.counting : onnx::Counting::on_device;
  const auto lower = [trip = std::make_shared<const onnx::Trip>(trip), counting](SizeTrace* trace) {
    return onnx::lower(*trip, counting, trace);
  };
  const auto what_pins = [carried = trip.body->carried](const onnx::Stage& stage) {
    const auto first = stage.pinned_by.begin();
    return first != stage.pinned_by.end() && first->first.first < carried ? fmt::format("node '{}'", first->second)
                                                                          : "";
  };
  auto [pattern, counts] = onnx::pattern_and_counts(trip);
  Key key{grows ? Kind::growing_body : Kind::body, pattern + to_string(counts)};
  return {std::move(key), [lower] { return lower(nullptr); },
          [all = Traceable{std::move(pattern), std::move(counts), lower, what_pins}] { return all; }};
}

std::shared_ptr<const CompiledStage> StageCache::get(const Source& source, const Listener& listener) const {
  const std::shared_ptr<Entry> entry = entry_for(source);
  if (!entry->ready) {
    // Only the threads that want this same stage wait for it. After a failure the next one tries again.
    const std::scoped_lock lock(entry->compiling);
    if (!entry->ready) compile(source, entry->compiled, listener);
    entry->ready = true;
  }
  return {entry, &entry->compiled};
}

bool StageCache::has_first(std::span<const onnx::StageInput> signature) const {
  if (traces_.has_family(traceable(setup_.model, signature, setup_.taps, setup_.counting))) return true;
  const Key key = first_source(signature).key;
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  return found != entries_.end() && (*found)->ready;
}

std::shared_ptr<StageCache::Entry> StageCache::entry_for(const Source& source) const {
  const Key& key = source.key;
  const std::scoped_lock lock(mutex_);
  if (const auto found = std::ranges::find(entries_, key, &Entry::key); found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    return entries_.front();
  }
  Entry& entry = *entries_.emplace_front(std::make_shared<Entry>());
  entry.key = key;
  entry.parent = source.parent;
  entry.compiled.id = entries_made_++;
  const bool families_are_light = setup_.backend->gpu_memory() != nullptr;
  int64_t weight = 0;
  std::erase_if(entries_, [&](const std::shared_ptr<Entry>& each) {
    if (each->key.kind != key.kind) return false;
    weight += families_are_light && each->ready && each->compiled.family() != nullptr ? 1 : light_stages_per_stage;
    return weight > most_stages_kept * light_stages_per_stage;
  });
  return entries_.front();
}

void StageCache::compile(const Source& source, CompiledStage& compiled, const Listener& listener) const {
  const Target target = setup_.backend->target();
  if (source.traceable) {
    auto [traced, sizes] = (source.key.is_wider ? wider_traces_ : traces_).get(source.traceable(), listener);
    compiled.traced = std::move(traced);
    if (compiled.family() != nullptr) return instantiate(compiled, sizes, target);
  }
  onnx::Stage stage = source.lower();
  if (!stage.refusal.empty()) {
    compiled.stage = std::move(stage);
    return;
  }
  std::vector<Type> outputs(stage.graph.outputs.size());
  std::ranges::transform(stage.graph.outputs, outputs.begin(), &Value::type);
  const Planner& planner = source.key.is_wider ? setup_.wider_planner : setup_.planner;
  StagePlan planned = planner(stage.graph, target);
  stage.graph = {};
  compiled.executable = setup_.backend->compile(planned.plan, setup_.sizes_vary || source.parent, listener);
  ++plans_compiled_;
  compiled.stage = std::move(stage);
  compiled.outputs = std::move(outputs);
  compiled.watched = std::move(planned.watched);
  compiled.checks = std::make_shared<const std::vector<Check>>(planned.plan.checks);
  compiled.summary = [summary = summarize(planned.plan, weight_bytes(planned.plan))] { return summary; };
}

std::vector<std::shared_ptr<const CompiledStage>> StageCache::oldest() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Entry>> by_age(entries_.begin(), entries_.end());
  std::ranges::sort(by_age, {}, [](const std::shared_ptr<Entry>& entry) { return entry->compiled.id; });
  std::vector<std::shared_ptr<const CompiledStage>> stages;
  std::optional<int64_t> parent;
  for (const std::shared_ptr<Entry>& entry : by_age) {
    if (entry->key.kind != (parent ? Kind::later : Kind::first)) continue;
    if (entry->parent != parent || entry->key.is_wider || !entry->ready) continue;
    stages.emplace_back(entry, &entry->compiled);
    parent = entry->compiled.id;
  }
  return stages;
}

std::vector<LateFailure> StageCache::take_late_failures() const {
  const std::scoped_lock lock(mutex_);
  std::vector<LateFailure> failures;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (!entry->ready || !entry->compiled.executable) continue;
    if (auto failure = entry->compiled.executable->take_late_failure()) failures.push_back(std::move(*failure));
  }
  return failures;
}

}  // namespace anybatch::engine
