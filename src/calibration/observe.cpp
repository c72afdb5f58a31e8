#include "calibration/observe.hpp"

#include <algorithm>
#include <mutex>
#include <ranges>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "builder/build.hpp"

namespace anybatch::engine {
namespace {

constexpr int64_t most_at_once = 16;
constexpr int64_t too_few_samples = 10;
constexpr std::size_t most_samples_kept = 256;
constexpr std::size_t most_bytes_kept = std::size_t{256} << 20;

bool is_constant(const Tensor& tensor) {
  const std::span<const std::byte> bytes = tensor.bytes();
  const std::size_t step = std::min(size_of(tensor.dtype()), bytes.size());
  return std::ranges::equal(bytes.subspan(step), bytes.first(bytes.size() - step));
}

/// Adds `values` to `total` in parallel, through partial statistics that start as `empty`.
template <class Statistic>
void accumulate(Statistic& total, const Statistic& empty, std::span<const float> values) {
  constexpr int64_t strip = int64_t{1} << 18;
  std::mutex merging;
  parallel_for(ceil_div(std::ssize(values), strip), [&](int64_t i) {
    Statistic partial = empty;
    partial.add(values.subspan(i * strip, std::min(strip, std::ssize(values) - i * strip)));
    const std::scoped_lock lock(merging);
    total.merge(partial);
  });
}

Tensor over_shares(const Tensor& values, const std::vector<float>& shares) {
  if (values.shape().back() != std::ssize(shares)) return values;
  return *(constant(values) / channel_constant(shares)).constant();
}

}  // namespace

Runner TrialSetup::runner(PrecisionPlan precisions, Watch watch, std::vector<std::string> taps) const {
  return Runner(
      {model, backend, planner_for(std::move(precisions), std::move(watch)), rule.sizes_vary(), std::move(taps)});
}

Listener TrialSetup::quiet() const { return {listener.warning, listener.note}; }

Screening screen_samples(const SampleStore& samples, const BatchRule& rule, const Listener& listener) {
  std::map<std::string, quant::Extremes> extremes;
  std::map<std::uint64_t, std::pair<int64_t, SampleTensors>> lowest_hashes;
  std::size_t largest_sample = 1;
  bool all_constant = true;
  samples.for_each(most_at_once, [&](int64_t first, std::span<const SampleTensors> some) {
    for (int64_t at = 0; at < std::ssize(some); ++at) {
      std::uint64_t hash = 0;
      std::size_t bytes = 0;
      for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
        const Tensor& tensor = some[at][i];
        if (!is_finite(tensor)) {
          throw Error(ErrorKind::bad_input,
                      fmt::format("sample {} of input '{}' holds NaN or Inf", first + at, rule.inputs[i].name),
                      "leave that sample out; if the file is raw binary, check that it has the input's type");
        }
        if (is_float(tensor.dtype())) extremes[rule.inputs[i].name].add(as_floats(tensor));
        hash = hash_of(tensor.bytes(), hash_of(std::as_bytes(std::span(tensor.shape())), hash));
        bytes += tensor.bytes().size();
        all_constant = all_constant && is_constant(tensor);
      }
      largest_sample = std::max(largest_sample, bytes);
      lowest_hashes.emplace(hash, std::pair(first + at, some[at]));
      const std::size_t room = std::clamp<std::size_t>(most_bytes_kept / largest_sample, 2, most_samples_kept);
      while (lowest_hashes.size() > room) lowest_hashes.erase(std::prev(lowest_hashes.end()));
    }
    listener.progress("reading samples", first + std::ssize(some), samples.size());
  });
  if (all_constant || (samples.size() > 1 && lowest_hashes.size() == 1)) {
    listener.warning(
        "the calib samples are constant, or all the same, so accuracy on real data may be poor; give "
        "samples like those that the engine will meet");
  } else if (samples.size() < too_few_samples) {
    listener.warning(fmt::format(
        "calib has only {} samples, too few to show the range of real data; give a few hundred", samples.size()));
  }
  Screening found;
  for (auto& [place, sample] : std::views::values(lowest_hashes)) {
    found.chosen.push_back(std::move(sample));
    found.places.push_back(place);
  }
  for (const auto& [name, seen] : extremes) found.magnitudes[name] = seen.magnitude;
  return found;
}

NamedValues Observer::watch(const Graph& graph) {
  // A node and a tensor may have the same name, so each value gets a unique label, which is its key in `subjects_`.
  NamedValues labelled;
  const ValueMap<Readers> balanced = values_to_balance(graph);
  const auto add = [&](Subject::Kind kind, const NamedValues& values) {
    for (const auto& [name, value] : values) {
      labelled.emplace_back(std::to_string(subjects_.size()), value);
      subjects_.emplace(
          labelled.back().first,
          Subject{kind, name, balanced.contains(value) ? std::optional(balanced.at(value)) : std::nullopt});
    }
  };
  add(Subject::Kind::tensor, values_to_range(graph));
  add(Subject::Kind::input_means, values_to_average(graph));
  return labelled;
}

Watcher Observer::watcher() {
  return [this](const std::string& label, const Tensor& values) {
    const auto& [kind, name, readers] = subjects_.at(label);
    if (kind == Subject::Kind::tensor) {
      if (!extremes_.contains(name)) running_order_.push_back(name);
      if (readers) balanced_[name] = std::max(balanced_[name], *readers);
      for (int64_t i = 0; i < values.shape().front(); ++i)
        channels_[name].add(row(values, i).values<float>(), values.shape().size() > 1 ? values.shape().back() : 1);
      return accumulate(extremes_[name], {}, values.values<float>());
    }
    for (int64_t i = 0; i < values.shape().front(); ++i) means_[name].add(row(values, i).values<float>());
  };
}

int64_t Observer::samples_at_once() const {
  // Each watched tensor is written out and read again, which is quickest while a run's are few enough to stay in cache.
  return batch_limit(trial_.rule, std::min<int64_t>(current_threads(), most_at_once));
}

void Observer::run(std::string_view task, const std::set<int64_t>& skipped, const Watcher& watcher) {
  if (std::ssize(skipped) == samples_.size()) return;
  samples_.for_each(samples_at_once(), [&](int64_t first, std::span<const SampleTensors> some) {
    std::vector<SampleTensors> rest;
    for (int64_t i = 0; i < std::ssize(some); ++i) {
      if (!skipped.contains(first + i)) rest.push_back(some[i]);
    }
    if (!rest.empty()) runner_.run(calls_of(trial_.rule, rest), trial_.quiet(), watcher);
    trial_.listener.progress(task, first + std::ssize(some), samples_.size());
  });
}

Observations Observer::extremes(const std::set<int64_t>& seen) {
  run("measuring ranges", seen, watcher());
  Observations found{.running_order = running_order_};
  for (const auto& [node, sums] : means_) found.input_means[node] = sums.means();
  for (const auto& [name, extremes] : extremes_) found.histograms.emplace(name, extremes);
  for (const auto& [name, channels] : channels_) found.smoothness[name] = channels.smoothness();
  for (const auto& [name, readers] : balanced_) {
    std::vector<float> own =
        channels_.at(name).shares(readers == Readers::depthwise ? quant::equalising : quant::smoothing);
    if (!own.empty()) found.shares[name] = std::move(own);
  }
  return found;
}

void Observer::fill_histograms(Observations& observations) {
  const ChannelShares& shares = observations.shares;
  run("filling histograms", {}, [&](const std::string& label, const Tensor& values) {
    const auto& [kind, name, readers] = subjects_.at(label);
    if (kind != Subject::Kind::tensor || !extremes_.contains(name)) return;
    const Tensor even = readers && shares.contains(name) ? over_shares(values, shares.at(name)) : values;
    accumulate(observations.histograms.at(name), quant::Histogram(extremes_.at(name)), even.values<float>());
  });
}

Observations observe(const TrialSetup& trial, const SampleStore& samples, const ChannelShares& shares) {
  Observer observer(trial, samples);
  Observations seen = observer.extremes();
  seen.shares = shares;
  observer.fill_histograms(seen);
  return seen;
}

Calibration Observations::calibration(CalibMethod method) const {
  Calibration chosen{.input_means = input_means, .shares = shares};
  std::vector<std::pair<const quant::Histogram*, Range*>> work;
  work.reserve(histograms.size());
  for (const auto& [name, histogram] : histograms) work.emplace_back(&histogram, &chosen.ranges[name]);
  parallel_for(std::ssize(work), [&](int64_t i) {
    const auto [histogram, range] = work[i];
    const float limit = quant::choose_limit(*histogram, method);
    const float depth = histogram->depth();
    *range = {limit / 127, histogram->extremes().depth > 0, depth > 0 && depth < limit ? depth / limit : 1};
  });
  for (auto& [name, range] : chosen.ranges) range.smoothness = smoothness.at(name);
  return chosen;
}

}  // namespace anybatch::engine
