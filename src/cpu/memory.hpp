#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "base/shape.hpp"

namespace anybatch::cpu {

/// What the system could give this process now without swapping.
int64_t free_memory();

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

enum class Scratch : std::uint8_t { operand, rows, sums, pixels };

/// This thread's own memory for one purpose, valid until it asks for that again. Sized to stay in its caches.
std::byte* scratch_bytes(Scratch purpose, int64_t bytes);

template <class T>
T* scratch(Scratch purpose, int64_t count) {
  return reinterpret_cast<T*>(scratch_bytes(purpose, count * static_cast<int64_t>(sizeof(T))));
}

/// Lends arenas to runs and keeps them afterwards, since fresh pages cost more than many a run.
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

/// Packed weights by content, so that the plans for different input sizes hold one copy between them.
class WeightStore {
 public:
  /// `layout` names all that `pack` depends on besides the weights.
  std::shared_ptr<const Memory> packed(const Tensor& weights, std::string_view layout,
                                       const std::function<Memory()>& pack);

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<const Memory>> by_hash_;
};

}  // namespace anybatch::cpu
