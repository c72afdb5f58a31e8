#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "base/shape.hpp"

namespace anybatch {
class LazyTensor;
}

namespace anybatch::cpu {

/// Aligned memory with unset contents, on huge pages if it is large. A vector may be read past its end.
class Memory {
 public:
  Memory() = default;
  explicit Memory(int64_t bytes);

  std::byte* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }

 private:
  struct Free {
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Free> data_;
  int64_t bytes_ = 0;
};

enum class Scratch : std::uint8_t { operand, rows, sums, pixels, weights, filter_points };

/// A thread-local buffer, valid until the thread asks for the same purpose again. Callers size it to stay in cache.
std::byte* scratch_bytes(Scratch purpose, int64_t bytes);

template <class T>
T* scratch(Scratch purpose, int64_t count) {
  return reinterpret_cast<T*>(scratch_bytes(purpose, count * static_cast<int64_t>(sizeof(T))));
}

/// Lends arenas to runs and keeps them afterwards, since faulting in fresh pages can take longer than a run.
class ArenaPool {
 public:
  using Loan = std::unique_ptr<Memory, std::function<void(Memory*)>>;

  /// Waits until all that is lent leaves room for `bytes` under `limit`.
  Loan borrow(int64_t bytes, int64_t limit);

 private:
  std::mutex mutex_;
  std::condition_variable returned_;
  std::multimap<int64_t, Memory> idle_;  ///< By size.
  int64_t lent_bytes_ = 0;
};

/// Packed weights, keyed by content, so that the plans for different input sizes share one copy.
class WeightStore {
 public:
  /// `layout` is part of the key, so it must name everything besides the weights that `pack` depends on.
  std::shared_ptr<const Memory> packed(const Tensor& weights, std::string_view layout,
                                       const std::function<Memory()>& pack);
  /// The one copy of weights that have to be kept as they are.
  Tensor unpacked(const Tensor& weights);
  /// The greatest magnitude among i8 weights, which are made for it only once.
  int largest_code(const LazyTensor& weights);

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<const Memory>> by_hash_;
  std::map<std::uint64_t, std::weak_ptr<const Tensor>> unpacked_by_hash_;
  std::map<std::string, int> largest_code_by_name_;
};

/// The packed forms of one layer's weights. It spares a new size from hashing them again. Thread-safe.
class LayerWeights {
 public:
  explicit LayerWeights(WeightStore& store) : store_(store) {}

  std::shared_ptr<const Memory> packed(const Tensor& weights, const std::string& layout,
                                       const std::function<Memory()>& pack);
  /// The greatest magnitude among i8 weights.
  int largest_code(const Tensor& weights);
  int largest_code(const LazyTensor& weights) { return store_.largest_code(weights); }

 private:
  WeightStore& store_;
  std::mutex mutex_;
  std::optional<int> largest_code_;
  std::map<std::string, std::shared_ptr<const Memory>> by_layout_;
};

}  // namespace anybatch::cpu
