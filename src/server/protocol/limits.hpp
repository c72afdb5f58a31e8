#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "server/protocol/refusal.hpp"

// What clients may ask of the server. docs/serving.md states each.
namespace anybatch::server::limits {

constexpr std::int64_t body_bytes = std::int64_t{128} << 20;  ///< Also after decompression.
constexpr std::int64_t header_bytes = 16 << 10;
constexpr std::int64_t json_depth = 48;
constexpr std::int64_t tensors = 1024;
constexpr std::int64_t axes = 32;
/// An empty tensor costs its sender nothing, but the engine works for each of its samples.
constexpr std::int64_t positions_when_empty = 1 << 20;
constexpr std::int64_t images = 256;
constexpr std::int64_t request_memory = std::int64_t{1} << 30;
constexpr std::int64_t all_requests_memory = std::int64_t{2} << 30;

constexpr int connections = 1024;  ///< On each port.
constexpr int calls = 1024;        ///< Of gRPC, running at once.
constexpr int calls_per_connection = 256;
constexpr std::chrono::seconds patience{10};
constexpr std::int64_t slowest_bytes_per_second = 64 << 10;
constexpr std::chrono::seconds idle{300};

}  // namespace anybatch::server::limits

namespace anybatch::server {

inline Refusal body_too_large() {
  return {status::too_large, fmt::format("the request is larger than {} MiB", limits::body_bytes >> 20),
          "send fewer samples in each; they share launches all the same"};
}

/// One request's share of the memory for all requests, which it gives back at its end. Thread-safe.
class Lease {
 public:
  Lease() = default;
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { all_held_ -= held_; }

  /// Is called before the memory is allocated, and throws past a limit.
  void take(std::int64_t bytes) {
    const std::int64_t all_held = all_held_ += bytes;
    const std::int64_t held = held_ += bytes;
    if (held <= limits::request_memory && all_held <= limits::all_requests_memory) return;
    all_held_ -= bytes;
    held_ -= bytes;
    if (held > limits::request_memory) {
      throw Refusal(status::too_large,
                    fmt::format("the request would take over {} MiB once it is read", limits::request_memory >> 20),
                    "send fewer samples or smaller images, and tensors as binary data");
    }
    throw Refusal(status::unavailable, "the server holds as many requests as it has memory for", "try again later");
  }

 private:
  static inline std::atomic<std::int64_t> all_held_ = 0;
  std::atomic<std::int64_t> held_ = 0;
};

}  // namespace anybatch::server
