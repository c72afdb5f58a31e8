#pragma once

#include <memory>
#include <span>

#include "cuda/generate/recipe.hpp"

// The CUDA driver, as values that free what they own. Copies share it. Failures throw Error.
namespace anybatch::cuda {

using Handle = std::shared_ptr<void>;

/// A GPU and its primary context, the one that PyTorch and the CUDA runtime use too.
class Device {
 public:
  explicit Device(int ordinal);

  /// While the result lives, this thread's calls go to this GPU. All below but destructors need that.
  [[nodiscard]] Handle make_current() const;

  const std::string& name() const { return name_; }
  const Gpu& gpu() const { return gpu_; }
  /// The CUDA version that the driver supports, such as 12.
  int driver_major() const { return driver_major_; }
  static int64_t free_bytes();

  /// `object`, which the last copy hands to `destroy` on this GPU.
  Handle own(void* object, std::function<void(void*)> destroy) const;

 private:
  void* context_ = nullptr;
  std::string name_;
  Gpu gpu_;
  int driver_major_ = 0;
};

class DeviceMemory {
 public:
  DeviceMemory() = default;
  /// Zeroed.
  DeviceMemory(const Device& device, int64_t bytes);
  DeviceMemory(const Device& device, std::span<const std::byte> contents);

  Address address() const { return reinterpret_cast<Address>(memory_.get()); }
  int64_t size() const { return size_; }

 private:
  Handle memory_;
  int64_t size_ = 0;
};

/// Host memory that the GPU copies from and to by itself.
class PinnedMemory {
 public:
  PinnedMemory() = default;
  PinnedMemory(const Device& device, int64_t bytes);

  std::span<std::byte> bytes() const { return {static_cast<std::byte*>(memory_.get()), size_}; }

 private:
  Handle memory_;
  std::size_t size_ = 0;
};

/// A compiled kernel on the GPU.
class Function {
 public:
  Function(const Device& device, const std::string& cubin, int64_t shared_bytes);

 private:
  friend class Stream;
  Handle module_;
  void* function_ = nullptr;
  int64_t shared_bytes_;
};

class Stream {
 public:
  explicit Stream(const Device& device);

  void launch(const Function& function, const Launch& launch) const;
  void upload(Address to, std::span<const std::byte> from) const;
  void download(std::span<std::byte> to, Address from) const;
  void wait() const;

  /// What `enqueue` launches, as a CUDA graph to replay.
  Handle capture(const std::function<void()>& enqueue) const;
  void replay(const Handle& graph) const;

  /// Calls `enqueue(i)` for each i below `count`, and gives the seconds that the GPU spent on each.
  std::vector<double> time(int count, const std::function<void(int)>& enqueue) const;

 private:
  Device device_;
  Handle stream_;
};

}  // namespace anybatch::cuda
