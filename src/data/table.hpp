#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

// Text files as people and spreadsheets save them.
namespace anybatch {

/// Without a byte-order mark, and with "\n" ending each line. Throws if the file is no text in 8 bits.
std::string read_text(const std::filesystem::path& file);

/// For comparing names: accents apart from their letters, ASCII letters in lower case, and a plain space for one that
/// does not break.
std::string folded(std::string text);

struct TableRow {
  int line = 0;  ///< From 1.
  std::vector<std::string> cells;

  /// Empty past the end of the row.
  std::string_view operator[](std::size_t column) const {
    return column < cells.size() ? std::string_view(cells[column]) : std::string_view();
  }
};

/// The rows that are not empty, with no space round their cells. A cell may be in double quotes, as in CSV. With a
/// space for `separator`, any run of white space separates.
std::vector<TableRow> split_table(std::string_view text, char separator);

}  // namespace anybatch
