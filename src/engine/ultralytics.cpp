#include "engine/ultralytics.hpp"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/dtype.hpp"
#include "batching/feed.hpp"

namespace anybatch::engine {
namespace {

using Json = nlohmann::json;

/// Moves a Python string from the start of `text` to the end of `json`.
void translate_string(std::string_view& text, std::string& json) {
  const char quote = text.front();
  json += '"';
  std::size_t at = 1;
  for (; at < text.size() && text[at] != quote; ++at) {
    if (text[at] == '\\' && at + 1 < text.size()) {
      const char escaped = text[++at];
      json += escaped == '\'' ? "'" : escaped == 'x' ? "\\u00" : std::string{'\\', escaped};
    } else {
      json += text[at] == '"' ? "\\\"" : std::string(1, text[at]);
    }
  }
  json += '"';
  text.remove_prefix(std::min(at + 1, text.size()));
}

/// A value as Python prints it. Numbers and words such as True come as text, so that they can be keys too.
Json python_literal(std::string_view text) {
  constexpr std::string_view punctuation = "{}[](),: \n'\"";
  std::string json;
  while (!text.empty()) {
    const std::size_t word = std::min(text.find_first_of(punctuation), text.size());
    const char first = text.front();
    if (first == '\'' || first == '"') {
      translate_string(text, json);
      continue;
    }
    if (word > 0) {
      json += '"' + std::string(text.substr(0, word)) + '"';
    } else {
      json += first == '(' ? '[' : first == ')' ? ']' : first;
    }
    text.remove_prefix(std::max<std::size_t>(word, 1));
  }
  return Json::parse(json, nullptr, false);
}

std::vector<std::string> names_in(const Json& listed) {
  std::vector<std::string> names;
  for (std::size_t i = 0; listed.is_structured() && i < listed.size(); ++i) {
    const auto name = listed.is_array() ? listed.begin() + static_cast<int>(i) : listed.find(std::to_string(i));
    if (name == listed.end() || !name->is_string()) return {};
    names.push_back(*name);
  }
  return names;
}

std::optional<std::array<int, 2>> pair_in(const Json& listed) {
  constexpr int largest = 16384;
  const std::vector<std::string> words = names_in(listed);
  std::array<int, 2> pair{};
  if (words.size() != pair.size()) return std::nullopt;
  for (std::size_t i = 0; i < pair.size(); ++i) {
    std::from_chars(words[i].data(), words[i].data() + words[i].size(), pair[i]);
    if (pair[i] < 1 || pair[i] > largest) return std::nullopt;
  }
  return pair;
}

/// As the package's own predictors do it.
std::string usual_preprocess(const UltralyticsExport& exported) {
  if (exported.is_rtdetr) return "stretch linear scale=1/255";
  if (exported.task == "classify") return "crop bilinear scale=1/255";
  const std::array detectors = {"detect", "segment", "pose", "obb"};
  return std::ranges::count(detectors, exported.task) > 0 ? "yolo" : "";
}

}  // namespace

UltralyticsExport read_ultralytics(const onnx::Metadata& metadata) {
  const auto text = [&](const std::string& key) { return metadata.contains(key) ? metadata.at(key) : ""; };
  const auto mentions = [&](const std::string& key, std::string_view word) {
    return text(key).find(word) != std::string::npos;
  };
  UltralyticsExport exported{.names = names_in(python_literal(text("names")))};
  if (const auto size = pair_in(python_literal(text("imgsz")))) exported.size = {(*size)[0], (*size)[1]};
  // Anyone may call a key "task".
  if (exported.names.empty() && !exported.size && text("author") != "Ultralytics") return exported;
  exported.task = text("task");
  // Older releases do not name the head.
  exported.is_rtdetr =
      mentions("head", "RTDETR") ||
      (!metadata.contains("head") && (mentions("description", "rtdetr") || mentions("description", "rt-detr")));
  exported.is_end_to_end = text("end2end") == "True" || mentions("args", "'nms': True");
  if (const auto shape = pair_in(python_literal(text("kpt_shape"))); shape && ((*shape)[1] == 2 || (*shape)[1] == 3)) {
    exported.keypoints = (*shape)[0];
    exported.keypoint_fields = (*shape)[1];
  }
  return exported;
}

std::optional<Preprocess> preprocess_for(const onnx::Model& model, const std::string& given) {
  const onnx::Declaration* input = model.inputs().size() == 1 ? model.inputs().data() : nullptr;
  if (input == nullptr || !input->dims || input->dims->size() != 4) return preprocess_from(given);
  const UltralyticsExport exported = read_ultralytics(onnx::metadata_of(model));
  // Whoever edits a model to take bytes leaves its metadata as it was.
  std::optional<Preprocess> preprocess =
      preprocess_from(given.empty() && is_float(*input->dtype) ? usual_preprocess(exported) : given);
  const bool leaves_size_free = !(*input->dims)[2].size && !(*input->dims)[3].size;
  if (preprocess && !preprocess->size && !preprocess->resize && leaves_size_free) preprocess->size = exported.size;
  return preprocess;
}

}  // namespace anybatch::engine
