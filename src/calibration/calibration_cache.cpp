#include "calibration/calibration_cache.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>
#include <set>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "base/text.hpp"
#include "calibration/cache_file.hpp"
#include "onnx/linked_model.hpp"
#include "passes/pipeline.hpp"

namespace anybatch::engine {
namespace {

/// The format holds only scales, so the rest is stored under names that no tensor has: "~anybatch/KIND/SUBJECT". They
/// sort last.
constexpr std::string_view own_mark = "~anybatch/";

std::string own_name(std::string_view kind, std::string_view subject) {
  return fmt::format("{}{}/{}", own_mark, kind, subject);
}

Error damaged(std::string_view entry) {
  return {ErrorKind::bad_file, fmt::format("the calibration cache is damaged at '{}'", entry),
          "save it again, or give calib the samples themselves"};
}

using ByChannel = std::map<std::string, std::map<std::size_t, float>>;

/// The number that ends the kind of the entry `name`, after five letters.
std::size_t channel_of(std::string_view kind, std::string_view name) {
  std::size_t channel = 0;
  if (std::from_chars(kind.data() + 5, kind.data() + kind.size(), channel).ec != std::errc()) throw damaged(name);
  return channel;
}

std::map<std::string, std::vector<float>> as_lists(const ByChannel& entries, std::string_view kind) {
  std::map<std::string, std::vector<float>> lists;
  for (const auto& [subject, channels] : entries) {
    if (channels.rbegin()->first + 1 != channels.size()) throw damaged(own_name(kind, subject));
    for (const float value : std::views::values(channels)) lists[subject].push_back(value);
  }
  return lists;
}

/// Reads the entries that `write_cache` adds into a precision plan that has its ranges.
void read_own_entries(const quant::Scales& entries, PrecisionPlan& precisions) {
  Calibration& calibration = precisions.calibration;
  ByChannel means;
  ByChannel shares;
  for (const auto& [name, value] : entries) {
    const std::size_t slash = name.find('/', own_mark.size());
    if (slash == std::string::npos) throw damaged(name);
    const std::string kind = name.substr(own_mark.size(), slash - own_mark.size());
    const std::string subject = name.substr(slash + 1);
    if (kind == "unsigned") {
      if (calibration.ranges.contains(subject)) calibration.ranges.at(subject).negative = false;
    } else if (kind == "depth" || kind == "smooth") {
      if (value > 1) throw damaged(name);
      const auto range = calibration.ranges.find(subject);
      if (range != calibration.ranges.end()) (kind == "depth" ? range->second.depth : range->second.smoothness) = value;
    } else if (kind == "limit") {
      calibration.input_limits[subject] = {-value, value};
    } else if (kind == "preprocess") {
      calibration.preprocess = subject;
    } else if (kind.starts_with("mean+") || kind.starts_with("mean-")) {
      means[subject][channel_of(kind, name)] = kind[4] == '-' ? -value : value;
    } else if (kind.starts_with("share")) {
      shares[subject][channel_of(kind, name)] = value;
    }
    for (const Precision precision :
         {Precision::fp32, Precision::tf32, Precision::fp16, Precision::bf16, Precision::int8, Precision::fp8}) {
      if (kind == to_string(precision)) precisions.layers[subject] = precision;
    }
  }
  calibration.input_means = as_lists(means, "mean");
  calibration.shares = as_lists(shares, "share");
  check_shares(calibration.shares);
}

/// The names that quantizing the first stage asks for, as far as the model's sizes are known.
std::set<std::string> names_needed(const onnx::Model& model, const BatchRule& rule) {
  std::set<std::string> names;
  if (!rule.example) return names;
  const Graph graph = simplify(onnx::lower(model, rule.signature(*rule.example)).graph);
  for (const auto& [name, value] : values_to_range(graph)) names.insert(name);
  return names;
}

void check_names(const quant::Scales& scales, const std::filesystem::path& path, const onnx::Model& model,
                 const BatchRule& rule, const Listener& listener) {
  const std::set<std::string> needed = names_needed(model, rule);
  std::set<std::string> missing = needed;
  std::erase_if(missing, [&](const std::string& name) { return scales.contains(name); });
  // Unrelated models often share the names of their inputs and outputs, so a few matches prove nothing.
  std::set<std::string> tensors = needed;
  for (const onnx::SlotInfo& slot : model.linked()->slots) tensors.insert(slot.name);  // Of loops' bodies too.
  std::vector<std::string> strangers;
  std::size_t known = 0;
  for (const std::string& name : std::views::keys(scales)) {
    if (tensors.contains(name)) {
      ++known;
    } else if (!name.starts_with("(Unnamed Layer") && !name.ends_with("/inner")) {
      strangers.push_back(name);
    }
  }
  const bool gives_nothing = known == 0 || (!needed.empty() && missing.size() == needed.size());
  if (gives_nothing || (strangers.size() > known && 2 * missing.size() >= needed.size())) {
    throw Error(ErrorKind::bad_input,
                fmt::format("the names in the calibration cache '{}' do not match the model: it has {}, where the "
                            "model needs {}",
                            path.string(), scales.empty() ? "none" : quoted_list(std::views::keys(scales)),
                            quoted_list(needed)),
                "use the cache that was made for this model, or give calib the samples themselves");
  }
  if (!missing.empty()) {
    listener.warning(fmt::format(
        "the calibration cache has no scale for {}, so INT8 layers that read them stay in FP16", quoted_list(missing)));
  }
}

}  // namespace

PrecisionPlan read_cache(const std::filesystem::path& path, const onnx::Model& model, const BatchRule& rule,
                         const Listener& listener) {
  quant::Scales scales;
  quant::Scales own_entries;
  for (const auto& entry : quant::parse_cache(read_file(path))) {
    (entry.first.starts_with(own_mark) ? own_entries : scales).insert(entry);
  }
  check_names(scales, path, model, rule, listener);
  PrecisionPlan precisions{Precision::int8};
  for (const auto& [name, scale] : scales) precisions.calibration.ranges[name] = {scale};
  read_own_entries(own_entries, precisions);
  return precisions;
}

void write_cache(const std::filesystem::path& path, const PrecisionPlan& precisions, CalibMethod method) {
  const Calibration& calibration = precisions.calibration;
  quant::Scales entries;
  for (const auto& [name, range] : calibration.ranges) {
    entries[name] = range.scale;
    if (!range.negative) entries[own_name("unsigned", name)] = 1;
    if (range.depth < 1) entries[own_name("depth", name)] = range.depth;
    if (range.smoothness > 0) entries[own_name("smooth", name)] = range.smoothness;
  }
  for (const auto& [node, means] : calibration.input_means) {
    // A scale is never negative, so the sign goes into the name.
    for (std::size_t i = 0; i < means.size(); ++i) {
      entries[own_name(fmt::format("mean{}{}", std::signbit(means[i]) ? '-' : '+', i), node)] = std::abs(means[i]);
    }
  }
  for (const auto& [name, shares] : calibration.shares) {
    for (std::size_t i = 0; i < shares.size(); ++i) entries[own_name(fmt::format("share{}", i), name)] = shares[i];
  }
  for (const auto& [node, precision] : precisions.layers) entries[own_name(to_string(precision), node)] = 1;
  for (const auto& [name, limits] : calibration.input_limits) entries[own_name("limit", name)] = limits.highest;
  std::string preprocess = calibration.preprocess;
  std::ranges::replace(preprocess, ' ', ',');
  if (!preprocess.empty()) entries[own_name("preprocess", preprocess)] = 1;
  write_atomically(path, quant::print_cache(entries, method));
}

}  // namespace anybatch::engine
