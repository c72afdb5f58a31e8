#pragma once

#include <algorithm>
#include <string>

namespace anybatch::cuda {

struct Compiled {
  std::string cubin;
  std::string log;  ///< Warnings, and the registers and spills of the kernel.
};

/// NVRTC, with the kernel templates that are embedded in this library. It is opened on first use, so an engine whose
/// kernels are all compiled runs with the driver alone. Thread-safe.
class Compiler {
 public:
  /// Code from a compiler of a later major version than the driver's would not load.
  Compiler(int architecture, int newest_major, bool bounded_waits)
      : architecture_(architecture), newest_major_(newest_major), bounded_waits_(bounded_waits) {}

  /// A cache key that covers everything that the compiled code depends on, except NVRTC's version.
  std::string key_of(const std::string& source) const;
  Compiled compile(const std::string& source) const;
  /// Throws as `compile` would if there is no NVRTC. Loading it is slow, so it is enough that its file exists.
  void require_nvrtc() const;

 private:
  /// CUDA 13 compiles for nothing before Turing.
  int usable_major() const { return architecture_ < 75 ? std::min(newest_major_, 12) : newest_major_; }

  int architecture_;
  int newest_major_;
  bool bounded_waits_;
};

}  // namespace anybatch::cuda
