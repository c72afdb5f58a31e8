#include "cli/results.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "base/error.hpp"
#include "batching/feed.hpp"
#include "cli/console.hpp"
#include "data/arrays/array_writer.hpp"
#include "data/convert.hpp"
#include "data/table.hpp"
#include "engine/ultralytics.hpp"

namespace anybatch::cli {
namespace {

class ArraySink final : public Sink {
 public:
  ArraySink(const Job& job, const Engine& engine, bool with_files) : writer_(job.output), with_files_(with_files) {
    const std::vector<TensorInfo>& outputs = engine.outputs();
    while (std::ranges::count(outputs, files_name_, &TensorInfo::name) > 0) files_name_ += '_';
  }

  void add(const Results& results) override {
    for (const auto& [name, tensor] : results.outputs)
      writer_.append(name, tensor, results.bare ? 0 : engine::batch_axis_of(results.engine, name));
    if (!with_files_) return;
    for (const Sample& sample : results.samples) files_.push_back(sample.origin);
  }

  void finish() override {
    if (with_files_) writer_.add_text(files_name_, std::move(files_));
    writer_.finish();
  }

 private:
  ArrayWriter writer_;
  bool with_files_;
  std::string files_name_ = "files";
  std::vector<std::string> files_;
};

Json values_json(const std::vector<Outputs::Entry>& row) {
  Json outputs = Json::object();
  for (const auto& [name, tensor] : row) outputs[name] = json_values(tensor);
  return outputs;
}

std::string values_text(const std::vector<Outputs::Entry>& row) {
  constexpr int64_t most_shown = 10;
  std::string text;
  for (const auto& [name, tensor] : row) {
    text += fmt::format("  {} {}:", name, to_string(tensor.shape()));
    for (int64_t i = 0; i < std::min(tensor.size(), most_shown); ++i) text += ' ' + element_text(tensor, i, false);
    text += tensor.size() > most_shown ? " ...\n" : "\n";
  }
  return text;
}

class PrintingSink final : public Sink {
 public:
  PrintingSink(const Job& job, const RunSettings& settings, const Engine& engine)
      : settings_(settings), json_(job.json), labels_(settings.labels, engine), printer_(job.json) {}

  void add(const Results& results) override {
    for (int64_t i = 0; i < std::ssize(results.samples); ++i) {
      const std::vector<Outputs::Entry> row = results.row(i);
      const std::string& origin = results.samples[i].origin;
      if (!json_) {
        printer_.add(origin, settings_.top > 0 ? top_text(row) : values_text(row));
      } else if (settings_.top > 0) {
        printer_.add(origin, "top", top_json(row));
      } else {
        printer_.add(origin, "outputs", values_json(row));
      }
    }
    printer_.flush();
  }

  void finish() override { printer_.finish(); }

 private:
  struct Ranked {
    std::size_t class_index;
    float score;
    std::string label;
  };

  /// The best classes.
  std::vector<Ranked> top_of(const std::vector<Outputs::Entry>& row) const {
    const Tensor* found = class_scores_in(row);
    if (found == nullptr) {
      throw Error(ErrorKind::bad_option,
                  fmt::format("--top needs one score for each class, but output '{}' gives {} for a sample",
                              row.at(0).first, to_string(row.at(0).second.shape())),
                  "leave it out to see the values, or write them with -o");
    }
    const std::span labels = labels_.of(found->size());
    std::vector<double> scores = to_doubles(*found);
    if (settings_.softmax) apply_softmax(scores);
    std::vector<std::size_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    const auto end = order.begin() + std::min<int64_t>(settings_.top, std::ssize(order));
    // A NaN comes first, where it will be seen.
    std::ranges::partial_sort(
        order, end, {}, [&](std::size_t i) { return std::pair(std::isnan(scores[i]) ? -HUGE_VAL : -scores[i], i); });
    std::vector<Ranked> top;
    for (const std::size_t i : std::span(order.begin(), end))
      top.push_back({i, static_cast<float>(scores[i]), labels.empty() ? "" : labels[i]});
    return top;
  }

  std::string top_text(const std::vector<Outputs::Entry>& row) const {
    std::string text;
    for (const auto& [i, score, label] : top_of(row)) {
      text += fmt::format("  {:9.4f}  {:>4}{}\n", score, i, label.empty() ? "" : "  " + label);
    }
    return text;
  }

  Json top_json(const std::vector<Outputs::Entry>& row) const {
    Json entries = Json::array();
    for (const auto& [i, score, label] : top_of(row)) {
      entries.push_back({{"class", i}, {"score", json_number(score)}});
      if (!label.empty()) entries.back()["label"] = label;
    }
    return entries;
  }

  RunSettings settings_;
  bool json_;
  Labels labels_;
  RowPrinter printer_;
};

}  // namespace

std::vector<Outputs::Entry> Results::row(int64_t i) const {
  return bare ? std::vector(outputs.begin(), outputs.end()) : engine::row_of(engine, outputs, i);
}

void RowPrinter::add(const std::string& origin, const std::string& lines) { text_ += printable(origin + '\n' + lines); }

void RowPrinter::add(const std::string& origin, const std::string& key, Json value) {
  Json object = {{"file", origin}};
  object[key] = std::move(value);
  text_ += (std::exchange(started_, true) ? ",\n" : "[\n") + json_text(object);
}

void RowPrinter::flush() { print(std::exchange(text_, {})); }

void RowPrinter::finish() const {
  if (json_) print(started_ ? "\n]\n" : "[]\n");
}

std::unique_ptr<Sink> array_sink(const Job& job, const Engine& engine, bool with_files) {
  return std::make_unique<ArraySink>(job, engine, with_files);
}

std::unique_ptr<Sink> printing_sink(const Job& job, const RunSettings& settings, const Engine& engine) {
  return std::make_unique<PrintingSink>(job, settings, engine);
}

const Tensor* class_scores_in(const std::vector<Outputs::Entry>& row) {
  const auto found = std::ranges::find_if(row, [](const Outputs::Entry& output) {
    return output.second.size() > 1 && std::ranges::max(output.second.shape()) == output.second.size();
  });
  return found == row.end() ? nullptr : &found->second;
}

void apply_softmax(std::vector<double>& scores) {
  const double highest = std::ranges::max(scores);
  double sum = 0;
  for (double& score : scores) sum += score = std::exp(score - highest);
  for (double& score : scores) score /= sum;
}

Labels::Labels(std::filesystem::path file, const Engine& engine) : file_(std::move(file)) {
  if (file_.empty()) {
    names_ = engine::read_ultralytics(engine.metadata()).names;
    return;
  }
  std::istringstream lines(read_text(file_));
  for (std::string line; std::getline(lines >> std::ws, line);) {
    names_.push_back(line.substr(0, line.find_last_not_of(" \t") + 1));
  }
}

std::span<const std::string> Labels::of(int64_t classes) const {
  if (classes == 0 || std::ssize(names_) == classes) return names_;
  if (file_.empty()) return {};
  throw Error(ErrorKind::bad_option,
              fmt::format("'{}' has {} labels, but the model has {} classes", file_.string(), names_.size(), classes),
              "give one line for each class and no header; some models count a background class first");
}

}  // namespace anybatch::cli
