#pragma once

#include <array>
#include <deque>
#include <unordered_map>

#include "base/sizes/polynomial.hpp"
#include "base/sizes/size.hpp"

namespace anybatch {

class SizeTrace;

/// What a free Size is, in the variables of its trace.
struct Formula {
  SizeTrace* trace = nullptr;
  int number = 0;  ///< Among the formulas of its trace.
  Polynomial polynomial;
  /// Its guard: the signs for which every comparison that was made comes out the same.
  unsigned signs = Size::negative | Size::zero | Size::positive;
};

/// What the formulas of a trace come to for some free sizes.
class SizeValues {
 public:
  SizeValues() = default;
  explicit SizeValues(std::vector<int64_t> by_formula) : by_formula_(std::move(by_formula)) {}

  int64_t operator()(Size size) const {
    return size.formula_ == nullptr ? size.value_ : by_formula_[size.formula_->number];
  }
  Sizes operator()(Sizes sizes) const {
    for (Size& size : sizes) size = (*this)(size);
    return sizes;
  }

 private:
  std::vector<int64_t> by_formula_;
};

/// Follows free sizes through the compiler while it works on one example of them, as a tracing JIT follows values.
///
/// At any sizes that pass the guards, the compiler would have taken the same path, so its result holds for those too.
/// Nothing that it decided depends on the example otherwise: a sample gets the same plan whichever size came first.
/// It must outlive its Sizes. Only one thread may use those until it is sealed.
class SizeTrace {
 public:
  SizeTrace() = default;
  SizeTrace(const SizeTrace&) = delete;
  SizeTrace& operator=(const SizeTrace&) = delete;

  /// A new free size. All of them are added before any arithmetic.
  Size add_symbol(std::string name, int64_t example);
  /// Whether some symbol has had to become a number.
  bool has_pins() const;
  /// Ends the tracing, and gives the example's sizes. Free sizes can then only be evaluated: anything else that would
  /// have added a formula or a guard is an internal error, where it would otherwise take the example for all sizes.
  SizeValues seal();
  /// Nothing unless these values of the symbols pass the guards.
  std::optional<SizeValues> at(std::span<const int64_t> symbols) const;

  // What Size is made of.
  Size result_of(Size::Operation operation, Size a, Size b);
  void guard(Size a, Size b, unsigned signs);
  bool tends_to_be_positive(const Formula& formula) const;
  std::string to_string(const Formula& formula) const { return formula.polynomial.to_string(names_); }

 private:
  /// An operation with its operands. A free one is given by its formula, and any other by its value.
  struct Key {
    Size::Operation operation;
    std::array<const Formula*, 2> formulas;
    std::array<int64_t, 2> values;

    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    std::size_t operator()(const Key& key) const;
  };

  /// The symbols followed by the quotients. Nothing if one of those is undefined.
  std::optional<Shape> variables_at(Shape symbols) const;
  static Polynomial polynomial_of(Size size);
  Polynomial compute(Size::Operation operation, Size a, Size b);
  /// a / b as C++ rounds it, with a variable for what is not a polynomial.
  Polynomial quotient(Size a, Size b);
  Polynomial add_variable(std::string name, int64_t example);
  Size size_of(const Polynomial& polynomial);
  /// Solves `zero == 0` for a variable, so that sizes that were found equal are identical from then on. If it cannot,
  /// it fixes variables at their examples.
  void eliminate_by(const Formula& zero);
  void substitute(int variable, const Polynomial& meaning);

  // The variables are the symbols, and then quotients of polynomials in earlier variables.
  std::vector<std::string> names_;
  std::vector<int64_t> examples_;
  std::vector<std::pair<Polynomial, Polynomial>> quotients_;
  /// For each variable, what it has come to equal: at first, itself.
  std::vector<Polynomial> meanings_;

  std::deque<Formula> formulas_;
  std::map<Polynomial, Formula*> by_polynomial_;
  std::unordered_map<Key, Size, KeyHash> results_;
  bool is_sealed_ = false;
};

}  // namespace anybatch
