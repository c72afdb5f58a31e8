#include "server/protocol/refusal.hpp"

#include "server/log.hpp"

namespace anybatch::server {
namespace {

/// A message may quote a name of any length from the request, and gRPC carries it in a header.
std::string shortened(std::string_view text) {
  constexpr std::size_t half = 400;
  if (text.size() <= 2 * half) return std::string(text);
  return fmt::format("{}...{}", text.substr(0, half), text.substr(text.size() - half));
}

std::string with_hint(std::string_view message, std::string_view hint) {
  return fmt::format("{}{}{}", message, hint.empty() ? "" : "; hint: ", hint);
}

}  // namespace

Refusal::Refusal(Status status, std::string_view message, std::string_view hint)
    : std::runtime_error(with_hint(shortened(message), shortened(hint))), status_(status) {}

std::string one_line(const Error& error) { return with_hint(error.message(), error.hint()); }

Refusal refusal_for(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Refusal& refusal) {
    return refusal;
  } catch (const Error& error) {
    switch (error.kind()) {
      case ErrorKind::bad_option:
      case ErrorKind::bad_input:
      case ErrorKind::bad_model:
      case ErrorKind::unsupported: return {status::malformed, error.message(), error.hint()};
      case ErrorKind::out_of_memory: return {status::too_large, error.message(), error.hint()};
      default: log("error", one_line(error));
    }
  } catch (const std::bad_alloc&) {
    return {status::unavailable, "the server is out of memory", "try again later"};
  } catch (const std::exception& error) {
    log("error", error.what());
  }
  return {status::internal, "the server failed to answer", "its log has the cause"};
}

}  // namespace anybatch::server
