#include "cuda/execute/tensor_pool.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"

namespace anybatch::cuda {
namespace {

constexpr int64_t most_idle_bytes = int64_t{1} << 30;

/// Rounds up, so that tensors of similar size reuse each other's blocks: to one of eight sizes per power of two, but in
/// steps of 2 MB or of doubling below that, since a decoder's caches grow with each token and allocating is slow.
int64_t block_size(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_floor<std::uint64_t>(bytes));
  return round_up(bytes, std::max(power / 8, std::clamp(power, int64_t{512}, int64_t{2} << 20)));
}

}  // namespace

Tensor TensorPool::allocate(DType dtype, const Shape& shape, const void* user) {
  const int64_t bytes = element_count(shape) * static_cast<int64_t>(size_of(dtype));
  const std::shared_ptr<Block> block(
      new Block(take(block_size(std::max<int64_t>(bytes, 1)), user)),
      [pool = shared_from_this()](Block* dropped) { pool->put_back(std::move(*std::unique_ptr<Block>(dropped))); });
  return {TensorView(dtype, shape, block->memory.bytes().first(bytes), Memory::gpu), block};
}

TensorPool::Block TensorPool::take(int64_t bytes, const void* user) {
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(
        idle_, [&](const Block& each) { return each.memory.size() == bytes && each.user == user; });
    if (found != idle_.end()) {
      Block block = std::move(*found);
      idle_.erase(found);
      idle_bytes_ -= bytes;
      return block;
    }
  }
  const Handle current = device_.make_current();
  try {
    return {DeviceMemory(device_, bytes), user};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory) throw;
  }
  free_idle_blocks();
  return {DeviceMemory(device_, bytes), user};
}

void TensorPool::put_back(Block block) {
  std::list<Block> freed;  // Destroyed after the lock is released, since freeing synchronizes the device.
  const std::lock_guard lock(mutex_);
  if (given_up_.erase(block.memory.address()) > 0) return freed.push_back(std::move(block));
  idle_bytes_ += block.memory.size();
  idle_.push_front(std::move(block));
  while (idle_bytes_ > most_idle_bytes) {
    idle_bytes_ -= idle_.back().memory.size();
    freed.splice(freed.end(), idle_, std::prev(idle_.end()));
  }
}

void TensorPool::give_up(const TensorView& tensor) {
  const std::lock_guard lock(mutex_);
  given_up_.insert(address_of(tensor.bytes().data()));
}

void TensorPool::free_idle_blocks() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
  idle_bytes_ = 0;
}

}  // namespace anybatch::cuda
