#include "engine/runner.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "engine/rows.hpp"

namespace anybatch::engine {
namespace {

/// Of first stages, and as many again of later ones, so that sizes which depend on data never push out a backbone.
constexpr int64_t most_stages_kept = 64;
constexpr int64_t no_parent = -1;
/// What a stage hands to a host step or a watcher is not the caller's to keep, so it is made a part at a time.
constexpr int64_t most_bytes_handed_over = int64_t{128} << 20;

std::string key_of(std::span<const onnx::StageInput> signature) {
  std::string key;
  for (const onnx::StageInput& input : signature) {
    key += to_string(input.type) + (input.shared ? "s" : "") + (input.value ? "=" : ";");
    if (input.value)
      key.append(reinterpret_cast<const char*>(input.value->bytes().data()), input.value->bytes().size());
  }
  return key;
}

int64_t bytes_of(const Type& type) { return element_count(type.shape) * static_cast<int64_t>(size_of(type.dtype)); }

int64_t calls_per_part(const CompiledStage& compiled, int64_t count) {
  if (!compiled.stage.rest && compiled.watched.empty()) return std::max<int64_t>(count, 1);
  int64_t bytes = 1;
  for (const Type& type : compiled.outputs) bytes += bytes_of(type);
  for (const auto& [name, type] : compiled.watched) bytes += bytes_of(type);
  return std::max<int64_t>(most_bytes_handed_over / bytes, 1);
}

Group part_of(const Group& group, int64_t first, int64_t count) {
  Group part{{group.calls.begin() + first, group.calls.begin() + first + count}, group.signature, {}, group.gpu};
  for (std::size_t i = 0; i < group.inputs.size(); ++i) {
    part.inputs.push_back(group.signature[i].shared ? group.inputs[i] : rows(group.inputs[i], first, count));
  }
  return part;
}

/// The calls at `members` of a group, as their host steps hand them to the next stage.
Group next_group(const Group& group, std::span<const onnx::HostStep> steps, std::span<const std::size_t> members) {
  Group next;
  for (const std::size_t member : members) next.calls.push_back(group.calls[member]);
  for (std::size_t i = 0; i < steps[members.front()].next_inputs.size(); ++i) {
    std::vector<Tensor> tensors;
    for (const std::size_t member : members) tensors.push_back(steps[member].next_inputs[i]);
    next.signature.push_back({{tensors.front().dtype(), tensors.front().shape()}});
    next.inputs.push_back(stack(tensors));
  }
  return next;
}

std::vector<onnx::HostStep> run_host_steps(const onnx::Stage& stage, const Group& group,
                                           std::span<const Tensor> outputs) {
  std::vector<Tensor> inputs = group.inputs;
  for (Tensor& input : inputs) input = group.gpu.moved_to(Memory::host, input);
  std::vector<onnx::HostStep> steps(group.calls.size());
  parallel_for(std::ssize(steps), [&](int64_t call) {
    std::vector<Tensor> own_inputs;
    std::vector<Tensor> own_outputs;
    own_inputs.reserve(group.inputs.size());
    for (std::size_t i = 0; i < group.inputs.size(); ++i) {
      own_inputs.push_back(row(inputs[i], group.signature[i].shared ? 0 : call));
    }
    own_outputs.reserve(outputs.size());
    for (const Tensor& output : outputs) own_outputs.push_back(row(output, call));
    try {
      steps[call] = onnx::run_host_step(stage, own_inputs, own_outputs);
    } catch (const IndexError& error) {
      throw IndexError(error.node, group.calls[call]);
    } catch (const Error& error) {
      throw error.within(fmt::format("sample {}", group.calls[call]));
    }
  });
  return steps;
}

/// Runs `count` calls of a group from number `first` on. `outputs` has rows for all of its calls.
void execute(const CompiledStage& compiled, const Group& group, std::span<Tensor> outputs, int64_t first, int64_t count,
             std::span<std::optional<int>> failed_checks) {
  Bindings bindings = bind(count, group.inputs, outputs);
  if (std::ranges::any_of(group.inputs, is_on_gpu) || std::ranges::any_of(outputs, is_on_gpu)) {
    bindings.stream = group.gpu.stream;
  }
  bindings.failed_checks = failed_checks;
  bindings.may_check_later = group.is_only_queued;
  const auto offset = [&](const Tensor& x) { return std::ssize(x.bytes()) / std::ssize(group.calls) * first; };
  for (std::size_t i = 0; i < group.inputs.size(); ++i) {
    if (!group.signature[i].shared) bindings.inputs[i].data += offset(group.inputs[i]);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) bindings.outputs[i].data += offset(outputs[i]);
  try {
    compiled.executable->run(bindings);
  } catch (const IndexError& error) {
    throw IndexError(error.node, group.calls.at(first + error.sample));
  }
}

std::vector<LayerInfo> layers_of(const Plan& plan) {
  std::vector<LayerInfo> layers;
  layers.reserve(plan.kernels.size());
  for (const Kernel& kernel : plan.kernels) {
    layers.push_back({kernel.origins, summary_of(kernel), precision_of(plan, kernel), "", multiply_adds(kernel)});
  }
  return layers;
}

}  // namespace

std::vector<Tensor> CompiledStage::allocate(int64_t count) const {
  std::vector<Tensor> tensors;
  tensors.reserve(outputs.size() + watched.size());
  for (const Type& type : outputs) tensors.emplace_back(type.dtype, with_axis(type.shape, 0, count));
  for (const auto& [name, type] : watched) tensors.emplace_back(type.dtype, with_axis(type.shape, 0, count));
  return tensors;
}

Bindings bind(int64_t count, std::span<const Tensor> inputs, std::span<Tensor> outputs) {
  Bindings bindings{count};
  for (const Tensor& input : inputs) bindings.inputs.push_back({input.bytes().data(), input.memory()});
  for (Tensor& output : outputs) bindings.outputs.push_back({output.mutable_bytes().data(), output.memory()});
  return bindings;
}

struct Runner::Entry {
  Entry(int64_t id, const Source& source) : id(id), parent(source.parent), key(source.key), is_wider(source.is_wider) {}

  bool is_of(const Source& source) const {
    return parent == source.parent && is_wider == source.is_wider && key == source.key;
  }

  int64_t id = 0;
  int64_t parent = no_parent;
  std::string key;
  bool is_wider = false;
  std::mutex compiling;
  std::atomic<bool> ready = false;
  CompiledStage compiled;
  /// The most calls to execute at once. It grows for as long as they prove quick.
  mutable std::atomic<int64_t> stride = 32;
};

/// One use of a runner: it carries groups from stage to stage and collects what they give.
class Runner::Run {
 public:
  Run(const Runner& runner, const Listener& listener, const Watcher& watcher)
      : runner_(runner), listener_(listener), watcher_(watcher) {}

  void run(const Source& source, const Group& group) {
    const std::shared_ptr<const Entry> entry = runner_.compiled(source, listener_);
    const int64_t count = std::ssize(group.calls);
    const int64_t step = calls_per_part(entry->compiled, count);
    if (count <= step) return run_part(source, *entry, group);
    for (int64_t first = 0; first < count; first += step) {
      run_part(source, *entry, part_of(group, first, std::min(step, count - first)));
    }
  }

  Results take_results() { return std::move(results_); }
  Failures take_failures() { return std::move(failures_); }

 private:
  void run_part(const Source& source, const Entry& entry, const Group& group) {
    const CompiledStage& compiled = entry.compiled;
    const int64_t count = std::ssize(group.calls);
    std::vector<Tensor> outputs = group.outputs.empty() ? compiled.allocate(count) : group.outputs;
    execute_in_strides(entry, count, [&](int64_t first, int64_t stride) {
      execute_or_widen(source, entry, group, outputs, first, stride);
    });
    for (std::size_t i = 0; i < compiled.stage.results.size(); ++i) {
      keep(compiled.stage.results[i], {group.calls, outputs[i]});
    }
    for (std::size_t i = 0; i < compiled.watched.size(); ++i) {
      watcher_(compiled.watched[i].first, outputs[compiled.outputs.size() + i]);
    }
    outputs.resize(compiled.outputs.size());
    if (compiled.stage.rest) go_on(entry, group, run_host_steps(compiled.stage, group, outputs));
  }

  /// In strides of a second or so, between which the listener may cancel.
  void execute_in_strides(const Entry& entry, int64_t count, const std::function<void(int64_t, int64_t)>& work) const {
    using Clock = std::chrono::steady_clock;
    for (int64_t first = 0; first < count;) {
      const int64_t stride = std::min(entry.stride.load(), count - first);
      const Clock::time_point start = Clock::now();
      work(first, stride);
      if (stride == entry.stride && Clock::now() - start < std::chrono::milliseconds(500)) entry.stride = 4 * stride;
      first += stride;
      if (stride < count) listener_.progress("running", first, count);
    }
  }

  /// Executes some calls of a group, and those that overflow f16 again by the wider plan, over their first results.
  void execute_or_widen(const Source& source, const Entry& entry, const Group& group, std::span<Tensor> outputs,
                        int64_t first, int64_t count) {
    const CompiledStage& compiled = entry.compiled;
    const bool can_widen = !compiled.checks.empty() && runner_.setup_.wider_planner;
    std::vector<std::optional<int>> failed(can_widen ? count : 0);
    const auto overflows = [&](const std::optional<int>& check) {
      return check && !compiled.checks.at(*check).outlier;
    };
    try {
      execute(compiled, group, outputs, first, count, failed);
    } catch (const IndexError& error) {
      const int64_t at = std::ranges::find(group.calls, error.sample) - group.calls.begin() - first;
      if (!can_widen || !overflows(failed.at(at))) throw;
      // The overflow made that index. The error has cut the run short, so each half is tried anew.
      if (count > 1) {
        execute_or_widen(source, entry, group, outputs, first, count / 2);
        return execute_or_widen(source, entry, group, outputs, first + count / 2, count - count / 2);
      }
    }
    failures_.has_outlier |= std::ranges::any_of(failed, [&](const auto& check) { return check && !overflows(check); });
    for (auto start = failed.begin(); (start = std::find_if(start, failed.end(), overflows)) != failed.end();) {
      const auto end = std::find_if_not(start, failed.end(), overflows);
      const int64_t call = first + (start - failed.begin());
      execute(wider_stage(source, group.calls[call])->compiled, group, outputs, call, end - start, {});
      for (; start != end; ++start) {
        const std::vector<std::string>& layers = compiled.checks.at(**start).layers;
        failures_.overflowed.insert(layers.begin(), layers.end());
      }
    }
  }

  std::shared_ptr<const Entry> wider_stage(Source source, int64_t sample) const {
    source.is_wider = true;
    try {
      return runner_.compiled(source, listener_);
    } catch (const Error& error) {
      throw error.within(fmt::format("sample {} overflows FP16 and must run in FP32", sample));
    }
  }

  void go_on(const Entry& entry, const Group& group, const std::vector<onnx::HostStep>& steps) {
    std::map<std::string_view, std::vector<std::size_t>> unfinished;
    for (std::size_t i = 0; i < steps.size(); ++i) {
      // Copied, because a host step may give a constant of the model or the caller's own input.
      for (const auto& [name, tensor] : steps[i].results) {
        keep(name, {{group.calls[i]}, Tensor::copy_of(tensor).reshaped(with_axis(tensor.shape(), 0, 1))});
      }
      if (steps[i].rest) unfinished[steps[i].key].push_back(i);
    }
    for (const auto& [key, members] : unfinished) {
      const onnx::HostStep& step = steps[members.front()];
      run({entry.id, step.key, [&] { return onnx::lower(step); }}, next_group(group, steps, members));
    }
  }

  void keep(const std::string& name, Piece piece) {
    std::vector<Piece>& pieces = results_[name];
    const bool listed_twice = !pieces.empty() && pieces.back().calls == piece.calls;
    if (!listed_twice) pieces.push_back(std::move(piece));
  }

  const Runner& runner_;
  const Listener& listener_;
  const Watcher& watcher_;
  Results results_;
  Failures failures_;
};

Results Runner::run(std::span<const Group> groups, const Listener& listener, const Watcher& watcher,
                    Failures* failures) const {
  Run run(*this, listener, watcher);
  for (const Group& group : groups) run.run(first_source(group.signature), group);
  if (failures != nullptr) *failures = run.take_failures();
  return run.take_results();
}

std::vector<Check> Runner::take_late_failures() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Check> failures;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    const std::optional<int> check = entry->ready ? entry->compiled.executable->take_late_failure() : std::nullopt;
    if (check) failures.push_back(entry->compiled.checks.at(*check));
  }
  return failures;
}

std::shared_ptr<const CompiledStage> Runner::first_stage(std::span<const onnx::StageInput> signature,
                                                         const Listener& listener) const {
  const std::shared_ptr<const Entry> entry = compiled(first_source(signature), listener);
  return {entry, &entry->compiled};
}

std::vector<std::shared_ptr<const CompiledStage>> Runner::oldest_stages() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Entry>> by_age(entries_.begin(), entries_.end());
  std::ranges::sort(by_age, {}, &Entry::id);
  std::vector<std::shared_ptr<const CompiledStage>> stages;
  int64_t parent = no_parent;
  for (const std::shared_ptr<Entry>& entry : by_age) {
    if (entry->parent != parent || entry->is_wider || !entry->ready) continue;
    stages.emplace_back(entry, &entry->compiled);
    parent = entry->id;
  }
  return stages;
}

Runner::Source Runner::first_source(std::span<const onnx::StageInput> signature) const {
  const auto lower = [this, signature] {
    try {
      return onnx::lower(setup_.model, signature, setup_.taps);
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
  return {no_parent, key_of(signature), lower};
}

std::shared_ptr<const Runner::Entry> Runner::compiled(const Source& source, const Listener& listener) const {
  const int64_t parent = source.parent;
  std::shared_ptr<Entry> entry;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(entries_, [&](auto& e) { return e->is_of(source); });
    if (found == entries_.end()) {
      entries_.push_front(std::make_shared<Entry>(entries_made_++, source));
      int64_t alike = 0;
      std::erase_if(entries_, [&](auto& e) {
        return (e->parent == no_parent) == (parent == no_parent) && ++alike > most_stages_kept;
      });
    } else {
      entries_.splice(entries_.begin(), entries_, found);
    }
    entry = entries_.front();
  }
  if (entry->ready) return entry;

  // Only the threads that want this same stage wait for it. After a failure the next one tries again.
  const std::scoped_lock lock(entry->compiling);
  if (entry->ready) return entry;
  CompiledStage compiled{source.lower()};
  for (const Value& output : compiled.stage.graph.outputs) compiled.outputs.push_back(output.type());
  const Planner& planner = source.is_wider ? setup_.wider_planner : setup_.planner;
  StagePlan planned = planner(compiled.stage.graph, setup_.backend->target());
  if (!compiled.stage.rest) compiled.stage.graph = {};
  compiled.watched = std::move(planned.watched);
  compiled.executable = setup_.backend->compile(planned.plan, setup_.sizes_vary || parent != no_parent, listener);
  compiled.checks = planned.plan.checks;
  compiled.layers = layers_of(planned.plan);
  compiled.weight_bytes = weight_bytes(planned.plan);
  compiled.bytes_per_call = bytes_per_sample(planned.plan);
  entry->compiled = std::move(compiled);
  entry->ready = true;
  return entry;
}

}  // namespace anybatch::engine
