#include "engine/output_files.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <set>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "calibration/cache_file.hpp"
#include "data/arrays/npy.hpp"
#include "data/formats.hpp"
#include "data/images/draw.hpp"
#include "data/open_file.hpp"
#include "engine/engine_file.hpp"

namespace anybatch::engine {
namespace {

namespace fs = std::filesystem;

/// In the order of OutputKind.
constexpr std::array kind_names = {"an anybatch engine",  "a calibration cache", "NumPy arrays",
                                   "a list of names",     "results in JSON",     "a web page",
                                   "a picture with boxes"};

Error refusal(const fs::path& output, std::string_view cause, std::string hint = "choose another path") {
  return {ErrorKind::bad_file, fmt::format("cannot write '{}': {}", output.string(), cause), std::move(hint)};
}

bool is_of_kind(std::string start, OutputKind kind) {
  switch (kind) {
    case OutputKind::engine: return is_engine_file(start);
    case OutputKind::calib_cache: return quant::starts_like_cache(start);
    // Their name ends in .npy or .npz, under which text can only be a placeholder.
    case OutputKind::arrays:
      return start.starts_with(npy_magic) || is_printable(start) ||
             (start.starts_with("PK") && start.find(".npy") != std::string::npos);
    case OutputKind::names: return start.find('\0') == std::string::npos;
    case OutputKind::json:  // Annotations and settings are JSON too, but no list of objects.
      std::erase_if(start, [](unsigned char c) { return c <= ' '; });
      return start.starts_with("[{") || start.starts_with("[]") || start.starts_with("{\"Layers\"");
    case OutputKind::page: return start.starts_with("<!DOCTYPE html>");
    case OutputKind::drawing: return is_drawing(start);
  }
  return false;
}

void check_kind(const OutputFile& output) {
  const std::string start = OpenFile(output.path, OpenFile::Mode::read).read_text(0, telling_bytes);
  if (start.empty() || is_of_kind(start, output.kind)) return;
  const std::string_view format = binary_format_of(output.path, start);
  throw refusal(output.path,
                fmt::format("it would replace {} with {}", format.empty() ? "a file of another kind" : format,
                            kind_names.at(static_cast<std::size_t>(output.kind))),
                "choose another path, or remove that file first");
}

/// Identifies a file across its names and links. Zeros if it does not exist.
std::pair<dev_t, ino_t> identity_of(const fs::path& path) {
  struct stat file {};
  return stat(path.c_str(), &file) == 0 ? std::pair(file.st_dev, file.st_ino) : std::pair<dev_t, ino_t>();
}

std::vector<DataSource> sources_of(const Samples& samples) {
  if (const auto* path = std::get_if<fs::path>(&samples)) return {{*path}};
  if (const auto* sources = std::get_if<std::vector<std::string>>(&samples)) return parse_sources(*sources);
  return {};
}

void check_unread(const std::vector<OutputFile>& existing, const fs::path& model, const std::vector<DataSource>& data) {
  std::map<std::pair<dev_t, ino_t>, fs::path> outputs;
  for (const OutputFile& output : existing) outputs[identity_of(output.path)] = output.path;
  const auto keep = [&](const fs::path& file, std::string_view cause) {
    if (const auto found = outputs.find(identity_of(file)); found != outputs.end()) throw refusal(found->second, cause);
  };
  keep(model, "it is the model itself");
  for (const std::string& file : files_of(data)) keep(file, "it is one of the inputs");
  if (model.empty() || is_engine_file(read_start(model))) return;
  const onnx::Files read = onnx::read_files(model);
  for (const std::string& location : std::views::keys(read.external)) {
    keep(model.parent_path() / fs::path(location).lexically_normal(), "it holds the model's weights");
  }
}

}  // namespace

void check_outputs(std::vector<OutputFile> outputs, const Options& options, const fs::path& model,
                   std::vector<DataSource> data) {
  outputs.push_back({options.save_calib_cache, OutputKind::calib_cache});
  std::vector<OutputFile> existing;
  std::set<fs::path> targets;
  for (const OutputFile& output : outputs) {
    std::error_code absent;
    const fs::file_status old = fs::status(output.path, absent);
    if (output.path.empty() || fs::is_other(old)) continue;  // A pipe or a device is written to, not replaced.
    if (fs::is_directory(old)) throw refusal(output.path, "it is a folder");
    const fs::path target = fs::weakly_canonical(fs::absolute(output.path), absent);
    if (!fs::is_directory(target.parent_path(), absent)) throw refusal(output.path, "its folder does not exist");
    if (eaccess(target.parent_path().c_str(), W_OK) != 0) throw refusal(output.path, "its folder is read-only");
    if (!targets.insert(target).second) throw refusal(output.path, "it is named for two outputs");
    if (fs::exists(old)) existing.push_back(output);
  }
  if (existing.empty()) return;
  std::ranges::copy(sources_of(options.calib), std::back_inserter(data));
  check_unread(existing, model, data);
  std::ranges::for_each(existing, check_kind);
}

}  // namespace anybatch::engine
