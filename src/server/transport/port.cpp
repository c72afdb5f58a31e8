#include "server/transport/port.hpp"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "server/transport/workers.hpp"

namespace anybatch::server {
namespace {

Descriptor bound(const std::string& host, const std::string& number, std::string_view flag) {
  const addrinfo wanted{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string numeric = host == "localhost" ? "127.0.0.1" : host;  // It would resolve to ::1 alone.
  if (const int failure = getaddrinfo(numeric.c_str(), number.c_str(), &wanted, &found); failure != 0) {
    throw Error(ErrorKind::bad_option, fmt::format("cannot listen on '{}': {}", host, gai_strerror(failure)),
                "give --host an address of this machine, or 0.0.0.0 for all");
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address(found, freeaddrinfo);
  Descriptor listener(socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(listener.number(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(listener.number(), address->ai_addr, address->ai_addrlen) == 0) return listener;
  throw Error(ErrorKind::bad_option,
              fmt::format("cannot listen on port {} of {}: {}", number, host, std::generic_category().message(errno)),
              fmt::format("choose another --host or --{}; with 0, a free port is picked", flag));
}

void run_session(const Port::Session& serve, const Connection& connection) {
  try {
    serve(connection);
  } catch (const Disconnected&) {  // NOLINT(bugprone-empty-catch): that is how most connections end.
  } catch (...) {
    refusal_for(std::current_exception());
  }
}

}  // namespace

Port::Port(const std::string& host, const std::string& number, std::string_view flag)
    : socket_(bound(host, number, flag)) {}

std::string Port::address() const {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  getsockname(socket_.number(), address, &size);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> number{};
  getnameinfo(address, size, host.data(), host.size(), number.data(), number.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return fmt::format(fmt::runtime(storage.ss_family == AF_INET6 ? "[{}]:{}" : "{}:{}"), host.data(), number.data());
}

void Port::open() const {
  if (listen(socket_.number(), limits::connections) == 0) return;
  throw Error(ErrorKind::bad_option,
              fmt::format("cannot listen on {}: {}", address(), std::generic_category().message(errno)),
              "give --http-port, --grpc-port and --metrics-port three free ports");
}

void Port::accept(const Session& serve, std::string_view when_full) const {
  Workers workers(limits::connections);
  const auto accept_one = [&] {
    const int number = accept4(socket_.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (number < 0) return false;
    const auto connection = std::make_shared<Connection>(Descriptor(number));
    if (workers.try_start([&serve, connection] { run_session(serve, *connection); })) return true;
    run_session([&](const Connection& refused) { refused.write(when_full); }, *connection);
    return true;
  };
  while (!stopping().is_set()) {
    std::array<pollfd, 2> watched = {{{socket_.number(), POLLIN, 0}, {stopping().number(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), -1);
    // Out of descriptors, the port stays readable, and trying again at once would spin.
    if (!accept_one() && errno != EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  // The system has accepted these already, and their clients may have sent requests.
  for (int count = 0; count < limits::connections && accept_one();) ++count;
  shutdown(socket_.number(), SHUT_RDWR);
}

}  // namespace anybatch::server
