#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "graph/codes.hpp"

namespace anybatch {

/// A constant that is made only when it is read, because it is larger than what it is made from, or is a copy of
/// something large. A back end that packs weights can then make and drop them one at a time. Thread-safe.
class LazyTensor {
 public:
  struct Recipe {
    std::string name;  ///< Stands for its values, among those of one model.
    std::function<Tensor()> make;
    /// The same values, if they are stored in a few bits, but for any rounding to a 16-bit type. All codes are finite.
    std::optional<StoredCodes> stored;
    /// Those, if they are f32 filters that kernels can take so. The LazyTensor finds this from its shape.
    std::optional<BlockCodes> codes;
    /// The 16-bit floats that it is a widening of, if any, perhaps in another shape.
    std::shared_ptr<const LazyTensor> halves;
  };

  LazyTensor(DType dtype, Shape shape, Recipe recipe)
      : dtype_(dtype), shape_(std::move(shape)), recipe_(std::move(recipe)) {
    recipe_.codes = recipe_.stored && dtype == DType::f32 ? recipe_.stored->as_filters(shape_) : std::nullopt;
  }
  /// `whole` under another shape.
  LazyTensor(std::shared_ptr<const LazyTensor> whole, Shape shape)
      : LazyTensor(whole->dtype_, std::move(shape), whole->recipe_) {
    whole_ = std::move(whole);
  }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Recipe& recipe() const { return recipe_; }
  /// Made at each call, unless it is kept already.
  Tensor made() const {
    if (const std::scoped_lock lock(mutex_); kept_) return *kept_;
    return (whole_ ? whole_->made() : recipe_.make()).reshaped(shape_);
  }
  /// Made at the first call.
  const Tensor& kept() const {
    std::unique_lock lock(mutex_);
    if (kept_) return *kept_;
    lock.unlock();  // A thread that waits within `make` may steal a task that wants this tensor too.
    Tensor tensor = whole_ ? whole_->kept().reshaped(shape_) : made();
    lock.lock();
    return kept_ ? *kept_ : kept_.emplace(std::move(tensor));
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
