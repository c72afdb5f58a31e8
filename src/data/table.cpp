#include "data/table.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "data/formats.hpp"
#include "data/unicode.hpp"

namespace anybatch {
namespace {

/// It comes with text that is pasted from a page.
constexpr const char* no_break_space = "\xc2\xa0";

std::string_view trimmed(std::string_view text) {
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : {" ", "\t", "\n", no_break_space}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

/// Takes one cell off the start of `text`, and leaves the character that ends it.
std::string take_cell(std::string_view& text, std::string_view ends) {
  std::string cell;
  text.remove_prefix(std::min(text.find_first_not_of(ends.starts_with(' ') ? " \t" : " "), text.size()));
  while (text.starts_with('"')) {
    const std::size_t close = text.find('"', 1);
    if (close == std::string_view::npos) break;
    cell += text.substr(1, close - 1);
    text.remove_prefix(close + 1);
    if (text.starts_with('"')) cell += '"';
  }
  const std::size_t end = std::min(text.find_first_of(ends), text.size());
  cell += text.substr(0, end);
  text.remove_prefix(end);
  return std::string(trimmed(cell));
}

}  // namespace

std::string read_text(const std::filesystem::path& file) {
  const std::string bytes = read_file(file);
  if (bytes.find('\0') != std::string::npos) {
    const std::string_view format = binary_format_of(file, bytes.substr(0, telling_bytes));
    throw Error(ErrorKind::bad_file,
                fmt::format("'{}' is {}", file.string(), format.empty() ? "UTF-16 or not text at all" : format),
                "save it as UTF-8 text; a spreadsheet calls that CSV UTF-8");
  }
  std::string text;
  for (std::size_t at = bytes.starts_with("\xef\xbb\xbf") ? 3 : 0; at < bytes.size(); ++at) {
    if (bytes[at] != '\r' || bytes[at + 1] != '\n') text += bytes[at] == '\r' ? '\n' : bytes[at];
  }
  return text;
}

std::string folded(std::string text) {
  text = decomposed(text);
  for (std::size_t at = 0; (at = text.find(no_break_space, at)) != std::string::npos;) text.erase(at, 1)[at] = ' ';
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return text;
}

std::vector<TableRow> split_table(std::string_view text, char separator) {
  const std::string ends = separator == ' ' ? " \t\n" : std::string{separator, '\n'};
  std::vector<TableRow> rows;
  for (int line = 1; !text.empty();) {
    const std::string_view before = text;
    TableRow row{line};
    for (bool goes_on = true; goes_on;) {
      row.cells.push_back(take_cell(text, ends));
      goes_on = !text.empty() && text.front() != '\n';
      text.remove_prefix(text.empty() ? 0 : 1);
    }
    line += static_cast<int>(std::ranges::count(before.substr(0, before.size() - text.size()), '\n'));
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    if (!row.cells.empty()) rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace anybatch
