#include "diagnostics/scoring/true_classes.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "base/error.hpp"
#include "data/arrays/array_file.hpp"
#include "data/convert.hpp"
#include "data/table.hpp"

namespace anybatch::scoring {
namespace {

namespace fs = std::filesystem;
using Rows = std::vector<const TableRow*>;

constexpr std::string_view separators = ",;\t| ";
constexpr std::size_t most_columns = 64;

/// Reads a class from its name or its number.
class ClassReader {
 public:
  explicit ClassReader(const Classes& classes) : count_(classes.count) {
    for (int64_t i = 0; i < std::ssize(classes.names); ++i) {
      const auto [entry, is_new] = by_name_.emplace(spelling(classes.names[i]), i);
      if (!is_new) entry->second.reset();
    }
  }

  std::optional<int64_t> find(std::string_view text) const {
    if (const auto named = by_name_.find(spelling(text)); named != by_name_.end()) return named->second;
    const std::optional<int64_t> found = number(text);
    return found && *found >= 0 && *found < count_ ? found : std::nullopt;
  }

  int64_t read(std::string_view text, const std::string& place) const {
    if (const std::optional<int64_t> found = find(text)) return *found;
    const bool is_shared = by_name_.contains(spelling(text));
    throw Error(
        ErrorKind::bad_input,
        fmt::format("{}: '{}' is {} of the model's {} classes", place, text, is_shared ? "several" : "none", count_),
        fmt::format("give a class's number, from 0 to {}, or a name that {}", count_ - 1,
                    is_shared ? "no other has" : "it has in --labels"));
  }

  /// Also one that a spreadsheet shows as 3.0 or 3,00.
  std::optional<int64_t> number(std::string_view text) const {
    int64_t value = 0;
    const auto [end, failure] = std::from_chars(text.begin(), text.end(), value);
    const std::string_view rest(end, text.end());
    const bool is_whole =
        rest.empty() || (rest.find_first_of(".,") == 0 && rest.find_first_not_of('0', 1) == rest.npos);
    const bool may_be_thousands = rest.size() == 4 && value > 0 && value <= (count_ - 1) / 1000;
    return failure == std::errc{} && is_whole && !may_be_thousands ? std::optional(value) : std::nullopt;
  }

 private:
  static std::string spelling(std::string_view name) {
    std::string text = folded(std::string(name));
    std::ranges::replace(text, '_', ' ');
    return text;
  }

  int64_t count_;
  std::map<std::string, std::optional<int64_t>> by_name_;  ///< Nothing for a name that two classes have.
};

std::size_t width_of(std::span<const TableRow> rows) {
  std::size_t width = 0;
  for (const TableRow& row : rows) width = std::max(width, row.cells.size());
  return std::min(width, most_columns);
}

/// One way to read a table: a separator, and a column to take for the files.
struct FileColumn {
  char separator = ',';
  std::size_t column = 0;
  std::vector<FileIndex::Matches> matches;  ///< By row.
  /// How many files it names, counting twice those with an extension, which no number has; then how briefly.
  std::pair<int64_t, int64_t> merit;
};

FileColumn find_file_column(std::string_view text, const FileIndex& index) {
  FileColumn best;
  for (const char separator : separators) {
    const std::vector<TableRow> rows = split_table(text, separator);
    const std::size_t width = width_of(rows);
    for (std::size_t column = 0; width > 1 && column < width; ++column) {
      std::vector<std::string_view> names(rows.size());
      std::ranges::transform(rows, names.begin(), [&](const TableRow& row) { return row[column]; });
      FileColumn tried{separator, column, index.find(names)};
      std::set<std::size_t> seen;
      for (std::size_t i = 0; i < rows.size(); ++i) {
        if (tried.matches[i].empty() || !seen.insert(tried.matches[i].front()).second) continue;
        tried.merit.first += std::ranges::any_of(names[i], [](unsigned char c) { return c > '9'; }) ? 2 : 1;
        tried.merit.second -= std::ssize(names[i]);
      }
      // Classes are numbers too, and a few of them may be the names of files by chance.
      const bool by_chance =
          tried.merit.first == std::ssize(seen) && 2 * seen.size() < std::min(rows.size(), index.files().size());
      if (!by_chance && tried.merit > best.merit) best = std::move(tried);
    }
  }
  return best;
}

bool heads_classes(std::string_view cell) {
  const std::string heading = folded(std::string(cell));
  const auto has = [&](std::string_view word) { return heading.find(word) != std::string::npos; };
  return !has("pred") && (has("label") || has("class") || has("target") || has("categor") || has("truth"));
}

/// Of `columns`, those that a heading calls classes; or else all but one that only numbers the rows.
std::vector<std::size_t> likely_columns(std::vector<std::size_t> columns, std::span<const TableRow> above,
                                        const Rows& records, const ClassReader& reader) {
  for (std::size_t line = above.size(); line-- > 0;) {
    const TableRow& row = above[line];
    std::vector<std::size_t> headed;
    std::ranges::copy_if(columns, std::back_inserter(headed), [&](std::size_t i) { return heads_classes(row[i]); });
    if (row.cells.size() > 1 && !headed.empty()) return headed;
  }
  const auto counts_rows = [&](const TableRow* a, const TableRow* b) {
    const std::optional<int64_t> first = reader.number((*a)[0]);
    return first && reader.number((*b)[0]) > first;
  };
  if (columns.size() == 2 && columns[0] == 0 &&
      std::ranges::adjacent_find(records, std::not_fn(counts_rows)) == records.end()) {
    return {columns[1]};
  }
  if (columns.size() == 1) return columns;
  throw Error(ErrorKind::bad_input,
              columns.empty() ? "it has no column of classes" : "no heading tells which column has the classes",
              "put a class beside each file, in a column that is headed label");
}

/// `records` are rows of `rows` that surely stand for samples.
std::size_t find_class_column(std::span<const TableRow> rows, const Rows& records, std::optional<std::size_t> of_files,
                              const ClassReader& reader) {
  const std::span above = rows.first(records.front() - rows.data());
  std::vector<std::size_t> columns;
  for (std::size_t column = 0, width = width_of(rows); column < width; ++column) {
    const auto is_filled = [&](const TableRow* row) { return !(*row)[column].empty(); };
    const auto heads_it = [&](const TableRow& row) { return row.cells.size() > 1 && heads_classes(row[column]); };
    const bool has_classes = std::ranges::any_of(records, is_filled) || std::ranges::any_of(above, heads_it);
    if (column != of_files && has_classes) columns.push_back(column);
  }
  columns = likely_columns(columns, above, records, reader);
  // A class may be there twice, by number and by name.
  const std::size_t chosen = *std::ranges::max_element(columns, {}, [&](std::size_t column) {
    return std::ranges::count_if(records, [&](const TableRow* row) { return reader.find((*row)[column]).has_value(); });
  });
  for (const TableRow* row : records) {
    for (const std::size_t column : columns) {
      const std::optional<int64_t> other = reader.find((*row)[column]);
      if (!other || other == reader.find((*row)[chosen])) continue;
      throw Error(ErrorKind::bad_input,
                  fmt::format("line {}: the class could be '{}' or '{}'", row->line, (*row)[chosen], (*row)[column]),
                  "keep one column of classes");
    }
  }
  return chosen;
}

std::string place_of(const TableRow& row) { return fmt::format("line {}", row.line); }

TrueClasses read_by_file(std::string_view text, const FileColumn& files, const FileIndex& index,
                         const ClassReader& reader) {
  const std::vector<TableRow> rows = split_table(text, files.separator);
  Rows records;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!files.matches[i].empty()) records.push_back(&rows[i]);
  }
  const std::size_t column = find_class_column(rows, records, files.column, reader);
  TrueClasses truth{std::vector<std::optional<int64_t>>(index.files().size())};
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::string_view name = rows[i][files.column];
    const std::string_view label = rows[i][column];
    if (name.empty() || label.empty()) continue;
    const std::optional<std::size_t> sample = index.only(files.matches[i], name);
    if (!sample) {
      if (reader.find(label)) truth.missing.emplace_back(name);  // The others are titles, headings and notes.
      continue;
    }
    const int64_t found = reader.read(label, place_of(rows[i]));
    if (truth.by_sample[*sample].value_or(found) != found) {
      throw Error(ErrorKind::bad_input, fmt::format("{}: '{}' has another class further up", place_of(rows[i]), name),
                  "give each file one class");
    }
    truth.by_sample[*sample] = found;
  }
  return truth;
}

Error wrong_count(int64_t labels, int64_t samples) {
  return {ErrorKind::bad_input, fmt::format("it has {} classes in turn, but there are {} samples", labels, samples),
          "give one for each sample, or a table with the name of each file"};
}

TrueClasses read_in_turn(std::string_view text, const FileIndex& index, int64_t samples, const ClassReader& reader) {
  std::vector<TableRow> rows;
  for (const char separator : std::string_view("\t;,")) {
    rows = split_table(text, separator);
    if (rows.empty()) throw Error(ErrorKind::bad_input, "it is empty");
    if (rows.back().cells.size() > 1) break;
  }
  if (!index.files().empty() && (rows.back().cells.size() > 1 || !reader.find(rows.back()[0]))) {
    throw Error(ErrorKind::bad_input,
                fmt::format("it gives no class to any of the samples, such as '{}'", index.files()[0]),
                "give a table with a column of file names and a column of classes");
  }
  Rows records;
  for (int64_t i = std::max<int64_t>(std::ssize(rows) - samples, 0); i < std::ssize(rows); ++i)
    records.push_back(&rows[i]);
  const std::size_t column = find_class_column(rows, records, std::nullopt, reader);
  const auto first =
      std::ranges::find_if(rows, [&](const TableRow& row) { return reader.find(row[column]).has_value(); });
  if (first != rows.end() && rows.end() - first != samples) throw wrong_count(rows.end() - first, samples);
  TrueClasses truth{.is_in_turn = true};
  for (const TableRow* row : records) truth.by_sample.emplace_back(reader.read((*row)[column], place_of(*row)));
  return truth;
}

TrueClasses read_array(const fs::path& file, int64_t samples, const ClassReader& reader) {
  const std::vector<double> numbers = to_doubles(open_npy(file).read());
  if (std::ssize(numbers) != samples) throw wrong_count(std::ssize(numbers), samples);
  TrueClasses truth{.is_in_turn = true};
  for (const double number : numbers)
    truth.by_sample.emplace_back(reader.read(fmt::format("{}", number), fmt::format("row {}", truth.by_sample.size())));
  return truth;
}

}  // namespace

TrueClasses read_classes(const fs::path& file, const FileIndex& index, int64_t samples, const Classes& classes) {
  const bool is_array = kind_of(file) == FileKind::npy;
  const std::string text = is_array ? "" : read_text(file);
  try {
    if (is_array) return read_array(file, samples, ClassReader({classes.count}));
    const ClassReader reader(classes);
    const FileColumn files = find_file_column(text, index);
    return files.matches.empty() ? read_in_turn(text, index, samples, reader)
                                 : read_by_file(text, files, index, reader);
  } catch (const Error& error) {
    throw error.within(fmt::format("'{}'", file.string()));
  }
}

TrueClasses classes_of_folders(const fs::path& root, std::span<const std::string> files, const Classes& classes) {
  std::map<std::string, std::vector<std::size_t>> folders;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const fs::path within = fs::path(files[i]).lexically_relative(root);
    if (within.has_parent_path()) folders[*within.begin()].push_back(i);
  }
  if (folders.empty()) {
    throw Error(ErrorKind::bad_option, fmt::format("'{}' has no folders of classes", root.string()),
                "give the labels with --truth");
  }
  const ClassReader reader(classes);
  const auto is_known = [&](const auto& folder) { return reader.find(folder.first).has_value(); };
  // This is how torchvision and Keras number the folders that they train on.
  const bool in_order = std::ssize(folders) == classes.count && std::ranges::none_of(folders, is_known);
  TrueClasses truth{std::vector<std::optional<int64_t>>(files.size())};
  for (int64_t place = 0; const auto& [name, samples] : folders) {
    const int64_t found = in_order ? place++ : reader.read(name, fmt::format("a folder in '{}'", root.string()));
    for (const std::size_t sample : samples) truth.by_sample[sample] = found;
  }
  return truth;
}

}  // namespace anybatch::scoring
