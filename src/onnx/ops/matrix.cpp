#include <algorithm>
#include <cctype>
#include <cmath>

#include "onnx/ops/quantized.hpp"
#include "onnx/ops/windows.hpp"

namespace anybatch::onnx {
namespace {

/// a times input 1, or its transpose, with 16-bit floats left as f32.
Value times_second_input(const NodeContext& node, const Value& a, bool flipped) {
  const Value& b = node.input(1);
  if (!b.is_constant() || b.rank() != 2 || widened(a).dtype() != DType::f32 ||
      widened(like(b, 0)).dtype() != DType::f32) {
    return matmul(widened(a), widened(flipped ? transposed(b) : b));
  }
  return linear(widened(a), node.prepared({1}, [&] { return widened(flipped ? b : transposed(b)); }));
}

Value lower_matmul(const NodeContext& node) {
  if (const std::optional<Value> integer = product_of_dequantized(node)) return *integer;
  return cast(times_second_input(node, node.input(0), false), node.input(0).dtype());
}

Value scaled(const Value& x, double factor) {
  if (factor == 1) return x;
  return is_float(x.dtype()) ? x * factor : cast(cast(x, DType::f64) * factor, x.dtype());
}

Value lower_gemm(const NodeContext& node) {
  const double alpha = node.real("alpha", 1);
  const double beta = node.real("beta", 1);
  const Value& given = node.input(0);
  const bool flips_a = node.flag("transA") && given.rank() > 1;
  node.input_of_rank(1, 2);
  if (alpha == 1 && beta == 1 && !flips_a) {
    if (const std::optional<Value> integer = product_of_dequantized(node)) return *integer;
  }
  Value y = scaled(times_second_input(node, flips_a ? transposed(given) : given, node.flag("transB")), alpha);
  if (node.has_input(2) && beta != 0) {
    require(broadcast_shape(y.shape(), node.input(2).shape()) == y.shape(), "C does not broadcast to the product");
    y = y + scaled(widened(node.input(2)), beta);
  }
  return cast(y, given.dtype());
}

/// A tensor with a label on each axis: a letter, or a negative number for an axis within an ellipsis.
struct Term {
  Value value;
  std::vector<int> labels;

  bool has(int label) const { return std::ranges::count(labels, label) > 0; }
  Axes axes_of(const std::vector<int>& wanted) const {
    Axes axes;
    for (const int label : wanted) axes.push_back(static_cast<int>(std::ranges::find(labels, label) - labels.begin()));
    return axes;
  }
  Sizes sizes_of(const std::vector<int>& wanted) const { return select_axes(value.shape(), axes_of(wanted)); }
};

template <class Keep>
std::vector<int> those(std::vector<int> labels, const Keep& keep) {
  std::erase_if(labels, [&](int label) { return !keep(label); });
  return labels;
}

std::vector<int> chain(std::initializer_list<std::vector<int>> parts) {
  std::vector<int> all;
  for (const std::vector<int>& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// An ellipsis stands for as many axes as bring the term to `rank`, or for `rank` axes in the output.
std::vector<int> labels_of(std::string_view text, int rank, bool is_output) {
  const std::size_t dots = text.find("...");
  std::vector<int> labels;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (i == dots) {
      const int count = is_output ? rank : rank - static_cast<int>(text.size() - 3);
      for (int label = -count; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else {
      require(std::isalpha(static_cast<unsigned char>(text[i])) != 0,
              "the equation holds something other than letters");
      labels.push_back(text[i]);
    }
  }
  if (!is_output && std::ssize(labels) != rank) throw invalid("the term '{}' does not fit {} axes", text, rank);
  return labels;
}

/// The diagonal along the axes that share a label.
Term without_repeats(const Term& term) {
  Term result;
  op::View view;
  const Sizes strides = dense_strides(term.value.shape());
  for (int axis = 0; axis < term.value.rank(); ++axis) {
    const int label = term.labels[axis];
    if (!result.has(label)) {
      result.labels.push_back(label);
      view.shape.push_back(term.value.dim(axis));
      view.strides.push_back(0);
    }
    const int kept = result.axes_of({label}).front();
    require(view.shape[kept] == term.value.dim(axis), "axes with one letter differ in size");
    view.strides[kept] += strides[axis];
  }
  result.value = result.labels == term.labels ? term.value : apply(view, {term.value});
  return result;
}

/// Sums over all the labels but `kept`, and puts those in that order.
Term summed_to(const Term& term, const std::vector<int>& kept) {
  const std::vector<int> others = those(term.labels, [&](int label) { return std::ranges::count(kept, label) == 0; });
  const Value total = others.empty() ? term.value : sum(term.value, term.axes_of(others));
  return {reshape(permute(total, term.axes_of(chain({kept, others}))), term.sizes_of(kept)), kept};
}

/// One matrix product, which keeps only the labels that are `needed` later.
Term contract(Term a, Term b, const Term& needed) {
  // An axis of size 1 broadcasts, which is the same as not having it.
  const auto stays = [&](const Term& term, const Term& other, int label) {
    if (!other.has(label)) return needed.has(label);
    return term.sizes_of({label}) != Sizes{1} || other.sizes_of({label}) == Sizes{1};
  };
  for (int pass = 0; pass < 2; ++pass) {
    a = summed_to(a, those(a.labels, [&](int label) { return stays(a, b, label); }));
    b = summed_to(b, those(b.labels, [&](int label) { return stays(b, a, label); }));
  }
  const auto batch = those(a.labels, [&](int label) { return b.has(label) && needed.has(label); });
  const auto inner = those(a.labels, [&](int label) { return b.has(label) && !needed.has(label); });
  const auto rows = those(a.labels, [&](int label) { return !b.has(label); });
  const auto columns = those(b.labels, [&](int label) { return !a.has(label); });
  require(a.sizes_of(chain({batch, inner})) == b.sizes_of(chain({batch, inner})),
          "axes with one letter differ in size");
  const auto matrices = [&](const Term& term, const std::vector<int>& down, const std::vector<int>& across) {
    return reshape(
        permute(term.value, term.axes_of(chain({batch, down, across}))),
        joined({term.sizes_of(batch), {element_count(term.sizes_of(down)), element_count(term.sizes_of(across))}}));
  };
  const Value left = matrices(a, rows, inner);
  const Value right = matrices(b, inner, columns);
  const Value product = inner.empty() ? left * right : cast(matmul(left, right), left.dtype());
  return {reshape(product, joined({a.sizes_of(batch), a.sizes_of(rows), b.sizes_of(columns)})),
          chain({batch, rows, columns})};
}

Value lower_einsum(const NodeContext& node) {
  std::string equation = node.text("equation");
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  const std::string left = equation.substr(0, arrow) + ',';
  require(std::ranges::count(left, ',') == node.input_count(), "the equation needs one term for each input");

  std::vector<Term> terms;
  std::map<int, int> uses;
  for (std::size_t start = 0; start < left.size(); start = left.find(',', start) + 1) {
    const Value& x = node.input(static_cast<int>(terms.size()));
    const Term term{x, labels_of(left.substr(start, left.find(',', start) - start), x.rank(), false)};
    for (const int label : term.labels) ++uses[label];
    terms.push_back(without_repeats(term));
  }
  std::vector<int> output;
  if (arrow != std::string::npos) {
    output = labels_of(equation.substr(arrow + 2), uses.empty() ? 0 : std::max(-uses.begin()->first, 0), true);
  } else {
    for (const auto& [label, count] : uses) {
      if (label < 0 || count == 1) output.push_back(label);
    }
  }
  for (const int label : output) {
    require(uses.contains(label) && std::ranges::count(output, label) == 1, "the output has a new or repeated letter");
  }

  Term result = terms.front();
  for (std::size_t i = 1; i < terms.size(); ++i) {
    Term needed{{}, output};
    for (std::size_t later = i + 1; later < terms.size(); ++later)
      needed.labels = chain({needed.labels, terms[later].labels});
    result = contract(result, terms[i], needed);
  }
  return summed_to(result, output).value;
}

/// By elimination with partial pivoting, which overwrites the matrix.
double determinant(std::span<double> m, int64_t n) {
  double product = 1;
  for (int64_t column = 0; column < n; ++column) {
    int64_t pivot = column;
    for (int64_t row = column + 1; row < n; ++row) {
      if (std::abs(m[row * n + column]) > std::abs(m[pivot * n + column])) pivot = row;
    }
    if (pivot != column) {
      std::ranges::swap_ranges(m.subspan(pivot * n, n), m.subspan(column * n, n));
      product = -product;
    }
    if (m[column * n + column] == 0) return 0;
    product *= m[column * n + column];
    for (int64_t row = column + 1; row < n; ++row) {
      const double factor = m[row * n + column] / m[column * n + column];
      for (int64_t i = column; i < n; ++i) m[row * n + i] -= factor * m[column * n + i];
    }
  }
  return product;
}

Value lower_det(const NodeContext& node) {
  const Value& x = node.input(0);
  const int64_t n = x.dim(-1);
  require(x.dim(-2) == n, "the matrices are not square");
  const Sizes shape = sizes(x, 0, x.rank() - 2);
  node.need_all_values({{x.dtype(), shape}});
  std::vector<double> elements = node.known_reals(0);
  std::vector<double> results(element_count(shape));
  for (int64_t i = 0; i < std::ssize(results); ++i)
    results[i] = determinant(std::span(elements).subspan(i * n * n, n * n), n);
  return numbers(x.dtype(), results, shape);
}

}  // namespace

Operators matrix_operators() {
  return {
      {"Det", lower_det, "", Trait::on_host},
      {"Einsum", lower_einsum, "equation", Trait::multiplies},
      {"Gemm", lower_gemm, "alpha beta transA transB", Trait::multiplies, {}, product_work<1>},
      {"MatMul", lower_matmul, "", Trait::multiplies, {}, product_work<1>},
  };
}

}  // namespace anybatch::onnx
