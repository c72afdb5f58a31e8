#include <fmt/format.h>

#include <map>

#include "anybatch/engine.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"

// `anybatch inspect`, and `anybatch build`, which ends by showing what it made.
namespace anybatch::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::string shape_text(const TensorInfo& tensor) {
  std::vector<std::string> sizes;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const bool named = axis < tensor.dim_names.size() && !tensor.dim_names[axis].empty();
    sizes.push_back(tensor.shape[axis] >= 0 ? std::to_string(tensor.shape[axis])
                    : named                 ? tensor.dim_names[axis]
                                            : "?");
  }
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

std::string reading_of(const TensorInfo& tensor) {
  const auto [kind, axis] = tensor.batch_axis;
  const std::string reading = kind == BatchAxis::Kind::declared  ? fmt::format("{}: any number of samples", axis)
                              : kind == BatchAxis::Kind::stacked ? "new: samples are stacked on a new axis 0"
                                                                 : "none: shared by all samples";
  return tensor.ragged ? fmt::format("{}; padded, see {}.shape", reading, tensor.name) : reading;
}

void print_tensors(const Report& report) {
  Rows rows = {{"tensor", "name", "type", "shape", "batch_axis"}};
  const auto add = [&](const char* role, const std::vector<TensorInfo>& tensors) {
    for (const TensorInfo& tensor : tensors) {
      rows.push_back({role, tensor.name, std::string(name_of(tensor.dtype)), shape_text(tensor), reading_of(tensor)});
    }
  };
  add("input", report.inputs);
  add("output", report.outputs);
  print_table(rows);
}

void print_layers(const Report& report) {
  Rows rows = {{"layer", "operation", "precision", "kernel", ">multiply-adds"}};
  for (const LayerInfo& layer : report.layers) {
    rows.push_back({title_of(layer), layer.operation, layer.precision, layer.kernel,
                    layer.multiply_adds > 0 ? std::to_string(layer.multiply_adds) : ""});
  }
  print_table(rows);
}

/// Such as "4.09 G a sample: 97.1% int8, 2.9% fp16".
std::string work_text(const std::vector<LayerInfo>& layers) {
  std::map<std::string, double> by_precision;
  double total = 0;
  for (const LayerInfo& layer : layers) {
    if (layer.multiply_adds > 0) by_precision[layer.precision] += static_cast<double>(layer.multiply_adds);
    total += static_cast<double>(layer.multiply_adds);
  }
  std::string text = fmt::format("{:.1f} million a sample", total / 1e6);
  for (const auto& [precision, work] : by_precision) text += fmt::format(", {:.1f}% {}", 100 * work / total, precision);
  return text;
}

void print_facts(const Report& report) {
  Rows rows = {{"device", report.device}, {"precision", to_string(report.precision)}, {"batching", report.batching}};
  if (!report.sizes.empty()) rows.push_back({"free sizes", report.sizes});
  if (!report.preprocess.empty()) rows.push_back({"preprocess", report.preprocess});
  if (report.layers.empty()) {
    rows.push_back({"layers", "none compiled yet; --shapes fixes the sizes that the model leaves free"});
  } else {
    rows.push_back({"layers", std::to_string(report.layers.size())});
    rows.push_back({"multiply-adds", work_text(report.layers)});
    rows.push_back({"memory", fmt::format("{} of weights, and {} per sample", byte_size(report.weight_bytes),
                                          byte_size(report.bytes_per_sample))});
  }
  if (const auto& calibration = report.calibration) {
    const std::string source = calibration->samples > 0 ? fmt::format("{} samples", calibration->samples) : "a cache";
    rows.push_back({"calibration", calibration->method.empty() ? source : source + ", method " + calibration->method});
    for (const Similarity& output : calibration->similarity) {
      rows.push_back(
          {"similarity",
           fmt::format("{}: {} {:.4f}, required {:.4f}; cosine with FP32 {:.5f}, lowest {:.5f}; min_similarity is {}",
                       output.tensor, output.measure, output.value, output.required, output.mean, output.lowest,
                       calibration->min_similarity)});
    }
    if (!calibration->raised_layers.empty()) {
      rows.push_back({"raised layers", fmt::format("{}", fmt::join(calibration->raised_layers, ", "))});
    }
  }
  print_table(rows);
}

void print_report(const Report& report, bool json, bool with_layers) {
  if (json) return print(to_json(report) + '\n');
  if (with_layers && !report.layers.empty()) {
    print_layers(report);
    print("\n");
  }
  print_tensors(report);
  print("\n");
  print_facts(report);
}

}  // namespace

std::string title_of(const LayerInfo& layer) {
  if (layer.nodes.empty()) return "-";
  return layer.nodes.size() == 1 ? layer.nodes[0] : fmt::format("{} +{}", layer.nodes[0], layer.nodes.size() - 1);
}

void inspect(const Job& job) {
  check_outputs(job);
  print_report(Engine::load(job.model, job.options, job.listener).report(), job.json, true);
}

void build(const Job& job) {
  namespace fs = std::filesystem;
  const fs::path output = job.output.empty() ? fs::path(job.model).replace_extension(".engine") : job.output;
  check_outputs(job, {{output, engine::OutputKind::engine}});
  const Stopwatch watch;
  const Engine engine = Engine::build(job.model, job.options, job.listener);
  engine.save(output);
  print_report(engine.report(), job.json, false);
  job.listener.note(fmt::format("wrote '{}' ({}) in {:.1f} s", output.string(),
                                byte_size(static_cast<std::int64_t>(fs::file_size(output))), watch.seconds()));
}

}  // namespace anybatch::cli
