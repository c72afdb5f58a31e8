#include "base/error.hpp"

#include <cstdio>
#include <utility>

#include "anybatch/listener.hpp"

namespace anybatch {

Error::Error(ErrorKind kind, std::string message, std::string hint)
    : kind_(kind),
      message_(std::move(message)),
      hint_(std::move(hint)),
      text_(hint_.empty() ? message_ : fmt::format("{}\n  hint: {}", message_, hint_)) {}

Error Error::within(std::string_view place) const { return {kind_, fmt::format("{}: {}", place, message_), hint_}; }

void ensure(bool holds, std::string_view invariant) {
  if (holds) return;
  throw Error(ErrorKind::internal, fmt::format("internal check failed: {}", invariant),
              "this is a defect of anybatch; please report it with the model if you can");
}

void Listener::print_warning(std::string_view message) { fmt::print(stderr, "warning: {}\n", message); }

}  // namespace anybatch
