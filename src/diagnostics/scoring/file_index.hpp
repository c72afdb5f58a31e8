#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace anybatch::scoring {

/// Finds files by what a table calls them: the end of their path, in either case and with either slash, with or without
/// the extension, and a number with or without its leading zeros.
class FileIndex {
 public:
  explicit FileIndex(std::vector<std::string> files);

  /// The numbers of the files that a name may stand for.
  using Matches = std::span<const std::size_t>;
  /// For each name. Paths from another machine lose as few of their first folders as lets any of them match.
  std::vector<Matches> find(std::span<const std::string_view> names) const;
  /// Nothing if there is none. Throws if there are several.
  std::optional<std::size_t> only(Matches matches, std::string_view name) const;

  const std::vector<std::string>& files() const { return files_; }

 private:
  std::vector<std::string> files_;
  std::unordered_map<std::string, std::vector<std::size_t>> by_ending_;
};

}  // namespace anybatch::scoring
