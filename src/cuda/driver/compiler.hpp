#pragma once

#include <optional>
#include <string>
#include <utility>

namespace anybatch::cuda {

struct Compiled {
  std::string cubin;  ///< Or PTX, for the driver to finish, if the GPU is newer than NVRTC.
  std::string log;    ///< Warnings, and from CUDA 11.7 the registers and spills of the kernel.
};

/// NVRTC, with the kernel templates that are embedded in this library. It is opened on first use, so an engine whose
/// kernels are all compiled runs with the driver alone. Thread-safe.
class Compiler {
 public:
  /// Code from a compiler of a later major version than the driver's would not load. With `imitated`, the kernels take
  /// the paths that they would on that architecture.
  Compiler(int architecture, int newest_major, bool bounded_waits, std::optional<int> imitated = std::nullopt);

  /// A cache key that covers everything that the compiled code depends on, except NVRTC's version.
  std::string key_of(const std::string& source) const;
  Compiled compile(const std::string& source) const;
  /// Throws as `compile` would if there is no NVRTC. Loading it is slow, so it is enough that its file exists.
  void require_nvrtc() const;

 private:
  int architecture_;
  std::pair<int, int> majors_;  ///< The oldest and the newest CUDA that will do.
  bool bounded_waits_;
  std::string preamble_;
};

}  // namespace anybatch::cuda
