#include "engine/probe.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "cpu/backend.hpp"
#include "engine/recipe.hpp"
#include "engine/rows.hpp"
#include "engine/runner.hpp"
#include "engine/survey.hpp"

namespace anybatch::engine {
namespace {

constexpr int64_t largest_fixed_batch = 1 << 20;

using Kind = BatchAxis::Kind;
/// The numbers of the made-up samples in the rows of one call.
using Seating = std::vector<int64_t>;
using CallOutputs = std::map<std::string, Tensor>;

/// Runs the model as it is written, for calls whose rows hold chosen samples.
class Prober {
 public:
  Prober(const onnx::Model& model, const BatchRule& rule, CallShapes shapes)
      : rule_(rule),
        shapes_(std::move(shapes)),
        runner_({model, cpu::make_backend({.threads = current_threads()}), planner_for(Recipe())}) {}

  /// How often the model, once it has run, can be run again in little time.
  int64_t affordable_runs() const {
    int64_t work = 1000 * rule_.model_batch;
    for (const auto& compiled : runner_.oldest_stages()) {
      if (compiled->stage.rest) return 1;
      work += compiled->bytes_per_call + compiled->weight_bytes;
      for (const LayerInfo& layer : compiled->layers) work += layer.multiply_adds;
    }
    return std::clamp<int64_t>((int64_t{1} << 24) / work, 1, 256);
  }

  /// Nothing if the model refuses.
  std::optional<CallOutputs> run(const Seating& seating) const {
    Group group{.calls = {0}};
    for (std::size_t i = 0; i < shapes_.size(); ++i) {
      const Tensor tensor = input(i, seating);
      group.signature.push_back(rule_.stage_input(i, tensor.shape()));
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
  Tensor input(std::size_t i, const Seating& seating) const {
    const InputRule& input = rule_.inputs[i];
    const int axis = input.batch_axis.axis;
    const bool fixed_at_one = rule_.symbolic && input.rank_known && !input.shared() && input.shape[axis] == 1;
    // Inputs get different values, but the same range for the same sample.
    const auto seed = [&](int64_t sample) { return sample + 3'000'000 * static_cast<int64_t>(i); };
    if (input.batch_axis.kind != Kind::declared || fixed_at_one) {
      return example_tensor({input.dtype, shapes_[i]}, seed(0));
    }
    Tensor tensor(input.dtype, resized(shapes_[i], axis, std::ssize(seating)));
    for (int64_t seat = 0; seat < std::ssize(seating); ++seat) {
      const Tensor sample = example_tensor({input.dtype, resized(shapes_[i], axis, 1)}, seed(seating[seat]));
      copy_row(sample, 0, tensor, seat, axis);
    }
    return tensor;
  }

  const BatchRule& rule_;
  CallShapes shapes_;
  Runner runner_;
};

/// Part `index` of `count` equal parts along `axis`.
Tensor part(const Tensor& tensor, int axis, int64_t index, int64_t count) {
  const Shape shape = with_axis(resized(tensor.shape(), axis, tensor.shape()[axis] / count), axis, count);
  Tensor result(tensor.dtype(), resized(shape, axis, 1));
  copy_row(tensor.reshaped(shape), index, result, 0, axis);
  return result;
}

/// Equal but for rounding, and for at most `spare` of the elements, which a near tie may have swapped.
bool close(const Tensor& a, const Tensor& b, double spare) {
  if (a.size() != b.size()) return false;
  const std::vector<float> x = as_floats(a);
  const std::vector<float> y = as_floats(b);
  float largest = 0;
  for (const float value : x) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  const float tolerance = largest * (is_half(a.dtype()) ? 1e-2F : 1e-4F);
  double apart = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const bool same = x[i] == y[i] || std::abs(x[i] - y[i]) <= tolerance || (std::isnan(x[i]) && std::isnan(y[i]));
    apart += same ? 0 : 1;
  }
  return apart <= spare * static_cast<double>(x.size());
}

std::optional<int> doubled_axis(const Shape& one, const Shape& two) {
  for (int axis = 0; axis < std::ssize(one); ++axis) {
    if (two == resized(one, axis, 2 * one[axis])) return axis;
  }
  return std::nullopt;
}

Batching probe_symbolic(const Prober& prober, const BatchRule& rule, const Listener& listener) {
  constexpr double ties = 0.02;
  const std::optional<CallOutputs> both = prober.run({0, 1});
  if (!both) return Batching::alone;
  const std::optional<CallOutputs> first = prober.run({0});
  const std::optional<CallOutputs> second = prober.run({1});
  if (!first || !second) return Batching::alone;

  const OutputRule* mixed = nullptr;
  for (const OutputRule& output : rule.outputs) {
    const Tensor& a = first->at(output.name);
    const Tensor& b = second->at(output.name);
    const Tensor& pair = both->at(output.name);
    const bool same_for_all = identical(a, b) && identical(a, pair);
    if (output.ragged || a.shape() != b.shape() || same_for_all) continue;
    const std::optional<int> axis = doubled_axis(a.shape(), pair.shape());
    if (!axis) return Batching::one_only;
    if (!close(a, part(pair, *axis, 0, 2), ties) || !close(b, part(pair, *axis, 1, 2), ties)) mixed = &output;
  }
  if (mixed != nullptr) {
    listener.warning(fmt::format(
        "as the model is written, the rows of a batch change each other in output '{}'. Each sample runs alone, so "
        "results differ from those of other runtimes at batches above 1; set batch_axis to none to let rows mix",
        mixed->name));
  }
  return Batching::alone;
}

/// Turning the rows shows that all seats are alike; changing the others then shows that the first hears none of them.
Batching try_seatings(const Prober& prober, const BatchRule& rule, int64_t first_sample) {
  const int64_t k = rule.model_batch;
  Seating seated(k);
  std::iota(seated.begin(), seated.end(), first_sample);
  Seating turned = seated;
  std::ranges::rotate(turned, turned.end() - 1);
  Seating strangers = seated;
  std::iota(strangers.begin() + 1, strangers.end(), first_sample + k + 2);
  const std::optional<CallOutputs> base = prober.run(seated);
  const std::optional<CallOutputs> after_turn = prober.run(turned);
  const std::optional<CallOutputs> with_strangers = prober.run(strangers);
  if (!base || !after_turn || !with_strangers) return Batching::copies;

  Batching verdict = Batching::groups;
  for (const OutputRule& output : rule.outputs) {
    const int axis = output.batch_axis.axis;
    for (const CallOutputs* outputs : {&*base, &*after_turn, &*with_strangers}) {
      const Shape& shape = outputs->at(output.name).shape();
      if (axis >= std::ssize(shape) || shape[axis] != k) return Batching::whole;
    }
    for (int64_t seat = 0; seat <= k; ++seat) {
      const Tensor before = part(base->at(output.name), axis, seat % k, k);
      const Tensor after = seat < k ? part(after_turn->at(output.name), axis, (seat + 1) % k, k)
                                    : part(with_strangers->at(output.name), axis, 0, k);
      if (identical(before, after)) continue;
      if (!close(before, after, 0)) return Batching::whole;
      verdict = Batching::copies;  // The rows are apart, but a row's last bits depend on its seat.
    }
  }
  return verdict;
}

/// A few booleans or bytes may agree by chance, so a small model is tried on many samples.
Batching probe_fixed(const Prober& prober, const BatchRule& rule) {
  if (rule.model_batch > largest_fixed_batch) return Batching::whole;
  Batching verdict = try_seatings(prober, rule, 0);
  for (int64_t round = 1, rounds = prober.affordable_runs(); round < rounds && verdict == Batching::groups; ++round) {
    verdict = try_seatings(prober, rule, round * (2 * rule.model_batch + 2));
  }
  return verdict;
}

}  // namespace

Batching probe(const onnx::Model& model, const BatchRule& rule, const Options& options, const Listener& listener) {
  const bool chosen = std::ranges::any_of(rule.inputs, [&](const InputRule& input) {
    return !input.shared() && (options.batch_axis.contains(input.name) || options.batch_axis.contains(""));
  });
  if (rule.batching == Batching::single_call || !rule.example) return rule.batching;
  if (rule.model_batch == 1) {
    return rule.symbolic && !chosen ? probe_symbolic({model, rule, *rule.example}, rule, listener) : Batching::alone;
  }
  const Batching verdict = rule.can_share_calls() ? probe_fixed({model, rule, *rule.example}, rule) : Batching::whole;
  if (verdict != Batching::whole || !chosen) return verdict;
  listener.warning(fmt::format(
      "the model does not keep its {0} rows apart, so each sample runs alone, copied to all {0} of them; if the whole "
      "tensor is one sample, set batch_axis to new",
      rule.model_batch));
  return Batching::copies;
}

}  // namespace anybatch::engine
