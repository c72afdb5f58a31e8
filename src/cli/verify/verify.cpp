#include "diagnostics/verify.hpp"

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/json.hpp"
#include "cli/verify/page.hpp"

namespace anybatch::cli {
namespace {

using engine::Comparison;
using engine::Verification;

Json json_of(const std::vector<Comparison>& comparisons, bool with_errors) {
  Json list = Json::array();
  for (const auto& [tensor, agreement, fidelity] : comparisons) {
    Json entry = {{"tensor", tensor}, {"mean", agreement.mean_cosine()}, {"lowest", agreement.lowest_cosine()}};
    if (with_errors) {
      entry["relative_error"] = agreement.relative_error();
      entry["largest_error"] = agreement.largest_error();
    }
    if (fidelity) {
      entry["measure"] = fidelity->measure();
      entry["value"] = fidelity->value();
    }
    list.push_back(entry);
  }
  return list;
}

void print_json(const Verification& found) {
  const Json json = {{"passed", found.failures.empty()},
                     {"samples", found.samples},
                     {"batch_rule", found.batch_rule_holds},
                     {"first_non_finite", found.first_non_finite.empty() ? Json() : Json(found.first_non_finite)},
                     {"outputs", json_of(found.outputs, true)},
                     {"expected", json_of(found.expected, true)},
                     {"layers", json_of(found.layers, false)}};
  print(json_text(json) + '\n');
}

void print_comparisons(const std::string& title, const std::vector<Comparison>& comparisons, bool with_errors) {
  if (comparisons.empty()) return;
  print_table(comparison_rows(title, comparisons, with_errors));
  print("\n");
}

void print_text(const Verification& found) {
  print_comparisons("layer, against FP32", found.layers, false);
  print_comparisons("output, against FP32", found.outputs, true);
  print_comparisons("output, against the expected", found.expected, true);
  print(fmt::format("batch rule: {} on {} samples\n", found.batch_rule_holds ? "holds" : "BROKEN", found.samples));
  if (!found.first_non_finite.empty()) print(fmt::format("first NaN or Inf: {}\n", printable(found.first_non_finite)));
}

void write_page(const std::filesystem::path& file, const Job& job, const Engine& engine, const Verification& found) {
  Findings findings{job.model.filename(), engine.report(), found, job.data.empty(), engine::timing_batch(engine)};
  if (findings.timed_batch > 0) {
    const std::map<std::string, Tensor> tensors = engine::example_inputs(engine, findings.timed_batch);
    const Inputs inputs(tensors.begin(), tensors.end());
    engine::time_runs(engine, inputs, 1);  // The first run allocates and wakes the device.
    findings.times = engine::time_layers(engine, inputs);
  }
  write_atomically(file, verify_page(findings));
  job.listener.note(fmt::format("wrote '{}'", file.string()));
}

}  // namespace

void verify(const Job& job, const VerifySettings& settings) {
  const bool with_page = !settings.html.empty();
  check_outputs(job, {{settings.html, engine::OutputKind::page}}, settings.expect);
  const Engine engine = Engine::load(job.model, job.options, job.listener);
  const Verification found =
      engine::verify(engine, job.data.empty() ? Samples() : job.data, {settings.expect, with_page}, job.listener);
  clear_progress();
  job.json ? print_json(found) : print_text(found);
  if (with_page) write_page(settings.html, job, engine, found);
  std::string failures;
  for (const std::string& failure : found.failures) failures += (failures.empty() ? "" : "; ") + failure;
  if (!failures.empty()) throw Error(ErrorKind::bad_model, failures);
}

}  // namespace anybatch::cli
