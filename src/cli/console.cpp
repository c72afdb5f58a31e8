#include "cli/console.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <set>
#include <system_error>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "cli/json.hpp"

namespace anybatch::cli {
namespace {

class ProgressBar {
 public:
  void update(std::string_view task, std::int64_t done, std::int64_t total) {
    if (task != task_ || done < done_) {
      task_ = task;
      watch_ = {};
      first_done_ = done;
      next_draw_ = interval();
    }
    done_ = done;
    if (done >= total) return clear();
    const double seconds = watch_.seconds();
    if (seconds < next_draw_ || done == first_done_) return;
    next_draw_ = seconds + interval();

    const double rate = static_cast<double>(done - first_done_) / seconds;
    const auto left = static_cast<std::int64_t>(static_cast<double>(total - done) / rate);
    constexpr std::int64_t width = 20;
    const std::string line =
        fmt::format("{} [{:<{}}] {}/{}, {:.1f}/s, {}:{:02} left", task, std::string(width * done / total, '#'), width,
                    done, total, rate, left / 60, left % 60);
    clear();
    fmt::print(stderr, "{}{}", line, terminal_ ? "" : "\n");
    shown_ = terminal_;
  }

  void clear() {
    if (std::exchange(shown_, false)) fmt::print(stderr, "\r\033[K");
  }

 private:
  double interval() const { return terminal_ ? 0.2 : 5; }

  bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
  std::string task_;
  Stopwatch watch_;
  std::int64_t first_done_ = 0;
  std::int64_t done_ = 0;
  double next_draw_ = 0;
};

ProgressBar& progress_bar() {
  static ProgressBar bar;
  return bar;
}

template <class T>
std::string number_text(T value, bool exact) {
  if constexpr (is_half(dtype_of<T>())) {
    return number_text(to_float(value), exact);
  } else if constexpr (std::is_floating_point_v<T>) {
    return !exact ? fmt::format("{:.5g}", value) : std::isfinite(value) ? fmt::format("{}", value) : "null";
  } else {
    return fmt::format("{}", value);
  }
}

void tell(std::string_view label, std::string_view message) {
  clear_progress();
  fmt::print(stderr, "{}: {}\n", label, printable(message));
}

}  // namespace

Listener console_listener(bool quiet) {
  // Each batch of a long run may give the same warning.
  Listener listener{.warning = [told = std::make_shared<std::set<std::string>>()](std::string_view message) {
    if (told->emplace(message).second) tell("warning", message);
  }};
  if (quiet) return listener;
  listener.note = [](std::string_view message) { tell("note", message); };
  listener.progress = [](std::string_view task, std::int64_t done, std::int64_t total) {
    progress_bar().update(task, done, total);
  };
  return listener;
}

void clear_progress() { progress_bar().clear(); }

void print(std::string_view text) {
  clear_progress();
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  throw Error(ErrorKind::bad_file, fmt::format("cannot write to stdout: {}", std::generic_category().message(errno)));
}

void print_table(std::vector<std::vector<std::string>> rows) {
  std::vector<bool> right;
  for (std::string& header : rows.front()) {
    right.push_back(header.starts_with('>'));
    if (right.back()) header.erase(0, 1);
  }
  constexpr std::size_t widest = 60;  // One long name must not push every row's next column off the screen.
  std::vector<std::size_t> widths(right.size());
  for (auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      widths[i] = std::clamp(row[i].size(), widths[i], widest);
    }
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text += right[i] ? fmt::format("{:>{}}  ", row[i], widths[i]) : fmt::format("{:<{}}  ", row[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  print(text);
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if ((byte < ' ' && c != '\n') || byte == 0x7f) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += c;
    }
  }
  return result;
}

std::string element_text(const TensorView& tensor, int64_t i, bool exact) {
  return visit_dtype(tensor.dtype(),
                     [&]<class T>(std::type_identity<T>) { return number_text(tensor.values<T>()[i], exact); });
}

std::string byte_size(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  constexpr std::array units = {"KiB", "MiB", "GiB"};
  double size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < units.size(); ++unit) size /= 1024;
  return fmt::format("{:.1f} {}", size, units[unit]);
}

}  // namespace anybatch::cli
