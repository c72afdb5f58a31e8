#include "run/runner.hpp"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <utility>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "run/host_steps.hpp"

namespace anybatch::engine {
namespace {

/// What a stage hands to a host step or a watcher is not the caller's to keep, so it is made a part at a time.
constexpr int64_t most_bytes_handed_over = int64_t{128} << 20;
/// What stays on a GPU may be larger, since one picture's feature maps nearly fill that.
constexpr int64_t times_more_on_gpu = 8;

int64_t bytes_of(const Type& type) { return element_count(type.shape) * static_cast<int64_t>(size_of(type.dtype)); }

/// An output that is cut along its first axis is cut before it is copied, if it has more bytes than this for one call.
constexpr int64_t most_bytes_copied_whole = int64_t{1} << 20;

/// A rehearsal takes enough trips for a state that grows from nothing to get its plan for all sizes.
constexpr int64_t trips_rehearsed = 4;

/// Whether the stage's output number `i` is left on the group's GPU: for a later stage or trip, or to be cut.
bool stays_on_gpu(const CompiledStage& compiled, const Group& group, std::size_t i) {
  const onnx::Stage& stage = compiled.stage;
  if (group.gpu.memory == nullptr || i >= compiled.outputs.size()) return false;
  const auto cut = std::ranges::find(stage.cuts, i, &onnx::Stage::Cut::output);  // The one on its outermost axis.
  if (cut != stage.cuts.end()) return cut->axis == 0 && bytes_of(compiled.outputs[i]) > most_bytes_copied_whole;
  if (stage.rest && stage.is_read_on_host[group.inputs.size() + i]) return false;
  return i < stage.results.size() ? i < stage.carried && bytes_of(compiled.outputs[i]) > 0 : stage.rest != nullptr;
}

/// For one call.
int64_t bytes_handed_over(const CompiledStage& compiled, const Group& group) {
  if (!compiled.stage.rest && compiled.stage.cuts.empty() && compiled.watched.empty()) return 0;
  int64_t bytes = 1;
  for (std::size_t i = 0; const Type& type : compiled.written())
    bytes += bytes_of(type) / (stays_on_gpu(compiled, group, i++) ? times_more_on_gpu : 1);
  return bytes;
}

/// Does `work` on `calls` calls, and lengthens `stride` if that was a whole one and quick.
void pace(std::atomic<int64_t>& stride, int64_t calls, const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  work();
  if (calls >= stride && Clock::now() - start < std::chrono::milliseconds(500)) stride = 4 * stride;
}

/// A group, and the stage that it is to go through.
struct Job {
  StageCache::Source source;
  std::shared_ptr<const CompiledStage> compiled;
  const Group* group;

  int64_t calls() const { return std::ssize(group->calls); }
};

/// Groups of unlike sizes that wait to run together, since their stages are of one family.
struct Waiting {
  std::vector<Job> jobs;
  int64_t calls = 0;
  int64_t bytes_handed_over = 0;
};

/// Memory for all that each job writes. On the host it is cut from one allocation, which can have huge pages and so
/// takes few faults to fill.
std::vector<std::vector<Tensor>> allocate(std::span<const Job> jobs) {
  int64_t bytes = 0;
  for (const Job& job : jobs) {
    for (std::size_t i = 0; const Type& type : job.compiled->written()) {
      if (!stays_on_gpu(*job.compiled, *job.group, i++))
        bytes += round_up(job.calls() * bytes_of(type), buffer_alignment);
    }
  }
  const auto block = jobs.size() > 1 ? std::make_shared<const Tensor>(DType::u8, Shape{bytes}) : nullptr;
  std::vector<std::vector<Tensor>> outputs;
  for (int64_t taken = 0; const Job& job : jobs) {
    std::vector<Tensor>& own = outputs.emplace_back();
    for (const Type& type : job.compiled->written()) {
      const Shape shape = with_axis(type.shape, 0, job.calls());
      const Memory memory = stays_on_gpu(*job.compiled, *job.group, own.size()) ? Memory::gpu : Memory::host;
      if (memory == Memory::gpu || !block) {
        own.push_back(job.group->gpu.allocate(type.dtype, shape, memory));
        continue;
      }
      const int64_t size = job.calls() * bytes_of(type);
      own.emplace_back(TensorView(type.dtype, shape, block->bytes().subspan(taken, size)), block);
      taken += round_up(size, buffer_alignment);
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

/// One use of a runner.
struct Shared {
  const StageCache& stages;
  const Listener& listener;
  const Watcher& watcher;
  bool is_rehearsal = false;
  Failures failures;
  std::unordered_map<int64_t, int64_t> repeats;
};

/// Carries groups from stage to stage and collects what they give. Each trip of a loop has one of its own.
class Traversal {
 public:
  using Source = StageCache::Source;

  explicit Traversal(Shared& shared)
      : shared_(shared), stages_(shared.stages), listener_(shared.listener), failures_(shared.failures) {}

  /// Groups whose sizes one plan serves are packed, a stride at a time. A group that fills a stride runs by itself.
  void run(std::span<const Group> groups, const std::function<Source(std::size_t)>& source_of) {
    int64_t total = 0;
    for (const Group& group : groups) total += std::ssize(group.calls);
    int64_t done = 0;
    std::map<const Family*, Waiting> waiting;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      Job job{source_of(i), nullptr, &groups[i]};
      const std::shared_ptr<const CompiledStage> compiled = job.compiled = stages_.get(job.source, listener_);
      const int64_t bytes = job.calls() * bytes_handed_over(*compiled, groups[i]);
      if (groups.size() == 1 || !compiled->family() || job.calls() >= compiled->traced->stride ||
          bytes >= most_bytes_handed_over) {
        run_alone(job);
        done += job.calls();
        continue;
      }
      Waiting& pack = waiting[compiled->family()];
      pack.calls += job.calls();
      pack.bytes_handed_over += bytes;
      const bool is_first_stage = pack.jobs.emplace_back(std::move(job)).source.key.kind == StageCache::Kind::first;
      if (pack.calls < compiled->traced->stride && pack.bytes_handed_over < most_bytes_handed_over) continue;
      pace(compiled->traced->stride, pack.calls, [&] { run_packed(pack.jobs); });
      done += std::exchange(pack, {}).calls;
      if (is_first_stage) listener_.progress("running", done, total);
    }
    // In the groups' order, so that the order of a watcher's values does not depend on addresses.
    std::map<const Group*, const Waiting*> left;
    for (const auto& [family, pack] : waiting) {
      if (!pack.jobs.empty()) left[pack.jobs.front().group] = &pack;
    }
    for (const auto& [first, pack] : left) run_packed(pack->jobs);
  }

  Results take_results() { return std::move(results_); }

 private:
  void run_alone(const Job& job) {
    const int64_t bytes = bytes_handed_over(*job.compiled, *job.group);
    const int64_t step = std::max<int64_t>(bytes == 0 ? job.calls() : most_bytes_handed_over / bytes, 1);
    if (job.calls() <= step) return run_part(job);
    for (int64_t first = 0; first < job.calls(); first += step) {
      const Group part = part_of(*job.group, first, std::min(step, job.calls() - first));
      run_part({job.source, job.compiled, &part});
    }
  }

  /// A group in which anything goes wrong runs again by itself, which names the sample or widens it.
  void run_packed(std::span<const Job> jobs) {
    std::vector<std::vector<Tensor>> outputs = allocate(jobs);
    std::vector<std::vector<std::optional<int>>> failed;
    std::vector<Family::Member> members;
    for (const Job& job : jobs) {
      members.push_back({job.compiled->executable.get(), bind(job.calls(), *job.group, outputs[members.size()])});
      members.back().bindings.failed_checks = failed.emplace_back(stages_.can_widen() ? job.calls() : 0);
    }
    bool was_cut_short = false;
    try {
      jobs.front().compiled->family()->run(members);
    } catch (const IndexError&) {
      was_cut_short = true;
    }
    std::vector<Staged> staged;
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      if (was_cut_short || std::ranges::any_of(failed[i], [](const auto& check) { return check.has_value(); })) {
        run_alone(jobs[i]);
      } else {
        staged.push_back({jobs[i].compiled, jobs[i].group, std::move(outputs[i])});
      }
    }
    hand_over(staged);
  }

  void run_part(const Job& job) {
    const Group& group = *job.group;
    Staged staged{job.compiled, &group, group.outputs.empty() ? allocate({&job, 1}).front() : group.outputs};
    try {
      execute_in_strides(*job.compiled, job.calls(), [&](int64_t first, int64_t stride) {
        execute_or_widen(job.source, *job.compiled, group, staged.outputs, first, stride);
      });
    } catch (const IndexError&) {
      if (!job.compiled->stage.gives_counts) throw;
      // The index may lie in a branch that the call does not take, or follow from a broken assumption.
      if (job.calls() == 1) return count_on_host(group);
      const int64_t half = job.calls() / 2;
      for (const Group& part : {part_of(group, 0, half), part_of(group, half, job.calls() - half)})
        run_part({job.source, job.compiled, &part});
      return;
    }
    hand_over({&staged, 1});
  }

  /// Runs calls again from their inputs, through the stages that assume nothing, or from the start of their loop.
  void count_on_host(const Group& group) {
    if (is_trip_) {
      strays_.insert(strays_.end(), group.calls.begin(), group.calls.end());
      return;
    }
    run({&group, 1}, [&](std::size_t) { return stages_.first_source(group.signature, onnx::Counting::on_host); });
  }

  /// The results of a stage that gives counts, if they differ in size from call to call, or in their use.
  void keep_each_call(const Staged& staged) {
    const std::vector<std::string>& names = staged.compiled->stage.results;
    for (int64_t call = 0; call < std::ssize(staged.group->calls); ++call) {
      if (!is_of_use(staged, call)) {
        count_on_host(part_of(*staged.group, call, 1));
        continue;
      }
      for (std::size_t i = 0; i < names.size(); ++i) {
        const Tensor own = output_of_call(staged, i, call);
        keep(names[i], {{staged.group->calls[call]}, own.reshaped(with_axis(own.shape(), 0, 1))});
      }
    }
  }

  /// Gives what one stage wrote to the results, the watcher and the host steps.
  void hand_over(std::span<Staged> staged) {
    for (Staged& each : staged) {
      auto& [compiled, group, outputs] = each;
      const bool calls_differ =
          !compiled->stage.cuts.empty() || !std::ranges::all_of(std::views::iota(int64_t{0}, std::ssize(group->calls)),
                                                                [&](int64_t call) { return is_of_use(each, call); });
      if (calls_differ) keep_each_call(each);
      for (std::size_t i = 0; !calls_differ && i < compiled->stage.results.size(); ++i)
        keep(compiled->stage.results[i], {group->calls, outputs[i]});
      for (std::size_t i = 0; i < compiled->watched.size(); ++i)
        shared_.watcher(compiled->watched[i].first, outputs[compiled->outputs.size() + i]);
      outputs.resize(compiled->outputs.size());
    }
    if (staged.empty() || !staged.front().compiled->stage.rest) return;

    const std::vector<TakenStep> steps = run_host_steps(staged, [&](std::span<const Looper> loopers) {
      run_loops(loopers, staged.front().group->gpu);
      return is_trip_ || !shared_.is_rehearsal;
    });
    for (const TakenStep& each : steps) {
      // Copied, because a host step may give a constant of the model or the caller's own input.
      for (const auto& [name, tensor] : each.step.results)
        keep(name, {{each.call}, Tensor::copy_of(tensor).reshaped(with_axis(tensor.shape(), 0, 1))});
    }
    const auto next = next_groups(steps);
    run(next.first,
        [&](std::size_t i) { return StageCache::next_source(*next.second[i]->after->compiled, next.second[i]->step); });
  }

  void run_loops(std::span<const Looper> loopers, const GpuAccess& gpu) const {
    const auto run_trip = [&](std::span<const Group> groups, std::span<const Source> sources) {
      Traversal trip(shared_);
      trip.is_trip_ = true;
      trip.run(groups, [&](std::size_t i) { return sources[i]; });
      return TripResults{trip.take_results(), std::move(trip.strays_)};
    };
    run_nested_plans(loopers, {stages_, listener_, gpu, run_trip, shared_.repeats,
                               shared_.is_rehearsal ? trips_rehearsed : INT64_MAX});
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
      const std::shared_ptr<const CompiledStage> wider = wider_stage(source, group.calls[call]);
      ensure(wider->outputs == compiled.outputs, "a stage has the same outputs in every precision");
      execute(*wider, group, outputs, call, end - start, {});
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

  void keep(const std::string& name, Piece piece) {
    std::vector<Piece>& pieces = results_[name];
    const bool listed_twice = !pieces.empty() && pieces.back().calls == piece.calls;
    if (!listed_twice) pieces.push_back(std::move(piece));
  }

  Shared& shared_;
  const StageCache& stages_;
  const Listener& listener_;
  Failures& failures_;
  Results results_;
  bool is_trip_ = false;
  std::vector<int64_t> strays_;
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
  Shared shared{stages_, listener, watcher};
  Traversal traversal(shared);
  traversal.run(groups, [&](std::size_t i) { return stages_.first_source(groups[i].signature); });
  if (failures != nullptr) *failures = std::move(shared.failures);
  return traversal.take_results();
}

bool Runner::rehearse(std::span<const onnx::StageInput> signature, const GpuAccess& gpu,
                      const Listener& listener) const {
  if (!onnx::leads_to_loop(stages_.first(signature, listener)->stage)) return false;
  Group group{{0}, {signature.begin(), signature.end()}, {}, gpu};
  for (const onnx::StageInput& input : signature)
    group.inputs.push_back(Tensor::zeros(input.type.dtype, with_axis(input.type.shape, 0, 1)));
  const Watcher nobody;
  Shared shared{stages_, listener, nobody, true};
  try {
    Traversal(shared).run({&group, 1}, [&](std::size_t) { return stages_.first_source(signature); });
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::internal) throw;  // Any other may be the fault of the zeros.
  }
  return true;
}

}  // namespace anybatch::engine
