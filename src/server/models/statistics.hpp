#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string_view>

namespace anybatch::server {

/// Why a request failed, as Triton's metrics tell it.
enum class Failure : std::uint8_t { rejected, cancelled, backend, other };
constexpr std::array<std::string_view, 4> failure_names = {"REJECTED", "CANCELED", "BACKEND", "OTHER"};

/// One model's totals since the start. The times are sums over the requests that succeeded.
struct Statistics {
  std::int64_t successes = 0;
  std::array<std::int64_t, failure_names.size()> failures{};
  std::int64_t pending = 0;
  std::int64_t samples = 0;
  std::int64_t launches = 0;
  std::chrono::system_clock::time_point last_request;
  std::chrono::nanoseconds in_all{};
  std::chrono::nanoseconds on_inputs{};
  std::chrono::nanoseconds in_queue{};
  std::chrono::nanoseconds running{};
  std::chrono::nanoseconds on_outputs{};
  std::chrono::nanoseconds failing{};  ///< Over the requests that failed.
};

}  // namespace anybatch::server
