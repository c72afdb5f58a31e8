#include "onnx/model.hpp"

#include <algorithm>

#include "base/system/files.hpp"
#include "base/system/mapped_file.hpp"
#include "onnx/linked_model.hpp"
#include "onnx/operators.hpp"
#include "onnx/refusals.hpp"

namespace anybatch::onnx {
namespace fs = std::filesystem;
namespace {

void refuse_lfs_pointer(std::string_view bytes, std::string_view what) {
  if (!bytes.starts_with("version https://git-lfs")) return;
  throw Error(ErrorKind::bad_file, fmt::format("{} is a Git LFS pointer, not the file that it stands for", what),
              "run `git lfs pull` in its repository, or download the file itself");
}

/// The error for a file that is not ONNX. It names the actual format if the first bytes identify it.
Error not_a_model(std::string_view bytes) {
  const auto found = [](std::string_view what, std::string hint) {
    return Error(ErrorKind::bad_file, fmt::format("this is {}, not an ONNX model", what), std::move(hint));
  };
  const std::string_view second_word = bytes.substr(std::min<std::size_t>(bytes.size(), 4), 4);
  if (bytes.empty()) return found("an empty file", "export or download the model again");
  if (bytes.starts_with("ptrt") || bytes.starts_with("ftrt")) {
    return found("a TensorRT engine", "only TensorRT can read it; give the ONNX model that it was built from");
  }
  if (bytes.starts_with("PK\3\4")) {
    return found("a zip archive (perhaps a PyTorch or Keras checkpoint)", "unpack it, or export the model to ONNX");
  }
  if (bytes.starts_with("\x89HDF")) return found("an HDF5 file (perhaps from Keras)", "convert it with tf2onnx");
  if (second_word == "TFL3") return found("a TensorFlow Lite model", "convert it with `python -m tf2onnx.convert`");
  if (second_word == "ORTM") return found("a file in ONNX Runtime's own format", "give the .onnx it was made from");
  if (bytes.starts_with("<")) return found("a web page or XML", "download the raw file, not the page that shows it");
  return {ErrorKind::bad_file, "this is not an ONNX model, or it is damaged or cut short",
          "export or download the model again"};
}

ModelProto decode(const Bytes& bytes, const ExternalReader& external) {
  refuse_lfs_pointer(bytes.view, "this");
  std::optional<ModelProto> model = decode_model(bytes, external);
  if (!model || !model->graph) throw not_a_model(bytes.view);
  return std::move(*model);
}

/// As one word of a shell command.
std::string shell_word(const fs::path& path) {
  std::string word = "'";
  for (const char letter : path.string()) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return word + "'";
}

void refuse_tensorflow(const fs::path& path) {
  const auto refusal = [&](std::string_view kind, const std::string& arguments) {
    return Error(
        ErrorKind::bad_file, fmt::format("'{}' is a TensorFlow {}, not an ONNX model", path.string(), kind),
        fmt::format("after pip install 'anybatch[tensorflow]', the Python package and its command take it as it "
                    "is; or convert it: python -m tf2onnx.convert {} --output model.onnx",
                    arguments));
  };
  for (const fs::path& file : {path, path / "saved_model.pb", path / "saved_model" / "saved_model.pb"}) {
    std::error_code absent;
    if (file.filename() != "saved_model.pb" || !fs::is_regular_file(file, absent)) continue;
    throw refusal("SavedModel", "--saved-model " + shell_word(fs::absolute(file).parent_path()));
  }
  // A graph begins with a node, an ONNX model with its version.
  if (path.extension() == ".pb" && read_start(path).starts_with('\n')) {
    throw refusal("frozen graph", fmt::format("--graphdef {} --inputs NAME:0 --outputs NAME:0", shell_word(path)));
  }
}

bool is_within(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

/// Hugging Face's cache links each file under REPOSITORY/snapshots to one in REPOSITORY/blobs. That is the file itself,
/// or a link to a store that all repositories share: blobs/XX/HASH, beside them.
bool is_cached_blob(const fs::path& link, const fs::path& file, const fs::path& folder) {
  fs::path snapshots = folder;
  while (snapshots.has_relative_path() && snapshots.filename() != "snapshots") snapshots = snapshots.parent_path();
  const fs::path repository = snapshots.parent_path();
  std::error_code failure;
  const fs::path blob = link.parent_path() / fs::read_symlink(link, failure);
  if (failure || !snapshots.has_relative_path()) return false;
  if (fs::canonical(blob.parent_path(), failure) != repository / "blobs") return false;
  return is_within(file, repository / "blobs") || is_within(file, repository.parent_path() / "blobs");
}

/// Links are followed. They may lead to the folder of the model's own real file, as those of download caches do.
Bytes read_external(const fs::path& model, const std::string& location) {
  std::error_code failure;
  const fs::path folder = fs::canonical(fs::absolute(model).parent_path(), failure);
  const fs::path relative = fs::path(location).lexically_normal();
  const auto outside = [&] {
    return Error(ErrorKind::bad_model, fmt::format("its weights file '{}' lies outside the model's folder", location),
                 "put the file itself beside the model, and name it by a relative path");
  };
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") throw outside();
  const fs::path file = fs::canonical(folder / relative, failure);
  if (failure) {
    throw Error(ErrorKind::bad_file, fmt::format("its weights file '{}' is not in '{}'", location, folder.string()),
                "copy it there from where the model was exported");
  }
  const bool beside_model =
      is_within(file, folder) || file.parent_path() == fs::canonical(model, failure).parent_path();
  if (!beside_model && !is_cached_blob(folder / relative, file, folder)) throw outside();
  Bytes bytes = Bytes::of_file(file);
  refuse_lfs_pointer(bytes.view, fmt::format("its weights file '{}'", location));
  return bytes;
}

/// Runs `work`, and puts the file's name on its errors.
template <class Work>
auto within_file(const fs::path& path, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw error.within(fmt::format("'{}'", path.string()));
  }
}

struct DecodedFile {
  Files files;
  ModelProto proto;
};

DecodedFile decode_file(const fs::path& path) {
  refuse_tensorflow(path);
  DecodedFile file{{Bytes::of_file(path)}};
  const auto external = [&, &read = file.files.external](const std::string& location) {
    if (!read.contains(location)) read[location] = read_external(path, location);
    return read.at(location);
  };
  file.proto = within_file(path, [&] { return decode(file.files.model, external); });
  return file;
}

bool has_trait(const Node& node, Trait trait) {
  const auto has_it = [&](const Node& inner) { return has_trait(inner, trait); };
  return node.op->is(trait) || std::ranges::any_of(node.bodies, [&](const auto& body) {
           return std::ranges::any_of(body.second->nodes, has_it);
         });
}

}  // namespace

Bytes Bytes::owning(std::string bytes) {
  auto owner = std::make_shared<const std::string>(std::move(bytes));
  return {*owner, owner};
}

Bytes Bytes::of_file(const fs::path& path) {
  std::error_code failure;
  if (fs::file_size(path, failure) < large_file || failure) return owning(read_file(path));
  const auto file = std::make_shared<const MappedFile>(path);
  return {file->bytes(), file, file.get()};
}

std::size_t Files::size() const {
  std::size_t total = model.view.size();
  for (const auto& [location, bytes] : external) total += bytes.view.size();
  return total;
}

void Files::check_unchanged() const {
  if (model.file != nullptr) model.file->check_unchanged();
  for (const auto& [location, bytes] : external) {
    if (bytes.file != nullptr) bytes.file->check_unchanged();
  }
}

Files read_files(const fs::path& path) { return decode_file(path).files; }

Bytes read_functions(const fs::path& path) {
  Bytes bytes = Bytes::owning(read_file(path));
  within_file(path, [&] { return decode_functions(bytes); });
  return bytes;
}

Model Model::read(const fs::path& path, LinkOptions options) {
  DecodedFile file = decode_file(path);
  return within_file(path, [&] { return Model(link(file.proto, std::move(file.files), std::move(options))); });
}

Model Model::parse(Files files, LinkOptions options) {
  const ModelProto proto = decode(files.model, [&](const std::string& location) {
    if (files.external.contains(location)) return files.external.at(location);
    throw Error(ErrorKind::bad_file, fmt::format("its weights are in the file '{}', which was not given", location),
                "give the model by its path, so that the file is found beside it");
  });
  return Model(link(proto, std::move(files), std::move(options)));
}

const Files& Model::files() const { return linked_->files; }
const LinkOptions& Model::options() const { return linked_->options; }
bool Model::is_random() const { return linked_->is_random; }

Model Model::quiet() const {
  if (!is_random()) return *this;
  LinkOptions quiet = options();
  quiet.is_quiet = true;
  return parse(files(), std::move(quiet));
}

const std::vector<Declaration>& Model::inputs() const { return linked_->inputs; }
const std::vector<Declaration>& Model::outputs() const { return linked_->outputs; }

std::vector<NodeOutline> Model::outline() const {
  const auto names_of = [&](const std::vector<Slot>& slots) {
    std::vector<std::string> names;
    for (const Slot slot : slots) {
      if (slot != no_slot) names.push_back(linked_->slots[slot].name);
    }
    return names;
  };
  std::vector<NodeOutline> outline;
  for (const Node& node : linked_->main.nodes) {
    outline.push_back({node.name, node.type, names_of(node.reads), names_of(node.outputs),
                       has_trait(node, Trait::multiplies), has_trait(node, Trait::chooses),
                       has_trait(node, Trait::quantized)});
  }
  return outline;
}

}  // namespace anybatch::onnx
