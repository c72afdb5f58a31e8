#include <fmt/format.h>

#include <algorithm>

#include "anybatch/engine.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/timing.hpp"
#include "diagnostics/measure.hpp"

namespace anybatch::cli {
namespace {

constexpr int fewest_runs = 3;

struct Result {
  std::int64_t batch = 0;
  Times on_device;
  Times with_transfers;
  std::vector<engine::LayerTime> layers;

  double rate(const Times& times) const { return static_cast<double>(batch) / times.percentile(50); }
};

Result measure_batch(const Engine& engine, std::int64_t batch, const BenchSettings& settings, bool has_transfers) {
  const std::map<std::string, Tensor> tensors = engine::example_inputs(engine, batch);
  const Inputs inputs(tensors.begin(), tensors.end());
  const Timer whole = timer_of([&] { engine.run(inputs); });
  measure(whole, settings.seconds / 10, 1);  // The first runs compile, allocate and wake the device.
  Result result{.batch = batch, .with_transfers = measure(whole, settings.seconds, fewest_runs)};
  const Timer resident = [&](int count) { return engine::time_runs(engine, inputs, count); };
  result.on_device = has_transfers ? measure(resident, settings.seconds, fewest_runs) : result.with_transfers;
  if (settings.profile) result.layers = engine::time_layers(engine, inputs);
  return result;
}

std::string milliseconds(double seconds) { return fmt::format("{:.3f}", seconds * 1e3); }

void print_profile(const Result& result) {
  double total = 0;
  for (const engine::LayerTime& time : result.layers) total += time.seconds;
  std::vector<std::vector<std::string>> rows = {
      {fmt::format("layer at batch {}", result.batch), "operation", "precision", "kernel", ">ms", ">share", ">GMAC/s"}};
  for (const auto& [layer, seconds] : result.layers) {
    const auto work = static_cast<double>(layer.multiply_adds * result.batch);
    rows.push_back({title_of(layer), layer.operation, layer.precision, layer.kernel, milliseconds(seconds),
                    fmt::format("{:.1f}%", 100 * seconds / total),
                    work > 0 ? fmt::format("{:.1f}", work / seconds / 1e9) : ""});
  }
  print_table(rows);
  print("\n");
}

void print_results(const std::vector<Result>& results, const Report& report) {
  std::vector<std::vector<std::string>> rows = {
      {">batch", ">runs", ">median ms", ">p90 ms", ">p99 ms", ">samples/s", ">with transfers"}};
  for (const Result& result : results) {
    if (!result.layers.empty()) print_profile(result);
    const Times& times = result.on_device;
    rows.push_back({std::to_string(result.batch), std::to_string(times.seconds.size()),
                    milliseconds(times.percentile(50)), milliseconds(times.percentile(90)),
                    milliseconds(times.percentile(99)), fmt::format("{:.1f}", result.rate(times)),
                    fmt::format("{:.1f}", result.rate(result.with_transfers))});
  }
  print(fmt::format("{}, {}\n", report.device, to_string(report.precision)));
  print_table(rows);
}

std::string to_json(const Result& result, const Times& times) {
  return fmt::format(
      R"({{"runs": {}, "min_ms": {}, "median_ms": {}, "p90_ms": {}, "p99_ms": {}, "samples_per_second": {}}})",
      times.seconds.size(), 1e3 * times.percentile(0), 1e3 * times.percentile(50), 1e3 * times.percentile(90),
      1e3 * times.percentile(99), result.rate(times));
}

std::string to_json(const Result& result) {
  std::vector<std::string> layers;
  layers.reserve(result.layers.size());
  for (const auto& [layer, seconds] : result.layers) {
    layers.push_back(fmt::format(R"({{"name": {}, "operation": {}, "precision": {}, "kernel": {}, "ms": {}}})",
                                 json_string(title_of(layer)), json_string(layer.operation),
                                 json_string(layer.precision), json_string(layer.kernel), 1e3 * seconds));
  }
  return fmt::format(R"({{"batch": {}, "on_device": {}, "with_transfers": {}, "layers": [{}]}})", result.batch,
                     to_json(result, result.on_device), to_json(result, result.with_transfers),
                     fmt::join(layers, ", "));
}

}  // namespace

void bench(const Job& job, const BenchSettings& settings) {
  check_outputs(job);
  const Engine engine = Engine::load(job.model, job.options, job.listener);
  const Report report = engine.report();
  std::vector<Result> results;
  for (const std::int64_t batch : settings.batches) {
    job.listener.progress("timing", std::ssize(results), std::ssize(settings.batches));
    results.push_back(measure_batch(engine, batch, settings, report.device.starts_with("cuda")));
  }
  if (!job.json) return print_results(results, report);
  std::vector<std::string> batches(results.size());
  std::ranges::transform(results, batches.begin(), [](const Result& result) { return to_json(result); });
  print(fmt::format("{{\"device\": {}, \"precision\": \"{}\", \"batches\": [\n{}\n]}}\n", json_string(report.device),
                    to_string(report.precision), fmt::join(batches, ",\n")));
}

}  // namespace anybatch::cli
