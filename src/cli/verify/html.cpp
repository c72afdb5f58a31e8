#include "cli/verify/html.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cli/console.hpp"

namespace anybatch::cli::html {
namespace {

constexpr std::string_view style = R"(
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere; }
h2 { margin-top: 1.8em; }
strong { display: block; margin: 0.5em 0; padding: 0.4em 0.8em; border-left: 4px solid #d1495b; background: #d1495b22; }
table { border-collapse: collapse; margin: 0.8em 0; font-variant-numeric: tabular-nums; }
th, td { padding: 0.15em 1.2em 0.15em 0; text-align: left; border-bottom: 1px solid #8884; }
.number { text-align: right; white-space: nowrap; }
figure { margin: 0.6em 0; }
figcaption { font-size: 13px; }
figcaption b { margin-right: 0.6em; }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 0 1.5em; align-items: end; }
svg { width: 100%; font-size: 11px; }
text { fill: currentColor; }
line { stroke: #8885; }
line.cut { stroke: #d1495b; stroke-width: 2; }
rect.cut { fill: #d1495b22; }
.c0 { fill: #3d7fc1; } .c1 { fill: #e0a030; } .c2 { fill: #3f9f7f; } .c3 { fill: #a070c0; } .c4 { fill: #888; }
)";
constexpr int colours = 5;

std::string escaped(std::string_view text) {
  std::string markup;
  for (const char c : printable(text)) {
    markup += std::string_view("<>&\"'").find(c) == std::string_view::npos ? std::string(1, c)
                                                                           : fmt::format("&#{};", static_cast<int>(c));
  }
  return markup;
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, escaped(text));
}

std::string line(std::string_view kind, double x1, double y1, double x2, double y2) {
  return fmt::format(R"(<line class="{}" x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}"/>)", kind, x1, y1, x2, y2);
}

std::string box(std::string_view kind, double x, double y, double width, double height, std::string_view tip = "") {
  return fmt::format(R"(<rect class="{}" x="{:.2f}" y="{:.1f}" width="{:.2f}" height="{:.1f}">{}</rect>)", kind, x, y,
                     width, height, tip.empty() ? "" : element("title", tip));
}

std::string plot(const Chart& chart) {
  const double left = 54;
  const double top = chart.legend.empty() ? 8 : 26;
  const double bottom = chart.height - 18;
  const double width = chart.width - left - 2;
  const double height = bottom - top;
  const auto colour = [](int index) { return fmt::format("c{}", std::min(index, colours - 1)); };

  std::string svg = line("", left, bottom, left + width, bottom);
  for (const auto& [place, text] : chart.y_ticks) {
    const double y = bottom - place * height;
    svg += line("", left, y, left + width, y) + label(left - 5, y + 4, "end", text);
  }
  for (const auto& [place, text] : chart.x_ticks) {
    svg += label(left + place * width, bottom + 14, place < 0.5 ? "start" : "end", text);
  }
  for (int i = 0; i < std::ssize(chart.legend); ++i) {
    svg += box(colour(i), left + 80.0 * i, 4, 10, 10) + label(left + 80.0 * i + 14, 13, "start", chart.legend[i]);
  }
  const double step = width / static_cast<double>(std::max<std::size_t>(chart.columns.size(), 1));
  const double thickness = step < 4 ? step : std::min(0.85 * step, 60.0);
  double x = left + (step - thickness) / 2;
  for (const Chart::Column& column : chart.columns) {
    const double rise = std::min(column.height, 1.0) * height;
    if (rise > 0) svg += box(colour(column.colour), x, bottom - rise, thickness, rise, column.tip);
    x += step;
  }
  if (chart.cut) {
    const double at = left + *chart.cut * width;
    svg += box("cut", at, top, left + width - at, height) + line("cut", at, top, at, bottom);
  }
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">{}</svg>)", chart.width, chart.height, svg);
}

}  // namespace

std::string element(std::string_view tag, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>", tag, escaped(text));
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
  std::string markup;
  for (const std::vector<std::string>& row : rows) {
    const bool is_header = &row == &rows.front();
    markup += "<tr>";
    for (std::size_t i = 0; i < row.size(); ++i) {
      const bool right = rows.front().at(i).starts_with('>');
      markup += fmt::format("<{0}{1}>{2}</{0}>", is_header ? "th" : "td", right ? R"( class="number")" : "",
                            escaped(row[i].substr(is_header && right ? 1 : 0)));
    }
    markup += "</tr>\n";
  }
  return "<table>\n" + markup + "</table>\n";
}

std::string figure(const Chart& chart, std::string_view title, std::string_view caption) {
  return fmt::format("<figure><figcaption>{} {}</figcaption>{}</figure>\n", element("b", title), escaped(caption),
                     plot(chart));
}

std::string grid(std::string_view figures) { return fmt::format("<div class=\"grid\">\n{}</div>\n", figures); }

std::string folded(std::string_view summary, std::string_view markup) {
  return fmt::format("<details>{}\n{}</details>\n", element("summary", summary), markup);
}

std::string page(std::string_view title, std::string_view body) {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{}
<style>{}</style>
{}
{}</html>
)",
                     element("title", title), style, element("h1", title), body);
}

}  // namespace anybatch::cli::html
