#include "batching/rule_keeper.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "batching/judge/judge.hpp"

namespace anybatch::engine {
namespace {

constexpr std::size_t most_values_kept = 1024;
constexpr int64_t most_samples_probed = 4;

/// The first samples of a batch, and the call that they would make.
struct FirstSamples {
  FirstSamples(const BatchRule& rule, const Batch& batch) {
    for (int64_t sample = 0; sample < std::min(batch.samples, most_samples_probed); ++sample) {
      ProbeSample tensors;
      for (std::size_t i = 0; i < rule.inputs.size(); ++i)
        tensors.push_back(tensor_of(rule.inputs[i], batch, i, sample));
      if (sample == 0 || std::ranges::equal(tensors, samples.front(), {}, &Tensor::shape, &Tensor::shape)) {
        samples.push_back(std::move(tensors));
      }
    }
    for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
      const InputRule& input = rule.inputs[i];
      const Tensor& tensor = samples.front()[i];
      const Shape shape =
          input.has_rows() ? resized(tensor.shape(), input.batch_axis.axis, rule.model_batch) : tensor.shape();
      call.push_back(rule.stage_input(i, shape, &tensor));
    }
  }

  static Tensor tensor_of(const InputRule& input, const Batch& batch, std::size_t i, int64_t sample) {
    const Given& given = batch.inputs[i];
    Tensor tensor = batch.gpu.moved_to(Memory::host, given.tensors[given.listed ? sample : 0]);
    if (input.shared()) return tensor;
    const Tensor own = sample_of(tensor, given.axis, given.listed ? 0 : sample);
    return input.stacked() ? own : own.reshaped(with_axis(own.shape(), given.axis, 1));
  }

  std::vector<ProbeSample> samples;
  Signature call;
};

/// Replaces each input that was given as stacked samples by its first sample, which has the shape of one call.
Inputs unstacked(const BatchRule& rule, Inputs inputs) {
  for (auto& [name, given] : inputs) {
    const InputRule& input = rule.inputs[rule.input_index(name)];
    if (rule.symbolic || !input.has_rows() || !input.rank_known) continue;
    const auto* whole = std::get_if<TensorView>(&given);
    const auto* list = std::get_if<std::vector<TensorView>>(&given);
    if (whole != nullptr && whole->shape().size() == input.shape.size() + 1 && whole->shape()[0] > 0) {
      given = TensorView(row({*whole, nullptr}, 0));
    } else if (list != nullptr && !list->empty() && list->front().shape().size() == input.shape.size()) {
      given = TensorView(list->front());
    }
  }
  return inputs;
}

}  // namespace

RuleKeeper::Reading::Reading(BatchRule settled)
    : rule(std::move(settled)),
      inputs(rule.inputs.begin(), rule.inputs.end()),
      outputs(rule.outputs.begin(), rule.outputs.end()) {}

Batch RuleKeeper::check(const Inputs& inputs, const std::optional<Preprocess>& preprocess, const GpuAccess& gpu,
                        const Resampler& resampler, const Listener& listener) const {
  if (rule().pending) {
    settle(check_inputs(built_.rule, unstacked(built_.rule, inputs), preprocess, gpu, resampler), listener);
  }
  Batch batch = check_inputs(rule(), inputs, preprocess, gpu, resampler);
  if (batch.samples > 1 && !batch.rows_are_samples && rule().depends_on_values() && mixes_for_values_of(batch)) {
    throw mixed_rows(rule(), batch.samples);
  }
  return batch;
}

void RuleKeeper::settle(const Batch& batch, const Listener& listener) const {
  const std::scoped_lock lock(mutex_);
  if (settled_ || batch.samples == 0) return;
  const FirstSamples first(built_.rule, batch);
  Verdict verdict = judge_run(model_, built_.rule, first.call, first.samples, listener);
  if (verdict.pending) {
    if (!built_.rule.is_guessed() || batch.samples == 1 || batch.rows_are_samples) return;
    throw Error(ErrorKind::bad_input,
                fmt::format("got {} rows, but the model cannot run one of them alone, so they may not be samples",
                            batch.samples),
                "if the tensors as given are one sample, set batch_axis to new; if not, run one row to see what fails");
  }
  if (built_.rule.depends_on_values()) verdict.batching = Batching::alone;
  Options options{.batch_axis = options_.batch_axis};
  options.shapes.resize(1);
  for (std::size_t i = 0; i < first.call.size(); ++i) {
    options.shapes.front()[built_.rule.inputs[i].name] = first.call[i].type.shape;
  }
  current_ = &settled_.emplace(read_batch_rule(model_, options, verdict));
}

bool RuleKeeper::mixes_for_values_of(const Batch& batch) const {
  std::string key;
  for (std::size_t i = 0; i < batch.inputs.size(); ++i) {
    if (!rule().inputs[i].joins_plan_key()) continue;
    const Tensor value = batch.gpu.moved_to(Memory::host, batch.inputs[i].tensors.front());
    key += to_string(value.shape()).append(reinterpret_cast<const char*>(value.bytes().data()), value.bytes().size());
  }
  const std::scoped_lock lock(mutex_);
  if (const auto known = mixes_by_values_.find(key); known != mixes_by_values_.end()) return known->second;
  const FirstSamples first(rule(), batch);
  const Listener silent{.warning = [](std::string_view) {}};
  const Verdict verdict = judge_run(model_, rule(), first.call, first.samples, silent);
  if (verdict.pending) return false;  // Not even one row runs. The run itself will report why.
  if (mixes_by_values_.size() == most_values_kept) mixes_by_values_.clear();
  return mixes_by_values_[key] = verdict.batching == Batching::one_only;
}

}  // namespace anybatch::engine
