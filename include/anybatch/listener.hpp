#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace anybatch {

/// Hears what anybatch has to say beside its results, on the thread that made the call. A callback may throw to cancel
/// the work.
struct Listener {
  /// Something that may make the results differ from what the user expects. Goes to stderr unless replaced.
  std::function<void(std::string_view message)> warning = print_warning;
  /// A choice that anybatch made, such as the device.
  std::function<void(std::string_view message)> note = [](std::string_view) {};
  /// Long work has reached `done` of `total` steps.
  std::function<void(std::string_view task, std::int64_t done, std::int64_t total)> progress =
      [](std::string_view, std::int64_t, std::int64_t) {};

  static void print_warning(std::string_view message);
};

}  // namespace anybatch
