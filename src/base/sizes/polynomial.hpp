#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace anybatch {

/// A polynomial with integer coefficients in numbered variables. Equal polynomials have equal terms. Arithmetic throws
/// std::overflow_error if a coefficient would not fit.
class Polynomial {
 public:
  explicit Polynomial(std::int64_t number = 0) { add({}, number); }
  static Polynomial variable(int number);

  bool operator==(const Polynomial&) const = default;
  bool operator<(const Polynomial& other) const { return terms_ < other.terms_; }

  /// Its value, if it has no variable.
  std::optional<std::int64_t> constant() const;
  /// The greatest common divisor of its coefficients.
  std::int64_t content() const;
  /// In ascending order.
  std::vector<int> variables() const;

  Polynomial operator+(const Polynomial& other) const;
  Polynomial operator-(const Polynomial& other) const { return *this + other * Polynomial(-1); }
  Polynomial operator*(const Polynomial& other) const;

  struct Division;
  /// Long division. The remainder has the terms that the divisor's leading term does not go into.
  Division divided_by(const Polynomial& divisor) const;

  Polynomial substituted(int variable, const Polynomial& replacement) const;
  /// A variable that can be isolated from `*this == 0`, and what it equals. Later variables are preferred.
  std::optional<std::pair<int, Polynomial>> solved() const;

  /// Nothing if the value would overflow.
  std::optional<std::int64_t> at(std::span<const std::int64_t> variables) const;
  /// Such as "12*length^2 + 1".
  std::string to_string(std::span<const std::string> names) const;

 private:
  /// A product of variables, in descending order.
  using Monomial = std::vector<int>;
  /// Graded lexicographic order, from the leading term down.
  struct Leads {
    bool operator()(const Monomial& a, const Monomial& b) const {
      return a.size() != b.size() ? a.size() > b.size() : a > b;
    }
  };

  void add(const Monomial& monomial, std::int64_t coefficient);

  std::map<Monomial, std::int64_t, Leads> terms_;  ///< No coefficient is 0.
};

struct Polynomial::Division {
  Polynomial quotient;
  Polynomial remainder;
};

}  // namespace anybatch
