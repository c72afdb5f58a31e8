#include "base/system/signals.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

// Blocking a signal would only send it to another thread, so a handler takes note of it instead.
namespace anybatch {
namespace {

using Handler = void (*)(int);

std::mutex mutex;
int holders = 0;
std::atomic<pid_t> holding_process = 0;
std::atomic<int> waiting_signal = 0;

void replace_handler(int signal, Handler old_handler, Handler new_handler) {
  struct sigaction action {};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != old_handler) return;
  action.sa_handler = new_handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

void note(int signal) {
  waiting_signal = signal;
  if (holding_process == getpid()) return;
  // The hold has just ended, or this is a child that was forked during it.
  replace_handler(signal, note, SIG_DFL);
  kill(getpid(), signal);
}

void replace_handlers(Handler old_handler, Handler new_handler) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) replace_handler(signal, old_handler, new_handler);
}

}  // namespace

HeldSignals::HeldSignals() {
  const std::scoped_lock lock(mutex);
  if (holding_process.exchange(getpid()) != getpid()) holders = 0;  // A fork leaves the other threads behind.
  if (holders++ == 0) replace_handlers(SIG_DFL, note);
}

HeldSignals::~HeldSignals() {
  const std::scoped_lock lock(mutex);
  if (--holders > 0) return;
  replace_handlers(note, SIG_DFL);
  holding_process = 0;
  if (const int signal = waiting_signal.exchange(0)) kill(getpid(), signal);
}

}  // namespace anybatch
