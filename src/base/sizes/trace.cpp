#include "base/sizes/trace.hpp"

#include <stdexcept>

#include "base/error.hpp"

namespace anybatch {
namespace {

/// No formula may pass this, so that a number beyond it, such as Slice's "to the end", is compared with no guard.
constexpr int64_t largest = int64_t{1} << 61;

bool is_moderate(int64_t value) { return value > -largest && value < largest; }

Size::Signs sign_of(int64_t value) { return value < 0 ? Size::negative : value == 0 ? Size::zero : Size::positive; }

}  // namespace

std::size_t SizeTrace::KeyHash::operator()(const Key& key) const {
  auto hash = static_cast<std::size_t>(key.operation);
  for (int i = 0; i < 2; ++i) hash = hash * 1'000'003 + std::hash<const Formula*>()(key.formulas[i]) + key.values[i];
  return hash;
}

Size SizeTrace::add_symbol(std::string name, int64_t example) {
  ensure(quotients_.empty(), "a trace's symbols come before its arithmetic");
  return size_of(add_variable(std::move(name), example));
}

Polynomial SizeTrace::add_variable(std::string name, int64_t example) {
  names_.push_back(std::move(name));
  examples_.push_back(example);
  return meanings_.emplace_back(Polynomial::variable(static_cast<int>(meanings_.size())));
}

Polynomial SizeTrace::polynomial_of(Size size) {
  return size.formula_ != nullptr ? size.formula_->polynomial : Polynomial(size.value_);
}

Size SizeTrace::size_of(const Polynomial& polynomial) {
  Size size = polynomial.at(examples_).value_or(largest);
  if (polynomial.constant()) return size;
  if (!is_moderate(size.value_)) throw std::overflow_error("a free size overflows");
  Formula*& formula = by_polynomial_[polynomial];
  if (formula == nullptr)
    formula = &formulas_.emplace_back(Formula{this, static_cast<int>(formulas_.size()), polynomial});
  size.formula_ = formula;
  return size;
}

Size SizeTrace::result_of(Size::Operation operation, Size a, Size b) {
  ensure(!is_sealed_, "free sizes are only evaluated once their trace is sealed");
  const Key key{operation, {a.formula_, b.formula_}, {a.value_, b.value_}};
  if (const auto found = results_.find(key); found != results_.end()) return found->second;
  const Size result = size_of(compute(operation, a, b));
  return results_[key] = result;
}

Polynomial SizeTrace::compute(Size::Operation operation, Size a, Size b) {
  switch (operation) {
    case Size::Operation::add: return polynomial_of(a) + polynomial_of(b);
    case Size::Operation::subtract: return polynomial_of(a) - polynomial_of(b);
    case Size::Operation::multiply: return polynomial_of(a) * polynomial_of(b);
    case Size::Operation::divide: return quotient(a, b);
    case Size::Operation::divide_formally: break;
  }
  return polynomial_of(a).divided_by(polynomial_of(b)).quotient;
}

Polynomial SizeTrace::quotient(Size a, Size b) {
  if (b == 0) throw std::domain_error("a free size is divided by 0");
  if (!a.is_free() && !b.is_free()) return Polynomial(a.value_ / b.value_);
  const auto [whole, rest] = polynomial_of(a).divided_by(polynomial_of(b));
  if (rest == Polynomial()) return whole;
  if (a < 0 || b < 0) return polynomial_of((a < 0) == (b < 0) ? abs(a) / abs(b) : -(abs(a) / abs(b)));

  // Whole multiples of the divisor are taken out, so that (n - 2) / 2 + 1 and n / 2 are one formula.
  Size times = size_of(whole);
  const Polynomial divisor = polynomial_of(b);
  if (!b.is_free()) {
    const int64_t offset = rest.at(Shape(examples_.size(), 0)).value_or(0);
    if (offset < 0) times -= 1;
    if (rest.constant()) return polynomial_of(times);
  }
  const std::pair fraction(polynomial_of(a - times * b), divisor);
  const auto known = std::ranges::find(quotients_, fraction) - quotients_.begin();
  const std::size_t variable = examples_.size() - quotients_.size() + known;
  if (variable == examples_.size()) {
    const auto factor = [&](const Polynomial& p) {
      const std::string text = p.to_string(names_);
      return text.find_first_of(" *") == std::string::npos ? text : "(" + text + ")";
    };
    // A name holds those of earlier quotients, so in a chain they would double with each.
    constexpr std::size_t longest_name = 60;
    const std::string name = fmt::format("({}/{})", factor(fraction.first), factor(divisor));
    add_variable(name.size() <= longest_name ? name : fmt::format("q{}", known), a.value_ / b.value_ - times.value_);
    quotients_.push_back(fraction);
  }
  return polynomial_of(times) + meanings_[variable];
}

void SizeTrace::guard(Size a, Size b, unsigned signs) {
  if (!is_moderate(a.value_) || !is_moderate(b.value_)) return;
  Formula* difference = (a - b).formula_;
  if (difference == nullptr || (difference->signs & signs) == difference->signs) return;
  difference->signs &= signs;
  if ((signs & (Size::negative | Size::positive)) == 0) eliminate_by(*difference);
}

void SizeTrace::eliminate_by(const Formula& zero) {
  while (!zero.polynomial.constant()) {
    const int last = zero.polynomial.variables().back();
    const auto [variable, meaning] = zero.polynomial.solved().value_or(std::pair(last, Polynomial(examples_[last])));
    substitute(variable, meaning);
  }
}

void SizeTrace::substitute(int variable, const Polynomial& meaning) {
  for (Polynomial& each : meanings_) each = each.substituted(variable, meaning);
  by_polynomial_.clear();
  for (Formula& formula : formulas_) {
    formula.polynomial = formula.polynomial.substituted(variable, meaning);
    by_polynomial_.emplace(formula.polynomial, &formula);
  }
  results_.clear();  // A division may be exact now.
}

std::optional<Shape> SizeTrace::variables_at(Shape symbols) const {
  Shape variables = std::move(symbols);
  for (const auto& [dividend, divisor] : quotients_) {
    const std::optional<int64_t> a = dividend.at(variables);
    const int64_t b = divisor.at(variables).value_or(0);
    if (!a || b <= 0) return std::nullopt;
    variables.push_back(*a / b - (*a % b < 0 ? 1 : 0));
  }
  return variables;
}

bool SizeTrace::tends_to_be_positive(const Formula& formula) const {
  // Large enough to leave some frames of a sound or of a picture after all its strides.
  constexpr int64_t large = 8192;
  const std::optional<Shape> variables = variables_at(Shape(examples_.size() - quotients_.size(), large));
  return variables && formula.polynomial.at(*variables).value_or(0) > 0;
}

bool SizeTrace::has_pins() const {
  return std::any_of(meanings_.begin(), meanings_.end() - std::ssize(quotients_),
                     [](const Polynomial& meaning) { return meaning.constant().has_value(); });
}

SizeValues SizeTrace::seal() {
  is_sealed_ = true;
  const std::optional<SizeValues> sizes = at(std::span(examples_).first(examples_.size() - quotients_.size()));
  ensure(sizes.has_value(), "a trace admits the sizes that it was made at");
  return sizes.value_or(SizeValues());
}

std::optional<SizeValues> SizeTrace::at(std::span<const int64_t> symbols) const {
  const std::optional<Shape> found = variables_at({symbols.begin(), symbols.end()});
  if (!found) return std::nullopt;
  const Shape& variables = *found;
  for (std::size_t i = 0; i < variables.size(); ++i) {
    if (meanings_[i].at(variables) != variables[i]) return std::nullopt;
  }
  std::vector<int64_t> values;
  values.reserve(formulas_.size());
  for (const Formula& formula : formulas_) {
    const int64_t value = formula.polynomial.at(variables).value_or(largest);
    if (!is_moderate(value) || (formula.signs & sign_of(value)) == 0) return std::nullopt;
    values.push_back(value);
  }
  return SizeValues(std::move(values));
}

}  // namespace anybatch
