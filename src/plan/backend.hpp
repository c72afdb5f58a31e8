#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "anybatch/error.hpp"
#include "anybatch/listener.hpp"
#include "plan/gpu_memory.hpp"
#include "plan/plan.hpp"

namespace anybatch {

class SizeTrace;
class SizeValues;
struct Target;

/// Compiled kernels and tuning results by key. Disposable: a back end rebuilds whatever is missing or invalid.
using KernelCache = std::map<std::string, std::string>;

struct BackendSettings {
  int threads = 1;
  /// For weights, arenas and staging together. 0: what the device has free.
  int64_t max_memory = 0;
  std::vector<int64_t> tune_batches;  ///< If empty, nothing is timed and kernels are chosen by estimate.
  KernelCache cache;
  bool runs_cached_code = false;  ///< If not, only the tuning results of `cache` are used.
};

/// A dense [batch, ...] array. Only a back end that has a GPU is given memory there.
template <class Byte>
struct Port {
  Byte* data = nullptr;
  Memory memory = Memory::host;
};

/// The memory of one run: an array for each input and output of the plan.
struct Bindings {
  int64_t batch = 0;
  std::vector<Port<const std::byte>> inputs;
  std::vector<Port<std::byte>> outputs;
  /// Set if any array is on the GPU. Accesses to those are ordered on this stream, and the run may return early.
  std::optional<StreamHandle> stream;
  /// If not empty, receives for each sample the number of the first check that it fails, even if the run throws an
  /// IndexError for that sample.
  std::span<std::optional<int>> failed_checks;
  /// Lets a run on a stream return before its checks and indices are known, if it can mark a failed sample by NaN.
  bool may_check_later = false;
  /// The number by which a LateFailure names the first sample.
  int64_t first_sample = 0;
};

/// Thrown by a run in which an index was out of range. `sample` counts within that run.
class IndexError : public Error {
 public:
  IndexError(const std::string& node, int64_t sample);

  std::string node;
  int64_t sample;
};

/// What was found in a sample after its run had returned.
using LateFailure = std::variant<Check, IndexError>;

/// A compiled plan. It may be run from many threads at once.
class Executable {
 public:
  virtual ~Executable() = default;

  /// Takes any batch, in parts if memory or speed call for it. A row's bits never depend on the rest of the batch.
  virtual void run(const Bindings& bindings) const = 0;
  /// One of those since this was last called.
  virtual std::optional<LateFailure> take_late_failure() const { return std::nullopt; }
  /// The seconds that each of `repeats` runs takes with its inputs and outputs staying on the device.
  virtual std::vector<double> time_runs(const Bindings& bindings, int repeats) const = 0;
  /// The seconds that each kernel of the plan takes.
  virtual std::vector<double> time_kernels(const Bindings& bindings) const = 0;
  /// What runs each kernel of the plan at this batch, such as "wgmma 128x128".
  virtual std::vector<std::string> kernel_names(int64_t batch) const = 0;
};

/// A plan whose sizes are free, compiled once for all of them. Thread-safe.
class Family {
 public:
  /// Samples of one size, and what `at` gave for that size.
  struct Member {
    const Executable* executable = nullptr;
    Bindings bindings;
  };

  virtual ~Family() = default;

  /// It may lack the weights that are packed.
  virtual const Plan& plan() const = 0;
  /// Takes about as long as launching the kernels would. The result may outlive the family.
  virtual std::unique_ptr<Executable> at(const SizeValues& sizes) const = 0;
  /// Gives the bits that each member's own `run` would, with the rows of them all packed into the same products. Their
  /// shared inputs are equal, and so are their streams. An IndexError does not say which member it is about.
  virtual void run(std::span<const Member> members) const = 0;
};

/// One device, for one engine. Its executables share packed weights and may outlive it. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Such as "cuda:0 (NVIDIA H100 80GB HBM3)" or "cpu (AVX2, 8 threads)".
  virtual std::string device_name() const = 0;
  /// What devices that can share kernels have in common: "cpu", or the name of a GPU.
  virtual std::string device_kind() const = 0;
  virtual Target target() const = 0;
  /// `sizes_vary` says that plans like this one will follow for other input sizes, so kernels should not bake them in.
  virtual std::unique_ptr<Executable> compile(const Plan& plan, bool sizes_vary, const Listener& listener) = 0;
  /// For a plan whose sizes are free. It seals their trace, which must outlive the result.
  virtual std::unique_ptr<Family> compile_family(const Plan& plan, SizeTrace& trace, const Listener& listener) = 0;
  /// Throws a `device` Error if it has no compiler for kernels that are not cached.
  virtual void require_compiler() const {}
  /// What another process needs to compile the same plans without a compiler or a tuner.
  virtual KernelCache cache() const = 0;
  /// Null if it has no GPU.
  virtual std::shared_ptr<GpuMemory> gpu_memory() const { return nullptr; }
};

}  // namespace anybatch
