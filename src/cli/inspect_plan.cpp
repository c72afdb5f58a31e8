// `anybatch inspect --plan`.
#include <fmt/format.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/json.hpp"
#include "diagnostics/explain.hpp"

namespace anybatch::cli {
namespace {

using engine::Explanation;

void print_as_json(const Explanation& explained) {
  Json json = {{"passes", Json::array()},
               {"plan", explained.plan},
               {"variants", Json::array()},
               {"declined", Json::array()},
               {"has_later_stages", explained.has_later_stages}};
  for (const auto& [name, text] : explained.passes) json["passes"].push_back({{"name", name}, {"text", text}});
  for (const auto& [first, kernels, name, estimate, source] : explained.variants) {
    json["variants"].push_back(
        {{"first", first}, {"kernels", kernels}, {"name", name}, {"estimate", estimate}, {"source", source}});
  }
  for (const auto& [kernel, layer, path, reason] : explained.declined)
    json["declined"].push_back({{"kernel", kernel}, {"layer", layer}, {"path", path}, {"reason", reason}});
  print(json_text(json, 1) + '\n');
}

/// A model's names may hold control characters, and a terminal must not act on them.
void print_section(const std::string& title, std::string_view text) {
  print(fmt::format("== {}\n{}\n", title, printable(text)));
}

/// Lists the variants of the same kernels, and prints the source of the one with the least estimate.
void print_variants(std::span<const Explanation::Variant> variants) {
  const auto& best = *std::ranges::min_element(variants, {}, &Explanation::Variant::estimate);
  std::string text;
  for (const Explanation::Variant& each : variants)
    text += fmt::format("// {} {}, estimate {:.0f}\n", &each == &best ? '*' : ' ', each.name, each.estimate);
  const std::string also = best.kernels > 1 ? fmt::format(" to {} in one launch", best.first + best.kernels - 1) : "";
  print_section(fmt::format("source of kernel {}{}", best.first, also), text + best.source);
}

}  // namespace

void inspect_plan(const Job& job, std::optional<int> architecture) {
  check_outputs(job);
  Options options = job.options;
  if (architecture && options.device == "auto") options.device = "cpu";  // Nothing is run, so nothing need be tuned.
  const Explanation explained = engine::explain(Engine::load(job.model, options, job.listener), architecture);
  if (explained.has_later_stages) job.listener.note("this is the first stage; the others depend on the data");
  if (job.json) return print_as_json(explained);
  for (const auto& [name, text] : explained.passes) print_section("after " + name, text);
  print_section("plan", explained.plan);
  std::string declined;
  for (const auto& [kernel, layer, path, reason] : explained.declined)
    declined += fmt::format("kernel {}, of {}: not {}, since {}\n", kernel, layer, path, reason);
  if (!declined.empty()) print_section("fast paths that were declined", declined);
  for (auto first = explained.variants.begin(); first != explained.variants.end();) {
    const auto end = std::find_if(first, explained.variants.end(), [&](const Explanation::Variant& each) {
      return each.first != first->first || each.kernels != first->kernels;
    });
    print_variants({std::exchange(first, end), end});
  }
}

}  // namespace anybatch::cli
