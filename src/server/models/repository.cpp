#include "server/models/repository.hpp"

#include <algorithm>
#include <charconv>

#include "server/log.hpp"
#include "server/models/config_file.hpp"

namespace anybatch::server {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> folders_in(const fs::path& parent) {
  std::set<fs::path> folders;
  std::error_code failure;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent, failure)) {
    if (!entry.path().filename().string().starts_with('.') && entry.is_directory()) folders.insert(entry.path());
  }
  if (!failure) return folders;
  throw Error(ErrorKind::bad_file, fmt::format("cannot read the folder '{}': {}", parent.string(), failure.message()));
}

/// The latest first.
std::vector<int64_t> versions_in(const fs::path& folder) {
  std::vector<int64_t> versions;
  for (const fs::path& each : folders_in(folder)) {
    const std::string name = each.filename();
    int64_t version = 0;
    std::from_chars(name.data(), name.data() + name.size(), version);
    if (version > 0 && name == std::to_string(version)) versions.push_back(version);
  }
  if (versions.empty()) {
    throw Error(ErrorKind::bad_file, "it has no folder for a version", "put the model in NAME/1/model.onnx");
  }
  std::ranges::sort(versions, std::greater());
  return versions;
}

fs::path model_file(const fs::path& folder, const std::string& configured) {
  const bool is_plan = configured.ends_with(".plan");
  const std::vector<std::string> names =
      configured.empty() || is_plan ? std::vector<std::string>{"model.engine", "model.onnx"} : std::vector{configured};
  for (const std::string& name : names) {
    // A model with external weights may be a folder.
    const fs::path file = fs::is_directory(folder / name) ? folder / name / "model.onnx" : folder / name;
    if (fs::exists(file)) return file;
  }
  const std::string version = folder.filename();
  if (is_plan || fs::exists(folder / "model.plan")) {
    throw Error(ErrorKind::unsupported,
                fmt::format("version {} is a TensorRT plan, which only TensorRT reads", version),
                "put the ONNX model that it was built from beside it, as model.onnx");
  }
  throw Error(ErrorKind::bad_file, fmt::format("version {} has no {}", version, names.back()),
              "only ONNX models and anybatch's engines are served: export the model to ONNX");
}

void try_loading(const std::string& name, const std::function<void()>& load) {
  try {
    load();
  } catch (const Error& error) {
    log("warning", fmt::format("model '{}' is not served: {}", name, one_line(error)));
  } catch (const fs::filesystem_error& error) {
    log("warning", fmt::format("model '{}' is not served: {}", name, error.what()));
  }
}

void add_versions(Catalogue& catalogue, const fs::path& folder, const Options& options) {
  const ConfigFile config = read_config(folder, options);
  std::vector<int64_t> versions = config.versions.empty() ? versions_in(folder) : config.versions;
  if (config.versions.empty() && versions.size() > config.latest) versions.resize(config.latest);
  for (const int64_t version : versions) {
    try_loading(config.settings.name, [&] {
      ModelSettings settings = config.settings;
      settings.version = version;
      settings.file = model_file(folder / std::to_string(version), config.file_name);
      // A positive max_batch_size says that axis 0 holds samples. An engine has settled that already.
      const bool may_say = settings.file.extension() == ".onnx" && settings.options.batch_axis.empty();
      if (may_say && settings.max_batch_size > 0) settings.options.batch_axis[""] = {};
      catalogue.add(settings);
    });
  }
}

}  // namespace

void add_repository(Catalogue& catalogue, const fs::path& folder, const Options& options) {
  for (const fs::path& model : folders_in(folder)) {
    const std::string name = model.filename();
    try_loading(name, [&] { add_versions(catalogue, model, options); });
    if (!catalogue.has(name, "")) catalogue.add_failure(name);
  }
}

}  // namespace anybatch::server
