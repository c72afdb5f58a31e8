#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "anybatch/listener.hpp"
#include "anybatch/tensor.hpp"

// What the subcommands share for talking to a person.
namespace anybatch::cli {

/// Prints to stderr. Long work gets a bar with its rate and the time left or, if stderr is no terminal, a line now and
/// then.
Listener console_listener(bool quiet);
/// Takes the bar off the screen, so that something else can be printed.
void clear_progress();

/// Writes to stdout, and throws if that fails.
void print(std::string_view text);
/// Columns are as wide as their text. Those whose header begins with '>' are aligned to the right.
void print_table(std::vector<std::vector<std::string>> rows);

/// `text` with control characters spelled out, so that a name from a model or a file cannot steer the terminal.
std::string printable(std::string_view text);
/// Element `i` in five digits or, if `exact`, in all that it needs, with null for a NaN or an infinity.
std::string element_text(const TensorView& tensor, std::int64_t i, bool exact);
/// Such as "97.5 MiB".
std::string byte_size(std::int64_t bytes);

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace anybatch::cli
