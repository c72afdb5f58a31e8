#include <fmt/format.h>

#include <algorithm>

#include "anybatch/engine.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/json.hpp"
#include "cli/timing.hpp"
#include "diagnostics/measure.hpp"
#include "engine/access.hpp"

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

Result measure_batch(const Engine& engine, std::int64_t batch, const BenchSettings& settings) {
  const std::map<std::string, Tensor> tensors = engine::example_inputs(engine, batch);
  const Inputs inputs(tensors.begin(), tensors.end());
  const Timer whole = timer_of([&] { engine.run(inputs); });
  measure(whole, settings.seconds / 10, 1);  // The first runs compile, allocate and wake the device.
  Result result{.batch = batch, .with_transfers = measure(whole, settings.seconds, fewest_runs)};
  const Timer resident = [&](int count) { return engine::time_runs(engine, inputs, count); };
  const bool has_transfers = engine::gpu_memory_of(engine) != nullptr;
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

Json json_of(const Result& result, const Times& times) {
  return {{"runs", times.seconds.size()},
          {"min_ms", 1e3 * times.percentile(0)},
          {"median_ms", 1e3 * times.percentile(50)},
          {"p90_ms", 1e3 * times.percentile(90)},
          {"p99_ms", 1e3 * times.percentile(99)},
          {"samples_per_second", result.rate(times)}};
}

Json json_of(const Result& result) {
  Json layers = Json::array();
  for (const auto& [layer, seconds] : result.layers) {
    layers.push_back({{"name", title_of(layer)},
                      {"operation", layer.operation},
                      {"precision", layer.precision},
                      {"kernel", layer.kernel},
                      {"ms", 1e3 * seconds}});
  }
  return {{"batch", result.batch},
          {"on_device", json_of(result, result.on_device)},
          {"with_transfers", json_of(result, result.with_transfers)},
          {"layers", layers}};
}

}  // namespace

void bench(const Job& job, const BenchSettings& settings) {
  check_outputs(job);
  const Engine engine = Engine::load(job.model, job.options, job.listener);
  const Report report = engine.report();
  std::vector<Result> results;
  for (const std::int64_t batch : settings.batches) {
    job.listener.progress("timing", std::ssize(results), std::ssize(settings.batches));
    results.push_back(measure_batch(engine, batch, settings));
  }
  if (!job.json) return print_results(results, report);
  Json json = {{"device", report.device}, {"precision", to_string(report.precision)}, {"batches", Json::array()}};
  for (const Result& result : results) json["batches"].push_back(json_of(result));
  print(json_text(json, 1) + '\n');
}

}  // namespace anybatch::cli
