#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Pieces of a page that needs no script and no other file. Each takes plain text and gives markup.
namespace anybatch::cli::html {

/// Such as <h2>text</h2>.
std::string element(std::string_view tag, std::string_view text);
/// The first row is the header. Columns whose header begins with '>' are aligned to the right.
std::string table(const std::vector<std::vector<std::string>>& rows);

/// Columns side by side. Places and heights are fractions of the plot, from its bottom left corner.
struct Chart {
  struct Column {
    double height = 0;
    std::string tip;  ///< Shown under the pointer.
    int colour = 0;   ///< Its entry in `legend`.
  };
  struct Tick {
    double place = 0;
    std::string label;
  };

  int width = 960;
  int height = 240;
  std::vector<Column> columns;
  std::vector<Tick> x_ticks;
  std::vector<Tick> y_ticks;
  std::vector<std::string> legend;
  std::optional<double> cut;  ///< A vertical line, beyond which the plot is shaded.
};
std::string figure(const Chart& chart, std::string_view title, std::string_view caption = "");

// Unlike those above, these take markup as well as text.
std::string grid(std::string_view figures);
std::string folded(std::string_view summary, std::string_view markup);
std::string page(std::string_view title, std::string_view body);

}  // namespace anybatch::cli::html
