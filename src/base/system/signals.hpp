#pragma once

namespace anybatch {

/// While one lives, a SIGINT, SIGTERM or SIGHUP that would end the process waits, so that a temporary file is not left
/// behind. A signal that the program handles or ignores is left alone.
class HeldSignals {
 public:
  HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();
};

}  // namespace anybatch
