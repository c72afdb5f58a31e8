#include "batching/judge/probe.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "batching/judge/follow.hpp"
#include "batching/judge/row_layout.hpp"
#include "batching/judge/survey.hpp"
#include "cpu/backend.hpp"
#include "run/precision_plan.hpp"
#include "run/runner.hpp"

namespace anybatch::engine {
namespace {

using Outcome = Finding::Outcome;
using Layout = RowLayout::Kind;
/// For each row of a call, the index of the sample that it holds.
using Seating = std::vector<int64_t>;
using CallOutputs = std::map<std::string, Tensor>;

constexpr int64_t largest_fixed_batch = 1 << 16;
constexpr int64_t samples_in_a_round = 4;
constexpr int64_t long_batch = 131;

/// Successive samples use different ranges, so that a statistic or a threshold across rows changes the result.
constexpr std::array<ValueRange, 7> ranges = {{{0, 1, 0, 1},
                                               {-2, 2, 0, 7},
                                               {0, 255, 0, 999},
                                               {0, 8, 0, 99},
                                               {-1000, 1000, -999, 999},
                                               {-1, 0, 1, 3},
                                               {0, 1e-3F, -7, 7}}};
/// Integer inputs may be indices, lengths or divisors, so narrower ranges are tried until the model accepts one.
constexpr std::array<std::array<int64_t, 2>, 6> integer_limits = {
    {{-999, 999}, {0, 99}, {0, 7}, {0, 1}, {1, 1}, {0, 0}}};

/// Runs the model as it is written, for calls whose rows hold chosen samples.
class Prober {
 public:
  Prober(const onnx::Model& model, const BatchRule& rule, const Signature& call)
      : model_(model),
        rule_(rule),
        call_(call),
        runner_({model, cpu::make_backend({.threads = current_threads()}), planner_for(PrecisionPlan())}) {}

  /// How many rounds to probe. Small outputs can agree by chance, so a cheap model gets more. The model must have run
  /// once, since the cost comes from its compiled stages.
  int64_t affordable_rounds() const {
    int64_t work = 1000 * rule_.model_batch + std::ssize(model_.files().model.view);
    for (const auto& compiled : runner_.stages().oldest()) {
      const PlanSummary plan = compiled->summary();
      work += plan.bytes_per_call + plan.weight_bytes + (compiled->stage.rest ? 1 << 18 : 0);
      for (const LayerInfo& layer : plan.layers) work += layer.multiply_adds;
    }
    for (const onnx::StageInput& input : call_) work += 256 * element_count(input.type.shape);
    return std::clamp<int64_t>((int64_t{1} << 22) / work, 1, 64);
  }

  /// Generates `count` samples, and retries with narrower integers until `accepts` returns true.
  bool make_up(int64_t count, const std::function<bool()>& accepts) {
    for (std::size_t limit = limit_; limit < integer_limits.size(); ++limit) {
      samples_.clear();
      for (int64_t i = 0; i < count; ++i) samples_.push_back(made_up(made_ + i, integer_limits.at(limit)));
      if (accepts()) {
        made_ += count;
        limit_ = limit;
        return true;
      }
      const auto takes_integers = [](const InputRule& input) {
        return is_integer(input.dtype) && !is_byte(input.dtype);
      };
      if (std::ranges::none_of(rule_.inputs, takes_integers)) break;
    }
    made_ += count;
    return false;
  }

  void use(std::span<const ProbeSample> samples) { samples_.assign(samples.begin(), samples.end()); }

  /// Nothing if the model rejects these inputs.
  std::optional<CallOutputs> run(const Seating& seating) const {
    Group group{.calls = {0}, .signature = call_};
    for (std::size_t i = 0; i < call_.size(); ++i) {
      const Tensor tensor = input(i, seating);
      group.signature[i].type.shape = tensor.shape();
      group.inputs.push_back(tensor.reshaped(with_axis(tensor.shape(), 0, 1)));
    }
    try {
      CallOutputs outputs;
      for (const auto& [name, pieces] : runner_.run({&group, 1}, {})) outputs[name] = row(pieces.front().values, 0);
      return outputs;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::internal) throw;
      return std::nullopt;
    }
  }

 private:
  ProbeSample made_up(int64_t number, const std::array<int64_t, 2>& limits) const {
    ProbeSample sample;
    for (std::size_t i = 0; i < call_.size(); ++i) {
      const InputRule& input = rule_.inputs[i];
      // Values that decide shapes stay small, or they could ask for any amount of memory.
      ValueRange range = input.decides_shape ? ValueRange{0.5F, 2, 0, 7} : ranges.at(number % ranges.size());
      range.first = std::clamp(range.first, limits[0], limits[1]);
      range.last = std::clamp(range.last, limits[0], limits[1]);
      Type type = call_[i].type;
      if (takes_rows(rule_, input)) type.shape[input.batch_axis.axis] = 1;
      const int64_t seed = number * std::ssize(call_) + static_cast<int64_t>(i);
      const bool is_read = takes_rows(rule_, input) || number == made_;
      sample.push_back(call_[i].value.value_or(is_read ? example_tensor(type, seed, range) : Tensor()));
    }
    return sample;
  }

  Tensor input(std::size_t i, const Seating& seating) const {
    const Tensor& first = samples_.front()[i];
    if (!takes_rows(rule_, rule_.inputs[i])) return first;
    const int axis = rule_.inputs[i].batch_axis.axis;
    Tensor tensor(first.dtype(), resized(first.shape(), axis, std::ssize(seating)));
    for (int64_t seat = 0; seat < std::ssize(seating); ++seat) {
      copy_row(samples_[seating[seat] % samples_.size()][i], 0, tensor, seat, axis);
    }
    return tensor;
  }

  const onnx::Model& model_;
  const BatchRule& rule_;
  const Signature& call_;
  Runner runner_;
  std::vector<ProbeSample> samples_;
  int64_t made_ = 0;
  std::size_t limit_ = 0;
};

/// Narrows down, batch by batch, the layouts that explain each output of a model whose batch is free.
class FreeAxisProbe {
 public:
  FreeAxisProbe(const onnx::Model& model, const BatchRule& rule, const Signature& call)
      : prober_(model, rule, call),
        quantizes_(!dynamic_quantizers(model).empty()),
        detects_(!nodes_of_type(model, "NonMaxSuppression").empty()) {}

  Finding probe(std::span<const int64_t> counts, std::span<const ProbeSample> real) {
    const auto run_alone = [&] { return run_samples_alone(); };
    bool has_run = false;
    for (int64_t round = 0; round < (has_run ? prober_.affordable_rounds() : 1); ++round) {
      if (!prober_.make_up(samples_in_a_round, run_alone)) {
        if (has_run) continue;
        if (real.empty()) return {};
        prober_.use(real);
        if (!run_alone()) return {};
      }
      has_run = true;
      for (const int64_t count : counts) {
        if (round > 0 && count > 7) continue;
        if (const std::optional<std::string> mixed = try_batch(count)) return {Outcome::mixed, *mixed};
      }
    }
    // Mixing between distant rows shows only in a long batch, which is tried if the model is cheap enough.
    const bool goes_further =
        counts.size() > 1 && prober_.affordable_rounds() > 1 && prober_.make_up(samples_in_a_round, run_alone);
    const std::optional<std::string> mixed = goes_further ? try_batch(long_batch) : std::nullopt;
    return mixed ? Finding{Outcome::mixed, *mixed} : finding();
  }

 private:
  struct Evidence {
    std::vector<RowLayout> layouts;  ///< The likeliest first.
    Shape fewest;                    ///< The smallest and the largest size that one row gave on each axis.
    Shape most;
  };

  bool run_samples_alone() {
    alone_.clear();
    for (int64_t sample = 0; sample < samples_in_a_round; ++sample) {
      std::optional<CallOutputs> outputs = prober_.run({sample});
      if (!outputs) return false;
      alone_.push_back(std::move(*outputs));
    }
    return true;
  }

  /// Batches above 2 repeat a sample, to expose operators such as Unique that drop duplicate rows.
  Seating seating_for(int64_t count) const {
    constexpr std::array<int64_t, 7> order = {3, 0, 3, 2, 1, 1, 0};
    if (count == 2) return {1, quantizes_ ? 1 : 2};
    Seating seating(count);
    for (int64_t seat = 0; seat < count; ++seat) seating[seat] = order.at(seat % order.size());
    return seating;
  }

  /// Runs a batch and drops the layouts that do not fit it. Returns the name of an output that has none left.
  std::optional<std::string> try_batch(int64_t count) {
    const Seating seating = seating_for(count);
    const std::optional<CallOutputs> batch = prober_.run(seating);
    companies_.clear();
    for (const auto& [name, together] : batch.value_or(CallOutputs())) {
      std::vector<Tensor> rows;
      for (const int64_t sample : seating) rows.push_back(alone_[sample].at(name));
      const auto is_empty = [](const Tensor& tensor) { return tensor.size() == 0; };
      if (is_empty(together) && std::ranges::all_of(rows, is_empty)) continue;
      Evidence& evidence = evidence_for(name, together, rows);
      std::vector<RowLayout> left;
      std::ranges::copy_if(evidence.layouts, std::back_inserter(left),
                           [&, &together = together](const RowLayout& layout) { return layout.fits(together, rows); });
      for (std::size_t i = 0; left.empty() && i < evidence.layouts.size(); ++i) {
        if (fits_in_company(evidence.layouts[i], name, together, seating)) left.push_back(evidence.layouts[i]);
      }
      if (left.empty()) return name;
      evidence.layouts = std::move(left);
    }
    return std::nullopt;
  }

  /// A row may differ from its sample alone without any mixing: the rows may share a quantization scale, or a larger
  /// batch may round differently and flip a near tie. So this compares the row with the same sample in a batch of the
  /// same size and scale, but with other neighbours.
  bool fits_in_company(const RowLayout& layout, const std::string& name, const Tensor& together,
                       const Seating& seating) {
    if (layout.kind == Layout::common || (quantizes_ && seating.size() == 2)) return false;
    const int64_t count = std::ssize(seating);
    std::vector<Tensor> rows;
    bool some_as_alone = quantizes_;
    for (const int64_t sample : seating) {
      Seating company(count, sample);
      if (quantizes_) {
        const std::set<int64_t> all(seating.begin(), seating.end());
        std::ranges::copy(all, company.end() - std::ssize(all));
      }
      if (!companies_.contains(sample)) companies_[sample] = prober_.run(company);
      const std::optional<CallOutputs>& outputs = companies_.at(sample);
      const std::optional<Tensor> own = outputs ? layout.first_row(outputs->at(name), count) : std::nullopt;
      // Another scale changes how many results each row has, so the rows of the two batches cannot be matched.
      if (quantizes_ && layout.kind == Layout::end_to_end && outputs && outputs->at(name).shape() != together.shape()) {
        return detects_;
      }
      if (!own) return false;
      rows.push_back(*own);
      some_as_alone = some_as_alone || close(*own, alone_[sample].at(name));
    }
    // If the batch size itself changes the result, no sample matches its lone run. A few large rows may also all differ
    // through ties, so they are excused.
    return layout.fits(together, rows) && (some_as_alone || (count < 7 && together.size() > 1000 * count));
  }

  Evidence& evidence_for(const std::string& name, const Tensor& together, std::span<const Tensor> rows) {
    const auto [entry, is_new] = evidence_.try_emplace(name);
    Evidence& evidence = entry->second;
    if (is_new) {
      for (const Layout kind : {Layout::joined, Layout::end_to_end}) {
        for (int axis = 0; axis < std::ssize(together.shape()); ++axis) {
          evidence.layouts.push_back({kind, axis});
        }
      }
      evidence.layouts.insert(evidence.layouts.end(), {{Layout::stacked}, {Layout::common}});
      evidence.fewest = evidence.most = rows.front().shape();
    }
    for (const Tensor& own : rows) {
      if (own.shape().size() != evidence.most.size()) continue;
      std::ranges::transform(own.shape(), evidence.fewest, evidence.fewest.begin(), std::ranges::min);
      std::ranges::transform(own.shape(), evidence.most, evidence.most.begin(), std::ranges::max);
    }
    return evidence;
  }

  Finding finding() const {
    Finding found{Outcome::apart};
    for (const auto& [name, evidence] : evidence_) {
      const RowLayout& layout = evidence.layouts.front();
      if (layout.kind == Layout::joined) found.axes[name] = layout.axis;
      if (layout.kind != Layout::end_to_end) continue;
      // Stacking the samples cannot reproduce an output that selects among rows, or that merges them into an inner
      // axis.
      if (layout.axis >= std::ssize(evidence.most)) return {Outcome::mixed, name};
      const bool is_ragged = evidence.fewest != evidence.most;
      const bool picks_rows = evidence.most[layout.axis] == 1 && !detects_;
      const bool is_inner = element_count(Shape(evidence.most.begin(), evidence.most.begin() + layout.axis)) > 1;
      if (picks_rows || (is_inner && !is_ragged)) return {Outcome::mixed, name};
    }
    return found;
  }

  Prober prober_;
  bool quantizes_;
  bool detects_;
  std::vector<CallOutputs> alone_;
  std::map<int64_t, std::optional<CallOutputs>> companies_;
  std::map<std::string, Evidence> evidence_;
};

/// Drops the axes along which some row of `other` differs from the row of `base` that has the same sample.
void keep_axes_that_agree(Axes& axes, const Tensor& base, const Tensor& other, const Seating& seating) {
  const int64_t k = std::ssize(seating);
  std::erase_if(axes, [&](int axis) {
    if (other.shape() != base.shape() || axis >= std::ssize(base.shape()) || base.shape()[axis] != k) return true;
    for (int64_t seat = 0; seat < k; ++seat) {
      if (!identical(part(other, axis, seat, k), part(base, axis, seating[seat], k))) return true;
    }
    return false;
  });
}

}  // namespace

Finding probe_free_axis(const onnx::Model& model, const BatchRule& rule, const Signature& call,
                        std::span<const int64_t> counts, std::span<const ProbeSample> real) {
  return FreeAxisProbe(model, rule, call).probe(counts, real);
}

Finding probe_fixed_axis(const onnx::Model& model, const BatchRule& rule, const Signature& call) {
  const int64_t k = rule.model_batch;
  if (k > largest_fixed_batch) return {};
  Seating in_order(k);
  std::iota(in_order.begin(), in_order.end(), 0);
  Seating turned = in_order;
  std::ranges::rotate(turned, turned.end() - 1);

  Prober prober(model, rule, call);
  std::map<std::string, Axes> axes;
  for (int64_t round = 0; round < (axes.empty() ? 1 : prober.affordable_rounds()); ++round) {
    std::optional<CallOutputs> base;
    prober.make_up(k, [&] { return (base = prober.run(in_order)).has_value(); });
    if (!base) continue;
    for (const Seating& seating : {turned, Seating(k, 0), Seating(k, k - 1)}) {
      const std::optional<CallOutputs> other = prober.run(seating);
      if (!other) return {};
      for (const auto& [name, tensor] : *base) {
        Axes& left = axes.try_emplace(name, axis_range(0, static_cast<int>(tensor.shape().size()))).first->second;
        keep_axes_that_agree(left, tensor, other->at(name), seating);
        if (left.empty()) return {Outcome::mixed, name};
      }
    }
  }
  Finding finding{axes.empty() ? Outcome::untold : Outcome::apart};
  for (const auto& [name, left] : axes) finding.axes[name] = left.front();
  return finding;
}

}  // namespace anybatch::engine
