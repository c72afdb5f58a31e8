#pragma once

#include <list>
#include <mutex>
#include <set>

#include "cuda/driver/driver.hpp"

namespace anybatch::cuda {

/// A caching allocator for tensors on the GPU, since allocating takes longer than a small model runs and freeing
/// synchronizes the device. Thread-safe; tensors keep their pool alive.
class TensorPool : public std::enable_shared_from_this<TensorPool> {
 public:
  explicit TensorPool(Device device) : device_(std::move(device)) {}

  /// Work on a dropped tensor may still be queued, so its memory is reused only by the same `user`, such as a stream.
  Tensor allocate(DType dtype, const Shape& shape, const void* user);
  /// For a tensor that a second user has touched: once dropped, its memory is freed and not reused.
  void give_up(const TensorView& tensor);
  void free_idle_blocks();

 private:
  struct Block {
    DeviceMemory memory;
    const void* user;
  };

  Block take(int64_t bytes, const void* user);
  void put_back(Block block);

  Device device_;
  std::mutex mutex_;
  std::list<Block> idle_;  ///< The most recently used first.
  int64_t idle_bytes_ = 0;
  std::set<Address> given_up_;
};

}  // namespace anybatch::cuda
