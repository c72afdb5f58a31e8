#include "run/nested_plans.hpp"

#include <algorithm>
#include <chrono>

#include "base/error.hpp"
#include "base/rows.hpp"

namespace anybatch::engine {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = onnx::Body::Output::Kind;

constexpr int64_t most_bytes_carried = int64_t{1} << 30;
/// A state that grows passes the guards of a few plans: this many, and one more for every so many trips.
constexpr int64_t plans_allowed = 8;
constexpr int64_t trips_for_a_plan = 16;

/// Whether the plan that was made for `before` is also the one for `now`.
bool serves(const CompiledStage& plan, const Traceable& before, const Traceable& now) {
  return plan.family() != nullptr && before.pattern == now.pattern && plan.traced->trace.at(now.symbols);
}

/// One call's row of a tensor that others may share.
struct Row {
  const Tensor* all = nullptr;
  int64_t index = 0;

  bool is_like(const Row& other) const {
    return all->dtype() == other.all->dtype() && std::equal(all->shape().begin() + 1, all->shape().end(),
                                                            other.all->shape().begin() + 1, other.all->shape().end());
  }
};

/// Copies nothing if they lie together already, as they do until a call leaves the loop.
Tensor together(std::span<const Row> parts, const GpuAccess& gpu) {
  const auto are_apart = [](const Row& a, const Row& b) { return a.all != b.all || a.index + 1 != b.index; };
  if (std::ranges::adjacent_find(parts, are_apart) == parts.end())
    return rows(*parts.front().all, parts.front().index, std::ssize(parts));
  std::vector<Tensor> tensors;
  for (const Row& part : parts) tensors.push_back(row(*part.all, part.index));
  return gpu.stacked(tensors);
}

/// A call that is in the loop.
struct Member : Looper {
  int64_t trips = 0;
  // Of the trip that it has just taken.
  std::vector<Row> inputs;  ///< For the next one.
  std::size_t tensors_given = 0;
  bool goes_on = true;
  bool is_stray = false;
};

/// Members whose sizes have been the same on every trip.
struct Cohort {
  std::vector<Member*> members;
  onnx::Trip trip;
  std::vector<Tensor> inputs;  ///< A row for each member.
  std::map<onnx::Trip::Place, int> changes;
  // Kept for as long as the sizes stay.
  std::optional<StageCache::Source> source;
  std::shared_ptr<const CompiledStage> plan;
  int64_t plans_needed = 0;  ///< How often the plan before did not serve a trip.
};

/// Takes the calls that have one body through all their trips.
class Loop {
 public:
  Loop(std::span<const Looper* const> loopers, const LoopSetting& setting)
      : setting_(setting), body_(*loopers.front()->nested->first.body) {
    std::map<std::pair<std::string, Shape>, std::size_t> places;
    for (const Looper* looper : loopers) {
      const onnx::Trip& first = looper->nested->first;
      const auto [place, is_new] = places.try_emplace(onnx::pattern_and_counts(first), cohorts_.size());
      Cohort& cohort = is_new ? cohorts_.emplace_back(Cohort{.trip = first}) : cohorts_[place->second];
      cohort.members.push_back(&members_.emplace(looper->call, Member{*looper}).first->second);
    }
    for (Cohort& cohort : cohorts_) cohort.trip.inputs.push_back({{DType::i64, {}}});
  }

  void run() {
    std::erase_if(cohorts_, [&](Cohort& cohort) { return !find_plan(cohort) || !enter(cohort); });
    Clock::time_point last_heard = Clock::now();
    while (!cohorts_.empty()) {
      make_room();
      take_trip();
      if (cohorts_.empty() && !waiting_.empty()) {
        cohorts_ = std::move(waiting_.back());
        waiting_.pop_back();
      }
      if (Clock::now() - last_heard < std::chrono::milliseconds(250)) continue;
      last_heard = Clock::now();
      const auto done = std::ranges::count_if(members_, [](const auto& each) { return each.second.nested->trips > 0; });
      setting_.listener.progress("running", done, std::ssize(members_));  // It may cancel.
    }
  }

 private:
  /// False if the host must run the loop, from its first trip.
  bool find_plan(Cohort& cohort) const {
    Nestings::Nesting found;
    const auto before = std::exchange(cohort.source, setting_.stages.body_source(cohort.trip, !cohort.changes.empty()));
    if (before && !serves(*cohort.plan, before->traceable(), cohort.source->traceable())) ++cohort.plans_needed;
    try {
      found.body = cohort.plan = setting_.stages.get(*cohort.source, setting_.listener);
      found.refusal = found.body->executable ? refusal_to_grow(cohort, *found.body) : found.body->stage.refusal;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::unsupported) throw;
      found.refusal = error.message();
    }
    if (!found.refusal.empty()) found.body = nullptr;
    for (const CompiledStage* last = nullptr; const Member* member : cohort.members) {
      if (std::exchange(last, member->after) != member->after) last->nestings.note(body_.node->name, found);
    }
    return found.refusal.empty();
  }

  /// A size may change once, as when a first state is broadcast. If it goes on, one plan must serve many trips.
  static std::string refusal_to_grow(const Cohort& cohort, const CompiledStage& compiled) {
    const bool is_served = std::ranges::all_of(cohort.changes, [&](const auto& entry) {
      const auto& [input, axis] = entry.first;
      const Sizes& shape = cohort.trip.inputs[input].type.shape;
      return entry.second < 2 || axis >= shape.size() || shape[axis] <= 1 ||
             (compiled.family() != nullptr && compiled.traced->inputs[input].shape[axis].is_free());
    });
    if (is_served && cohort.plans_needed <= plans_allowed + cohort.members.front()->trips / trips_for_a_plan) return "";
    const std::string cause = compiled.traced ? compiled.traced->sizes : "";
    return fmt::format("its sizes change from trip to trip, and {} needs them as numbers",
                       cause.starts_with("node") ? cause : "its plan");
  }

  /// Brings the members' tensors to the device. False if none takes a trip.
  bool enter(Cohort& cohort) const {
    std::erase_if(cohort.members, [](const Member* member) { return member->nested->most_trips <= 0; });
    for (std::size_t i = 0; !cohort.members.empty() && i < body_.inputs.size(); ++i) {
      std::vector<Tensor> tensors;
      tensors.reserve(cohort.members.size());
      for (const Member* member : cohort.members) tensors.push_back(member->nested->inputs[i]);
      const Tensor all = setting_.gpu.stacked(tensors);
      cohort.inputs.push_back(setting_.gpu.memory != nullptr && all.size() > 0 ? setting_.gpu.moved_to(Memory::gpu, all)
                                                                               : all);
    }
    return !cohort.members.empty();
  }

  /// If the states have grown large, half of the members wait until the others are done.
  void make_room() {
    int64_t bytes = 0;
    for (const Cohort& cohort : cohorts_) {
      for (std::size_t i = 0; i < body_.carried; ++i) bytes += std::ssize(cohort.inputs[i].bytes());
    }
    if (bytes <= most_bytes_carried) return;
    if (cohorts_.size() == 1) {
      Cohort first = cohorts_.front();
      Cohort& second = cohorts_.front();
      const int64_t half = std::ssize(first.members) / 2;
      if (half == 0) return;
      first.members.resize(half);
      second.members.erase(second.members.begin(), second.members.begin() + half);
      for (Tensor& input : first.inputs) input = rows(input, 0, half);
      for (Tensor& input : second.inputs) input = rows(input, half, std::ssize(second.members));
      cohorts_.insert(cohorts_.begin(), std::move(first));
    }
    const auto middle = cohorts_.begin() + std::ssize(cohorts_) / 2;
    waiting_.emplace_back(middle, cohorts_.end());
    cohorts_.erase(middle, cohorts_.end());
  }

  void take_trip() {
    const int64_t number = cohorts_.front().members.front()->trips;
    std::vector<Group> groups;
    std::vector<StageCache::Source> sources;
    for (const Cohort& cohort : cohorts_) {
      Group& group = groups.emplace_back(Group{{}, cohort.trip.inputs, cohort.inputs, setting_.gpu});
      Tensor& numbers = group.inputs.emplace_back(DType::i64, Shape{std::ssize(cohort.members)});
      std::ranges::fill(numbers.mutable_values<int64_t>(), number);
      for (Member* member : cohort.members) {
        if (number > 0) count_repeat(member->call);
        member->inputs.clear();
        for (const Tensor& input : cohort.inputs) member->inputs.push_back({&input, std::ssize(group.calls)});
        member->tensors_given = 0;
        ++member->trips;
        group.calls.push_back(member->call);
      }
      sources.push_back(cohort.source.value());
    }

    const TripResults given = setting_.run_trip(groups, sources);
    for (const int64_t call : given.strays) members_.at(call).is_stray = true;
    for (const auto& [name, pieces] : given.results) {
      for (const Piece& piece : pieces) deal_out(name, piece);
    }
    std::vector<Cohort> next;
    for (Cohort& cohort : cohorts_) regroup(cohort, next);
    cohorts_ = std::move(next);
  }

  void count_repeat(int64_t call) const {
    if (++setting_.repeats[call] < onnx::max_trips) return;
    throw onnx::too_many_trips().within(
        fmt::format("sample {}: node '{}' ({})", call, body_.node->name, body_.node->type));
  }

  /// What the model should not have given makes a stray, and the host then words the error.
  void deal_out(const std::string& name, const Piece& piece) {
    const std::size_t i = std::stoul(name);
    const bool is_element = name.find('.') != std::string::npos;
    const bool is_condition = i == body_.outputs.size();
    const bool is_expected = is_element == (!is_condition && body_.outputs[i].kind == Kind::appended) &&
                             (!is_condition || piece.values.size() == std::ssize(piece.calls));
    const std::vector<float> conditions = is_condition ? as_floats(piece.values) : std::vector<float>();
    // A copy, since it may lie in one block with all else that the trip wrote.
    const Tensor kept = i >= body_.carried && !is_condition ? Tensor::copy_of(piece.values) : Tensor();
    for (int64_t at = 0; at < std::ssize(piece.calls); ++at) {
      Member& member = members_.at(piece.calls[at]);
      member.tensors_given += is_element ? 0 : 1;
      if (!is_expected) {
        member.is_stray = true;
      } else if (is_condition) {
        member.goes_on = conditions[at] != 0;
      } else if (i < body_.carried) {
        member.inputs[i] = {&piece.values, at};
      } else {
        std::vector<Tensor>& all = member.nested->outputs[i];
        all.push_back(row(kept, at));
        member.is_stray |= !is_element && (all.back().shape() != all[0].shape() || kept.dtype() != all[0].dtype());
      }
    }
  }

  bool stays(const Member& member) const {
    return member.goes_on && member.trips < std::min(member.nested->most_trips, setting_.most_trips);
  }

  /// Parts the members by the sizes that they now have, and lets those go that are done.
  void regroup(Cohort& cohort, std::vector<Cohort>& next) const {
    const auto is_tensor = [](const onnx::Body::Output& output) { return output.kind != Kind::appended; };
    const std::size_t tensors =
        std::ranges::count_if(body_.outputs, is_tensor) + (body_.condition != onnx::no_slot ? 1 : 0);
    std::vector<std::vector<Member*>> parts;
    for (Member* member : cohort.members) {
      if (member->is_stray || member->tensors_given != tensors) continue;
      const auto found = std::ranges::find_if(parts, [&](const std::vector<Member*>& part) {
        const std::span carried(member->inputs.data(), body_.carried);
        return stays(*member) == stays(*part.front()) &&
               std::equal(carried.begin(), carried.end(), part.front()->inputs.begin(), std::mem_fn(&Row::is_like));
      });
      (found != parts.end() ? *found : parts.emplace_back()).push_back(member);
    }
    for (std::vector<Member*>& members : parts) {
      if (!stays(*members.front())) {
        leave(members);
        continue;
      }
      Cohort part{std::move(members), cohort.trip, {}, cohort.changes, cohort.source, cohort.plan, cohort.plans_needed};
      for (std::size_t i = 0; i < body_.inputs.size(); ++i) part.inputs.push_back(input_of(part.members, i));
      if (!note_changes(part) || find_plan(part)) next.push_back(std::move(part));
    }
  }

  Tensor input_of(std::span<Member* const> members, std::size_t i) const {
    std::vector<Row> parts;
    for (const Member* member : members) parts.push_back(member->inputs[i]);
    return together(parts, setting_.gpu);
  }

  /// Brings the trip's types up to date. False if they were.
  bool note_changes(Cohort& cohort) const {
    bool has_changed = false;
    for (std::size_t i = 0; i < body_.carried; ++i) {
      Type& type = cohort.trip.inputs[i].type;
      const Type now{cohort.inputs[i].dtype(), without_axis(cohort.inputs[i].shape(), 0)};
      has_changed |= now != type;
      for (std::size_t axis = 0; now.shape.size() == type.shape.size() && axis < now.shape.size(); ++axis) {
        if (now.shape[axis] == type.shape[axis]) continue;
        ++cohort.changes[{i, axis}];
        cohort.trip.free.emplace(i, axis);
      }
      type = now;
    }
    return has_changed;
  }

  void leave(std::span<Member* const> members) const {
    for (std::size_t i = 0; i < body_.carried; ++i) {
      const Tensor last = setting_.gpu.moved_to(Memory::host, input_of(members, i));
      for (int64_t at = 0; at < std::ssize(members); ++at) members[at]->nested->outputs[i] = {row(last, at)};
    }
    for (const Member* member : members) member->nested->trips = member->trips;
  }

  const LoopSetting& setting_;
  const onnx::Body& body_;
  std::unordered_map<int64_t, Member> members_;  ///< By call.
  std::vector<Cohort> cohorts_;
  std::vector<std::vector<Cohort>> waiting_;
};

}  // namespace

void run_nested_plans(std::span<const Looper> loopers, const LoopSetting& setting) {
  std::map<std::string_view, std::size_t> places;
  std::vector<std::vector<const Looper*>> alike;
  for (const Looper& looper : loopers) {
    const onnx::NestedCall& nested = *looper.nested;
    if (!nested.refusal.empty()) {
      looper.after->nestings.note(nested.node->name, {nullptr, nested.refusal});
      continue;
    }
    const auto [place, is_new] = places.try_emplace(nested.first.body->pattern, alike.size());
    (is_new ? alike.emplace_back() : alike[place->second]).push_back(&looper);
  }
  for (const std::vector<const Looper*>& members : alike) Loop(members, setting).run();
}

}  // namespace anybatch::engine
