#include "cuda/execute/tuned_plan.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "cuda/generate/report.hpp"

namespace anybatch::cuda {

std::optional<int> take_failed_check(std::uint32_t& word) {
  const std::atomic_ref shared(word);
  const std::uint32_t failure = shared.load(std::memory_order_relaxed) == 0 ? 0 : shared.exchange(0);
  return failure == 0 ? std::nullopt : std::optional(static_cast<int>(~failure));
}

CheckReport::CheckReport(const Setting& setting, Resources& resources)
    : variant(report_kernel(setting)),
      function(resources.function_of(variant, true)),
      spoiled_outputs(outputs_to_spoil(setting.plan)),
      late_word(resources.device, sizeof(std::uint32_t)) {
  late_word.words().front() = 0;
  for (const Check& check : setting.plan.checks) {
    if (check.outlier) checked_inputs.push_back(check.outlier->buffer);
  }
}

bool CheckReport::uses(int buffer, bool is_awaited) const {
  return std::ranges::count(checked_inputs, buffer) > 0 ||
         (!is_awaited && std::ranges::count(spoiled_outputs, buffer) > 0);
}

TunedPlan::TunedPlan(Plan planned) : plan(std::move(planned)) {
  static std::atomic<std::uint64_t> next_id = 0;
  id = next_id++;
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    std::vector<int> touched = buffers_read(plan.kernels[i]);
    touched.push_back(buffer_written(plan.kernels[i]));
    for (const int buffer : touched) {
      const Buffer::Role role = plan.buffers[buffer].role;
      if (role == Buffer::Role::input || role == Buffer::Role::output) users[buffer].push_back(i);
    }
    checks_indices = checks_indices || !plan.kernels[i].checks_indices_of.empty();
  }
  for (const int input : plan.inputs)
    users.try_emplace(input);  // The report may read one that only a later stage needs.
}

const TunedPlan::Schedule& TunedPlan::schedule_for(int64_t batch) const {
  const auto distance = [&](const auto& entry) {
    return std::abs(std::log(static_cast<double>(entry.first) / static_cast<double>(batch)));
  };
  return std::ranges::min_element(schedules, {}, distance)->second;
}

Launcher::Launcher(const TunedPlan& tuned, const Layout& layout, Workspace& workspace)
    : tuned_(tuned), layout_(layout), workspace_(workspace) {
  if (!tuned.plan.checks.empty()) workspace.reserve_checks(layout.batch);
  for (std::size_t buffer = 0; buffer < layout.offsets.size(); ++buffer) {
    buffers_.push_back(tuned.constants[buffer] ? tuned.constants[buffer]->address()
                                               : workspace.address() + layout.offsets[buffer]);
  }
}

Addresses Launcher::addresses(std::size_t kernel, bool backwards) const {
  return {layout_.batch,
          &buffers_,
          std::span(tuned_.weight_addresses).subspan(kernel),
          workspace_.address() + layout_.error_word,
          workspace_.failed_checks().address(),
          static_cast<std::uint32_t>(kernel),
          backwards};
}

BoundLaunch Launcher::launch_of(const TunedPlan::Choice& choice, std::size_t place) const {
  return {choice.function, choice.variant.launch(addresses(choice.first, place % 2 == 1))};
}

BoundLaunch Launcher::launch_of_report(bool is_awaited) const {
  const CheckReport& report = *tuned_.report;
  BoundLaunch bound{report.function, report.variant.launch(addresses(0, false))};
  const void* words = is_awaited ? workspace_.report().data() : report.late_word.words().data();
  send_report_to(bound.launch, address_of(words), is_awaited);
  return bound;
}

Recording Launcher::record(const TunedPlan::Schedule& schedule, bool is_awaited) const {
  std::vector<BoundLaunch> launches;
  launches.reserve(schedule.size() + 1);
  for (const TunedPlan::Choice& choice : schedule) launches.push_back(launch_of(choice, launches.size()));
  if (tuned_.report) launches.push_back(launch_of_report(is_awaited));
  return {tuned_.id, layout_.batch, CudaGraph(workspace_.device(), launches), buffers_, is_awaited};
}

void Launcher::replay(const Stream& stream, bool is_awaited) const {
  const TunedPlan::Schedule& schedule = tuned_.schedule_for(layout_.batch);
  Recording* known = workspace_.find(tuned_.id, layout_.batch);
  Recording& recording = known != nullptr ? *known : workspace_.add(record(schedule, is_awaited));
  bool report_changes = std::exchange(recording.is_awaited, is_awaited) != is_awaited;
  for (const auto& [buffer, kernels] : tuned_.users) {
    if (std::exchange(recording.buffers[buffer], buffers_[buffer]) == buffers_[buffer]) continue;
    report_changes |= tuned_.report && tuned_.report->uses(buffer, is_awaited);
    for (const std::size_t kernel : kernels) {
      const std::size_t place =
          std::ranges::upper_bound(schedule, kernel, {}, &TunedPlan::Choice::first) - schedule.begin() - 1;
      recording.graph.replace(place, launch_of(schedule[place], place));
    }
  }
  if (tuned_.report && report_changes) recording.graph.replace(schedule.size(), launch_of_report(is_awaited));
  stream.replay(recording.graph);
}

double Launcher::time(const TunedPlan::Choice& choice) const {
  constexpr int launches = 16;  // Back to back, to amortize the cost of starting the graph.
  constexpr int replays = 3;
  const Stream& stream = workspace_.stream();
  workspace_.take_up_on(stream);
  const CudaGraph graph(workspace_.device(), std::vector(launches, launch_of(choice, 0)));
  const double seconds = std::ranges::min(stream.time(replays, [&](int) { stream.replay(graph); })) / launches;
  stream.fill_with_zeros(workspace_.failed_checks());  // It ran on stale data, and no report cleared these.
  stream.wait();
  return seconds;
}

}  // namespace anybatch::cuda
