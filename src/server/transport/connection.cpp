#include "server/transport/connection.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <vector>

namespace anybatch::server {
namespace {

/// Whether the first of `watched` is ready.
bool poll_until(std::span<pollfd> watched, Clock::time_point deadline) {
  for (;;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    const int ready = poll(watched.data(), watched.size(), static_cast<int>(std::clamp<int64_t>(left, 0, INT32_MAX)));
    if (ready >= 0 || errno != EINTR) return ready > 0 && watched.front().revents != 0;
  }
}

bool poll_until(int number, short events, Clock::time_point deadline) {
  pollfd watched{number, events, 0};
  return poll_until({&watched, 1}, deadline);
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0) throw std::system_error(errno, std::generic_category());
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Event::Event() : descriptor_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {}

void Event::set() {
  is_set_ = true;
  eventfd_write(number(), 1);
}

void Event::clear() {
  is_set_ = false;
  eventfd_t count = 0;
  eventfd_read(number(), &count);
}

Event& stopping() {
  static Event event;
  return event;
}

void wait_for(const Event& event) { poll_until(event.number(), POLLIN, Clock::time_point::max()); }

void Patience::earn(std::size_t bytes) {
  if (stopping().is_set()) return;
  const std::chrono::microseconds earned(bytes * 1'000'000 / limits::slowest_bytes_per_second);
  deadline_ = std::min(deadline_ + earned, Clock::now() + limits::patience);
}

Connection::Connection(Descriptor socket) : socket_(std::move(socket)) {
  const int on = 1;
  setsockopt(socket_.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

bool Connection::wait(Clock::time_point deadline, std::span<const Event* const> events) const {
  std::vector<pollfd> watched = {{socket_.number(), POLLIN, 0}};
  for (const Event* event : events) watched.push_back({event->number(), POLLIN, 0});
  return poll_until(watched, deadline);
}

std::string_view Connection::read(std::span<char> buffer) const {
  const ssize_t count = recv(socket_.number(), buffer.data(), buffer.size(), 0);
  if (count > 0) return {buffer.data(), static_cast<std::size_t>(count)};
  if (count < 0 && would_block()) return {};
  throw Disconnected();
}

void Connection::write(std::string_view head, std::string_view body) const {
  for (Patience patience; !head.empty() || !body.empty();) {
    std::array<iovec, 2> parts = {
        {{const_cast<char*>(head.data()), head.size()}, {const_cast<char*>(body.data()), body.size()}}};
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t count = sendmsg(socket_.number(), &message, MSG_NOSIGNAL);
    if (count < 0) {
      if (!would_block() || !poll_until(socket_.number(), POLLOUT, patience.deadline())) throw Disconnected();
      continue;
    }
    const std::size_t of_head = std::min<std::size_t>(count, head.size());
    head.remove_prefix(of_head);
    body.remove_prefix(count - of_head);
    patience.earn(count);
  }
}

bool Connection::has_closed() const { return poll_until(socket_.number(), POLLRDHUP, Clock::now()); }

void Connection::drain() const {
  shutdown(socket_.number(), SHUT_WR);
  std::vector<char> buffer(1 << 16);
  const Clock::time_point end = Clock::now() + limits::patience;
  while (Clock::now() < end && wait(Clock::now() + std::chrono::seconds(1))) read(buffer);
}

}  // namespace anybatch::server
