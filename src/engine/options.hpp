#pragma once

#include <string>
#include <variant>
#include <vector>

#include "anybatch/options.hpp"

namespace anybatch::engine {

/// A typed value for an option. At any level, the text that the command line takes may stand in for it.
struct OptionValue {
  struct Named;
  using List = std::vector<OptionValue>;
  using Map = std::vector<Named>;

  std::variant<std::string, bool, std::int64_t, double, List, Map> held;
};

struct OptionValue::Named {
  std::string name;
  OptionValue value;
};

/// As `Options::set`, with the same checks and messages.
void set_option(Options& options, std::string_view name, const OptionValue& value);

}  // namespace anybatch::engine
