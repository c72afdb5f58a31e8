#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "anybatch/listener.hpp"
#include "anybatch/options.hpp"

// The command lines of TensorRT's trtexec, from release 7 to 11.
namespace anybatch::cli {

class TrtexecFlags {
 public:
  /// Throws for a flag that is unknown or cannot be honoured. `listener` hears of those that mean nothing here.
  TrtexecFlags(std::span<const std::string> arguments, const Listener& listener);

  /// As in trtexec, a switch is on whatever its value.
  bool has(std::string_view flag) const { return values_.contains(flag); }
  /// Empty if the flag is absent.
  std::string text(std::string_view flag) const;
  double number(std::string_view flag, double otherwise) const;
  std::vector<double> numbers(std::string_view flag, std::vector<double> otherwise) const;
  /// Parses a flag's list of name:value.
  std::vector<std::pair<std::string, std::string>> named_values(std::string_view flag) const;
  std::map<std::string, Shape> shapes(std::string_view flag) const;

  /// What the flags ask of the engine, but for the shapes and the pins, which need the model.
  Options options(const Listener& listener) const;
  /// The entries of --layerPrecisions, ordered so that the last match wins.
  std::vector<std::pair<std::string, Precision>> pins(const Listener& listener) const;

 private:
  std::map<std::string, std::string, std::less<>> values_;
  Options own_;  ///< Set by anybatch's own flags, which may stand among trtexec's.
};

std::vector<std::string> split(std::string_view text, char separator);
/// A name in a list of shapes may hold one '*'.
bool name_matches(std::string_view pattern, std::string_view name);

extern const std::string_view trtexec_help;

}  // namespace anybatch::cli
