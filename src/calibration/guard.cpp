#include "calibration/guard.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "calibration/clues.hpp"
#include "calibration/statistics/accuracy.hpp"

namespace anybatch::engine {
namespace {

constexpr int64_t samples_at_once = 8;
constexpr std::size_t most_reference_bytes = std::size_t{512} << 20;
/// The usual number of samples. More are used until there are `enough_winners` top-1 results to estimate how often one
/// flips.
constexpr std::size_t usual_samples = 64;
constexpr int64_t enough_winners = 1024;
/// The search for the layers to raise ends after this many measurements, if one of them has passed.
constexpr int usual_attempts = 3;

template <class Layers>
PrecisionPlan with_precision(PrecisionPlan precisions, const Layers& layers, Precision precision) {
  for (const auto& layer : layers) precisions.layers[layer.node] = precision;
  return precisions;
}

/// The worst excess, with a margin on top-1 agreement and IoU. Layers are picked and judged on the same samples, which
/// overfits those two once many are picked.
double excess_with_margin(const Findings& findings) {
  constexpr double usable_share = 0.8;
  double worst = 0;
  for (const Assessment& each : findings) {
    const double usable = std::max(usable_share * (1 - each.required), 1e-12);
    const double used = each.measure == "centred_cosine" ? 0 : (1 - each.value) / usable;
    worst = std::max({worst, each.excess, used * used});
  }
  return worst;
}

std::vector<std::size_t> numbers_below(std::size_t count) {
  std::vector<std::size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

/// Compares the samples of one tensor with FP32's.
class Comparer {
 public:
  explicit Comparer(quant::Fidelity fidelity) : fidelity_(std::move(fidelity)) {}

  void add(std::size_t sample, const Tensor& tensor, const Tensor& reference) {
    const std::vector<float> own = as_floats(tensor);
    const std::vector<float> exact = as_floats(reference);
    fidelity_.add(own, exact, reference.shape());
    if (own.size() != 1 || exact.size() != 1) {
      const double lowest = cosines_.lowest_cosine();
      cosines_.add(own, exact);
      if (cosines_.lowest_cosine() < lowest) worst_sample_ = sample;
      return;
    }
    lone_numbers_.push_back(own.front());
    exact_lone_numbers_.push_back(exact.front());
  }

  Assessment finding(const std::string& name, double min_similarity) const {
    quant::Agreement cosines = cosines_;
    if (!lone_numbers_.empty()) cosines.add(lone_numbers_, exact_lone_numbers_);
    const Similarity found{name,
                           cosines.mean_cosine(),
                           cosines.lowest_cosine(),
                           fidelity_.measure(),
                           fidelity_.expected(),
                           fidelity_.required(min_similarity)};
    const double cosine_excess = (1 - found.mean) / std::max(1 - min_similarity, 1e-12);
    return {found, std::max(cosine_excess, fidelity_.excess(min_similarity)), fidelity_.noise(), worst_sample_};
  }

 private:
  quant::Fidelity fidelity_;
  quant::Agreement cosines_;
  std::size_t worst_sample_ = 0;
  /// The cosine of two scalars is only their sign, so all samples of a scalar tensor form one vector.
  std::vector<float> lone_numbers_;
  std::vector<float> exact_lone_numbers_;
};

}  // namespace

AccuracyGuard::AccuracyGuard(const TrialSetup& trial, std::vector<SampleTensors> samples,
                             std::vector<std::string> tensors, double min_similarity)
    : trial_(trial),
      samples_(std::move(samples)),
      tensors_(std::move(tensors)),
      min_similarity_(min_similarity),
      step_(batch_limit(trial.rule, samples_at_once)) {
  const Watch watch = [&](const Graph& graph) {
    note_layers(graph);
    return NamedValues();
  };
  const Runner runner = trial_.runner({}, watch, tensors_);
  std::size_t done = 0;
  std::size_t bytes = 0;
  const auto run_up_to = [&](std::size_t count) {
    while (done < count && bytes < most_reference_bytes) {
      const auto some = std::span(samples_).subspan(done, std::min(step_, count - done));
      const Results results = runner.run(calls_of(trial_.rule, some), trial_.quiet());
      for (const std::string& name : tensors_) {
        for (const Tensor& tensor : by_sample(results.at(name))) {
          if (is_float(tensor.dtype())) references_[name].samples.push_back(tensor);
          bytes += tensor.bytes().size();
        }
      }
      done += some.size();
      trial_.listener.progress("running in FP32", static_cast<int64_t>(done), static_cast<int64_t>(count));
    }
  };
  run_up_to(std::min(usual_samples, samples_.size()));
  std::size_t wanted = 0;
  for (auto& [name, reference] : references_) {
    const int64_t winners = reference.fidelity.emplace(fidelity_for(trial_.model, name, reference.samples)).winners();
    if (winners > 0 && min_similarity > 0) wanted = std::max<std::size_t>(wanted, ceil_div(enough_winners, winners));
  }
  run_up_to(std::min(wanted, samples_.size()));
  samples_.resize(done);
}

void AccuracyGuard::note_layers(const Graph& graph) {
  for (const Value& value : topological_order(graph)) {
    if (!is_product(value) || !is_float(value.dtype())) continue;
    auto layer = std::ranges::find(layers_, value.origin(), &Layer::node);
    if (layer == layers_.end()) layer = layers_.insert(layer, {value.origin()});
    if (value.as<op::Conv>() == nullptr) continue;
    const int64_t pixels = value.size() / value.dim(-1);
    layer->has_weights = true;
    layer->is_dense |= value.as<op::Conv>()->groups == 1;
    layer->multiply_adds = std::max(layer->multiply_adds, static_cast<double>(pixels * value.operand(1).size()));
  }
}

Findings AccuracyGuard::measure(const PrecisionPlan& precisions, std::size_t most_samples) const {
  return measure(precisions,
                 numbers_below(most_samples == 0 ? samples_.size() : std::min(most_samples, samples_.size())));
}

Findings AccuracyGuard::measure(const PrecisionPlan& precisions, std::span<const std::size_t> picks) const {
  const Runner runner = trial_.runner(precisions, {}, tensors_);
  std::vector<std::pair<std::string, Comparer>> comparers;
  for (const std::string& name : tensors_) {
    if (references_.contains(name)) comparers.emplace_back(name, Comparer(*references_.at(name).fidelity));
  }
  for (std::size_t first = 0; first < picks.size(); first += step_) {
    std::vector<SampleTensors> some(std::min(step_, picks.size() - first));
    for (std::size_t i = 0; i < some.size(); ++i) some[i] = samples_[picks[first + i]];
    const Results results = runner.run(calls_of(trial_.rule, some), trial_.quiet());
    parallel_for(std::ssize(comparers), [&](int64_t i) {
      auto& [name, comparer] = comparers[i];
      std::size_t next = first;
      for (const Tensor& own : by_sample(results.at(name))) {
        const std::size_t sample = picks[next++];
        comparer.add(sample, own, references_.at(name).samples.at(sample));
      }
    });
  }
  Findings findings;
  findings.reserve(comparers.size());
  for (const auto& [name, comparer] : comparers) findings.push_back(comparer.finding(name, min_similarity_));
  return findings;
}

bool AccuracyGuard::passes(const Findings& findings) const {
  return min_similarity_ == 0 || std::ranges::all_of(findings, [](const Assessment& each) { return each.excess <= 1; });
}

double AccuracyGuard::work() const {
  double all = 1;
  for (const Layer& layer : layers_) all += layer.multiply_adds;
  return all;
}

std::size_t AccuracyGuard::few_samples() const {
  // All the group trials together run the samples about twice. In a tiny model compiling takes longer anyway.
  constexpr double free_multiply_adds = 2e8;
  const double share = 2 * static_cast<double>(samples_.size()) / most_group_trials;
  return static_cast<std::size_t>(std::clamp(std::max(share, free_multiply_adds / work()), 3.0, 16.0));
}

Findings AccuracyGuard::measure_in_parts(const PrecisionPlan& precisions) const {
  const std::size_t parts = std::min<std::size_t>(3, layers_.size());
  Findings findings;
  for (std::size_t part = 0; part < parts; ++part) {
    std::vector<Layer> others = layers_;
    others.erase(others.begin() + part * layers_.size() / parts, others.begin() + (part + 1) * layers_.size() / parts);
    std::ranges::copy(measure(with_precision(precisions, others, Precision::fp32), few_samples()),
                      std::back_inserter(findings));
  }
  return findings;
}

std::vector<Suspect> AccuracyGuard::suspects_among(std::span<const Layer> layers, const PrecisionPlan& accurate,
                                                   Precision lower, const Findings& all_lowered) const {
  // One sample may be all that fails, as by an overflow, so the worst is always tried.
  std::vector<std::size_t> picks = numbers_below(std::min(few_samples(), samples_.size()));
  picks.back() = std::max(picks.back(), std::ranges::max(all_lowered, {}, &Assessment::excess).worst_sample);
  // A trial has too few samples to count top-1 flips. Its noise is used instead, scaled by the ratio of excess to noise
  // on all samples.
  const auto error_of = [&](const PrecisionPlan& precisions) {
    const Findings findings = measure(precisions, picks);
    double error = 0;
    for (std::size_t i = 0; i < findings.size(); ++i) {
      if (all_lowered[i].noise > 0) error += findings[i].noise / all_lowered[i].noise * all_lowered[i].excess;
    }
    return error;
  };
  const double floor = error_of(accurate);
  // A layer has overhead beyond its arithmetic, so a part of the average layer's work is added to each.
  constexpr double overhead = 0.25;
  std::vector<double> costs(layers.size(), overhead * work() / static_cast<double>(layers_.size()));
  for (std::size_t i = 0; i < layers.size(); ++i) costs[i] += layers[i].multiply_adds;
  int64_t trials = 0;
  std::vector<Suspect> suspects =
      rank_suspects(costs, excess_with_margin(all_lowered), [&](std::size_t first, std::size_t last) {
        trial_.listener.progress("finding sensitive layers", trials++, most_group_trials);
        return error_of(with_precision(accurate, layers.subspan(first, last - first), lower)) - floor;
      });
  trial_.listener.progress("finding sensitive layers", most_group_trials, most_group_trials);
  return suspects;
}

Measured AccuracyGuard::lowered(const PrecisionPlan& accurate, std::vector<Layer> layers, Precision lower,
                                const Findings& all_lowered) const {
  constexpr std::size_t few_layers = 2;
  constexpr double close_enough = 0.8;
  std::ranges::stable_partition(layers, &Layer::is_dense);  // Neighbours of one kind are most alike.
  const std::vector<Suspect> suspects = suspects_among(layers, accurate, lower, all_lowered);
  std::vector<Layer> ranked(layers.size());
  std::vector<double> harm_left(layers.size() + 1);  // By the number of layers that are raised.
  for (std::size_t i = layers.size(); i-- > 0;) {
    ranked[i] = layers[suspects[i].layer];
    harm_left[i] = harm_left[i + 1] + suspects[i].harm;
  }

  // The excess is about linear in the harm that is left, so the number to raise is found by interpolation.
  struct Attempt {
    std::size_t raised = 0;
    double excess = 0;
  };
  Attempt failed{0, excess_with_margin(all_lowered)};
  Attempt passed{ranked.size(), 0};
  std::optional<Measured> best;
  double aim = 0.95;
  for (int attempts = 0; passed.raised - failed.raised > 1; ++attempts) {
    if (best && (attempts >= usual_attempts || passed.excess > close_enough)) break;
    trial_.listener.progress("raising layers", attempts, std::max(attempts + 1, usual_attempts));
    const double way = (aim - passed.excess) / (failed.excess - passed.excess);
    const double allowed = std::lerp(harm_left[passed.raised], harm_left[failed.raised], way);
    // Where the estimates mislead, the steps grow.
    std::size_t count = std::min(failed.raised + (std::size_t{1} << (best ? 0 : attempts)), passed.raised - 1);
    while (count + 1 < passed.raised && harm_left[count] > allowed) ++count;
    Measured tried{with_precision(accurate, std::span(ranked).subspan(count), lower)};
    tried.findings = measure(tried.precisions);
    const double excess = excess_with_margin(tried.findings);
    if (passes(tried.findings) && (count <= few_layers || excess <= 1)) {
      passed = {count, excess};
      best = std::move(tried);
    } else {
      failed = {count, excess};
      if (!best) aim *= 0.85;
    }
  }
  trial_.listener.progress("raising layers", usual_attempts, usual_attempts);
  return best ? *best : Measured{accurate, measure(accurate)};
}

Measured AccuracyGuard::raised(const Measured& failing) const {
  const Precision wanted = failing.precisions.precision;
  std::vector<Layer> free = layers_;
  std::erase_if(free, [&](const Layer& layer) { return failing.precisions.layers.contains(layer.node); });
  if (free.empty()) return failing;
  std::vector<Layer> capable = free;
  std::erase_if(capable,
                [&](const Layer& layer) { return wanted == Precision::fp8 ? !layer.is_dense : !layer.has_weights; });

  Measured floats = failing;
  if (is_8_bit(wanted) && !capable.empty()) {
    floats = lowered(with_precision(failing.precisions, capable, Precision::fp16), capable, wanted, failing.findings);
    if (passes(floats.findings)) return floats;
  }

  // Some layers overflow 16 bits, or need more precision than those have.
  Measured exact{with_precision(failing.precisions, free, Precision::fp32)};
  exact.findings = measure(exact.precisions);
  if (!passes(exact.findings)) return exact;
  floats = lowered(exact.precisions, free, is_8_bit(wanted) ? Precision::fp16 : wanted, floats.findings);
  if (!is_8_bit(wanted)) return floats;

  Measured rest{failing.precisions};
  for (const auto& [node, precision] : floats.precisions.layers) {
    if (precision == Precision::fp32) rest.precisions.layers[node] = precision;
  }
  if (rest.precisions.layers.size() == failing.precisions.layers.size()) return floats;
  rest.findings = measure(rest.precisions);
  return passes(rest.findings) ? rest : raised(rest);
}

}  // namespace anybatch::engine
