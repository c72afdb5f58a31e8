#pragma once

#include <memory>
#include <optional>
#include <span>

#include "cuda/generate/typical_gpu.hpp"

// The CUDA driver's objects, as RAII values. Copies share the object. Failures throw Error.
namespace anybatch::cuda {

using Handle = std::shared_ptr<void>;

/// With unified addressing, the host's memory and the GPU's share one address space.
inline Address address_of(const void* memory) { return reinterpret_cast<Address>(memory); }

/// A GPU and its primary context, the one that PyTorch and the CUDA runtime use too.
class Device {
 public:
  /// With `imitated`, it describes itself and launches as that card does, or throws if it lacks something for that.
  explicit Device(int ordinal, const std::optional<Card>& imitated = std::nullopt);

  /// Makes the context current on this thread while the result lives. Everything below needs that, except destructors.
  [[nodiscard]] Handle make_current() const;

  const std::string& name() const { return name_; }
  const Gpu& gpu() const { return gpu_; }
  /// What code must be compiled for, even while another card is imitated.
  int real_architecture() const { return real_architecture_; }
  /// The CUDA version that the driver supports, such as 12030 for 12.3.
  int driver_version() const { return driver_version_; }
  /// Whether its memory is the host's, as on a Jetson.
  bool shares_host_memory() const { return shares_host_memory_; }
  int64_t l2_bytes() const { return l2_bytes_; }
  static int64_t free_bytes();
  /// What runs may plan to take when no limit is given.
  int64_t spare_bytes() const;
  /// The number of the GPU that has this address, if any has.
  static std::optional<int> holder_of(Address address);

  /// Takes ownership of `object`. The handle's last copy calls `destroy` with this context current.
  Handle own(void* object, std::function<void(void*)> destroy) const;

 private:
  void imitate(const Card& card);

  void* context_ = nullptr;
  std::string name_;
  Gpu gpu_;
  int real_architecture_ = 0;
  int driver_version_ = 0;
  bool shares_host_memory_ = false;
  int64_t l2_bytes_ = 0;
};

/// Freeing it synchronizes the device.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  /// Zeroed.
  DeviceMemory(const Device& device, int64_t bytes);
  DeviceMemory(const Device& device, std::span<const std::byte> contents);

  Address address() const { return address_of(memory_.get()); }
  /// Not for the host to read.
  std::span<const std::byte> bytes() const {
    return {static_cast<std::byte*>(memory_.get()), static_cast<std::size_t>(size_)};
  }
  int64_t size() const { return size_; }

 private:
  Handle memory_;
  int64_t size_ = 0;
};

/// Page-locked host memory, which the GPU reads and writes directly.
class PinnedMemory {
 public:
  PinnedMemory() = default;
  PinnedMemory(const Device& device, int64_t bytes);

  std::span<std::byte> bytes() const { return {static_cast<std::byte*>(memory_.get()), size_}; }
  std::span<std::uint32_t> words() const { return {static_cast<std::uint32_t*>(memory_.get()), size_ / 4}; }

 private:
  Handle memory_;
  std::size_t size_ = 0;
};

/// A compiled kernel on the GPU.
class Function {
 public:
  Function(const Device& device, const std::string& cubin, int64_t shared_bytes);

 private:
  friend class DriverLaunch;

  /// Blocks that start early would crowd onto the first SMs that are free. So they ask for so much that an SM has room
  /// for no more than its share of them.
  int64_t shared_bytes_for(int64_t blocks) const;

  Handle module_;
  void* function_ = nullptr;
  int64_t shared_bytes_;
  std::optional<Gpu> spreads_over_;
};

/// A launch together with the loaded kernel that it runs.
struct BoundLaunch {
  Function function;
  Launch launch;
};

/// A chain of launches, as a CUDA graph to replay.
class CudaGraph {
 public:
  /// Built node by node. Capturing a stream would fail any other thread that synchronizes the device meanwhile.
  /// `waits` has the earlier launches that each one follows.
  CudaGraph(const Device& device, std::span<const BoundLaunch> launches,
            std::span<const std::vector<std::size_t>> waits);

  /// Updates the launch at index `place`. Replays that are already queued are not affected.
  void replace(std::size_t place, const BoundLaunch& bound);

 private:
  friend class Stream;
  Handle graph_;
  Handle instance_;
  std::vector<void*> nodes_;
  bool is_a_row_ = true;  ///< Branches share the SMs among them, so their grids are not spread.
};

/// A point in a stream.
class Event {
 public:
  explicit Event(const Device& device, bool timed = false);

  /// Whether the work before it has finished or failed.
  bool is_reached() const;

 private:
  friend class Stream;
  Handle event_;
};

class Stream {
 public:
  /// Creates a non-blocking stream.
  explicit Stream(const Device& device);
  /// Wraps a caller's stream, without owning it.
  Stream(Device device, void* handle) : device_(std::move(device)), stream_(Handle(), handle) {}

  /// With `starts_early` it is a programmatic dependent launch, on a GPU that has those.
  void launch(const BoundLaunch& bound, bool starts_early = true) const;
  void copy(Address to, Address from, int64_t bytes) const;
  void fill_with_zeros(const DeviceMemory& memory) const;
  void wait() const;

  void record(const Event& event) const;
  /// Later work waits for the point where the event was last recorded.
  void follow(const Event& event) const;

  void replay(const CudaGraph& graph) const;

  /// Calls `enqueue(i)` for each i below `count`, and gives the seconds that the GPU spent on each.
  std::vector<double> time(int count, const std::function<void(int)>& enqueue) const;

 private:
  Device device_;
  Handle stream_;
};

}  // namespace anybatch::cuda
