#include "batching/judge/judge.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "batching/judge/follow.hpp"
#include "batching/judge/input_axes.hpp"
#include "batching/judge/survey.hpp"

namespace anybatch::engine {
namespace {

using Kind = BatchAxis::Kind;
using Outcome = Finding::Outcome;

/// The finding from tracing the axis, with no run. `folds` accepts an output whose rows were merged into a longer axis,
/// as by a Reshape to [batch * n].
Finding finding_of(const Followed& followed, bool folds) {
  Finding finding{Outcome::apart};
  for (const auto& [name, trace, shape] : followed.outputs) {
    bool mixed = trace.rows == Rows::mixed || trace.rows == Rows::placed;
    if (trace.rows == Rows::apart && shape) {
      const std::optional<RowAxis::Place> place = trace.axis.place_in(*shape);
      if (place && shape->at(place->axis) == trace.axis.count) {
        finding.axes[name] = place->axis;
      } else {
        mixed = !folds || !place || trace.axis.stride * trace.axis.count != element_count(*shape);
      }
    }
    if (mixed) finding.mixed_output = name;
    finding.outcome = std::max(finding.outcome, mixed                      ? Outcome::mixed
                                                : trace.rows == Rows::lost ? Outcome::untold
                                                                           : Outcome::apart);
  }
  return finding;
}

/// The first output of kind `rows` whose expression differs between the two batch sizes, or null.
const Followed::Output* changed_output(const Followed& a, const Followed& b, Rows rows) {
  for (std::size_t i = 0; i < b.outputs.size(); ++i) {
    const Followed::Output& output = b.outputs[i];
    if (output.trace.rows == rows && output.trace.fingerprint != a.outputs[i].trace.fingerprint) return &output;
  }
  return nullptr;
}

/// Judges one call of a model whose batch is free.
class FreeAxisJudge {
 public:
  FreeAxisJudge(const onnx::Model& model, const BatchRule& rule, const Signature& call,
                std::span<const ProbeSample> samples)
      : model_(model), rule_(rule), call_(call), samples_(samples) {}

  Finding examine() {
    const std::optional<Followed> one = follow_rows(model_, rule_, call_, 1);
    if (!one) return {Outcome::untold};
    std::optional<Followed> few = follow_first({2, 3, 7});
    // One row may have been broadcast against a table, and then only the table's size works as a larger batch.
    if (!few) few = follow_first(one->broadcast_sizes);
    if (!few) return examine_equal_sizes();
    Finding finding = finding_of(*few, true);
    finding.shares_scale = few->shares_scale;

    // A Slice such as [:100] has no effect on a small batch, so a large one is traced too. Tracing costs the same for
    // any size.
    const int64_t plenty = std::clamp<int64_t>((1 << 20) / one->largest_value, 7, 4099);
    const bool goes_on = finding.outcome == Outcome::apart && rule_.is_guessed();
    if (const std::optional<Followed> many = goes_on ? follow_first({plenty, 101, 7}, plenty) : std::nullopt) {
      if (const Followed::Output* output = changed_output(*few, *many, Rows::apart))
        return {Outcome::mixed, output->name};
      const Finding of_many = finding_of(*many, true);
      if (of_many.outcome == Outcome::mixed) return of_many;
      if (changed_output(*few, *many, Rows::common) != nullptr) finding.outcome = Outcome::untold;
      finding.outcome = std::max(finding.outcome, of_many.outcome);
    }
    const bool is_changed =
        changed_output(*one, *few, Rows::apart) != nullptr || changed_output(*one, *few, Rows::common) != nullptr;
    if (finding.outcome == Outcome::mixed || (finding.outcome == Outcome::apart && !is_changed)) return finding;

    // If the axis is known to be the batch, only a warning and the outputs' axes depend on the probe, so one batch size
    // will do.
    std::vector<int64_t> counts = rule_.is_guessed() ? std::vector<int64_t>{2, 3, 7} : std::vector<int64_t>{2};
    if (rule_.is_guessed() && count_ > 7) counts.push_back(count_);
    Finding probed = probe_free_axis(model_, rule_, call_, counts, samples_);
    probed.axes.merge(finding.axes);
    probed.shares_scale = finding.shares_scale;
    return probed;
  }

 private:
  /// A larger batch may have failed only because another free size must equal it, as in a square matrix. This tries
  /// them all at 2.
  Finding examine_equal_sizes() const {
    Signature call = call_;
    for (std::size_t i = 0; i < call.size(); ++i) {
      const Shape& declared = rule_.inputs[i].shape;
      for (std::size_t axis = 0; axis < declared.size(); ++axis) {
        if (declared[axis] < 0 && !call[i].value) call[i].type.shape[axis] = 2;
      }
    }
    const std::optional<Followed> two = rule_.sizes_vary() ? follow_rows(model_, rule_, call, 2) : std::nullopt;
    const Finding finding = two ? finding_of(*two, true) : Finding();
    return finding.outcome == Outcome::mixed ? finding : Finding{Outcome::apart};
  }

  /// Traces the first of `counts` that the model accepts and that is larger than the last one traced.
  std::optional<Followed> follow_first(const std::vector<int64_t>& counts, int64_t most = 1 << 12) {
    for (const int64_t count : counts) {
      if (count <= count_ || count > most) continue;
      if (std::optional<Followed> followed = follow_rows(model_, rule_, call_, count)) {
        count_ = count;
        return followed;
      }
    }
    return std::nullopt;
  }

  const onnx::Model& model_;
  const BatchRule& rule_;
  const Signature& call_;
  std::span<const ProbeSample> samples_;
  int64_t count_ = 1;
};

Finding examine_fixed_axis(const onnx::Model& model, const BatchRule& rule, const Signature& call) {
  if (model.is_random()) return {};  // Samples that shared a call would change each other's noise.
  const int64_t k = rule.model_batch;
  const std::optional<Followed> followed = follow_rows(model, rule, call, k);
  if (!followed || followed->shares_scale || std::ranges::any_of(rule.inputs, &InputRule::stacked)) return {};
  Finding finding = finding_of(*followed, false);
  if (finding.outcome == Outcome::mixed || finding.axes.size() == followed->outputs.size()) return finding;

  // Probing is pointless if a host step is given mixed rows, or if an output has no axis of size k.
  const auto has_k_rows = [&](const Followed::Output& output) {
    if (output.shape) return std::ranges::count(*output.shape, k) > 0;
    const auto& dims = std::ranges::find(model.outputs(), output.name, &onnx::Declaration::name)->dims;
    return dims && std::ranges::count(*dims, k, &onnx::Dim::size) > 0;
  };
  if (followed->handed_over == Rows::mixed || !std::ranges::all_of(followed->outputs, has_k_rows)) return {};
  return probe_fixed_axis(model, rule, call);
}

Verdict unjudged(const BatchRule& rule) {
  Verdict verdict{rule.batching};
  for (const InputRule& input : rule.inputs) verdict.inputs.push_back(input.batch_axis);
  return verdict;
}

Verdict judge_fixed_axis(const onnx::Model& model, const BatchRule& rule, std::span<const Signature> calls,
                         const Listener& listener) {
  Verdict verdict = unjudged(rule);
  verdict.pending = calls.empty();
  if (verdict.pending) return verdict;
  Finding finding = examine_fixed_axis(model, rule, calls.front());
  for (const Signature& call : calls.subspan(1)) {
    if (finding.outcome != Outcome::apart) break;
    const Finding other = examine_fixed_axis(model, rule, call);
    if (other.outcome != Outcome::apart || other.axes != finding.axes) finding = {};
  }
  if (finding.outcome == Outcome::apart) {
    verdict.batching = Batching::groups;
    verdict.outputs = std::move(finding.axes);
  } else if (rule.is_chosen()) {
    listener.warning(fmt::format(
        "the model does not keep its {0} rows apart, so each sample runs alone, copied to all {0} of them; if the "
        "whole tensor is one sample, set batch_axis to new",
        rule.model_batch));
  } else {
    verdict.batching = Batching::whole;
    std::ranges::replace_if(
        verdict.inputs, [](BatchAxis axis) { return axis.kind == Kind::declared; }, BatchAxis{Kind::stacked});
  }
  return verdict;
}

/// Whether each output is declared with the symbol of an input's batch axis.
bool declares_output_axes(const onnx::Model& model, const BatchRule& rule) {
  const auto is_batch = [&](const onnx::Dim& dim) {
    return !dim.symbol.empty() && std::ranges::any_of(rule.inputs, [&](const InputRule& input) {
      return input.has_rows() && input.rank_known && input.dim_names[input.batch_axis.axis] == dim.symbol;
    });
  };
  return std::ranges::all_of(model.outputs(), [&](const onnx::Declaration& output) {
    return output.dims && std::ranges::any_of(*output.dims, is_batch);
  });
}

Verdict judge_free_axis(const onnx::Model& model, const BatchRule& rule, std::span<const Signature> calls,
                        std::span<const ProbeSample> samples, const Listener& listener) {
  Verdict verdict = unjudged(rule);
  const bool is_declared = declares_output_axes(model, rule);
  if (rule.is_chosen() && is_declared) return verdict;
  Finding finding = calls.empty() ? Finding() : FreeAxisJudge(model, rule, calls.front(), samples).examine();
  verdict.outputs = std::move(finding.axes);
  verdict.pending = finding.outcome == Outcome::untold && (rule.is_guessed() || (calls.empty() && !is_declared));
  if (rule.is_chosen()) return verdict;
  if (finding.outcome == Outcome::mixed && rule.is_guessed()) {
    verdict.batching = Batching::one_only;
  } else if (finding.outcome == Outcome::mixed || finding.shares_scale) {
    listener.warning(fmt::format(
        "as the model is written, the rows of a batch change each other {}. Each sample runs alone, so results differ "
        "from those of other runtimes at batches above 1; set batch_axis to none to let rows mix",
        finding.outcome == Outcome::mixed ? fmt::format("in output '{}'", finding.mixed_output)
                                          : "through a quantization scale"));
  }
  return verdict;
}

Verdict judge_rows(const onnx::Model& model, const BatchRule& rule, const Options& options, const Listener& listener) {
  if (rule.model_batch > 1) return judge_fixed_axis(model, rule, examples_for(model, rule, options), listener);
  if (!rule.symbolic) return unjudged(rule);
  Verdict verdict = judge_free_axis(model, rule, examples_for(model, rule, options), {}, listener);
  // The shared inputs had made-up values here, so RuleKeeper judges each run's real ones.
  if (rule.depends_on_values()) verdict.batching = Batching::alone;
  return verdict;
}

}  // namespace

Verdict judge(const onnx::Model& given, const Options& options, const Listener& listener) {
  const onnx::Model model = given.quiet();
  std::vector<InputRule> declared = declared_inputs(model, options);
  const std::optional<std::size_t> leader = leading_input(model, declared);
  if (!leader) {
    for (InputRule& input : declared) input.batch_axis.kind = input.has_rows() ? Kind::none : input.batch_axis.kind;
    return unjudged(rule_for(std::move(declared)));
  }
  const BatchRule rule = find_input_axes(model, options, declared, *leader);
  Verdict verdict = judge_rows(model, rule, options, listener);

  const bool has_failed = verdict.batching == Batching::one_only || verdict.batching == Batching::whole ||
                          (verdict.pending && rule.is_guessed());
  // The wrong input may have led. Another may carry the batch, or be the one sample that the free axis belongs to, as
  // an image [3, H, W] is for its boxes [N, 4].
  for (std::size_t i = 0; has_failed && i < declared.size(); ++i) {
    const InputRule& input = rule.inputs[i];
    if (!input.shared() || !declared[i].has_rows() || declared[i].rows() < 2) continue;
    if (rule.symbolic && i > 0 && !input.has_free_size()) continue;
    const BatchRule other = find_input_axes(model, options, declared, i);
    if (!other.inputs[*leader].has_rows()) continue;
    Verdict second = judge_rows(model, other, options, listener);
    return second.batching == Batching::groups || (rule.symbolic && !second.pending) ? second : verdict;
  }
  return verdict;
}

Verdict judge_run(const onnx::Model& model, const BatchRule& rule, const Signature& call,
                  std::span<const ProbeSample> samples, const Listener& listener) {
  if (rule.symbolic) return judge_free_axis(model.quiet(), rule, {&call, 1}, samples, listener);
  return judge_fixed_axis(model, rule, {&call, try_lowering(model, call) ? 1U : 0U}, listener);
}

}  // namespace anybatch::engine
