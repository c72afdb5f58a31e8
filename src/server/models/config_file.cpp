#include "server/models/config_file.hpp"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "base/system/files.hpp"
#include "base/text.hpp"
#include "messages.pb.h"
#include "server/log.hpp"

namespace anybatch::server {
namespace {

namespace fs = std::filesystem;
using Config = messages::ModelConfig;
using Ignored = std::set<std::string>;

std::string read_text(const fs::path& file) {
  std::string text = read_file(file);
  if (text.find('\0') != std::string::npos) {
    throw Error(ErrorKind::bad_file, fmt::format("{} is not UTF-8 text", file.filename().string()), "save it as that");
  }
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

/// Line i names class i, so a blank line counts, as it does for Triton.
std::vector<std::string> labels_in(const fs::path& file) {
  std::string text = read_text(file);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  std::vector<std::string> labels;
  for (std::string line; std::getline(lines, line);)
    labels.push_back(line.substr(0, line.find_last_not_of(" \t\r") + 1));
  return labels;
}

class Complaints final : public google::protobuf::io::ErrorCollector {
 public:
  explicit Complaints(Ignored& ignored) : ignored_(ignored) {}

  void AddError(int line, int /*column*/, const std::string& message) override {
    if (first_error.empty()) first_error = fmt::format("config.pbtxt, line {}: {}", line + 1, message);
  }

  /// The parser warns only of unknown fields, and ends with the name in quotes.
  void AddWarning(int /*line*/, int /*column*/, const std::string& message) override {
    const std::string quoted = message.substr(0, message.rfind('"'));
    if (message.find("Unread") == std::string::npos) ignored_.insert(quoted.substr(quoted.rfind('"') + 1));
  }

  std::string first_error;

 private:
  Ignored& ignored_;
};

Config parse(const std::string& text, Ignored& ignored) {
  Complaints complaints(ignored);
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&complaints);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(32);
  Config config;
  if (!parser.ParseFromString(text, &config)) throw Error(ErrorKind::bad_file, complaints.first_error);
  return config;
}

void refuse_what_is_lacking(const Config& config) {
  const auto refuse_if = [](bool holds, const char* what, const char* remedy) {
    if (holds) throw Error(ErrorKind::unsupported, what, remedy);
  };
  refuse_if(config.has_ensemble_scheduling() || config.platform() == "ensemble", "it is an ensemble",
            "merge its steps into one ONNX model, as onnx.compose does, or call them in turn from the client");
  refuse_if(config.has_sequence_batching(), "it has sequence_batching, and the server keeps no state between requests",
            "remove that, and let the client send the state as an input");
  refuse_if(config.batch_input_size() + config.batch_output_size() > 0 ||
                std::ranges::any_of(config.input(), &Config::Input::allow_ragged_batch),
            "it has Triton join ragged inputs end to end",
            "export the model for one sample of a free length: requests of any lengths share launches as they are");
}

void note_ignored(const Config& config, Ignored& ignored) {
  for (const auto& [name, is_set] :
       {std::pair("optimization", config.has_optimization()), std::pair("model_warmup", config.model_warmup_size() > 0),
        std::pair("cc_model_filenames", config.cc_model_filenames_size() > 0),
        std::pair("metric_tags", config.metric_tags_size() > 0),
        std::pair("model_repository_agents", config.has_model_repository_agents()),
        std::pair("preferred_batch_size", config.dynamic_batching().preferred_batch_size_size() > 0),
        std::pair("priority_queue_policy", config.dynamic_batching().priority_queue_policy_size() > 0)}) {
    if (is_set) ignored.insert(name);
  }
}

template <class Tensor>
TensorSettings shapes_of(const Tensor& tensor, bool is_batched) {
  const auto whole = [&](const auto& sizes) {
    Shape shape(sizes.begin(), sizes.end());
    if (is_batched) shape.insert(shape.begin(), -1);
    return shape;
  };
  TensorSettings settings;
  if (tensor.dims_size() > 0) settings.shape = whole(tensor.dims());
  if (!tensor.has_reshape()) return settings;
  settings.reshape = whole(tensor.reshape().shape());
  const auto measure = [](Shape shape) {
    const std::size_t free = std::erase(shape, -1);
    return std::pair(free, element_count(shape));
  };
  if (settings.shape && measure(*settings.shape) == measure(*settings.reshape)) return settings;
  throw Error(ErrorKind::bad_option, fmt::format("the reshape of '{}' does not fit its dims", tensor.name()),
              "give both as many elements, and as many sizes of -1");
}

void read_tensors(const Config& config, const fs::path& folder, ModelSettings& settings) {
  // Tensors that are listed without a max_batch_size are whole, as Triton reads them.
  if (config.has_max_batch_size() || config.input_size() > 0) settings.max_batch_size = config.max_batch_size();
  const bool is_batched = config.max_batch_size() > 0;
  for (const Config::Input& input : config.input()) {
    settings.inputs[input.name()] = shapes_of(input, is_batched);
    settings.inputs[input.name()].format = Config::Input::Format_Name(input.format());
  }
  for (const Config::Output& output : config.output()) {
    TensorSettings& tensor = settings.outputs[output.name()] = shapes_of(output, is_batched);
    if (!output.label_filename().empty()) tensor.labels = labels_in(folder / output.label_filename());
  }
}

void read_queue(const Config::DynamicBatching& batching, ModelSettings& settings) {
  if (batching.has_max_queue_delay_microseconds()) {
    settings.options.set("max_delay", fmt::format("{}us", batching.max_queue_delay_microseconds()));
  }
  const Config::QueuePolicy& policy = batching.default_queue_policy();
  if (policy.max_queue_size() > 0) settings.options.max_queue = policy.max_queue_size();
  if (policy.timeout_action() == Config::QueuePolicy::REJECT) {
    settings.timeout = std::chrono::microseconds(policy.default_timeout_microseconds());
  }
}

/// The first that the instance groups name.
std::string device_of(const Config& config, Ignored& ignored) {
  std::vector<std::string> devices;
  for (const Config::InstanceGroup& group : config.instance_group()) {
    for (const int gpu : group.gpus()) devices.push_back(fmt::format("cuda:{}", gpu));
    if (group.kind() == Config::InstanceGroup::KIND_CPU) devices.emplace_back("cpu");
    if (group.kind() == Config::InstanceGroup::KIND_GPU && group.gpus().empty()) devices.emplace_back("cuda");
  }
  for (const std::string& device : devices) {
    if (device != devices.front()) ignored.insert("instance_group on " + device);
  }
  return devices.empty() ? "auto" : devices.front();
}

void read_parameters(const Config& config, ModelSettings& settings) {
  for (const auto& [key, value] : config.parameters()) {
    if (std::ranges::count(Options::descriptions(), key, &Options::Description::name) > 0) {
      settings.options.set(key, value.string_value());  // Clients do not see these, since some are paths.
    } else {
      settings.parameters[key] = value.string_value();
    }
  }
}

}  // namespace

ConfigFile read_config(const fs::path& folder, const Options& options) {
  ConfigFile read{{.name = folder.filename(), .options = options}};
  if (!fs::exists(folder / "config.pbtxt")) return read;
  Ignored ignored;
  const Config config = parse(read_text(folder / "config.pbtxt"), ignored);
  refuse_what_is_lacking(config);
  note_ignored(config, ignored);
  if (!config.name().empty() && config.name() != read.settings.name) ignored.insert("name");
  read_tensors(config, folder, read.settings);
  read_queue(config.dynamic_batching(), read.settings);
  if (options.device == "auto") read.settings.options.device = device_of(config, ignored);
  read_parameters(config, read.settings);
  read.file_name = config.default_model_filename();
  const Config::VersionPolicy& policy = config.version_policy();
  read.versions.assign(policy.specific().versions().begin(), policy.specific().versions().end());
  read.latest = policy.has_all() ? SIZE_MAX : std::max(policy.latest().num_versions(), 1U);
  if (!ignored.empty()) {
    log("warning", fmt::format("model '{}': config.pbtxt has {}, which the server ignores; hint: set anybatch's own "
                               "options, such as precision, as its parameters",
                               read.settings.name, quoted_list(ignored)));
  }
  return read;
}

}  // namespace anybatch::server
