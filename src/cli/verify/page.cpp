#include "cli/verify/page.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/shape.hpp"
#include "cli/commands.hpp"
#include "cli/verify/html.hpp"

namespace anybatch::cli {
namespace {

using html::Chart;
using html::element;
using Rows = std::vector<std::vector<std::string>>;

/// Shows the rows with the highest `rank`, and the whole table in a collapsed section.
template <class Item, class Rank, class ToRows>
std::string ranked_tables(std::string_view heading, std::vector<Item> items, const Rank& rank, const ToRows& rows_of) {
  constexpr std::size_t shown = 8;
  const std::string all =
      html::folded(fmt::format("All {} in running order", items.size()), html::table(rows_of(items)));
  const bool few = items.size() <= shown;
  std::ranges::sort(items, std::greater(), rank);
  items.resize(std::min(items.size(), shown));
  return element("h3", heading) + html::table(rows_of(items)) + (few ? "" : all);
}

std::string summary(const Findings& findings) {
  const Report& report = findings.report;
  const engine::Verification& found = findings.verification;
  std::string markup = element(
      "p", fmt::format("{} on {} {}samples. The batch rule {}; {}.", found.failures.empty() ? "Passed" : "Failed",
                       found.samples, findings.made_up_samples ? "made-up " : "",
                       found.batch_rule_holds ? "holds" : "is broken", report.batching));
  for (const std::string& failure : found.failures) markup += element("strong", failure);

  Rows facts = {{"anybatch", ANYBATCH_VERSION}, {"device", report.device}, {"precision", to_string(report.precision)}};
  if (!report.preprocess.empty()) facts.push_back({"preprocess", report.preprocess});
  if (const auto& calibration = report.calibration) {
    facts.push_back({"calibration", fmt::format("{} on {} samples; layers raised: {}", calibration->method,
                                                calibration->samples, calibration->raised_layers.size())});
  }
  for (const auto& [role, tensors] : {std::pair("input", &report.inputs), std::pair("output", &report.outputs)}) {
    for (const TensorInfo& tensor : *tensors) {
      facts.push_back({role, fmt::format("{}: {} {}, batch_axis {}", tensor.name, name_of(tensor.dtype),
                                         to_string(tensor.shape), to_string(tensor.batch_axis))});
    }
  }
  markup += html::table(facts) + html::table(comparison_rows("output, against FP32", found.outputs, true));
  if (!found.expected.empty()) {
    markup += html::table(comparison_rows("output, against the expected", found.expected, true));
  }
  return markup;
}

double error_of(const engine::Comparison& layer) { return 1 - layer.agreement.mean_cosine(); }

std::string errors_by_layer(const std::vector<engine::Comparison>& layers) {
  if (layers.empty()) return element("p", "No layer is computed in less than FP32, which is the reference.");
  constexpr int decades = 8;
  Chart chart{.x_ticks = {{0, layers.front().tensor}, {1, layers.back().tensor}}};
  for (int power = 0; power <= decades; power += 2) {
    chart.y_ticks.push_back({1 - 1.0 * power / decades, power == 0 ? "1" : fmt::format("1e-{}", power)});
  }
  for (const engine::Comparison& layer : layers) {
    const double error = error_of(layer);
    chart.columns.push_back({1 + std::log10(error) / decades, fmt::format("{}: {:.2e}", layer.tensor, error)});
  }
  return html::figure(chart, "1 − cosine with FP32", "in running order. Errors add up, so look for a step.") +
         ranked_tables("The largest errors", layers, error_of,
                       [](const auto& some) { return comparison_rows("tensor", some, false); });
}

std::string histogram(const engine::Distribution& tensor) {
  constexpr int columns = 64;
  const double largest = tensor.histogram.extremes().magnitude;
  const double extent = std::max<double>(largest, tensor.limit.value_or(0));
  std::vector<double> counts(columns);
  double clipped = 0;
  for (int bin = 0; largest > 0 && bin < quant::Histogram::bins; ++bin) {
    const double middle = (bin + 0.5) / quant::Histogram::bins * largest;
    const auto count = static_cast<double>(tensor.histogram.counts()[bin]);
    counts.at(static_cast<int>(middle / extent * columns)) += count;
    if (middle > tensor.limit.value_or(extent)) clipped += count;
  }
  const double most = std::max(std::ranges::max(counts), 1.0);
  Chart chart{.width = 300,
              .height = 110,
              .x_ticks = {{0, "0"}, {1, fmt::format("{:.3g}", extent)}},
              .y_ticks = {{1, fmt::format("{:.2g}", most)}}};
  for (const double count : counts) chart.columns.push_back({std::log1p(count) / std::log1p(most)});
  if (!tensor.limit || largest == 0) return html::figure(chart, tensor.tensor, largest == 0 ? "always 0" : "");
  chart.cut = *tensor.limit / extent;
  const double share = 100 * clipped / std::max(std::reduce(counts.begin(), counts.end()), 1.0);
  return html::figure(chart, tensor.tensor, fmt::format("range {:.3g}, {:.3g}% beyond", *tensor.limit, share));
}

std::string histograms(const std::vector<engine::Distribution>& tensors) {
  if (tensors.empty()) return element("p", "The model has no float layer that INT8 would round.");
  std::string figures;
  for (const engine::Distribution& tensor : tensors) figures += histogram(tensor);
  return element("p",
                 "The magnitudes, other than 0, that convolutions and products read in FP32 on these samples, counted "
                 "on a logarithmic scale. A red line is the range chosen for INT8, which clips what lies beyond it.") +
         html::grid(figures);
}

std::string times_by_layer(const std::vector<engine::LayerTime>& times, std::int64_t batch) {
  double total = 0;
  double longest = 0;
  for (const engine::LayerTime& time : times) {
    total += 1e3 * time.seconds;
    longest = std::max(longest, 1e3 * time.seconds);
  }
  if (total == 0) return element("p", "No layer was timed. A model with free sizes may need the option shapes.");
  Chart chart{.x_ticks = {{0, title_of(times.front().layer)}, {1, title_of(times.back().layer)}}};
  for (const double place : {0.0, 0.5, 1.0}) chart.y_ticks.push_back({place, fmt::format("{:.3g}", place * longest)});
  for (const auto& [layer, seconds] : times) {
    const std::string kind = layer.precision.empty() ? layer.kernel : layer.precision;
    const auto colour = static_cast<int>(std::ranges::find(chart.legend, kind) - chart.legend.begin());
    if (colour == std::ssize(chart.legend)) chart.legend.push_back(kind);
    chart.columns.push_back({1e3 * seconds / longest,
                             fmt::format("{}, {}: {:.3f} ms", title_of(layer), layer.operation, 1e3 * seconds),
                             colour});
  }
  const auto rows_of = [&](const std::vector<engine::LayerTime>& some) {
    Rows rows = {{"layer", "operation", "precision", "kernel", ">ms", ">share"}};
    for (const auto& [layer, seconds] : some) {
      rows.push_back({title_of(layer), layer.operation, layer.precision, layer.kernel,
                      fmt::format("{:.3f}", 1e3 * seconds), fmt::format("{:.1f}%", 1e5 * seconds / total)});
    }
    return rows;
  };
  return html::figure(chart, "Milliseconds",
                      fmt::format("at batch {}, in running order; {:.3f} in all.", batch, total)) +
         ranked_tables("The slowest layers", times, &engine::LayerTime::seconds, rows_of);
}

}  // namespace

Rows comparison_rows(const std::string& title, const std::vector<engine::Comparison>& comparisons, bool with_errors) {
  Rows rows = {{title, ">mean cosine", ">lowest cosine"}};
  if (with_errors) rows.back().insert(rows.back().end(), {">relative error", ">largest error"});
  const bool measured = std::ranges::any_of(comparisons, [](const auto& each) { return each.fidelity.has_value(); });
  if (measured) rows.back().insert(rows.back().end(), {"measure", ">value"});
  for (const auto& [tensor, agreement, fidelity] : comparisons) {
    rows.push_back(
        {tensor, fmt::format("{:.6f}", agreement.mean_cosine()), fmt::format("{:.6f}", agreement.lowest_cosine())});
    if (!with_errors) continue;
    rows.back().push_back(fmt::format("{:.2e}", agreement.relative_error()));
    rows.back().push_back(fmt::format("{:.2e}", agreement.largest_error()));
    if (!measured) continue;
    rows.back().push_back(fidelity ? fidelity->measure() : "");
    rows.back().push_back(fidelity ? fmt::format("{:.4f}", fidelity->value()) : "");
  }
  return rows;
}

std::string verify_page(const Findings& findings) {
  const engine::Verification& found = findings.verification;
  return html::page("anybatch verify: " + findings.model,
                    summary(findings) +  //
                        element("h2", "Error by layer") + errors_by_layer(found.layers) +
                        element("h2", "Time by layer") + times_by_layer(findings.times, findings.timed_batch) +
                        element("h2", "Ranges") + histograms(found.distributions) +
                        element("p", "This page holds names, shapes and statistics. It holds no weights or samples."));
}

}  // namespace anybatch::cli
