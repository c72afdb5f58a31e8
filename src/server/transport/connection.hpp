#pragma once

#include <chrono>
#include <exception>
#include <span>
#include <string_view>
#include <utility>

#include "server/protocol/limits.hpp"

// Sockets on which no wait is without a deadline.
namespace anybatch::server {

using Clock = std::chrono::steady_clock;

class Descriptor {
 public:
  /// Throws errno if `number` is negative.
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_;
};

/// A flag that ends a wait on a socket. A signal handler may set it.
class Event {
 public:
  Event();

  void set();
  void clear();
  bool is_set() const { return is_set_; }
  int number() const { return descriptor_.number(); }

 private:
  Descriptor descriptor_;
  std::atomic<bool> is_set_ = false;
};

/// Is set for good when the server should answer what it has accepted, and end.
Event& stopping();

/// How long a client may keep the server waiting in the middle of a request or a reply. Its bytes earn it time.
class Patience {
 public:
  void earn(std::size_t bytes);
  Clock::time_point deadline() const { return deadline_; }

 private:
  Clock::time_point deadline_ = Clock::now() + limits::patience;
};

/// The client has closed the connection, or takes no more.
struct Disconnected : std::exception {};

class Connection {
 public:
  /// `socket` does not block.
  explicit Connection(Descriptor socket);

  /// Whether `read` has something to give, or to throw. False at the deadline, or if one of `events` is set.
  bool wait(Clock::time_point deadline, std::span<const Event* const> events = {}) const;
  /// What has arrived, which may be nothing.
  std::string_view read(std::span<char> buffer) const;
  void write(std::string_view head, std::string_view body = {}) const;
  bool has_closed() const;
  /// Drops what the client still sends. Closing on unread data would reset the connection, and lose the last reply.
  void drain() const;

 private:
  Descriptor socket_;
};

/// Waits until `event` is set.
void wait_for(const Event& event);

}  // namespace anybatch::server
