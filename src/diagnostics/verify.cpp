#include "diagnostics/verify.hpp"

#include <algorithm>
#include <set>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "base/text.hpp"
#include "batching/feed.hpp"
#include "builder/build.hpp"
#include "calibration/clues.hpp"
#include "calibration/observe.hpp"
#include "data/arrays/array_file.hpp"
#include "diagnostics/measure.hpp"
#include "engine/engine_state.hpp"
#include "run/device.hpp"

namespace anybatch::engine {
namespace {

constexpr int64_t samples_at_once = 16;
constexpr int64_t samples_for_layers = 4;
constexpr int64_t made_up_samples = 7;

/// A tensor for each output, without batch axis or padding.
using Row = std::vector<Tensor>;

/// How far another runtime's outputs may lie from an engine's, as a relative L2 error.
double tolerance(Precision precision) {
  if (precision == Precision::fp32) return 1e-3;
  if (precision == Precision::bf16) return 0.1;
  return is_8_bit(precision) ? 0.15 : 0.02;
}

/// Bytes less their zero point, if they have one, are a tensor's numbers but for a factor.
Value centred(const Value& value) {
  const bool has_zero =
      value.is(ScalarOp::saturate) && value.operand(0).is(ScalarOp::add) && uniform_value(value.operand(0).operand(1));
  return has_zero ? cast(value, DType::f32) - value.operand(0).operand(1) : value;
}

/// Each ONNX tensor of floats or bytes that survives simplification, where it is first computed. Bytes whose
/// channels have `shares` are brought to one scale.
NamedValues named_values(const Graph& graph, const ChannelShares& shares) {
  std::set<std::string> seen = {""};
  NamedValues values;
  for (const Value& value : topological_order(graph)) {
    const bool computed = !value.operands().empty() && value.as<op::View>() == nullptr;
    const bool holds_reals = is_float(value.dtype()) || value.is(ScalarOp::saturate);
    if (!seen.insert(value.name()).second || !computed || !holds_reals) continue;
    const auto own = shares.find(value.name());
    const bool has_shares = value.is(ScalarOp::saturate) && own != shares.end() && value.rank() > 0 &&
                            value.dim(-1) == std::ssize(own->second);
    values.emplace_back(value.name(),
                        has_shares ? cast(centred(value), DType::f32) * channel_constant(own->second) : centred(value));
  }
  return values;
}

Watch named_values_of(const ChannelShares& shares) {
  return [shares](const Graph& graph) { return named_values(graph, shares); };
}

quant::Agreement& agreement_for(std::vector<Comparison>& comparisons, const std::string& tensor) {
  const auto found = std::ranges::find(comparisons, tensor, &Comparison::tensor);
  return (found != comparisons.end() ? *found : comparisons.emplace_back(Comparison{tensor})).agreement;
}

class Verifier {
 public:
  Verifier(const Engine& engine, const TrialSetup& trial, std::map<std::string, StoredArray> expected)
      : engine_(engine),
        state_(EngineState::of(engine)),
        rule_(state_.rule()),
        quiet_{trial.listener.warning},
        reference_(trial.runner({})),
        reference_layers_(trial.runner({}, named_values_of({}))),
        own_layers_(trial.runner(state_.blueprint().precisions,
                                 named_values_of(state_.blueprint().precisions.calibration.shares))),
        expected_(std::move(expected)) {}

  void check(int64_t first, std::span<const SampleTensors> samples) {
    const std::vector<Row> together = run(samples);
    check_batch_rule(first, samples, together);
    const std::vector<Row> exact = is_fp32() ? together : run_in_fp32(samples);
    if (first == 0) choose_measures(exact);
    for (int64_t i = 0; i < std::ssize(samples); ++i) {
      const bool newly_non_finite = !non_finite_seen_ && !std::ranges::all_of(together[i], is_finite);
      if (newly_non_finite) find_non_finite(first + i, samples.subspan(i, 1), exact[i]);
      if (first + i < samples_for_layers && !is_fp32()) compare_layers(samples.subspan(i, 1));
      for (std::size_t k = 0; k < rule_.outputs.size(); ++k) {
        const std::vector<float> values = as_floats(together[i][k]);
        const std::vector<float> reference = as_floats(exact[i][k]);
        Comparison& output = found_.outputs[k];
        output.agreement.add(values, reference);
        if (output.fidelity) output.fidelity->add(values, reference, declared_shape(k, exact[i][k]));
        compare_expected(rule_.outputs[k], first + i, together[i][k]);
      }
    }
    found_.samples += std::ssize(samples);
  }

  Verification result() {
    const double allowed = tolerance(state_.blueprint().precisions.precision);
    for (const auto& [tensor, agreement, fidelity] : found_.expected) {
      if (agreement.relative_error() <= allowed) continue;
      found_.failures.push_back(fmt::format("output '{}' differs from the expected one by {:.3g} of its norm, above {}",
                                            tensor, agreement.relative_error(), allowed));
    }
    return found_;
  }

 private:
  bool is_fp32() const {
    const PrecisionPlan& precisions = state_.blueprint().precisions;
    return precisions.precision == Precision::fp32 && precisions.layers.empty();
  }

  /// Of a row of output `k`, as the model has it for one sample.
  Shape declared_shape(std::size_t k, const Tensor& row) const {
    const BatchAxis batch = rule_.outputs[k].batch_axis;
    const bool dropped = batch.kind == BatchAxis::Kind::declared && rule_.batching != Batching::single_call;
    return dropped ? with_axis(row.shape(), batch.axis, 1) : row.shape();
  }

  void choose_measures(const std::vector<Row>& exact) {
    for (std::size_t k = 0; k < rule_.outputs.size(); ++k) {
      Comparison& output = found_.outputs.emplace_back(Comparison{rule_.outputs[k].name});
      if (!is_float(exact.front()[k].dtype())) continue;
      std::vector<Tensor> references;
      references.reserve(exact.size());
      for (const Row& row : exact) references.push_back(row[k].reshaped(declared_shape(k, row[k])));
      output.fidelity = fidelity_for(state_.blueprint().model, output.tensor, std::move(references));
    }
  }

  std::vector<Row> rows_of(const Outputs& outputs, int64_t samples) const {
    std::vector<Row> all(samples);
    for (int64_t i = 0; i < samples; ++i) {
      const Outputs own = rule_.batching == Batching::single_call ? outputs : Outputs(row_of(engine_, outputs, i));
      for (const auto& [name, tensor] : own) all[i].push_back(tensor);
    }
    return all;
  }

  std::vector<Row> run(std::span<const SampleTensors> samples) const {
    return rows_of(state_.run(batch_of(rule_, samples), quiet_), std::ssize(samples));
  }

  std::vector<Row> run_in_fp32(std::span<const SampleTensors> samples) const {
    const Batch batch = batch_of(rule_, samples);
    const Calls calls = split(rule_, batch);
    return rows_of(join(rule_, batch, calls, reference_.run(calls.groups, quiet_)), batch.samples);
  }

  /// Runs each sample alone, and then in reverse order three at a time, so that it gets another row and other
  /// neighbours.
  void check_batch_rule(int64_t first, std::span<const SampleTensors> samples, const std::vector<Row>& together) {
    const std::vector<SampleTensors> backwards(samples.rbegin(), samples.rend());
    const int64_t count = std::ssize(samples);
    for (const int64_t batch : {1, 3}) {
      for (int64_t at = 0; at < count; at += batch) {
        const std::vector<Row> apart = run(std::span(backwards).subspan(at, std::min(batch, count - at)));
        const auto same_bits = [](const Tensor& a, const Tensor& b) { return identical(a, b); };
        for (int64_t i = 0; i < std::ssize(apart); ++i) {
          const int64_t sample = count - 1 - at - i;
          if (!found_.batch_rule_holds || std::ranges::equal(apart[i], together[sample], same_bits)) continue;
          found_.batch_rule_holds = false;
          found_.failures.push_back(fmt::format("sample {} gives other bits in a batch of {} than in one of {}",
                                                first + sample, apart.size(), count));
        }
      }
    }
  }

  void compare_layers(std::span<const SampleTensors> sample) {
    const std::vector<Group> calls = calls_of(rule_, sample);
    std::map<std::string, Tensor> exact;
    reference_layers_.run(calls, quiet_, [&](auto& name, const Tensor& values) { exact.emplace(name, values); });
    own_layers_.run(calls, quiet_, [&](const std::string& name, const Tensor& values) {
      const auto same = exact.extract(name);
      if (same.empty() || same.mapped().size() != values.size()) return;
      agreement_for(found_.layers, name).add(as_floats(values), as_floats(same.mapped()));
    });
  }

  void find_non_finite(int64_t number, std::span<const SampleTensors> sample, const Row& exact) {
    non_finite_seen_ = true;
    const std::vector<Group> calls = calls_of(rule_, sample);
    // Masks hold infinities on purpose, so those that FP32 has too are ignored unless FP32's outputs are not finite
    // either.
    const bool fp32_is_finite = std::ranges::all_of(exact, is_finite);
    std::set<std::string> harmless;
    reference_layers_.run(calls, quiet_, [&](const std::string& name, const Tensor& values) {
      if (fp32_is_finite && !is_finite(values)) harmless.insert(name);
    });
    std::string& culprit = found_.first_non_finite;
    own_layers_.run(calls, quiet_, [&](const std::string& name, const Tensor& values) {
      if (culprit.empty() && !harmless.contains(name) && !is_finite(values)) culprit = name;
    });
    std::string cause = "FP32 gives them too, so the model or the data is the cause";
    if (fp32_is_finite)
      cause = "FP32 does not: build with calib samples, or pin that layer to fp32 with layer_precision";
    if (!std::ranges::all_of(sample.front(), is_finite)) cause = "the sample itself holds them";
    found_.failures.push_back(fmt::format("sample {} gives NaN or Inf{}; {}", number,
                                          culprit.empty() ? "" : fmt::format(", first in '{}'", culprit), cause));
  }

  void compare_expected(const OutputRule& output, int64_t sample, const Tensor& own) {
    const auto array = expected_.find(output.name);
    if (array == expected_.end()) return;
    const int axis = output.batch_axis.axis;
    Tensor other = rule_.batching == Batching::single_call ? array->second.read()
                                                           : sample_of(array->second.read(axis, sample, 1), axis, 0);
    const bool padded = (output.ragged || output.follows_sizes) && other.shape().size() == own.shape().size();
    if (!padded && other.size() != own.size()) {
      throw Error(ErrorKind::bad_input, fmt::format("the expected '{}' has rows of shape {}, but the engine gives {}",
                                                    output.name, to_string(other.shape()), to_string(own.shape())));
    }
    Shape largest = own.shape();
    if (padded) {
      std::ranges::transform(largest, other.shape(), largest.begin(), std::ranges::max);
      other = with_shape(other, largest);
    }
    agreement_for(found_.expected, output.name).add(as_floats(with_shape(own, largest)), as_floats(other));
  }

  const Engine& engine_;
  const EngineState& state_;
  const BatchRule& rule_;
  Listener quiet_;
  Runner reference_;
  Runner reference_layers_;
  Runner own_layers_;
  std::map<std::string, StoredArray> expected_;
  bool non_finite_seen_ = false;
  Verification found_;
};

std::map<std::string, StoredArray> open_expected(const std::filesystem::path& file, const BatchRule& rule,
                                                 int64_t samples) {
  if (file.empty()) return {};
  std::map<std::string, StoredArray> arrays = open_npz(file);
  for (const auto& [name, array] : arrays) {
    const auto output = std::ranges::find(rule.outputs, name, &OutputRule::name);
    if (output == rule.outputs.end() && name.ends_with(".shape")) continue;
    if (output == rule.outputs.end()) {
      throw Error(ErrorKind::bad_input, fmt::format("'{}' holds '{}', which is no output", file.string(), name),
                  "the model's outputs are " + quoted_list(rule.outputs, &OutputRule::name));
    }
    const int axis = output->batch_axis.axis;
    if (rule.batching == Batching::single_call || (axis < std::ssize(array.shape) && array.shape[axis] == samples))
      continue;
    throw Error(ErrorKind::bad_input, fmt::format("the expected '{}' has the shape {}, but there are {} samples", name,
                                                  to_string(array.shape), samples));
  }
  if (arrays.empty()) throw Error(ErrorKind::bad_input, fmt::format("'{}' holds no arrays", file.string()));
  return arrays;
}

std::vector<Distribution> distributions_of(const Observations& seen, const Calibration& calibration) {
  std::vector<Distribution> distributions;
  for (const std::string& name : seen.running_order) {
    Distribution& each = distributions.emplace_back(Distribution{name, seen.histograms.at(name)});
    if (calibration.ranges.contains(name)) each.limit = 127 * calibration.ranges.at(name).scale;
  }
  return distributions;
}

}  // namespace

Verification verify(const Engine& engine, const Samples& samples, const Extras& extras, const Listener& listener) {
  if (std::holds_alternative<std::monostate>(samples)) {
    if (!extras.expect.empty()) throw Error(ErrorKind::bad_option, "expected outputs need the samples that gave them");
    listener.note("no samples were given, so made-up ones are used; accuracy on real data may differ");
    const std::map<std::string, Tensor> made_up = example_inputs(engine, made_up_samples);
    return verify(engine, Inputs(made_up.begin(), made_up.end()), extras, listener);
  }
  const EngineState& state = EngineState::of(engine);
  const Blueprint& blueprint = state.blueprint();
  const Options& options = blueprint.options;
  Verification found;
  state.with_own_threads([&] {
    const SampleStore store(samples, state.rule(), options.preprocess, listener);
    if (store.size() == 0) throw Error(ErrorKind::bad_input, "there are no samples to verify with");
    const TrialSetup trial{blueprint.model, state.rule(), open_device(options.device, {current_threads()}, {}),
                           listener};
    Verifier verifier(engine, trial, open_expected(extras.expect, state.rule(), store.size()));
    store.for_each(batch_limit(state.rule(), samples_at_once), [&](int64_t first, std::span<const SampleTensors> some) {
      verifier.check(first, some);
      listener.progress("verifying", first + std::ssize(some), store.size());
    });
    found = verifier.result();
    if (extras.distributions)
      found.distributions = distributions_of(observe(trial, store, blueprint.precisions.calibration.shares),
                                             blueprint.precisions.calibration);
  });
  return found;
}

}  // namespace anybatch::engine
