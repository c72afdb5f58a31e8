#include "calibration/guard.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/dtype.hpp"
#include "base/system/threads.hpp"
#include "calibration/clues.hpp"

namespace anybatch::engine {
namespace {

constexpr int64_t samples_at_once = 8;
constexpr std::size_t most_reference_bytes = std::size_t{512} << 20;
/// The usual number of samples. More are used until there are `enough_winners` top-1 results to estimate how often one
/// flips.
constexpr std::size_t usual_samples = 64;
constexpr int64_t enough_winners = 1024;
/// The search for the layers to raise ends after this many measurements on all samples, if one of them has passed. It
/// takes up to twice as many while it has raised far too much.
constexpr int usual_attempts = 2;
/// Before each of those.
constexpr int most_glances = 4;

template <class Layers>
PrecisionPlan with_precision(PrecisionPlan precisions, const Layers& layers, Precision precision) {
  for (const auto& layer : layers) precisions.layers[layer.node] = precision;
  return precisions;
}

/// With a margin on top-1 agreement and IoU. Layers are picked and judged on the same samples, which overfits those
/// two once many are picked.
double excess_with_margin(const Assessment& found) {
  constexpr double usable_share = 0.8;
  const double usable = std::max(usable_share * (1 - found.required), 1e-12);
  const double used = found.measure == "centred_cosine" ? 0 : (1 - found.value) / usable;
  return std::max(found.excess, used * used);
}

double worst_excess(const Findings& findings) {
  double worst = 0;
  for (const Assessment& each : findings) worst = std::max(worst, excess_with_margin(each));
  return worst;
}

/// Each tensor's excess, as foreseen from `findings` on too few samples to count top-1 flips or detections. It is
/// their noise, times the ratio of excess to noise in the `gauge`.
std::vector<double> foreseen(const Findings& findings, const Findings& gauge) {
  std::vector<double> excess(findings.size());
  for (std::size_t i = 0; i < findings.size(); ++i) {
    if (gauge[i].noise > 0) excess[i] = findings[i].noise / gauge[i].noise * excess_with_margin(gauge[i]);
  }
  return excess;
}

std::vector<std::size_t> numbers(std::size_t first, std::size_t last) {
  std::vector<std::size_t> all(last - first);
  std::iota(all.begin(), all.end(), first);
  return all;
}

/// Two numbers of raised layers, between which lies the least that passes.
struct Bracket {
  struct End {
    std::size_t raised = 0;
    double excess = 0;
  };
  End failed;
  End passed;

  bool is_open() const { return passed.raised - failed.raised > 1; }
  /// The number that should give an excess of `aim`, which is about linear in the harm that each number leaves.
  std::size_t between(std::span<const double> harm_left, double aim, std::size_t least_step) const {
    const double way = (aim - passed.excess) / (failed.excess - passed.excess);
    const double allowed = std::lerp(harm_left[passed.raised], harm_left[failed.raised], way);
    std::size_t count = std::min(failed.raised + least_step, passed.raised - 1);
    while (count + 1 < passed.raised && harm_left[count] > allowed) ++count;
    return count;
  }
};

}  // namespace

/// A precision plan that is compared with FP32, on more and more samples.
class AccuracyGuard::Trial {
 public:
  Trial(const AccuracyGuard& guard, const PrecisionPlan& precisions)
      : guard_(guard),
        runner_(guard.trial_.runner(precisions, {}, guard.tensors_)),
        comparers_(guard.references_.begin(), guard.references_.end()) {}

  Findings with(std::span<const std::size_t> picks) {
    for (std::size_t first = 0; first < picks.size(); first += guard_.step_) {
      std::vector<SampleTensors> some(std::min(guard_.step_, picks.size() - first));
      for (std::size_t i = 0; i < some.size(); ++i) some[i] = guard_.samples_[picks[first + i]];
      const Results results = runner_.run(calls_of(guard_.trial_.rule, some), guard_.trial_.quiet());
      parallel_for(std::ssize(comparers_), [&](int64_t i) {
        std::size_t next = first;
        for (const Tensor& own : by_sample(results.at(guard_.references_[i].name)))
          comparers_[i].add(picks[next++], own);
      });
    }
    Findings findings;
    findings.reserve(comparers_.size());
    for (const Comparer& comparer : comparers_) findings.push_back(comparer.finding(guard_.min_similarity_));
    return findings;
  }

  Findings glance() { return glance_ = with(numbers(0, guard_.some_samples())); }

  /// Adds the other samples. The noise stays the glance's, which later glances compare best with, unless that missed
  /// much of it.
  Findings finish() {
    Findings findings = with(numbers(guard_.some_samples(), guard_.samples_.size()));
    for (std::size_t i = 0; i < findings.size(); ++i)
      findings[i].noise = std::max(glance_[i].noise, 0.7 * findings[i].noise);
    return findings;
  }

 private:
  const AccuracyGuard& guard_;
  Runner runner_;
  std::vector<Comparer> comparers_;
  Findings glance_;
};

AccuracyGuard::AccuracyGuard(const TrialSetup& trial, std::vector<SampleTensors> samples,
                             const Checkpoints& checkpoints, double min_similarity, Observer* observer)
    : trial_(trial),
      samples_(std::move(samples)),
      tensors_(checkpoints.tensors),
      min_similarity_(min_similarity),
      step_(batch_limit(trial.rule, samples_at_once)) {
  const Watch watch = [&](const Graph& graph) {
    note_layers(graph);
    return observer != nullptr ? observer->watch(graph) : NamedValues();
  };
  const Runner runner = trial_.runner({}, watch, tensors_);
  const Watcher watcher = observer != nullptr ? observer->watcher() : Watcher();
  const std::size_t step =
      observer != nullptr ? std::bit_floor(std::min<std::size_t>(observer->samples_at_once(), step_)) : step_;
  std::map<std::string, std::vector<Tensor>> exact;
  std::size_t done = 0;
  std::size_t bytes = 0;
  // It ends at a multiple of `step_`, so that the samples kept do not depend on the number of threads.
  const auto run_up_to = [&](std::size_t count) {
    while (done < count && (bytes < most_reference_bytes || done % step_ != 0)) {
      const auto some = std::span(samples_).subspan(done, std::min(step, count - done));
      const Results results = runner.run(calls_of(trial_.rule, some), trial_.quiet(), watcher);
      for (const std::string& name : tensors_) {
        for (const Tensor& tensor : by_sample(results.at(name))) {
          if (is_float(tensor.dtype())) exact[name].push_back(tensor);
          bytes += tensor.bytes().size();
        }
      }
      done += some.size();
      trial_.listener.progress("running in FP32", static_cast<int64_t>(done), static_cast<int64_t>(count));
    }
  };
  run_up_to(std::min(usual_samples, samples_.size()));
  std::size_t wanted = 0;
  for (const std::string& name : tensors_) {
    if (!exact.contains(name)) continue;
    references_.push_back({name, {}, fidelity_for(trial_.model, name, exact.at(name))});
    const int64_t winners = references_.back().fidelity.winners();
    if (winners > 0 && min_similarity > 0) wanted = std::max<std::size_t>(wanted, ceil_div(enough_winners, winners));
  }
  run_up_to(std::min(wanted, samples_.size()));
  samples_.resize(done);
  for (Reference& reference : references_) reference.samples = std::move(exact.at(reference.name));
  single_out_detections(references_, checkpoints);
}

void AccuracyGuard::note_layers(const Graph& graph) {
  ValueSet after_products;
  for (const Value& value : topological_order(graph)) {
    const bool is_first = std::ranges::none_of(value.operands(), [&](auto& x) { return after_products.contains(x); });
    if (is_product(value) || !is_first) after_products.insert(value);
    if (!is_product(value) || !is_float(value.dtype())) continue;
    auto layer = std::ranges::find(layers_, value.origin(), &Layer::node);
    const bool is_new = layer == layers_.end();
    if (is_new) layer = layers_.insert(layer, {value.origin()});
    if (value.as<op::Conv>() == nullptr) continue;
    const Value& weights = value.operand(1);
    const int64_t pixels = value.size() / value.dim(-1);
    layer->has_weights = true;
    layer->is_dense |= value.as<op::Conv>()->groups == 1;
    if (is_new) layer->is_stem = is_first && layer->is_dense && weights.dim(1) * weights.dim(2) > 1;
    layer->multiply_adds = std::max(layer->multiply_adds, static_cast<double>(pixels * weights.size()));
  }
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
  // All the group trials together run one and a half times the samples. In a tiny model compiling takes longer anyway.
  constexpr double free_multiply_adds = 2e8;
  const double share = 1.5 * static_cast<double>(samples_.size()) / most_group_trials;
  const auto few = static_cast<std::size_t>(std::clamp(std::max(share, free_multiply_adds / work()), 3.0, 16.0));
  return std::min(few, samples_.size());
}

std::size_t AccuracyGuard::some_samples() const { return std::min(2 * few_samples(), samples_.size()); }

Findings AccuracyGuard::glance_at(const PrecisionPlan& precisions) const { return Trial(*this, precisions).glance(); }

Findings AccuracyGuard::measure_on_few(const PrecisionPlan& precisions) const {
  return Trial(*this, precisions).with(numbers(0, few_samples()));
}

Findings AccuracyGuard::measure_in_parts(const PrecisionPlan& precisions) const {
  const std::size_t parts = std::min<std::size_t>(3, layers_.size());
  Findings findings;
  for (std::size_t part = 0; part < parts; ++part) {
    std::vector<Layer> others = layers_;
    others.erase(others.begin() + part * layers_.size() / parts, others.begin() + (part + 1) * layers_.size() / parts);
    std::ranges::copy(measure_on_few(with_precision(precisions, others, Precision::fp32)),
                      std::back_inserter(findings));
  }
  return findings;
}

Measured AccuracyGuard::measured(const PrecisionPlan& precisions, bool may_stop) const {
  // A glance has too few winners to judge by, but its cosines are steady.
  constexpr double hopeless = 2;
  const auto is_hopeless = [](const Assessment& each) {
    return each.excess > (each.measure == "winners" ? 4 * hopeless : hopeless);
  };
  Trial trial(*this, precisions);
  const Findings glance = trial.glance();
  const bool stops = may_stop && !passes(glance) && std::ranges::any_of(glance, is_hopeless);
  return {precisions, stops ? glance : trial.finish()};
}

/// A picture's pixels and a sound's samples are evenly spaced. INT8 holds them, where FP8 blurs the brighter ones.
PrecisionPlan AccuracyGuard::with_integer_stems(const PrecisionPlan& precisions, std::span<const Layer> free) const {
  std::vector<Layer> stems;
  std::ranges::copy_if(free, std::back_inserter(stems), &Layer::is_stem);
  if (precisions.precision != Precision::fp8 || stems.empty() || min_similarity_ == 0) return precisions;
  const PrecisionPlan exact = with_precision(precisions, layers_, Precision::fp32);
  const auto harm_in = [&](Precision precision) {
    double lowest = 1;
    for (const Assessment& each : measure_on_few(with_precision(exact, stems, precision)))
      lowest = std::min(lowest, each.mean);
    return 1 - lowest;
  };
  const double worthwhile = 0.1 * (1 - min_similarity_);
  const double harm = harm_in(Precision::fp8);
  const bool gains = harm > worthwhile && harm - harm_in(Precision::int8) > worthwhile;
  return gains ? with_precision(precisions, stems, Precision::int8) : precisions;
}

std::vector<Suspect> AccuracyGuard::suspects_among(std::span<const Layer> layers, const Measured& failing) const {
  // One sample may be all that fails, as by an overflow, so the worst is always tried.
  std::vector<std::size_t> picks = numbers(0, few_samples());
  picks.back() = std::max(picks.back(), std::ranges::max(failing.findings, {}, &Assessment::excess).worst_sample);
  const auto error_of = [&](std::size_t first, std::size_t last) {
    const PrecisionPlan before = with_precision(failing.precisions, layers.first(first), Precision::fp32);
    const Findings findings = Trial(*this, with_precision(before, layers.subspan(last), Precision::fp32)).with(picks);
    const std::vector<double> excess = foreseen(findings, failing.findings);
    return std::accumulate(excess.begin(), excess.end(), 0.0);
  };
  const double floor = error_of(0, 0);
  // A layer has overhead beyond its arithmetic, so a part of the average layer's work is added to each.
  constexpr double overhead = 0.25;
  std::vector<double> costs(layers.size(), overhead * work() / static_cast<double>(layers_.size()));
  for (std::size_t i = 0; i < layers.size(); ++i) costs[i] += layers[i].multiply_adds;
  int64_t trials = 0;
  std::vector<Suspect> suspects =
      rank_suspects(costs, worst_excess(failing.findings), [&](std::size_t first, std::size_t last) {
        trial_.listener.progress("finding sensitive layers", trials++, most_group_trials);
        return error_of(first, last) - floor;
      });
  trial_.listener.progress("finding sensitive layers", most_group_trials, most_group_trials);
  return suspects;
}

Measured AccuracyGuard::raised(const Measured& failing, std::vector<Layer> layers, Precision higher) const {
  constexpr std::size_t few_layers = 2;
  constexpr double first_aim = 0.9;
  constexpr double close_enough = 0.75;
  constexpr double wasteful = 0.4;
  constexpr double worthwhile_share = 0.015;
  std::ranges::stable_partition(layers, &Layer::is_dense);  // Neighbours of one kind are most alike.
  const std::vector<Suspect> suspects = suspects_among(layers, failing);
  std::vector<Layer> ranked(layers.size());
  std::vector<double> harm_left(layers.size() + 1);  // By the number of layers that are raised.
  for (std::size_t i = layers.size(); i-- > 0;) {
    ranked[i] = layers[suspects[i].layer];
    harm_left[i] = harm_left[i + 1] + suspects[i].harm;
  }
  const auto with_raised = [&](std::size_t count) {
    return with_precision(failing.precisions, std::span(ranked).first(count), higher);
  };

  Bracket known{{0, worst_excess(failing.findings)}, {ranked.size(), 0}};
  Findings gauge = failing.findings;
  std::optional<Measured> best;
  double aim = first_aim;
  const auto is_worth_refining = [&] {
    double saved = 0;
    for (std::size_t i = known.between(harm_left, aim, 1); i < known.passed.raised; ++i)
      saved += ranked[i].multiply_adds;
    return known.passed.excess < close_enough && saved > worthwhile_share * work();
  };
  for (int attempts = 0; known.is_open(); ++attempts) {
    const int most_attempts = known.passed.excess < wasteful ? 2 * usual_attempts : usual_attempts;
    if (best && (attempts >= most_attempts || !is_worth_refining())) break;
    trial_.listener.progress("raising layers", attempts, std::max(attempts + 1, usual_attempts));
    // Glances narrow the bracket, so that all samples are spent only on a number that is likely to be right.
    std::optional<Trial> trial;
    std::size_t count = 0;
    Bracket guess = known;
    for (int glances = 1;; ++glances) {
      // Where the estimates mislead, the steps grow.
      const std::size_t least_step = std::size_t{1} << (best ? 0 : attempts);
      count = guess.is_open() ? guess.between(harm_left, aim, least_step) : guess.passed.raised;
      const Findings glance = trial.emplace(*this, with_raised(count)).glance();
      const double excess = std::ranges::max(foreseen(glance, gauge));
      const bool is_short = excess > aim / first_aim;
      if (glances == most_glances || !guess.is_open() || (!is_short && excess > 0.85 * aim)) break;
      (is_short ? guess.failed : guess.passed) = {count, excess};
      if (!guess.is_open() && (!is_short || guess.passed.raised == known.passed.raised)) break;
    }
    Measured tried{with_raised(count), trial->finish()};
    gauge = tried.findings;
    const double excess = worst_excess(tried.findings);
    if (passes(tried.findings) && (count <= few_layers || excess <= 1)) {
      known.passed = {count, excess};
      best = std::move(tried);
    } else {
      known.failed = {count, excess};
      if (!best) aim *= 0.93;
    }
  }
  trial_.listener.progress("raising layers", usual_attempts, usual_attempts);
  return best ? *best : measured(with_raised(ranked.size()));
}

Measured AccuracyGuard::guarded(const PrecisionPlan& precisions) const {
  const Precision wanted = precisions.precision;
  std::vector<Layer> free = layers_;
  std::erase_if(free, [&](const Layer& layer) { return precisions.layers.contains(layer.node); });
  std::vector<Layer> capable = free;
  std::erase_if(capable,
                [&](const Layer& layer) { return wanted == Precision::fp8 ? !layer.is_dense : !layer.has_weights; });
  const bool has_bytes = is_8_bit(wanted) && !capable.empty();

  Measured floats = measured(with_integer_stems(precisions, free), has_bytes);
  if (passes(floats.findings) || free.empty()) return floats;
  if (has_bytes) floats = raised(floats, capable, Precision::fp16);
  if (passes(floats.findings)) return floats;

  // Some layers overflow 16 bits, or need more precision than those have.
  Measured exact = measured(with_precision(precisions, free, Precision::fp32));
  if (!passes(exact.findings)) return exact;
  floats = raised(floats, free, Precision::fp32);
  if (!is_8_bit(wanted)) return floats;

  PrecisionPlan rest = precisions;
  for (const auto& [node, precision] : floats.precisions.layers) {
    if (precision == Precision::fp32) rest.layers[node] = precision;
  }
  return rest.layers.size() == precisions.layers.size() ? floats : guarded(rest);
}

}  // namespace anybatch::engine
