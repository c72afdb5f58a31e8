#include "base/sizes/polynomial.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>
#include <stdexcept>

namespace anybatch {
namespace {

void refuse_overflow(bool overflowed) {
  if (overflowed) throw std::overflow_error("a size's formula overflows");
}

}  // namespace

Polynomial Polynomial::variable(int number) {
  Polynomial result;
  result.add({number}, 1);
  return result;
}

void Polynomial::add(const Monomial& monomial, std::int64_t coefficient) {
  std::int64_t& sum = terms_[monomial];
  refuse_overflow(__builtin_add_overflow(sum, coefficient, &sum));
  if (sum == 0) terms_.erase(monomial);
}

std::optional<std::int64_t> Polynomial::constant() const {
  if (terms_.empty()) return 0;
  return terms_.begin()->first.empty() ? std::optional(terms_.begin()->second) : std::nullopt;
}

std::int64_t Polynomial::content() const {
  std::int64_t divisor = 0;
  for (const auto& [monomial, coefficient] : terms_) divisor = std::gcd(divisor, coefficient);
  return divisor;
}

std::vector<int> Polynomial::variables() const {
  std::set<int> found;
  for (const auto& [monomial, coefficient] : terms_) found.insert(monomial.begin(), monomial.end());
  return {found.begin(), found.end()};
}

Polynomial Polynomial::operator+(const Polynomial& other) const {
  Polynomial sum = *this;
  for (const auto& [monomial, coefficient] : other.terms_) sum.add(monomial, coefficient);
  return sum;
}

Polynomial Polynomial::operator*(const Polynomial& other) const {
  Polynomial product;
  for (const auto& [a, of_a] : terms_) {
    for (const auto& [b, of_b] : other.terms_) {
      Monomial monomial(a.size() + b.size());
      std::ranges::merge(a, b, monomial.begin(), std::greater{});
      std::int64_t coefficient = 0;
      refuse_overflow(__builtin_mul_overflow(of_a, of_b, &coefficient));
      product.add(monomial, coefficient);
    }
  }
  return product;
}

Polynomial::Division Polynomial::divided_by(const Polynomial& divisor) const {
  const auto& [leader, of_leader] = *divisor.terms_.begin();
  Division result;
  for (Polynomial rest = *this; !rest.terms_.empty();) {
    const auto [monomial, coefficient] = *rest.terms_.begin();
    if (std::ranges::includes(monomial, leader, std::greater{}) && coefficient / of_leader != 0) {
      Monomial others;
      std::ranges::set_difference(monomial, leader, std::back_inserter(others), std::greater{});
      Polynomial term;
      term.add(others, coefficient / of_leader);
      result.quotient = result.quotient + term;
      rest = rest - term * divisor;
    } else {
      result.remainder.add(monomial, coefficient);
      rest.terms_.erase(monomial);
    }
  }
  return result;
}

Polynomial Polynomial::substituted(int variable, const Polynomial& replacement) const {
  Polynomial result;
  for (const auto& [monomial, coefficient] : terms_) {
    Monomial others = monomial;
    const std::size_t power = std::erase(others, variable);
    Polynomial term;
    term.add(others, coefficient);
    for (std::size_t i = 0; i < power; ++i) term = term * replacement;
    result = result + term;
  }
  return result;
}

std::optional<std::pair<int, Polynomial>> Polynomial::solved() const {
  const std::vector<int> candidates = variables();
  for (const int candidate : std::views::reverse(candidates)) {
    const Polynomial rest = substituted(candidate, Polynomial());
    const std::optional<std::int64_t> factor = (*this - rest).divided_by(variable(candidate)).quotient.constant();
    if (!factor) continue;
    const Division isolated = rest.divided_by(Polynomial(-*factor));
    if (isolated.remainder == Polynomial()) return {{candidate, isolated.quotient}};
  }
  return std::nullopt;
}

std::optional<std::int64_t> Polynomial::at(std::span<const std::int64_t> variables) const {
  std::int64_t sum = 0;
  bool overflowed = false;
  for (const auto& [monomial, coefficient] : terms_) {
    std::int64_t term = coefficient;
    for (const int factor : monomial) overflowed |= __builtin_mul_overflow(term, variables[factor], &term);
    overflowed |= __builtin_add_overflow(sum, term, &sum);
  }
  return overflowed ? std::nullopt : std::optional(sum);
}

std::string Polynomial::to_string(std::span<const std::string> names) const {
  std::string text;
  for (const auto& [monomial, coefficient] : terms_) {
    const std::string sign = coefficient < 0 ? "-" : "+";
    text += text.empty() ? (coefficient < 0 ? sign : "") : fmt::format(" {} ", sign);
    std::string term = std::abs(coefficient) == 1 && !monomial.empty() ? "" : std::to_string(std::abs(coefficient));
    for (auto factor = monomial.begin(); factor != monomial.end();) {
      const std::ptrdiff_t power = std::ranges::count(monomial, *factor);
      term += (term.empty() ? "" : "*") + names[*factor] + (power > 1 ? fmt::format("^{}", power) : "");
      factor += power;
    }
    text += term;
  }
  return text.empty() ? "0" : text;
}

}  // namespace anybatch
