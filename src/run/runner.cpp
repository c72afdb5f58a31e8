#include "run/runner.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"

namespace anybatch::engine {
namespace {

/// What a stage hands to a host step or a watcher is not the caller's to keep, so it is made a part at a time.
constexpr int64_t most_bytes_handed_over = int64_t{128} << 20;

int64_t bytes_of(const Type& type) { return element_count(type.shape) * static_cast<int64_t>(size_of(type.dtype)); }

/// For one call.
int64_t bytes_handed_over(const CompiledStage& compiled) {
  if (!compiled.stage.rest && compiled.watched.empty()) return 0;
  int64_t bytes = 1;
  for (const Type& type : compiled.written()) bytes += bytes_of(type);
  return bytes;
}

int64_t calls_per_part(const CompiledStage& compiled, int64_t count) {
  const int64_t bytes = bytes_handed_over(compiled);
  return std::max<int64_t>(bytes == 0 ? count : most_bytes_handed_over / bytes, 1);
}

/// Does `work` on `calls` calls, and lengthens `stride` if that was a whole one and quick.
void pace(std::atomic<int64_t>& stride, int64_t calls, const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  work();
  if (calls >= stride && Clock::now() - start < std::chrono::milliseconds(500)) stride = 4 * stride;
}

/// Groups of unlike sizes that wait to run together, since their stages are of one family.
struct Waiting {
  std::vector<std::pair<const Group*, std::shared_ptr<const CompiledStage>>> members;
  int64_t calls = 0;
  int64_t bytes_handed_over = 0;
};

/// The outputs of each member, cut from one allocation, which can have huge pages and so takes few faults to fill.
std::vector<std::vector<Tensor>> allocate(const Waiting& pack) {
  int64_t bytes = 0;
  for (const auto& [group, compiled] : pack.members) {
    for (const Type& type : compiled->written())
      bytes += round_up(std::ssize(group->calls) * bytes_of(type), buffer_alignment);
  }
  const auto block = std::make_shared<const Tensor>(DType::u8, Shape{bytes});
  std::span<const std::byte> left = block->bytes();
  std::vector<std::vector<Tensor>> outputs;
  for (const auto& [group, compiled] : pack.members) {
    std::vector<Tensor>& own = outputs.emplace_back();
    for (const Type& type : compiled->written()) {
      const int64_t size = std::ssize(group->calls) * bytes_of(type);
      own.emplace_back(TensorView(type.dtype, with_axis(type.shape, 0, std::ssize(group->calls)), left.first(size)),
                       block);
      left = left.subspan(round_up(size, buffer_alignment));
    }
  }
  return outputs;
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

Bindings bind(int64_t count, const Group& group, std::span<Tensor> outputs) {
  Bindings bindings = engine::bind(count, group.inputs, outputs);
  if (std::ranges::any_of(group.inputs, is_on_gpu) || std::ranges::any_of(outputs, is_on_gpu))
    bindings.stream = group.gpu.stream;
  return bindings;
}

/// Runs `count` calls of a group from number `first` on. `outputs` has rows for all of its calls.
void execute(const CompiledStage& compiled, const Group& group, std::span<Tensor> outputs, int64_t first, int64_t count,
             std::span<std::optional<int>> failed_checks) {
  Bindings bindings = bind(count, group, outputs);
  bindings.first_sample = group.calls.at(first);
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

/// One use of a runner, which carries groups from stage to stage and collects what they give.
class Traversal {
 public:
  using Source = StageCache::Source;

  Traversal(const StageCache& stages, const Listener& listener, const Watcher& watcher)
      : stages_(stages), listener_(listener), watcher_(watcher) {}

  /// Groups whose sizes one plan serves are packed, a stride at a time. A group that fills a stride runs by itself.
  void run(std::span<const Group> groups) {
    int64_t total = 0;
    for (const Group& group : groups) total += std::ssize(group.calls);
    int64_t done = 0;
    std::map<const Family*, Waiting> waiting;
    for (const Group& group : groups) {
      const Source source = stages_.first_source(group.signature);
      const std::shared_ptr<const CompiledStage> compiled = stages_.get(source, listener_);
      const int64_t count = std::ssize(group.calls);
      const int64_t bytes = count * bytes_handed_over(*compiled);
      if (groups.size() == 1 || !compiled->family() || count >= compiled->traced->stride ||
          bytes >= most_bytes_handed_over) {
        run(source, compiled, group);
        done += count;
        continue;
      }
      Waiting& pack = waiting[compiled->family()];
      pack.members.emplace_back(&group, compiled);
      pack.calls += count;
      pack.bytes_handed_over += bytes;
      if (pack.calls < compiled->traced->stride && pack.bytes_handed_over < most_bytes_handed_over) continue;
      pace(compiled->traced->stride, pack.calls, [&] { run_packed(pack); });
      done += std::exchange(pack, {}).calls;
      listener_.progress("running", done, total);
    }
    // In the groups' order, so that the order of a watcher's values does not depend on addresses.
    std::map<const Group*, const Waiting*> left;
    for (const auto& [family, pack] : waiting) {
      if (!pack.members.empty()) left[pack.members.front().first] = &pack;
    }
    for (const auto& [first, pack] : left) run_packed(*pack);
  }

  Results take_results() { return std::move(results_); }
  Failures take_failures() { return std::move(failures_); }

 private:
  void run(const Source& source, const std::shared_ptr<const CompiledStage>& compiled, const Group& group) {
    const int64_t count = std::ssize(group.calls);
    const int64_t step = calls_per_part(*compiled, count);
    if (count <= step) return run_part(source, *compiled, group);
    for (int64_t first = 0; first < count; first += step) {
      run_part(source, *compiled, part_of(group, first, std::min(step, count - first)));
    }
  }

  /// A group in which anything goes wrong runs again by itself, which names the sample or widens it.
  void run_packed(const Waiting& pack) {
    std::vector<std::vector<Tensor>> outputs = allocate(pack);
    std::vector<std::vector<std::optional<int>>> failed;
    std::vector<Family::Member> members;
    for (const auto& [group, compiled] : pack.members) {
      const int64_t count = std::ssize(group->calls);
      members.push_back({compiled->executable.get(), bind(count, *group, outputs[members.size()])});
      members.back().bindings.failed_checks = failed.emplace_back(stages_.can_widen() ? count : 0);
    }
    bool was_cut_short = false;
    try {
      pack.members.front().second->family()->run(members);
    } catch (const IndexError&) {
      was_cut_short = true;
    }
    for (std::size_t i = 0; i < members.size(); ++i) {
      const auto& [group, compiled] = pack.members[i];
      if (was_cut_short || std::ranges::any_of(failed[i], [](const auto& check) { return check.has_value(); })) {
        run(stages_.first_source(group->signature), compiled, *group);
      } else {
        hand_over(*compiled, *group, std::move(outputs[i]));
      }
    }
  }

  void run_part(const Source& source, const CompiledStage& compiled, const Group& group) {
    const int64_t count = std::ssize(group.calls);
    std::vector<Tensor> outputs = group.outputs.empty() ? compiled.allocate(count) : group.outputs;
    execute_in_strides(compiled, count, [&](int64_t first, int64_t stride) {
      execute_or_widen(source, compiled, group, outputs, first, stride);
    });
    hand_over(compiled, group, std::move(outputs));
  }

  /// Gives what a stage wrote to the results, the watcher and the host steps.
  void hand_over(const CompiledStage& compiled, const Group& group, std::vector<Tensor> outputs) {
    for (std::size_t i = 0; i < compiled.stage.results.size(); ++i) {
      keep(compiled.stage.results[i], {group.calls, outputs[i]});
    }
    for (std::size_t i = 0; i < compiled.watched.size(); ++i) {
      watcher_(compiled.watched[i].first, outputs[compiled.outputs.size() + i]);
    }
    outputs.resize(compiled.outputs.size());
    if (compiled.stage.rest) go_on(compiled, group, run_host_steps(compiled.stage, group, outputs));
  }

  /// In strides of a second or so, between which the listener may cancel.
  void execute_in_strides(const CompiledStage& compiled, int64_t count,
                          const std::function<void(int64_t, int64_t)>& work) const {
    for (int64_t first = 0; first < count;) {
      const int64_t stride = std::min(compiled.stride.load(), count - first);
      pace(compiled.stride, stride, [&] { work(first, stride); });
      first += stride;
      if (stride < count) listener_.progress("running", first, count);
    }
  }

  /// Executes some calls of a group, and those that overflow f16 again by the wider plan, over their first results.
  void execute_or_widen(const Source& source, const CompiledStage& compiled, const Group& group,
                        std::span<Tensor> outputs, int64_t first, int64_t count) {
    const bool can_widen = !compiled.checks->empty() && stages_.can_widen();
    std::vector<std::optional<int>> failed(can_widen ? count : 0);
    const auto overflows = [&](const std::optional<int>& check) {
      return check && !compiled.checks->at(*check).outlier;
    };
    try {
      execute(compiled, group, outputs, first, count, failed);
    } catch (const IndexError& error) {
      const int64_t at = std::ranges::find(group.calls, error.sample) - group.calls.begin() - first;
      if (!can_widen || !overflows(failed.at(at))) throw;
      // The overflow made that index. The error has cut the run short, so each half is tried anew.
      if (count > 1) {
        execute_or_widen(source, compiled, group, outputs, first, count / 2);
        return execute_or_widen(source, compiled, group, outputs, first + count / 2, count - count / 2);
      }
    }
    failures_.has_outlier |= std::ranges::any_of(failed, [&](const auto& check) { return check && !overflows(check); });
    for (auto start = failed.begin(); (start = std::find_if(start, failed.end(), overflows)) != failed.end();) {
      const auto end = std::find_if_not(start, failed.end(), overflows);
      const int64_t call = first + (start - failed.begin());
      execute(*wider_stage(source, group.calls[call]), group, outputs, call, end - start, {});
      for (; start != end; ++start) {
        const std::vector<std::string>& layers = compiled.checks->at(**start).layers;
        failures_.overflowed.insert(layers.begin(), layers.end());
      }
    }
  }

  std::shared_ptr<const CompiledStage> wider_stage(Source source, int64_t sample) const {
    source.key.is_wider = true;
    try {
      return stages_.get(source, listener_);
    } catch (const Error& error) {
      throw error.within(fmt::format("sample {} overflows FP16 and must run in FP32", sample));
    }
  }

  void go_on(const CompiledStage& compiled, const Group& group, const std::vector<onnx::HostStep>& steps) {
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
      const Source next{{compiled.id, step.key}, [&] { return onnx::lower(step); }};
      run(next, stages_.get(next, listener_), next_group(group, steps, members));
    }
  }

  void keep(const std::string& name, Piece piece) {
    std::vector<Piece>& pieces = results_[name];
    const bool listed_twice = !pieces.empty() && pieces.back().calls == piece.calls;
    if (!listed_twice) pieces.push_back(std::move(piece));
  }

  const StageCache& stages_;
  const Listener& listener_;
  const Watcher& watcher_;
  Results results_;
  Failures failures_;
};

}  // namespace

Bindings bind(int64_t count, std::span<const Tensor> inputs, std::span<Tensor> outputs) {
  Bindings bindings{count};
  for (const Tensor& input : inputs) bindings.inputs.push_back({input.bytes().data(), input.memory()});
  for (Tensor& output : outputs) bindings.outputs.push_back({output.mutable_bytes().data(), output.memory()});
  return bindings;
}

Results Runner::run(std::span<const Group> groups, const Listener& listener, const Watcher& watcher,
                    Failures* failures) const {
  Traversal traversal(stages_, listener, watcher);
  traversal.run(groups);
  if (failures != nullptr) *failures = traversal.take_failures();
  return traversal.take_results();
}

}  // namespace anybatch::engine
