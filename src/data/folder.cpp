#include "data/folder.hpp"

#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "data/arrays/array_file.hpp"
#include "data/formats.hpp"

namespace anybatch {
namespace fs = std::filesystem;
namespace {

/// Links are followed last and in the order of their names, so that a folder keeps its own name where it can.
std::vector<fs::directory_entry> visible_files_under(const fs::path& top) {
  std::vector<fs::directory_entry> files;
  std::set<fs::path> seen;
  std::set<std::pair<bool, fs::path>> pending = {{false, top}};
  while (!pending.empty()) {
    const fs::path folder = pending.extract(pending.begin()).value().second;
    if (!seen.insert(fs::canonical(folder)).second) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (entry.path().filename().string().starts_with('.')) continue;
      if (std::error_code broken_link; entry.is_directory(broken_link)) {
        pending.emplace(entry.is_symlink(), entry.path());
      } else {
        files.push_back(entry);
      }
    }
  }
  return files;
}

}  // namespace

bool named_as_image(const fs::path& path) {
  static const std::set<std::string> extensions = {".jpg", ".jpeg", ".png",  ".bmp",  ".gif",
                                                   ".tif", ".tiff", ".webp", ".heic", ".avif"};
  return extensions.contains(extension_of(path));
}

std::vector<std::string> files_in(const fs::path& folder, const Listener& listener) {
  std::vector<fs::directory_entry> entries;
  try {
    entries = visible_files_under(folder);
  } catch (const fs::filesystem_error& error) {
    const fs::path& culprit = error.path1().empty() ? folder : error.path1();
    throw Error(ErrorKind::bad_file, fmt::format("cannot list '{}': {}", culprit.string(), error.code().message()));
  }
  std::vector<std::string> images;
  std::vector<std::string> arrays;
  for (const fs::directory_entry& entry : entries) {
    const fs::path& path = entry.path();
    std::error_code broken_link;
    const FileKind kind = named_as_image(path)                 ? FileKind::image
                          : entry.is_regular_file(broken_link) ? kind_of(path)
                                                               : FileKind::other;
    const std::string extension = extension_of(path);
    if (kind == FileKind::image) images.push_back(path);
    if (kind == FileKind::npy || extension == ".npy" || extension == ".npz") arrays.push_back(path);
  }
  const std::string_view taken = images.empty() ? "arrays" : "images";
  std::vector<std::string> files = std::move(images.empty() ? arrays : images);
  if (files.empty()) {
    throw Error(ErrorKind::bad_input,
                fmt::format("the folder '{}' {}", folder.string(), entries.empty() ? "is empty" : "holds no images"),
                "give a folder with images, or with .npy or .npz files");
  }
  if (const std::size_t others = entries.size() - files.size(); others > 0) {
    listener.note(
        fmt::format("skipped {} of the {} files in '{}': not {}", others, entries.size(), folder.string(), taken));
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace anybatch
