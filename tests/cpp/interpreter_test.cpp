#include <bit>
#include <cmath>
#include <limits>

#include "cpu_support.hpp"
#include "interpreter/arithmetic.hpp"
#include "interpreter/evaluate.hpp"
#include "interpreter/strip/program.hpp"

namespace anybatch {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

Tensor computed(const Op& op, const std::vector<Tensor>& operands) { return evaluate(op, operands); }

template <class T>
std::vector<T> mapped(ScalarOp op, const std::vector<T>& a, const std::vector<T>& b) {
  return values_of<T>(computed(op::Map{op, dtype_of<T>()}, {tensor_of(a), tensor_of(b)}));
}

template <class To, class From>
std::vector<To> converted(ScalarOp op, const std::vector<From>& x) {
  return values_of<To>(computed(op::Map{op, dtype_of<To>()}, {tensor_of(x)}));
}

Tensor run(const LoopNest& nest, const Tensor& x, const Shape& shape) {
  Tensor result = fenced(DType::f32, shape);
  const StripProgram program(nest);
  const std::array buffers{SampleArray{x.bytes().data()}};
  // In two calls, as two threads would.
  program.run({buffers, result.mutable_bytes().data()}, program.blocks() / 2, program.blocks());
  program.run({buffers, result.mutable_bytes().data()}, 0, program.blocks() / 2);
  return result;
}

void expect_within_ulps(ScalarOp op, double (*exact)(double), double ulps) {
  std::vector<float> xs{0.F, -0.F, 1.F, infinity, -infinity, not_a_number, 88.7F, 88.8F, -87.4F, -103.F};
  for (std::uint64_t bits = 1; bits < std::uint64_t{1} << 32; bits += 70001) {
    xs.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  }
  const std::vector<float> ys = converted<float>(op, xs);
  for (std::size_t i = 0; i < xs.size(); ++i) {
    const double wanted = exact(xs[i]);
    const auto nearest = static_cast<float>(wanted);
    const double ulp = std::nextafter(std::abs(nearest), infinity) - std::abs(nearest);
    const bool right =
        std::isnan(wanted) ? std::isnan(ys[i]) : ys[i] == nearest || std::abs(ys[i] - wanted) <= ulps * ulp;
    ASSERT_TRUE(right) << name_of(op) << "(" << xs[i] << ") gave " << ys[i] << ", not " << wanted;
  }
}

TEST(Eval, FunctionsAreAccurateOverAllFloats) {
  at_each_level([] {
    expect_within_ulps(ScalarOp::exp, std::exp, 1.5);
    expect_within_ulps(ScalarOp::log, std::log, 3);
    expect_within_ulps(ScalarOp::tanh, std::tanh, 3);
    expect_within_ulps(ScalarOp::erf, std::erf, 3);
    expect_within_ulps(ScalarOp::sin, std::sin, 3);
    expect_within_ulps(ScalarOp::cos, std::cos, 3);
    expect_within_ulps(
        ScalarOp::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 3);
    expect_within_ulps(ScalarOp::round, std::nearbyint, 0);
    expect_within_ulps(ScalarOp::floor, std::floor, 0);
    expect_within_ulps(ScalarOp::ceil, std::ceil, 0);
    expect_within_ulps(ScalarOp::sqrt, std::sqrt, 0);
  });
}

TEST(Eval, PowersAreExactWhereTheyCanBeAndFollowTheLibraryElsewhere) {
  const std::vector<float> numbers{0.F,   -0.F,  1.F,    -1.F, 2.F,  3.F,   -3.F,     7.F,       0.5F,
                                   0.75F, -1.7F, 1e-40F, 81.F, 1e4F, 1e30F, infinity, -infinity, not_a_number};
  at_each_level([&] {
    for (const float exponent : numbers) {
      const std::vector<float> powers = mapped(ScalarOp::pow, numbers, std::vector(numbers.size(), exponent));
      for (std::size_t i = 0; i < numbers.size(); ++i) {
        const auto wanted = static_cast<float>(std::pow(double{numbers[i]}, double{exponent}));
        EXPECT_TRUE(powers[i] == wanted || (std::isnan(powers[i]) && std::isnan(wanted)))
            << numbers[i] << " to the " << exponent << " gave " << powers[i];
      }
    }
  });
}

TEST(Eval, IntegersWrapAndNeverTrap) {
  at_each_level([] {
    using Bytes = std::vector<std::int8_t>;
    using Longs = std::vector<int64_t>;
    constexpr int64_t lowest = std::numeric_limits<int64_t>::min();
    EXPECT_EQ(mapped<std::int8_t>(ScalarOp::add, {127, -128}, {1, -1}), (Bytes{-128, 127}));
    EXPECT_EQ(mapped<std::int8_t>(ScalarOp::shift_left, {1, 1, 1}, {7, 8, 40}), (Bytes{-128, 0, 0}));
    EXPECT_EQ(mapped<int64_t>(ScalarOp::div, {7, -7, lowest}, {0, 2, -1}), (Longs{0, -3, lowest}));
    EXPECT_EQ(mapped<int64_t>(ScalarOp::rem, {7, -7, lowest}, {0, 2, -1}), (Longs{0, -1, 0}));
    EXPECT_EQ(mapped<int64_t>(ScalarOp::pow, {3, -1, 2}, {39, -3, -1}), (Longs{4052555153018976267, -1, 0}));
    EXPECT_EQ(mapped<std::uint32_t>(ScalarOp::sub, {0}, {1}), std::vector{0xFFFFFFFFU});
    EXPECT_EQ(mapped<int64_t>(ScalarOp::wrap_index, {-3, 2}, {3, 3}), (Longs{0, 2}));
    EXPECT_THROW(mapped<int64_t>(ScalarOp::wrap_index, {0, 3}, {3, 3}), IndexOutOfRange);
  });
}

TEST(Eval, ConversionsRoundAsDefined) {
  at_each_level([] {
    EXPECT_EQ((converted<std::uint8_t, float>(ScalarOp::saturate, {0.5F, 1.5F, 2.5F, -3, 1e20F, not_a_number})),
              (std::vector<std::uint8_t>{0, 2, 2, 0, 255, 0}));
    EXPECT_EQ((converted<std::int16_t, float>(ScalarOp::cast, {-2.9F, 2.9F})), (std::vector<std::int16_t>{-2, 2}));
    EXPECT_EQ((converted<bool, int64_t>(ScalarOp::cast, {0, int64_t{1} << 32})), (std::vector{false, true}));
    const std::vector<float> xs{1 + 0x1p-11F, 1 + 0x3p-11F, 65520, 0x1p-24F, 1 + 0x3p-8F};
    EXPECT_EQ(converted<float>(ScalarOp::cast, converted<Float16>(ScalarOp::cast, xs)),
              (std::vector<float>{1, 1 + 0x1p-9F, infinity, 0x1p-24F, 1 + 0x3p-8F}));
    EXPECT_EQ(converted<float>(ScalarOp::cast, converted<BFloat16>(ScalarOp::cast, xs)),
              (std::vector<float>{1, 1, 65536, 0x1p-24F, 1 + 0x1p-6F}));
  });
}

TEST(Eval, ExtremesKeepNaN) {
  at_each_level([] {
    for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
      for (const float y : mapped<float>(combiner(op), {not_a_number, 1}, {1, not_a_number}))
        EXPECT_TRUE(std::isnan(y));
      Tensor x = noise(DType::f32, {40, 40});
      x.mutable_values<float>()[37] = not_a_number;
      EXPECT_TRUE(std::isnan(computed(op::Reduce{op, {0}}, {x}).values<float>()[37]));
      EXPECT_TRUE(std::isnan(computed(op::Reduce{op, {1}}, {x}).values<float>()[0]));
    }
  });
}

TEST(Eval, TransposesAndReducesAlongAnyAxes) {
  at_each_level([] {
    for (const Shape& shape : {Shape{3, 50, 70}, Shape{1100, 2, 3}, Shape{17, 2, 1030}, Shape{32, 16, 48}}) {
      const Tensor x = noise(DType::f32, shape);
      const float* in = x.values<float>().data();
      Axes order{0, 1, 2};
      do {
        const op::View view{select_axes(shape, order), select_axes(dense_strides(shape), order)};
        std::vector<float> wanted;
        for_each_index(view.shape, [&](const Shape& i) { wanted.push_back(in[dot(i, view.strides)]); });
        ASSERT_EQ(values_of<float>(computed(view, {x})), wanted);
      } while (std::ranges::next_permutation(order).found);

      for (const Axes& axes : {Axes{0}, Axes{1}, Axes{2}, Axes{0, 1}, Axes{0, 2}, Axes{1, 2}, Axes{0, 1, 2}}) {
        const Tensor sums = computed(op::Reduce{ReduceOp::sum, axes}, {x});
        Strides strides = dense_strides(sums.shape());
        for (const int axis : axes) strides[axis] = 0;
        std::vector<double> wanted(sums.size());
        const float* next = in;
        for_each_index(shape, [&](const Shape& i) { wanted[dot(i, strides)] += *next++; });
        for (int64_t i = 0; i < sums.size(); ++i) ASSERT_NEAR(sums.values<float>()[i], wanted[i], 1e-4);
      }
    }
  });
}

TEST(Eval, SoftmaxIsOneNestOfAnyWidth) {
  at_each_level([] {
    for (const int64_t width : {2, 16, 100, 1024, 2500}) {
      const Tensor x = noise(DType::f32, {37, width});
      const Affine each{0, {width, 1}};
      const LoopNest nest{x.shape(),
                          1,
                          {{step::Load{{0, each}}},
                           {step::Reduce{ReduceOp::max}, DType::f32, {0}},
                           {ScalarOp::sub, DType::f32, {0, 1}},
                           {ScalarOp::exp, DType::f32, {2}},
                           {step::Reduce{ReduceOp::sum}, DType::f32, {3}},
                           {ScalarOp::div, DType::f32, {3, 4}}},
                          {1, each}};
      const Tensor y = run(nest, x, x.shape());
      for (int64_t start = 0; start < x.size(); start += width) {
        const auto row = x.values<float>().subspan(start, width);
        double sum = 0;
        for (const double v : row) sum += std::exp(v);
        // The rounding errors of a sum add up like a random walk.
        const double tolerance = (4 + std::sqrt(width)) * 0x1p-24;
        for (int64_t i = 0; i < width; ++i) {
          ASSERT_NEAR(y.values<float>()[start + i] * sum / std::exp(row[i]), 1, tolerance);
        }
      }
    }
  });
}

TEST(Eval, PoolingReadsOnlyInsideTheImage) {
  at_each_level([] {
    for (const int64_t c : {1, 3, 32, 70}) {
      const Tensor x = noise(DType::f32, {21, 39, c});
      const Shape shape{11, 20, c};
      const std::vector<Bound> bounds{{{-1, {2, 0, 0, 1, 0}}, 21}, {{-1, {0, 2, 0, 0, 1}}, 39}};
      const LoopNest nest{{11, 20, c, 3, 3},
                          2,
                          {{step::Inside{bounds}, DType::boolean},
                           {step::Load{{0, {-40 * c, {78 * c, 2 * c, 1, 39 * c, c}}}, bounds}},
                           {literal(DType::f32, -infinity)},
                           {ScalarOp::select, DType::f32, {0, 1, 2}},
                           {step::Reduce{ReduceOp::max}, DType::f32, {3}}},
                          {1, {0, {20 * c, c, 1, 0, 0}}}};
      std::vector<float> wanted(element_count(shape), -infinity);
      for_each_index(nest.loops, [&](const Shape& i) {
        const int64_t row = 2 * i[0] + i[3] - 1;
        const int64_t column = 2 * i[1] + i[4] - 1;
        if (row < 0 || row >= 21 || column < 0 || column >= 39) return;
        float& largest = wanted[dot(i, nest.store.at.strides)];
        largest = std::max(largest, x.values<float>()[(row * 39 + column) * c + i[2]]);
      });
      ASSERT_EQ(values_of<float>(run(nest, x, shape)), wanted);
    }
  });
}

TEST(Eval, MaximaOfBytesKeepTheirSign) {
  at_each_level([] {
    for (const int64_t width : {3, 24, 100}) {
      const Tensor x = noise(DType::i8, {50, 3, width});
      std::vector<std::int8_t> wanted(50 * width, -128);
      const std::int8_t* next = x.values<std::int8_t>().data();
      for_each_index(x.shape(), [&](const Shape& i) {
        std::int8_t& largest = wanted[i[0] * width + i[2]];
        largest = std::max(largest, *next++);
      });
      ASSERT_EQ(values_of<std::int8_t>(computed(op::Reduce{ReduceOp::max, {1}}, {x})), wanted);
    }
  });
}

TEST(Eval, GathersRowsAndElements) {
  const Tensor data = tensor_of<std::int16_t>({1, 2, 3, 4, 5, 6}, {3, 2});
  using Shorts = std::vector<std::int16_t>;
  EXPECT_EQ(values_of<std::int16_t>(computed(op::Gather{0}, {data, tensor_of<int64_t>({2, 0})})), (Shorts{5, 6, 1, 2}));
  EXPECT_EQ(values_of<std::int16_t>(computed(op::Gather{1}, {data, tensor_of<int64_t>({1, 1, 0})})),
            (Shorts{2, 2, 1, 4, 4, 3, 6, 6, 5}));
}

TEST(Eval, OrderedOperatorsFollowTheirOrder) {
  const Tensor x = tensor_of<float>({2, not_a_number, -0.F, 2, 0, -1}, {1, 6});
  EXPECT_EQ(values_of<int64_t>(computed(op::TopK{5, true}, {x})), (std::vector<int64_t>{1, 0, 3, 2, 4}));
  EXPECT_EQ(values_of<int64_t>(computed(op::TopK{4, false}, {x})), (std::vector<int64_t>{5, 2, 4, 0}));
  const Tensor rows = tensor_of<int>({1, 2, 3, 4, 5, 6}, {2, 3});
  EXPECT_EQ(values_of<int>(computed(op::Scan{ReduceOp::product}, {rows})), (std::vector{1, 2, 6, 4, 20, 120}));
  const Tensor twice = tensor_of<int64_t>({1, 1});
  EXPECT_EQ(values_of<int>(computed(op::Scatter{}, {rows, twice, rows})), (std::vector{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(values_of<int>(computed(op::Scatter{false}, {rows, twice, rows})), (std::vector{1, 2, 3, 9, 12, 15}));
}

TEST(Eval, MatMulBroadcastsLeadingAxes) {
  const Tensor a = noise(DType::f32, {2, 1, 5, 70});
  const Tensor b = noise(DType::f32, {1, 3, 70, 19});
  std::vector<double> wanted(2UL * 3 * 5 * 19);
  for_each_index({2, 3, 5, 19, 70}, [&](const Shape& i) {
    wanted[dot(i, {285, 95, 19, 1, 0})] +=
        a.values<float>()[dot(i, {350, 0, 70, 0, 1})] * b.values<float>()[dot(i, {0, 1330, 0, 1, 19})];
  });
  const Tensor y = computed(op::MatMul{}, {a, b});
  for (int64_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y.values<float>()[i], wanted[i], 1e-5);
}

}  // namespace
}  // namespace anybatch
