#include "diagnostics/scoring/file_index.hpp"

#include <algorithm>
#include <filesystem>

#include "base/error.hpp"
#include "data/table.hpp"
#include "data/unicode.hpp"

namespace anybatch::scoring {
namespace {

namespace fs = std::filesystem;

constexpr int most_folders = 32;

std::string with_slashes(std::string path) {
  std::ranges::replace(path, '\\', '/');
  return path;
}

/// Whether there was a folder to drop.
bool drop_folder(std::string& path) {
  const std::size_t slash = path.find('/');
  if (slash != std::string::npos) path.erase(0, slash + 1);
  return slash != std::string::npos;
}

/// A number as a spreadsheet leaves it; anything else as it is.
std::string without_zeros(std::string name) {
  const std::string digits = name.ends_with(".0") ? name.substr(0, name.size() - 2) : name;
  if (digits.empty() || digits.find_first_not_of("0123456789") != std::string::npos) return name;
  return digits.substr(std::min(digits.find_first_not_of('0'), digits.size() - 1));
}

}  // namespace

FileIndex::FileIndex(std::vector<std::string> files) : files_(std::move(files)) {
  for (std::size_t i = 0; i < files_.size(); ++i) {
    fs::path path = folded(fs::absolute(files_[i]).lexically_normal());
    const std::string whole = path;
    for (std::string ending : {whole, path.replace_extension().string()}) {
      while (drop_folder(ending)) {
        std::vector<std::size_t>& matches = by_ending_[without_zeros(ending)];
        if (matches.empty() || matches.back() != i) matches.push_back(i);
      }
    }
  }
}

std::vector<FileIndex::Matches> FileIndex::find(std::span<const std::string_view> names) const {
  std::vector<std::string> endings;
  for (const std::string_view name : names) {
    std::string& ending = endings.emplace_back(folded(with_slashes(std::string(name))));
    while (ending.starts_with('/') || ending.starts_with("./") || ending.starts_with("../")) drop_folder(ending);
  }
  std::vector<Matches> all(names.size());
  bool has_folders = true;
  for (int dropped = 0; has_folders && dropped < most_folders && std::ranges::all_of(all, &Matches::empty); ++dropped) {
    has_folders = false;
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (const auto found = by_ending_.find(without_zeros(endings[i])); found != by_ending_.end())
        all[i] = found->second;
      has_folders = drop_folder(endings[i]) || has_folders;
    }
  }
  return all;
}

std::optional<std::size_t> FileIndex::only(Matches matches, std::string_view name) const {
  if (matches.size() < 2) return matches.empty() ? std::nullopt : std::optional(matches.front());
  const std::string ending = '/' + with_slashes(decomposed(name));
  const auto is_exact = [&](std::size_t i) { return ('/' + decomposed(files_[i])).ends_with(ending); };
  if (std::ranges::count_if(matches, is_exact) == 1) return *std::ranges::find_if(matches, is_exact);
  throw Error(ErrorKind::bad_input,
              fmt::format("'{}' could be '{}' or '{}'", name, files_[matches[0]], files_[matches[1]]),
              "name each file with its folder and extension");
}

}  // namespace anybatch::scoring
