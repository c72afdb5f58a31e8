#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/shape.hpp"

namespace anybatch {

/// Filters [n, k] of a few bits each: weight = (code - zero) * scale, with a scale for each block along k.
struct BlockCodes {
  int bits = 4;            ///< 2, 4 or 8.
  int64_t block = 32;      ///< Its codes fill whole 32-bit words.
  bool has_zeros = false;  ///< If not, every zero is the middle code, 2^(bits - 1).

  struct Tensors {
    Tensor codes;   ///< u8 [n, blocks * block * bits / 8], the low bits first.
    Tensor scales;  ///< f32 [n, blocks], like the zeros.
    Tensor zeros;
  };
  std::function<Tensors()> make;
};

/// A constant that is made only when it is read, because it is larger than what it is made from, or is a copy of
/// something large. A back end that packs weights can then make and drop them one at a time. Thread-safe.
class LazyTensor {
 public:
  struct Recipe {
    std::string name;  ///< Stands for its values, among those of one model.
    std::function<Tensor()> make;
    std::optional<BlockCodes> codes;  ///< The same values, if they are filters that are stored so.
  };

  LazyTensor(DType dtype, Shape shape, Recipe recipe)
      : dtype_(dtype), shape_(std::move(shape)), recipe_(std::move(recipe)) {}
  /// `whole` under another shape.
  LazyTensor(std::shared_ptr<const LazyTensor> whole, Shape shape)
      : dtype_(whole->dtype_), shape_(std::move(shape)), recipe_(whole->recipe_), whole_(std::move(whole)) {}

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Recipe& recipe() const { return recipe_; }
  /// Made at the first call.
  const Tensor& kept() const {
    std::unique_lock lock(mutex_);
    if (kept_) return *kept_;
    lock.unlock();  // A thread that waits within `make` may steal a task that wants this tensor too.
    Tensor made = (whole_ ? whole_->kept() : recipe_.make()).reshaped(shape_);
    lock.lock();
    return kept_ ? *kept_ : kept_.emplace(std::move(made));
  }

 private:
  DType dtype_;
  Shape shape_;
  Recipe recipe_;
  std::shared_ptr<const LazyTensor> whole_;
  mutable std::mutex mutex_;
  mutable std::optional<Tensor> kept_;
};

}  // namespace anybatch
