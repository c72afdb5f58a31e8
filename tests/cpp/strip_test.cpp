// Random loop nests, run over strips and by the plain meaning of each step. All values are small whole numbers, so the
// order of sums cannot matter.
#include <algorithm>

#include "cpu_support.hpp"
#include "interpreter/strip/program.hpp"

namespace anybatch {
namespace {

constexpr int64_t largest_index = 5;

class RandomNest {
 public:
  explicit RandomNest(unsigned seed) : random_(seed) {
    const int outer = 1 + below(3);
    nest.inner_loops = below(3);
    int64_t room = 6000;
    for (int loop = 0; loop < outer + nest.inner_loops; ++loop) {
      nest.loops.push_back(std::min(room, one_of({1, 2, 3, 3, 5, 16, 19, 32, 48, 70, 1100})));
      room /= nest.loops.back();
    }
    std::ranges::shuffle(nest.loops, random_);

    int result = load();
    for (int i = below(4); i > 0; --i) result = extended(result);
    if (nest.inner_loops > 0) result = reduced(result);
    const bool stores_each_turn = nest.inner_loops > 0 && below(2) == 0;
    if (stores_each_turn) result = add({ScalarOp::sub, DType::f32, {first_value_, result}});
    if (stores_each_turn && below(2) == 0) add({ScalarOp::max, DType::f32, {result, reduced(result, ReduceOp::min)}});

    Axes order = axis_range(0, stores_each_turn ? outer + nest.inner_loops : outer);
    if (below(3) == 0) std::ranges::shuffle(order, random_);
    nest.store.at.strides = select_axes(dense_strides(select_axes(nest.loops, order)), inverse(order));
    nest.store.at.strides.resize(nest.loops.size());
    nest.store.buffer = static_cast<int>(buffers.size());
    stored = element_count(select_axes(nest.loops, order));
  }

  LoopNest nest;
  std::vector<Tensor> buffers;
  int64_t stored = 0;

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }
  int64_t one_of(const Shape& choices) { return choices[random_() % choices.size()]; }

  int add(Step step) {
    nest.steps.push_back(std::move(step));
    return static_cast<int>(nest.steps.size()) - 1;
  }

  int reduced(int x, std::optional<ReduceOp> op = {}) {
    return add({step::Reduce{op.value_or(below(2) == 0 ? ReduceOp::sum : ReduceOp::max)}, DType::f32, {x}});
  }

  int extended(int x) {
    const int other = below(4) == 0 ? add({literal(DType::f32, 3)}) : load();
    if (below(4) == 0) {
      return add({ScalarOp::select, DType::f32, {add({step::Inside{bounds()}, DType::boolean}), x, other}});
    }
    return below(3) == 0 ? in_formula(x, other) : binary(below(2) == 0 ? ScalarOp::add : ScalarOp::max, x, other);
  }

  int binary(ScalarOp op, int a, int b) {
    if (below(4) == 0) std::swap(a, b);
    return add({op, DType::f32, {a, b}});
  }

  /// The steps that the interpreter fuses, or nearly those. The result is kept small.
  int in_formula(int x, int other) {
    using enum ScalarOp;
    const auto plus = [&](int a, int b) { return binary(ScalarOp::add, a, b); };
    const int centred = binary(sub, x, other);
    const int product = binary(mul, x, other);
    int y = 0;
    switch (below(6)) {
      case 0: y = plus(binary(mul, binary(mul, centred, load()), load()), load()); break;
      case 1: y = binary(mul, centred, below(2) == 0 ? centred : load()); break;
      case 2: y = plus(product, binary(mul, load(), x)); break;
      case 3: y = binary(max, plus(product, load()), load()); break;
      case 4: y = this->add({select, DType::f32, {this->add({less, DType::boolean, {x, load()}}), product, x}}); break;
      default: y = binary(below(2) == 0 ? mul : ScalarOp::add, product, load());
    }
    const auto limit = [&](double value) { return this->add({literal(DType::f32, value)}); };
    return binary(max, binary(min, y, limit(99)), limit(-99));
  }

  std::vector<Bound> bounds() {
    std::vector<Bound> all(1 + below(2));
    for (Bound& bound : all) {
      bound.position.offset = below(7) - 3;
      bound.size = one_of({2, 15, 60});
      for (std::size_t i = 0; i < nest.loops.size(); ++i) bound.position.strides.push_back(one_of({0, 0, 0, 1, 2, -1}));
    }
    return all;
  }

  /// Into a new buffer that is just large enough.
  Access access(DType dtype, int64_t further) {
    Affine at{0, dense_strides(nest.loops)};
    int64_t size = 1 + further;
    const bool is_dense = below(3) == 0;
    for (std::size_t loop = 0; loop < nest.loops.size(); ++loop) {
      int64_t stride = at.strides[loop];
      if (!is_dense) at.strides[loop] = stride = one_of({stride, stride, stride, 0, 0, 1, 2, 33, -1});
      size += std::abs(stride) * (nest.loops[loop] - 1);
      at.offset += std::max<int64_t>(-stride, 0) * (nest.loops[loop] - 1);
    }
    Tensor& buffer = buffers.emplace_back(fenced(dtype, {size}));
    visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
      if constexpr (std::is_arithmetic_v<T>) {
        for (T& x : buffer.mutable_values<T>()) x = static_cast<T>(below(largest_index + 1));
      }
    });
    return {static_cast<int>(buffers.size()) - 1, at};
  }

  int load() {
    Step step{{}, below(3) == 0 ? DType::u8 : DType::f32};
    if (below(4) == 0) step.operands = {add({step::Load{access(DType::i64, 0)}, DType::i64})};
    step::Load load{access(step.dtype, step.operands.empty() ? 0 : largest_index)};
    if (below(3) == 0) load.guards = bounds();
    step.action = load;
    const int x = add({ScalarOp::cast, DType::f32, {add(step)}});
    if (first_value_ < 0) first_value_ = x;
    return x;
  }

  std::mt19937 random_;
  int first_value_ = -1;
};

bool all_hold(const std::vector<Bound>& bounds, const Shape& at) {
  return std::ranges::all_of(bounds, [&](const Bound& bound) {
    const int64_t position = bound.position.offset + dot(at, bound.position.strides);
    return position >= 0 && position < bound.size;
  });
}

double applied(ScalarOp op, const std::vector<double>& x) {
  switch (op) {
    case ScalarOp::add: return x[0] + x[1];
    case ScalarOp::sub: return x[0] - x[1];
    case ScalarOp::mul: return x[0] * x[1];
    case ScalarOp::less: return x[0] < x[1] ? 1 : 0;
    case ScalarOp::min: return std::min(x[0], x[1]);
    case ScalarOp::max: return std::max(x[0], x[1]);
    case ScalarOp::select: return x[0] != 0 ? x[1] : x[2];
    default: return x[0];
  }
}

/// A step's value at each turn of the loops, given those of the steps before it.
std::vector<double> plain_values(const RandomNest& test, const Step& step,
                                 const std::vector<std::vector<double>>& before) {
  const Shape& loops = test.nest.loops;
  std::vector<double> values;
  std::vector<double> x(step.operands.size());
  for_each_index(loops, [&](const Shape& at) {
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = before[step.operands[i]][values.size()];
    const auto load = [&](const step::Load& from) {
      if (!all_hold(from.guards, at)) return 0.;
      const int64_t index =
          from.from.at.offset + dot(at, from.from.at.strides) + static_cast<int64_t>(x.empty() ? 0 : x[0]);
      const Literal element = element_of(test.buffers[from.from.buffer], index);
      return is_float(element.dtype) ? element.real : static_cast<double>(element.integer);
    };
    values.push_back(std::visit(
        Overloaded{load, [](const Literal& number) { return number.real; }, [&](ScalarOp op) { return applied(op, x); },
                   [&](const step::Inside& inside) { return all_hold(inside.bounds, at) ? 1. : 0.; },
                   [&](const auto&) { return x[0]; }},
        step.action));
  });
  if (const auto* reduce = std::get_if<step::Reduce>(&step.action)) {
    const int64_t turns = element_count(Shape(loops.end() - test.nest.inner_loops, loops.end()));
    const auto join = [&](double a, double b) { return applied(combiner(reduce->function), {a, b}); };
    for (auto first = values.begin(); first != values.end(); first += turns) {
      std::fill_n(first, turns, std::accumulate(first + 1, first + turns, *first, join));
    }
  }
  return values;
}

TEST(Strips, RandomNestsGiveWhatTheirStepsMean) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    const RandomNest test(seed);
    std::vector<std::vector<double>> values;
    values.reserve(test.nest.steps.size());
    for (const Step& step : test.nest.steps) values.push_back(plain_values(test, step, values));
    std::vector<float> wanted(test.stored);
    const double* next = values.back().data();
    for_each_index(test.nest.loops,
                   [&](const Shape& at) { wanted[dot(at, test.nest.store.at.strides)] = static_cast<float>(*next++); });

    std::vector<SampleArray> buffers(test.buffers.size());
    std::ranges::transform(test.buffers, buffers.begin(),
                           [](const Tensor& x) { return SampleArray{x.bytes().data()}; });
    at_each_level([&] {
      Tensor result = fenced(DType::f32, {test.stored});
      const StripProgram program(test.nest);
      program.run({buffers, result.mutable_bytes().data()}, 0, program.blocks());
      ASSERT_TRUE(values_of<float>(result) == wanted) << "seed " << seed << "\n" << to_string(test.nest);
    });
  }
}

}  // namespace
}  // namespace anybatch
