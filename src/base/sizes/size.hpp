#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <concepts>

#include "base/shape.hpp"

namespace anybatch {

struct Formula;

/// A size, stride or offset. It is a number or, while a SizeTrace follows a model's free sizes, a formula of those.
///
/// Code treats it as an integer, and stays right for every size that the trace admits: a comparison gives the answer
/// for the traced sizes and records it as a guard, and a conversion to int64_t pins it at its value. Both
/// narrow what the plan serves, so code that can should keep a Size as it is, and ask `identical` rather than `==`.
class Size {
 public:
  constexpr Size() = default;
  template <std::integral T>
  constexpr Size(T number) : value_(static_cast<int64_t>(number)) {}

  operator int64_t() const { return formula_ == nullptr ? value_ : pinned(); }
  bool is_free() const { return formula_ != nullptr && has_variables(); }
  /// The value of a size that is known not to be free, for loops that cannot afford the conversion's test.
  int64_t number() const { return value_; }

  enum class Operation : std::uint8_t { add, subtract, multiply, divide, divide_formally };
  /// The signs that a difference may have, as a set.
  enum Signs : std::uint8_t { negative = 1, zero = 2, positive = 4 };

  Size& operator+=(Size other) {
    return *this = both_plain(other) ? Size(value_ + other.value_) : of(Operation::add, other);
  }
  Size& operator-=(Size other) {
    return *this = both_plain(other) ? Size(value_ - other.value_) : of(Operation::subtract, other);
  }
  Size& operator*=(Size other) {
    return *this = both_plain(other) ? Size(value_ * other.value_) : of(Operation::multiply, other);
  }
  Size& operator/=(Size other) {
    return *this = both_plain(other) ? Size(value_ / other.value_) : of(Operation::divide, other);
  }
  Size operator-() const { return Size() -= *this; }

  /// Whether `*this - other` has one of these signs.
  bool compares(Size other, unsigned signs) const {
    const Signs sign = value_ < other.value_ ? negative : value_ == other.value_ ? zero : positive;
    const bool holds = (signs & sign) != 0;
    if (!both_plain(other)) guard(other, holds ? signs : ~signs);
    return holds;
  }

  /// Whether two sizes are equal whatever the free sizes are. For choices whose other branch is right for equal ones.
  friend bool identical(Size a, Size b);
  /// a / b where that is exact. Otherwise the part of `a` that b goes into term by term: 3n + 5 has n in it 3 times,
  /// however large n is. What is left over is not negative if `a` is not.
  friend Size formal_quotient(Size a, Size b);
  /// Whether a > b when the free sizes are large. It records no guard, so it is for choices that are right either way.
  friend bool tends_to_exceed(Size a, Size b);
  /// The largest number that is sure to divide it, whatever the free sizes are. It records no guard.
  friend int64_t known_divisor(Size size);
  friend std::string to_string(Size size);

 private:
  friend class SizeTrace;
  friend class SizeValues;

  bool both_plain(Size other) const { return formula_ == nullptr && other.formula_ == nullptr; }
  bool has_variables() const;
  int64_t pinned() const;
  Size of(Operation operation, Size other) const;
  void guard(Size other, unsigned signs) const;

  int64_t value_ = 0;  ///< At the sizes that are traced.
  Formula* formula_ = nullptr;
};

bool identical(Size a, Size b);
Size formal_quotient(Size a, Size b);
bool tends_to_exceed(Size a, Size b);
int64_t known_divisor(Size size);
std::string to_string(Size size);

/// A Size with another, or with an integer. As templates, the operators below are preferred to the built-in ones.
template <class A, class B>
concept SizeOperands = (std::same_as<A, Size> && (std::same_as<B, Size> || std::integral<B>)) ||
                       (std::integral<A> && std::same_as<B, Size>);

// clang-format off
template <class A, SizeOperands<A> B> Size operator+(A a, B b) { return Size(a) += b; }
template <class A, SizeOperands<A> B> Size operator-(A a, B b) { return Size(a) -= b; }
template <class A, SizeOperands<A> B> Size operator*(A a, B b) { return Size(a) *= b; }
template <class A, SizeOperands<A> B> Size operator/(A a, B b) { return Size(a) /= b; }
template <class A, SizeOperands<A> B> Size operator%(A a, B b) { return a - a / b * b; }
template <class A, SizeOperands<A> B> bool operator==(A a, B b) { return Size(a).compares(b, Size::zero); }
template <class A, SizeOperands<A> B> bool operator!=(A a, B b) { return !Size(a).compares(b, Size::zero); }
template <class A, SizeOperands<A> B> bool operator<(A a, B b) { return Size(a).compares(b, Size::negative); }
template <class A, SizeOperands<A> B> bool operator>=(A a, B b) { return !(a < b); }
template <class A, SizeOperands<A> B> bool operator>(A a, B b) { return b < a; }
template <class A, SizeOperands<A> B> bool operator<=(A a, B b) { return !(b < a); }
template <class A, SizeOperands<A> B> Size ceil_div(A a, B b) { return (a + b - 1) / b; }
template <class A, SizeOperands<A> B> Size round_up(A a, B multiple) { return ceil_div(a, multiple) * multiple; }
// clang-format on
inline Size abs(Size size) { return size < 0 ? -size : size; }

/// A shape, or strides, of Sizes. Converting it to a Shape pins them all.
struct Sizes : std::vector<Size> {
  using std::vector<Size>::vector;
  template <std::same_as<Shape> Numbers>
  Sizes(const Numbers& numbers) : std::vector<Size>(numbers.begin(), numbers.end()) {}

  operator Shape() const { return {begin(), end()}; }
  friend bool operator==(const Sizes& a, const Sizes& b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }
};

bool identical(const Sizes& a, const Sizes& b);
bool is_free(const Sizes& sizes);

// As for a Shape.
Size element_count(const Sizes& shape);
Sizes dense_strides(const Sizes& shape);
std::string to_string(const Sizes& shape);

}  // namespace anybatch

template <std::integral T>
struct std::common_type<anybatch::Size, T> : std::type_identity<anybatch::Size> {};
template <std::integral T>
struct std::common_type<T, anybatch::Size> : std::type_identity<anybatch::Size> {};

template <>
struct fmt::formatter<anybatch::Size> : fmt::formatter<std::string_view> {
  fmt::format_context::iterator format(anybatch::Size size, fmt::format_context& context) const;
};
