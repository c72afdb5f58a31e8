#include "cpu/memory.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/system/pages.hpp"
#include "cpu/kernels/kernels.hpp"
#include "graph/lazy_tensor.hpp"

namespace anybatch::cpu {
namespace {

int largest_code_in(const Tensor& weights) {
  int largest = 0;
  for (const std::int8_t code : weights.values<std::int8_t>()) largest = std::max(largest, std::abs(code));
  return largest;
}

}  // namespace

Memory::Memory(int64_t bytes) : bytes_(bytes) {
  const int64_t alignment = bytes >= huge_page ? huge_page : cache_line;
  data_.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, round_up(bytes + cache_line, alignment))));
  if (!data_) {
    throw Error(ErrorKind::out_of_memory, fmt::format("cannot allocate {} bytes on the CPU", bytes),
                "set max_memory, and large batches will run in parts");
  }
  prefer_huge_pages(data_.get(), bytes);
}

void Memory::Free::operator()(std::byte* data) const { std::free(data); }

std::byte* scratch_bytes(Scratch purpose, int64_t bytes) {
  thread_local std::array<Memory, 6> by_purpose;
  Memory& memory = by_purpose.at(static_cast<std::size_t>(purpose));
  if (memory.bytes() < bytes) memory = Memory(bytes);
  return memory.data();
}

ArenaPool::Loan ArenaPool::borrow(int64_t bytes, int64_t limit) {
  std::unique_lock lock(mutex_);
  returned_.wait(lock, [&] { return lent_bytes_ == 0 || lent_bytes_ + bytes <= limit; });
  auto arena = std::make_unique<Memory>();
  if (const auto fitting = idle_.lower_bound(bytes); fitting != idle_.end()) {
    *arena = std::move(idle_.extract(fitting).mapped());
  } else {
    idle_.clear();
    *arena = Memory(bytes);
  }
  lent_bytes_ += arena->bytes();
  const auto give_back = [this](Memory* lent) {
    const std::unique_ptr<Memory> memory(lent);
    const std::scoped_lock guard(mutex_);
    lent_bytes_ -= memory->bytes();
    idle_.emplace(memory->bytes(), std::move(*memory));
    returned_.notify_all();
  };
  return {arena.release(), give_back};
}

std::shared_ptr<const Memory> WeightStore::packed(const Tensor& weights, std::string_view layout,
                                                  const std::function<Memory()>& pack) {
  const std::uint64_t hash = hash_of(weights.bytes(), hash_of(to_string(weights.shape()), hash_of(layout)));
  std::unique_lock lock(mutex_);
  if (std::shared_ptr<const Memory> known = by_hash_[hash].lock()) return known;
  lock.unlock();
  auto fresh = std::make_shared<const Memory>(pack());
  lock.lock();
  if (std::shared_ptr<const Memory> known = by_hash_[hash].lock()) return known;  // Another thread packed them too.
  by_hash_[hash] = fresh;
  return fresh;
}

Tensor WeightStore::unpacked(const Tensor& weights) {
  const std::uint64_t hash = hash_of(weights.bytes(), hash_of(to_string(weights.shape())));
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const Tensor> kept = unpacked_by_hash_[hash].lock();
  if (!kept) unpacked_by_hash_[hash] = kept = std::make_shared<const Tensor>(weights);
  return {*kept, kept};
}

int WeightStore::largest_code(const LazyTensor& weights) {
  const std::string& name = weights.recipe().name;
  if (const std::scoped_lock lock(mutex_); largest_code_by_name_.contains(name)) return largest_code_by_name_[name];
  const int largest = largest_code_in(weights.made());
  const std::scoped_lock lock(mutex_);
  return largest_code_by_name_[name] = largest;
}

int LayerWeights::largest_code(const Tensor& weights) {
  const std::scoped_lock lock(mutex_);
  if (!largest_code_) largest_code_ = largest_code_in(weights);
  return *largest_code_;
}

std::shared_ptr<const Memory> LayerWeights::packed(const Tensor& weights, const std::string& layout,
                                                   const std::function<Memory()>& pack) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const Memory>& known = by_layout_[layout];
  if (!known) known = store_.packed(weights, layout, pack);
  return known;
}

}  // namespace anybatch::cpu
