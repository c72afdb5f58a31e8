#include "base/sizes/size.hpp"

#include <fmt/format.h>

#include "base/sizes/trace.hpp"

namespace anybatch {

bool Size::has_variables() const { return !formula_->polynomial.constant(); }

int64_t Size::pinned() const {
  guard(value_, zero);
  return value_;
}

Size Size::of(Operation operation, Size other) const {
  // Sizes that were pinned are numbers, and leave the trace alone.
  if (!is_free() && !other.is_free()) {
    switch (operation) {
      case Operation::add: return value_ + other.value_;
      case Operation::subtract: return value_ - other.value_;
      case Operation::multiply: return value_ * other.value_;
      default:
        if (other.value_ != 0) return value_ / other.value_;
    }
  }
  return (formula_ != nullptr ? formula_ : other.formula_)->trace->result_of(operation, *this, other);
}

void Size::guard(Size other, unsigned signs) const {
  if (!is_free() && !other.is_free()) return;
  (formula_ != nullptr ? formula_ : other.formula_)->trace->guard(*this, other, signs);
}

bool identical(Size a, Size b) { return a.value_ == b.value_ && !(a - b).is_free(); }

Size formal_quotient(Size a, Size b) {
  if (a.both_plain(b)) return a / b;
  const Size quotient = a.of(Size::Operation::divide_formally, b);
  for (const Size candidate : {quotient, quotient - 1}) {
    if (candidate >= 0 && a >= candidate * b) return candidate;
  }
  return a / b;
}

bool tends_to_exceed(Size a, Size b) {
  if (a.both_plain(b)) return a.value_ > b.value_;
  const Size difference = a - b;
  return difference.is_free() ? difference.formula_->trace->tends_to_be_positive(*difference.formula_)
                              : a.value_ > b.value_;
}

int64_t known_divisor(Size size) {
  return size.formula_ != nullptr ? size.formula_->polynomial.content() : std::abs(size.value_);
}

std::string to_string(Size size) {
  return size.is_free() ? size.formula_->trace->to_string(*size.formula_) : std::to_string(size.value_);
}

bool identical(const Sizes& a, const Sizes& b) {
  return std::ranges::equal(a, b, [](Size x, Size y) { return identical(x, y); });
}

bool is_free(const Sizes& sizes) { return std::ranges::any_of(sizes, &Size::is_free); }

Size element_count(const Sizes& shape) {
  Size count = 1;  // Of the sizes other than 0, as for a Shape.
  bool is_empty = false;
  for (const Size size : shape) {
    int64_t product = 0;
    const bool fits = size >= 0 && !__builtin_mul_overflow(count.number(), size.number(), &product) &&
                      (size == 0 || (count *= size) <= max_elements);
    if (!fits) return element_count(Shape(shape));  // Which refuses it.
    is_empty = is_empty || product == 0;
  }
  return is_empty ? Size() : count;
}

Sizes dense_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

std::string to_string(const Sizes& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace anybatch

fmt::format_context::iterator fmt::formatter<anybatch::Size>::format(anybatch::Size size,
                                                                     fmt::format_context& context) const {
  return fmt::formatter<std::string_view>::format(to_string(size), context);
}
