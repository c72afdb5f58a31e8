#include "cuda/execute/tuned_plan.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "cuda/generate/report.hpp"
#include "plan/free_sizes.hpp"
#include "plan/sorting.hpp"

namespace anybatch::cuda {

std::uint64_t new_id() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

CheckReport::CheckReport(Variant kernel, const Plan& plan, Resources& resources)
    : variant(std::move(kernel)),
      function(resources.function_of(variant, true)),
      spoils_outputs(!outputs_to_spoil(plan).empty()),
      checks_inputs(!plan.checks.empty() && plan.checks.back().outlier),
      late_words(resources.device, sizeof(std::uint64_t)) {
  std::ranges::fill(late_words.words(), 0);
}

TunedPlan::TunedPlan(Plan planned, std::size_t longest_joint)
    : plan(std::move(planned)), lifetimes(plan, longest_joint), branches(Branches::of(plan)) {
  if (branches) lifetimes_in_branches.emplace(plan, longest_joint, branches->last_beside());
  for (int number = 0; number < std::ssize(plan.buffers); ++number) {
    if (plan.buffers[number].role == Buffer::Role::table) tables.push_back(number);
  }
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    std::vector<int> touched = buffers_read(plan.kernels[i]);
    touched.push_back(buffer_written(plan.kernels[i]));
    for (const int buffer : touched) {
      const Buffer::Role role = plan.buffers[buffer].role;
      if (role != Buffer::Role::scratch && role != Buffer::Role::constant) users[buffer].push_back(i);
    }
    for (const int operand : operand_buffers(plan.kernels[i])) reread.insert(operand);
    multiply_adds.push_back(anybatch::multiply_adds(plan.kernels[i]));
    if (std::holds_alternative<kernel::Conv>(plan.kernels[i].work)) work += multiply_adds.back();
    has_crews |= may_have_crews(plan.kernels[i]);
  }
}

const TunedPlan::Schedule& TunedPlan::schedule_for(double samples) const {
  const auto distance = [&](const auto& entry) {
    return std::abs(std::log(static_cast<double>(entry.first) / samples));
  };
  return std::ranges::min_element(schedules, {}, distance)->second;
}

LateFailure TunedPlan::failure_of(std::size_t check, int64_t sample) const {
  if (check < plan.checks.size()) return plan.checks[check];
  return IndexError(plan.kernels.at(check - plan.checks.size()).checks_indices_of, sample);
}

SizedPlan::SizedPlan(const TunedPlan& tuned, SizeValues sizes) : tuned(tuned), id(new_id()), sizes(std::move(sizes)) {
  bytes.reserve(tuned.plan.buffers.size());
  sample_strides.reserve(tuned.plan.buffers.size());
  for (const Buffer& buffer : tuned.plan.buffers) {
    const int64_t elements = this->sizes(buffer.elements);
    bytes.push_back(elements * static_cast<int64_t>(size_of(buffer.dtype)));
    sample_strides.push_back(buffer.shared ? 0 : bytes.back());
    if (!buffer.shared) largest_count = std::max(largest_count, elements);
  }
  for (const int number : tuned.tables) {
    const Tensor contents = contents_at(tuned.plan.buffers[number].table, this->sizes);
    tables.insert(tables.end(), contents.bytes().begin(), contents.bytes().end());
    tables.resize(round_up(std::ssize(tables), buffer_alignment));
  }
  if (tuned.work.is_free())
    weight = static_cast<double>(this->sizes(tuned.work)) / static_cast<double>(example_of(tuned.work));
}

const SizedPlan::Arena& SizedPlan::arena(bool for_branches) const {
  Arena& arena = arenas_.at(for_branches ? 1 : 0);
  std::call_once(is_placed_.at(for_branches ? 1 : 0), [&] {
    arena.offsets.resize(bytes.size());
    arena.bytes = (for_branches ? tuned.lifetimes_in_branches.value() : tuned.lifetimes).place(bytes, arena.offsets);
  });
  return arena;
}

}  // namespace anybatch::cuda
