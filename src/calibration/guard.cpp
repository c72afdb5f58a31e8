#include "calibration/guard.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/dtype.hpp"
#include "base/rows.hpp"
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
/// Each trial costs a compilation, so a deep model's layers are tried in groups of neighbours.
constexpr int64_t most_trials = 64;
/// The budget of one trial. A large model has many values in each sample, so fewer samples give a stable estimate.
constexpr double multiply_adds_per_trial = 32e9;

template <class Layers>
PrecisionPlan with_precision(PrecisionPlan precisions, const Layers& layers, Precision precision) {
  for (const auto& layer : layers) precisions.layers[layer.node] = precision;
  return precisions;
}

/// Layers are picked and judged on the same samples, which overfits top-1 agreement and IoU once many are picked. So
/// those must then pass with a margin.
bool leaves_margin(const Findings& findings, std::size_t picked) {
  constexpr std::size_t few_layers = 2;
  constexpr double usable_share = 0.8;
  return picked <= few_layers || std::ranges::all_of(findings, [&](const Assessment& each) {
           return each.measure == "centred_cosine" || 1 - each.value <= usable_share * (1 - each.required);
         });
}

/// Compares the samples of one tensor with FP32's.
class Comparer {
 public:
  explicit Comparer(quant::Fidelity fidelity) : fidelity_(std::move(fidelity)) {}

  void add(const Tensor& tensor, const Tensor& reference) {
    const std::vector<float> own = as_floats(tensor);
    const std::vector<float> exact = as_floats(reference);
    fidelity_.add(own, exact, reference.shape());
    if (own.size() != 1 || exact.size() != 1) return cosines_.add(own, exact);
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
    return {found, std::max(cosine_excess, fidelity_.excess(min_similarity)), fidelity_.noise()};
  }

 private:
  quant::Fidelity fidelity_;
  quant::Agreement cosines_;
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
    layer->multiply_adds = std::max(layer->multiply_adds, static_cast<double>(pixels * value.operand(1).size()));
  }
}

Findings AccuracyGuard::measure(const PrecisionPlan& precisions, std::size_t most_samples) const {
  const std::size_t count = most_samples == 0 ? samples_.size() : std::min(most_samples, samples_.size());
  const Runner runner = trial_.runner(precisions, {}, tensors_);
  std::map<std::string, Comparer> comparers;
  for (const auto& [name, reference] : references_) comparers.emplace(name, *reference.fidelity);
  for (std::size_t first = 0; first < count; first += step_) {
    const auto some = std::span(samples_).subspan(first, std::min(step_, count - first));
    const Results results = runner.run(calls_of(trial_.rule, some), trial_.quiet());
    for (auto& [name, comparer] : comparers) {
      std::size_t sample = first;
      for (const Tensor& own : by_sample(results.at(name)))
        comparer.add(own, references_.at(name).samples.at(sample++));
    }
  }
  Findings findings;
  for (const std::string& name : tensors_) {
    if (comparers.contains(name)) findings.push_back(comparers.at(name).finding(name, min_similarity_));
  }
  return findings;
}

bool AccuracyGuard::passes(const Findings& findings) const {
  return min_similarity_ == 0 || std::ranges::all_of(findings, [](const Assessment& each) { return each.excess <= 1; });
}

/// Sorts layers by the error that each causes when it alone is lowered, divided by its work. The most sensitive come
/// first.
std::vector<AccuracyGuard::Layer> AccuracyGuard::by_sensitivity(const PrecisionPlan& accurate,
                                                                std::vector<Layer> layers, Precision lower,
                                                                const Findings& all_lowered) const {
  double work = 1;
  for (const Layer& layer : layers_) work += layer.multiply_adds;
  const auto samples = static_cast<std::size_t>(std::clamp(multiply_adds_per_trial / work, 2.0, 16.0));
  // A trial has too few samples to count top-1 flips. Its noise is used instead, scaled by the ratio of excess to noise
  // on all samples.
  const auto error_of = [&](const PrecisionPlan& precisions) {
    const Findings findings = measure(precisions, samples);
    double error = 0;
    for (std::size_t i = 0; i < findings.size(); ++i) {
      if (all_lowered[i].noise > 0) error += findings[i].noise / all_lowered[i].noise * all_lowered[i].excess;
    }
    return error;
  };
  const int64_t count = std::ssize(layers);
  const int64_t run = ceil_div(count, most_trials);
  const double floor = error_of(accurate);
  // A layer has overhead beyond its arithmetic, so the average layer's work is added to each.
  const double average_work = work / static_cast<double>(layers_.size());
  std::map<std::string, double> harm;
  for (int64_t first = 0; first < count; first += run) {
    const auto tried = std::span(layers).subspan(first, std::min(run, count - first));
    const double error = error_of(with_precision(accurate, tried, lower)) - floor;
    for (const Layer& layer : tried) harm[layer.node] = error / (average_work + layer.multiply_adds);
    trial_.listener.progress("finding sensitive layers", first + std::ssize(tried), count);
  }
  std::ranges::stable_sort(layers, std::greater(), [&](const Layer& layer) { return harm.at(layer.node); });
  return layers;
}

PrecisionPlan AccuracyGuard::lowered(const PrecisionPlan& accurate, const std::vector<Layer>& layers, Precision lower,
                                     const Findings& all_lowered) const {
  const std::vector<Layer> ranked = by_sensitivity(accurate, layers, lower, all_lowered);
  const auto keeping = [&](std::size_t count) {
    return with_precision(accurate, std::span(ranked).subspan(count), lower);
  };
  std::size_t too_few = 0;
  std::size_t enough = ranked.size();
  const auto steps = static_cast<int64_t>(std::bit_width(enough));
  while (enough - too_few > 1) {
    const std::size_t middle = (too_few + enough) / 2;
    if (const Findings found = measure(keeping(middle)); passes(found) && leaves_margin(found, middle)) {
      enough = middle;
    } else {
      too_few = middle;
    }
    trial_.listener.progress("raising layers", steps + 1 - static_cast<int64_t>(std::bit_width(enough - too_few)),
                             steps);
  }
  return keeping(enough);
}

PrecisionPlan AccuracyGuard::raised(const PrecisionPlan& precisions, Findings findings) const {
  std::vector<Layer> free = layers_;
  std::erase_if(free, [&](const Layer& layer) { return precisions.layers.contains(layer.node); });
  if (free.empty()) return precisions;

  // First find the layers that overflow FP16 or need more precision than it has. No choice of INT8 layers would fix
  // those.
  const bool int8 = precisions.precision == Precision::int8;
  const Precision narrow_float = int8 ? Precision::fp16 : precisions.precision;
  PrecisionPlan floats = with_precision(precisions, free, narrow_float);
  if (const Findings narrow = int8 ? measure(floats) : findings; !passes(narrow)) {
    floats = with_precision(precisions, free, Precision::fp32);
    if (!passes(measure(floats))) return floats;
    floats = lowered(floats, free, narrow_float, narrow);
  }
  if (!int8) return floats;

  const auto in_fp32 = [&](const Layer& layer) { return floats.precision_of(layer.node) == Precision::fp32; };
  if (std::erase_if(free, in_fp32) > 0) {
    PrecisionPlan bytes = with_precision(floats, free, Precision::int8);
    findings = measure(bytes);
    if (passes(findings)) return bytes;
  }
  std::vector<Layer> weighted;
  for (const Layer& layer : free) {
    if (layer.has_weights) {
      weighted.push_back(layer);
    } else {
      floats.layers.erase(layer.node);
    }
  }
  return weighted.empty() ? floats : lowered(floats, weighted, Precision::int8, findings);
}

}  // namespace anybatch::engine
