#include "engine/guard.hpp"

#include <algorithm>
#include <bit>

#include "base/dtype.hpp"
#include "engine/rows.hpp"
#include "quant/accuracy.hpp"

namespace anybatch::engine {
namespace {

constexpr int64_t samples_at_once = 8;
constexpr std::size_t most_reference_bytes = std::size_t{512} << 20;
/// Each trial costs a compilation, so the layers of a deep model are tried in runs of neighbours.
constexpr int64_t most_trials = 64;
constexpr std::size_t samples_per_trial = 8;

template <class Layers>
Recipe with_precision(Recipe recipe, const Layers& layers, Precision precision) {
  for (const auto& layer : layers) recipe.layers[layer.node] = precision;
  return recipe;
}

double total_error(const std::vector<Similarity>& similarities) {
  double error = 0;
  for (const Similarity& each : similarities) error += 1 - each.mean;
  return error;
}

}  // namespace

Similarity worst_of(const std::vector<Similarity>& similarities) {
  return similarities.empty() ? Similarity() : std::ranges::min(similarities, {}, &Similarity::mean);
}

AccuracyGuard::AccuracyGuard(const Bench& bench, std::vector<SampleTensors> samples, std::vector<std::string> tensors)
    : bench_(bench),
      samples_(std::move(samples)),
      tensors_(std::move(tensors)),
      step_(batch_limit(bench.rule, samples_at_once)) {
  const Watch watch = [&](const Graph& graph) {
    note_layers(graph);
    return NamedValues();
  };
  const Runner runner = bench_.runner({}, watch, tensors_);
  std::size_t done = 0;
  for (std::size_t bytes = 0; done < samples_.size() && bytes < most_reference_bytes;) {
    const auto some = std::span(samples_).subspan(done, std::min(step_, samples_.size() - done));
    const Results results = runner.run(calls_of(bench_.rule, some), bench_.quiet());
    for (const std::string& name : tensors_) {
      for (const Tensor& tensor : by_sample(results.at(name))) {
        if (is_float(tensor.dtype())) reference_[name].push_back(tensor);
        bytes += tensor.bytes().size();
      }
    }
    done += some.size();
    bench_.listener.progress("running in FP32", static_cast<int64_t>(done), std::ssize(samples_));
  }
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

std::vector<Similarity> AccuracyGuard::measure(const Recipe& recipe, std::size_t most_samples) const {
  const std::size_t count = most_samples == 0 ? samples_.size() : std::min(most_samples, samples_.size());
  const Runner runner = bench_.runner(recipe, {}, tensors_);
  std::map<std::string, quant::Agreement> agreements;
  // The cosine of single numbers tells only their signs, so the samples of such a tensor count as one vector.
  std::map<std::string, std::pair<std::vector<float>, std::vector<float>>> lone_numbers;
  for (std::size_t first = 0; first < count; first += step_) {
    const auto some = std::span(samples_).subspan(first, std::min(step_, count - first));
    const Results results = runner.run(calls_of(bench_.rule, some), bench_.quiet());
    for (const auto& [name, reference] : reference_) {
      std::size_t sample = first;
      for (const Tensor& tensor : by_sample(results.at(name))) {
        const std::vector<float> own = as_floats(tensor);
        const std::vector<float> exact = as_floats(reference.at(sample++));
        if (own.size() == 1 && exact.size() == 1) {
          lone_numbers[name].first.push_back(own.front());
          lone_numbers[name].second.push_back(exact.front());
        } else {
          agreements[name].add(own, exact);
        }
      }
    }
  }
  for (const auto& [name, numbers] : lone_numbers) agreements[name].add(numbers.first, numbers.second);
  std::vector<Similarity> similarities;
  for (const std::string& name : tensors_) {
    const auto found = agreements.find(name);
    if (found != agreements.end())
      similarities.push_back({name, found->second.mean_cosine(), found->second.lowest_cosine()});
  }
  return similarities;
}

/// The most sensitive first: by the error that a layer causes when it alone is lowered, against the work that it does.
std::vector<AccuracyGuard::Layer> AccuracyGuard::by_sensitivity(const Recipe& accurate, std::vector<Layer> layers,
                                                                Precision lower) const {
  const int64_t count = std::ssize(layers);
  const int64_t run = ceil_div(count, most_trials);
  const double floor = total_error(measure(accurate, samples_per_trial));
  // A small layer costs time beyond its arithmetic, so each counts as at least an average one.
  double average_work = 1;
  for (const Layer& layer : layers) average_work += layer.multiply_adds / static_cast<double>(count);
  std::map<std::string, double> harm;
  for (int64_t first = 0; first < count; first += run) {
    const auto tried = std::span(layers).subspan(first, std::min(run, count - first));
    const double error = total_error(measure(with_precision(accurate, tried, lower), samples_per_trial)) - floor;
    for (const Layer& layer : tried) harm[layer.node] = error / (average_work + layer.multiply_adds);
    bench_.listener.progress("finding sensitive layers", first + std::ssize(tried), count);
  }
  std::ranges::stable_sort(layers, std::greater(), [&](const Layer& layer) { return harm.at(layer.node); });
  return layers;
}

Recipe AccuracyGuard::lowered(const Recipe& accurate, const std::vector<Layer>& layers, Precision lower,
                              double min_similarity) const {
  const std::vector<Layer> ranked = by_sensitivity(accurate, layers, lower);
  const auto keeping = [&](std::size_t count) {
    return with_precision(accurate, std::span(ranked).subspan(count), lower);
  };
  std::size_t too_few = 0;
  std::size_t enough = ranked.size();
  const auto steps = static_cast<int64_t>(std::bit_width(enough));
  while (enough - too_few > 1) {
    const std::size_t middle = (too_few + enough) / 2;
    (worst_of(measure(keeping(middle))).mean >= min_similarity ? enough : too_few) = middle;
    bench_.listener.progress("raising layers", steps + 1 - static_cast<int64_t>(std::bit_width(enough - too_few)),
                             steps);
  }
  return keeping(enough);
}

Recipe AccuracyGuard::raised(Recipe recipe, double min_similarity) const {
  const auto suffices = [&](const Recipe& tried) { return worst_of(measure(tried)).mean >= min_similarity; };
  std::vector<Layer> free = layers_;
  std::erase_if(free, [&](const Layer& layer) { return recipe.layers.contains(layer.node); });
  if (free.empty()) return recipe;

  // First what overflows FP16 or needs its last bits, which no choice among INT8 layers would mend.
  const bool int8 = recipe.precision == Precision::int8;
  const Precision narrow_float = int8 ? Precision::fp16 : recipe.precision;
  Recipe floats = with_precision(recipe, free, narrow_float);
  if (!int8 || !suffices(floats)) {
    floats = with_precision(recipe, free, Precision::fp32);
    if (!suffices(floats)) return floats;
    floats = lowered(floats, free, narrow_float, min_similarity);
  }
  if (!int8) return floats;

  const auto in_fp32 = [&](const Layer& layer) { return floats.precision_of(layer.node) == Precision::fp32; };
  if (std::erase_if(free, in_fp32) > 0) {
    Recipe bytes = with_precision(floats, free, Precision::int8);
    if (suffices(bytes)) return bytes;
  }
  std::vector<Layer> weighted;
  for (const Layer& layer : free) {
    if (layer.has_weights) {
      weighted.push_back(layer);
    } else {
      floats.layers.erase(layer.node);
    }
  }
  return weighted.empty() ? floats : lowered(floats, weighted, Precision::int8, min_similarity);
}

}  // namespace anybatch::engine
