#include "cuda/program.hpp"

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

Program::Program(Plan planned) : plan(std::move(planned)) {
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

const Program::Schedule& Program::schedule_for(int64_t batch) const {
  const auto distance = [&](const auto& entry) {
    return std::abs(std::log(static_cast<double>(entry.first) / static_cast<double>(batch)));
  };
  return std::ranges::min_element(schedules, {}, distance)->second;
}

Launcher::Launcher(const Program& program, const Layout& layout, Lane& lane)
    : program_(program), layout_(layout), lane_(lane) {
  if (!program.plan.checks.empty()) lane.reserve_checks(layout.batch);
  for (std::size_t buffer = 0; buffer < layout.offsets.size(); ++buffer) {
    buffers_.push_back(program.constants[buffer] ? program.constants[buffer]->address()
                                                 : lane.address() + layout.offsets[buffer]);
  }
}

Addresses Launcher::addresses(std::size_t kernel, bool backwards) const {
  return {layout_.batch,
          &buffers_,
          std::span(program_.weight_addresses).subspan(kernel),
          lane_.address() + layout_.error_word,
          lane_.failed_checks().address(),
          static_cast<std::uint32_t>(kernel),
          backwards};
}

KernelCall Launcher::call_of(const Program::Choice& choice, std::size_t place) const {
  return {choice.function, choice.variant.launch(addresses(choice.first, place % 2 == 1))};
}

KernelCall Launcher::call_of_report(bool is_awaited) const {
  const CheckReport& report = *program_.report;
  KernelCall call{report.function, report.variant.launch(addresses(0, false))};
  const void* words = is_awaited ? lane_.report().data() : report.late_word.words().data();
  send_report_to(call.launch, address_of(words), is_awaited);
  return call;
}

Recording Launcher::record(const Program::Schedule& schedule, bool is_awaited) const {
  std::vector<KernelCall> calls;
  calls.reserve(schedule.size() + 1);
  for (const Program::Choice& choice : schedule) calls.push_back(call_of(choice, calls.size()));
  if (program_.report) calls.push_back(call_of_report(is_awaited));
  return {program_.id, layout_.batch, CudaGraph(lane_.device(), calls), buffers_, is_awaited};
}

void Launcher::replay(const Stream& stream, bool is_awaited) const {
  const Program::Schedule& schedule = program_.schedule_for(layout_.batch);
  Recording* known = lane_.find(program_.id, layout_.batch);
  Recording& recording = known != nullptr ? *known : lane_.add(record(schedule, is_awaited));
  bool report_changes = std::exchange(recording.is_awaited, is_awaited) != is_awaited;
  for (const auto& [buffer, kernels] : program_.users) {
    if (std::exchange(recording.buffers[buffer], buffers_[buffer]) == buffers_[buffer]) continue;
    report_changes |= program_.report && program_.report->uses(buffer, is_awaited);
    for (const std::size_t kernel : kernels) {
      const std::size_t place =
          std::ranges::upper_bound(schedule, kernel, {}, &Program::Choice::first) - schedule.begin() - 1;
      recording.graph.replace(place, call_of(schedule[place], place));
    }
  }
  if (program_.report && report_changes) recording.graph.replace(schedule.size(), call_of_report(is_awaited));
  stream.replay(recording.graph);
}

double Launcher::time(const Program::Choice& choice) const {
  constexpr int launches = 16;  // In a row, so that the start of the graph does not count for much.
  constexpr int replays = 3;
  const Stream& stream = lane_.stream();
  lane_.take_up_on(stream);
  const CudaGraph graph(lane_.device(), std::vector(launches, call_of(choice, 0)));
  const double seconds = std::ranges::min(stream.time(replays, [&](int) { stream.replay(graph); })) / launches;
  stream.fill_with_zeros(lane_.failed_checks());  // The kernel ran on leftovers, and no report followed it.
  stream.wait();
  return seconds;
}

}  // namespace anybatch::cuda
