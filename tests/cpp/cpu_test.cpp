#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "builder/composites.hpp"
#include "builder/functions.hpp"
#include "builder/lazy_constants.hpp"
#include "cpu/backend.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu_support.hpp"
#include "interpreter/evaluate.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

constexpr int64_t batch = 3;

constexpr Target usual_target{.has_gelu = true, .has_softmax = true};

Plan plan_of(const Graph& graph, const Target& target = usual_target) {
  return make_plan(
      with_composites_recognised(graph), [](const std::string&) { return Arithmetic::f32; }, target);
}

Tensor batch_of(const Value& value) { return noise(value.dtype(), {batch, value.size()}); }

Tensor sample_of(const Tensor& all, int64_t sample, const Shape& shape) {
  const std::size_t bytes = all.bytes().size() / batch;
  return Tensor::copy_of(TensorView(all.dtype(), shape, all.bytes().subspan(sample * bytes, bytes)));
}

Tensor run(const Executable& executable, const Value& output, const std::vector<Tensor>& inputs, int64_t samples) {
  Tensor result = fenced(output.dtype(), {samples, output.size()});
  Bindings bindings{samples, {}, {{result.mutable_bytes().data()}}};
  for (const Tensor& x : inputs) bindings.inputs.push_back({x.bytes().data()});
  executable.run(bindings);
  return result;
}

std::vector<double> numbers_of(const Tensor& tensor) {
  return values_of<double>(*cast(constant(tensor), DType::f64).constant());
}

using Reference = std::function<std::vector<double>(const std::vector<Tensor>&)>;

/// At each level: the rows of a threaded batch are near the reference, and are the bits of each sample run alone.
void check(const Graph& graph, const std::string& kernel, double tolerance, const Reference& reference,
           const Target& target = usual_target) {
  const Plan plan = plan_of(graph, target);
  const Value& output = graph.outputs[0];
  std::vector<Tensor> inputs;
  std::vector<std::vector<Tensor>> samples(batch);
  for (const Value& x : graph.inputs) {
    inputs.push_back(batch_of(x));
    for (int64_t i = 0; i < batch; ++i) samples[i].push_back(sample_of(inputs.back(), i, x.shape()));
  }
  const std::vector<double> wanted = reference(samples.back());
  at_each_level([&] {
    const auto alone = cpu::make_backend({.threads = 1})->compile(plan, false, {});
    const auto threaded = cpu::make_backend({.threads = 2})->compile(plan, false, {});
    const bool needs_no_winograd = is_byte(inputs[0].dtype()) && cpu::has_byte_dot_product();
    const std::string expected = kernel.starts_with("winograd") && needs_no_winograd ? "gemm" : kernel;
    EXPECT_TRUE(
        std::ranges::any_of(alone->kernel_names(1), [&](const auto& name) { return name.starts_with(expected); }));
    for (const Tensor& together : {run(*threaded, output, inputs, batch), run(*alone, output, inputs, batch)}) {
      for (int64_t i = 0; i < batch; ++i) {
        const Tensor row = sample_of(together, i, output.shape());
        ASSERT_TRUE(std::ranges::equal(row.bytes(), run(*alone, output, samples[i], 1).bytes())) << "sample " << i;
      }
    }
    const std::vector<double> got = numbers_of(run(*alone, output, samples.back(), 1));
    for (std::size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], wanted[i], tolerance) << "element " << i;
  });
}

/// Against the graph computed an operator at a time.
void check_fused(const Graph& graph, const std::string& kernel, double tolerance) {
  check(graph, kernel, tolerance, [&](const auto& inputs) { return numbers_of(evaluate(graph, inputs)[0]); });
}

struct ConvCase {
  std::string kernel;
  Shape image;
  Shape weights;
  op::Conv geometry;
};

std::vector<double> plain_conv(const ConvCase& c, const Tensor& image, const Tensor& weights, const Shape& result) {
  const std::vector<double> x = numbers_of(image);
  const std::vector<double> w = numbers_of(weights);
  const op::Conv& g = c.geometry;
  const int64_t depth = c.weights[3];
  std::vector<double> sums;
  for_each_index(result, [&](const Shape& at) {
    double& sum = sums.emplace_back(0);
    for (int64_t tap = 0; tap < c.weights[1] * c.weights[2]; ++tap) {
      const int64_t row = at[1] * g.stride[0] + tap / c.weights[2] * g.dilation[0] - g.pad_before[0];
      const int64_t column = at[2] * g.stride[1] + tap % c.weights[2] * g.dilation[1] - g.pad_before[1];
      if (row < 0 || row >= c.image[1] || column < 0 || column >= c.image[2]) continue;
      const int64_t group = at[3] / (result[3] / g.groups);
      const double* pixel = &x[((at[0] * c.image[1] + row) * c.image[2] + column) * c.image[3] + group * depth];
      const double* filter = &w[(at[3] * c.weights[1] * c.weights[2] + tap) * depth];
      for (int64_t i = 0; i < depth; ++i) sum += pixel[i] * filter[i];
    }
  });
  return sums;
}

void check_conv(const ConvCase& c, DType dtype) {
  SCOPED_TRACE(to_string(c.image) + " by " + to_string(c.weights) + " in " + std::string(name_of(dtype)));
  const Value x = input({dtype, c.image});
  const Tensor weights = noise(dtype == DType::f32 ? dtype : DType::i8, c.weights);
  const Value y = conv(x, constant(weights), c.geometry);
  const double size_of_sums = std::sqrt(weights.size() / c.weights[0]);
  const double tolerance = dtype == DType::f32 ? 2e-5 * size_of_sums : 0;
  const auto reference = [&](const auto& inputs) { return plain_conv(c, inputs[0], weights, y.shape()); };
  check({{x}, {y}}, c.kernel, tolerance, reference);

  const std::vector one{noise(dtype, c.image)};
  const std::vector<double> evaluated = numbers_of(evaluate(Graph{{x}, {y}}, one)[0]);
  const std::vector<double> wanted = reference(one);
  for (std::size_t i = 0; i < wanted.size(); ++i) ASSERT_NEAR(evaluated[i], wanted[i], tolerance);
}

constexpr op::Conv same{.pad_before = {1, 1}, .pad_after = {1, 1}};

op::Conv grouped(op::Conv geometry, int64_t groups) {
  geometry.groups = groups;
  return geometry;
}

TEST(Cpu, ConvolutionsOfAnyGeometryMatchPlainLoops) {
  const op::Conv odd{.stride = {2, 3}, .dilation = {2, 1}, .pad_before = {3, 0}, .pad_after = {1, 4}};
  const op::Conv sparse{.stride = {3, 2}, .dilation = {1, 3}, .pad_before = {0, 5}, .pad_after = {2, 0}};
  const std::vector<ConvCase> cases{
      {"gemm", {1, 1, 1, 700}, {83, 1, 1, 700}, {}},
      {"gemm", {1, 1, 1, 150}, {1300, 1, 1, 150}, {}},
      {"gemm", {1, 1, 1, 36}, {3 * 144, 1, 1, 12}, grouped({}, 3)},
      {"gemm", {1, 3, 3, 8}, {130, 3, 3, 8}, {}},
      {"gemm", {2, 13, 11, 20}, {70, 1, 1, 20}, {}},
      {"gemm", {1, 9, 9, 7}, {5, 1, 1, 7}, {}},
      {"gemm", {1, 9, 10, 8}, {40, 1, 1, 8}, {.stride = {2, 2}}},
      {"gemm", {1, 9, 10, 6}, {17, 1, 1, 6}, {.stride = {2, 2}}},
      {"gemm", {1, 41, 37, 3}, {16, 7, 7, 3}, {.stride = {2, 2}, .pad_before = {3, 3}, .pad_after = {3, 3}}},
      {"gemm", {2, 5, 4, 60}, {33, 3, 3, 60}, same},
      {"gemm", {1, 8, 9, 4}, {9, 2, 3, 4}, {}},
      {"gemm", {1, 1, 900, 5}, {6, 1, 5, 5}, {.pad_before = {0, 2}, .pad_after = {0, 2}}},
      {"gemm", {2, 11, 14, 9}, {21, 3, 2, 3}, grouped(odd, 3)},
      {"gemm", {1, 10, 12, 2}, {34, 2, 3, 1}, grouped(sparse, 2)},
      {"depthwise", {1, 10, 12, 4}, {8, 2, 3, 1}, grouped(sparse, 4)},
      {"depthwise", {2, 9, 20, 40}, {40, 3, 3, 1}, grouped(same, 40)},
      {"depthwise", {1, 12, 17, 3}, {3, 3, 5, 1}, grouped(odd, 3)},
      {"depthwise", {1, 7, 16, 500}, {500, 2, 3, 1}, grouped(sparse, 500)},
  };
  for (const ConvCase& c : cases) {
    for (const DType dtype : {DType::f32, DType::u8, DType::i8}) check_conv(c, dtype);
  }
}

TEST(Cpu, DepthwiseLinesOfAnyLengthAndPaddingMatchPlainLoops) {
  for (const auto& [taps, stride] : {std::pair<int64_t, int64_t>{3, 1}, {3, 2}, {5, 1}, {5, 2}, {7, 1}, {7, 2}}) {
    // With as much padding as taps, a window lies wholly outside the image.
    for (const auto& [before, after] :
         {std::pair{taps / 2, taps / 2}, {0, taps - 1}, {taps - 1, 0}, {taps, 1}, {1, taps}}) {
      const op::Conv geometry{.stride = {1, stride}, .pad_before = {1, before}, .pad_after = {0, after}};
      for (const int64_t width : {1, 2, 13, 27}) {
        const ConvCase c{"depthwise", {1, 2, width, 20}, {20, 2, taps, 1}, grouped(geometry, 20)};
        for (const DType dtype : {DType::f32, DType::u8, DType::i8}) check_conv(c, dtype);
      }
    }
  }
  // So many channels that a line is cut into pieces.
  check_conv({"depthwise", {1, 3, 30, 300}, {300, 3, 3, 1}, grouped(same, 300)}, DType::i8);
}

TEST(Cpu, SmallGroupsMatchPlainLoops) {
  const op::Conv odd{.stride = {2, 3}, .dilation = {2, 1}, .pad_before = {3, 0}, .pad_after = {1, 4}};
  for (const int64_t size : {2, 4, 8}) {
    // Which kernel takes a size depends on the instruction set.
    check_conv({"", {2, 5, 13, 48}, {48, 3, 3, size}, grouped(same, 48 / size)}, DType::f32);
    check_conv({"", {1, 9, 26, 16}, {16, 3, 2, size}, grouped(odd, 16 / size)}, DType::f32);
  }
}

TEST(Cpu, WinogradMatchesPlainLoops) {
  const op::Conv dilated{.dilation = {2, 3}, .pad_before = {2, 3}, .pad_after = {1, 3}};
  for (const DType dtype : {DType::f32, DType::u8})
    check_conv({"winograd 4", {1, 32, 35, 38}, {70, 3, 3, 38}, dilated}, dtype);
  // Each tile has at most three lines and columns.
  const op::Conv sparse{.dilation = {7, 8}, .pad_before = {7, 8}, .pad_after = {7, 8}};
  for (const DType dtype : {DType::f32, DType::u8})
    check_conv({"winograd 3", {1, 20, 23, 80}, {80, 3, 3, 80}, sparse}, dtype);
  check_conv({"winograd 3", {5, 6, 9, 72}, {70, 3, 3, 72}, same}, DType::f32);
  check_conv({"winograd 4", {1, 30, 27, 35}, {70, 3, 3, 35}, same}, DType::f32);
  check_conv({"winograd 2", {1, 9, 11, 200}, {190, 3, 3, 200}, {.pad_before = {0, 1}, .pad_after = {2, 0}}},
             DType::f32);
  for (const DType dtype : {DType::u8, DType::i8}) {
    check_conv({"winograd 4", {1, 30, 27, 38}, {70, 3, 3, 38}, same}, dtype);
    check_conv({"winograd 2", {1, 9, 11, 200}, {190, 3, 3, 200}, {.pad_before = {0, 1}, .pad_after = {2, 0}}}, dtype);
    check_conv({"gemm", {1, 16, 16, 35}, {70, 3, 3, 35}, same}, dtype);
  }
}

TEST(Cpu, LazyFiltersOfAnyTypeGiveWhatTheirValuesGive) {
  const auto check_lazy = [](const std::string& kernel, const Value& x, DType stored, const Shape& shape) {
    SCOPED_TRACE(name_of(stored));
    const Tensor filters = *cast(constant(noise(is_byte(stored) ? stored : DType::f32, shape)), stored).constant();
    const Value lazy = lazy_constant({stored, shape}, {"filters", [own = filters] { return own; }});
    const auto reference = [&](const std::vector<Tensor>& image) {
      return numbers_of(*conv(constant(image[0]), widened(constant(filters)), {}).constant());
    };
    check({{x}, {conv(x, widened(lazy), {})}}, kernel, 1e-3, reference,
          {.interprets_nests = true, .takes_lazy_weights = true});
  };
  for (const DType stored : {DType::f32, DType::f16, DType::bf16}) {
    check_lazy("winograd", input({DType::f32, {1, 22, 26, 35}}), stored, {70, 3, 3, 35});
    for (const int64_t rows : {1, 13})
      check_lazy("gemm", input({DType::f32, {1, 1, rows, 301}}), stored, {70, 1, 1, 301});
  }
  for (const int64_t rows : {1, 13})
    check_lazy("gemm", input({DType::u8, {1, 1, rows, 602}}), DType::i8, {70, 1, 1, 602});
}

TEST(Cpu, TheLargestByteSumsAreExactInWinograd) {
  // With 114 channels they no longer have the six spare bits that tiles of 4x4 need.
  for (const int64_t channels : {112, 114}) {
    const Value x = input({DType::u8, {1, 26, 26, channels}});
    const Value y = conv(x, full(DType::i8, {64, 3, 3, channels}, -128), {});
    const Tensor brightest = *full(DType::u8, x.shape(), 255).constant();
    at_each_level([&] {
      const auto executable = cpu::make_backend({})->compile(plan_of({{x}, {y}}), false, {});
      if (!cpu::has_byte_dot_product()) {
        EXPECT_EQ(executable->kernel_names(1).back(), channels == 112 ? "winograd 4x4" : "winograd 2x2");
      }
      const auto sum = static_cast<int>(9 * channels * 255 * -128);
      EXPECT_EQ(values_of<int>(run(*executable, y, {brightest}, 1)), std::vector(y.size(), sum));
    });
  }
}

TEST(Cpu, ByteProductsNeverSaturate) {
  const Value x = input({DType::u8, {1, 1, 1, 64}});
  const Value y = conv(x, full(DType::i8, {2, 1, 1, 64}, -128), {});
  const Tensor brightest = *full(DType::u8, {64}, 255).constant();
  at_each_level([&] {
    const auto executable = cpu::make_backend({})->compile(plan_of({{x}, {y}}), false, {});
    EXPECT_EQ(values_of<int>(run(*executable, y, {brightest}, 1)), std::vector(2, 64 * 255 * -128));
  });
}

Value swish(const Value& x) { return x * map(ScalarOp::sigmoid, {x}); }
Value gelu_by_erf(const Value& x) { return x * (map(ScalarOp::erf, {x * std::sqrt(0.5)}) + 1) * 0.5; }
Value gelu_by_tanh(const Value& x) { return gelu(x, true); }

TEST(Cpu, EpiloguesGiveWhatTheirOperatorsGive) {
  for (const int64_t k : {5, 32, 75}) {
    const Value x = input({DType::f32, {1, 5, 7, 8}});
    const Value other = input({DType::f32, {1, 5, 7, k}});
    const Value sum = conv(x, constant(noise(DType::f32, {k, 3, 3, 8})), same) + constant(noise(DType::f32, {k}));
    check_fused({{x, other}, {min(max(sum + other, 0), 1.5)}}, "gemm", 1e-5);
    check_fused({{x, other}, {swish(sum) + other}}, "gemm", 1e-5);
    check_fused({{x, other}, {map(ScalarOp::tanh, {sum}) - other}}, "gemm", 1e-5);
    check_fused({{x}, {sum + constant(noise(DType::f32, sum.shape()))}}, "gemm", 1e-5);
    check_fused({{x, other}, {concat({other, max(sum, 0)}, 3)}}, "gemm", 1e-5);
  }
}

TEST(Cpu, GeluAndItsLookalikesGiveWhatTheirOperatorsGive) {
  const Value x = input({DType::f32, {1, 5, 7, 8}});
  const Value other = input({DType::f32, {1, 5, 7, 37}});
  const Value sum = conv(x, constant(noise(DType::f32, {37, 3, 3, 8})), same) + constant(noise(DType::f32, {37}));
  const double slope = std::sqrt(0.5);
  const auto erf = [](const Value& of) { return map(ScalarOp::erf, {of}); };
  const Value gate = erf(sum * slope) + 1;
  for (const Value& y : {sum * gate * 0.5, sum * 0.5 * gate, sum * (gate * 0.5), sum * gate * 0.5 + other,
                         sum * gate * 0.25, other * gate * 0.5, sum * (erf(sum * 0.7) + 1) * 0.5,
                         sum * (erf(sum * slope) + 2) * 0.5, sum * (erf(other * slope) + 1) * 0.5}) {
    check_fused({{x, other}, {y}}, "gemm", 2e-5);
  }
}

TEST(Cpu, HardSwishLeakyReluAndTheirLookalikesGiveWhatTheirOperatorsGive) {
  const Value x = input({DType::f32, {1, 5, 7, 8}});
  const Value other = input({DType::f32, {1, 5, 7, 37}});
  const Value slopes = constant(noise(DType::f32, {37}));
  const Value sum = conv(x, constant(noise(DType::f32, {37, 3, 3, 8})), same) + constant(noise(DType::f32, {37}));
  const Value gate = clamp(sum + 3, 0, 6);
  for (const Value& y :
       {sum * clamp(sum * 0.2 + 0.5, 0, 1), gate * sum / 6, sum * (gate * 0.25) + other, sum * gate * -0.5,
        other * gate / 6, sum * (6 / (gate + 1)), sum * (clamp(sum, -1, 2) + 1), sum * clamp(sum * -0.2, 0, 1),
        where(is_negative(sum), sum * 0.1, sum), where(is_negative(sum), sum * slopes, sum) + other,
        where(is_positive(sum), sum * 0.1, sum), where(is_negative(sum), sum * other, sum),
        where(is_negative(sum), other * 0.1, sum), where(less(sum, like(sum, 1)), sum * 0.1, sum)}) {
    check_fused({{x, other}, {y}}, "gemm", 5e-5);
  }
}

TEST(Cpu, ShortEpiloguesGiveWhatTheirOperatorsGive) {
  for (const int64_t k : {5, 16, 75, 304}) {
    const Value x = input({DType::f32, {1, 5, 9, k}});
    const Value other = input({DType::f32, {1, 5, 9, k}});
    const auto finished = [&](const Value& sum) {
      return min(max(sum + constant(noise(DType::f32, {k})) + other, 0), 1.5);
    };
    const Value depthwise = finished(conv(x, constant(noise(DType::f32, {k, 3, 3, 1})), grouped(same, k)));
    check_fused({{x, other}, {depthwise}}, "depthwise", 1e-5);
    check_fused({{x, other}, {concat({other, depthwise}, 3)}}, "depthwise", 1e-5);
    check_fused({{x, other}, {finished(conv(x, constant(noise(DType::f32, {k, 1, 1, k})), {}))}}, "gemm", 1e-4);
  }
}

using Activate = Value (*)(const Value&);

/// As the epilogue of a convolution that changes nothing.
std::vector<float> activated(Activate activate, const std::vector<float>& sums) {
  const Value x = input({DType::f32, {1, 1, std::ssize(sums), 1}});
  const Value y = activate(conv(x, full(DType::f32, {1, 1, 1, 1}, 1), {}));
  const auto executable = cpu::make_backend({})->compile(plan_of({{x}, {y}}), false, {});
  return values_of<float>(run(*executable, y, {tensor_of<float>(sums)}, 1));
}

TEST(Cpu, ActivationsAreRightForHugeSums) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  at_each_level([&] {
    for (const Activate activate : {swish, gelu_by_erf, gelu_by_tanh}) {
      EXPECT_EQ(activated(activate, {-2e38F, -1e6F, -120, 0, 90, 120, 1e6F, 2e38F, infinity}),
                (std::vector<float>{0, 0, 0, 0, 90, 120, 1e6F, 2e38F, infinity}));
      EXPECT_TRUE(std::isnan(activated(activate, {std::nanf("")})[0]));
    }
  });
}

TEST(Cpu, ActivationsAreAsAccurateAsStated) {
  std::vector<float> sums;
  for (int i = -100'000; i <= 100'000; ++i) sums.push_back(static_cast<float>(std::sinh(i / 19'000.)));
  at_each_level([&] {
    const std::vector<float> swishes = activated(swish, sums);
    const std::vector<float> gelus = activated(gelu_by_erf, sums);
    const std::vector<float> by_tanh = activated(gelu_by_tanh, sums);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const double x = sums[i];
      ASSERT_NEAR(swishes[i], x / (1 + std::exp(-x)), 3e-7 * std::abs(x)) << x;
      ASSERT_NEAR(gelus[i], x * std::erfc(-x * std::sqrt(0.5)) / 2, 3e-7 * std::abs(x)) << x;
      const double curve = std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
      ASSERT_NEAR(by_tanh[i], x * (1 + curve) / 2, 3e-7 * std::abs(x)) << x;
    }
  });
}

TEST(Cpu, SoftmaxAndItsLogarithmAreRightAtAnyLength) {
  for (const int64_t length : {32, 33, 63, 197, 5003}) {
    const Value x = input({DType::f32, {3, length}});
    for (const bool logarithm : {false, true}) {
      const Value y = (logarithm ? log_softmax : softmax)(x * 8.0, {1});
      check({{x}, {y}}, "softmax", logarithm ? 3e-6 : 1e-7, [&](const std::vector<Tensor>& inputs) {
        std::vector<double> all = numbers_of(inputs[0]);
        for (auto first = all.begin(); first != all.end(); first += length) {
          double total = 0;
          for (double& term : std::span(first, length)) total += term = std::exp(8 * term);
          for (double& term : std::span(first, length)) term = logarithm ? std::log(term / total) : term / total;
        }
        return all;
      });
    }
  }
}

TEST(Cpu, SoftmaxHasTheBitsOfItsExpansion) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr int64_t length = 77;
  const Value x = input({DType::f32, {6, length}});
  const Graph graph{{x}, {softmax(x, {1})}};
  Tensor scores = noise(DType::f32, x.shape());
  const std::span<float> rows = scores.mutable_values<float>();
  rows[length + 3] = rows[2 * length - 1] = -infinity;
  rows[2 * length + 40] = std::nanf("");
  rows[3 * length + 70] = infinity;
  std::ranges::fill(rows.subspan(4 * length, length), -infinity);
  for (float& score : rows.last(length)) score *= 60;  // Some weights are then subnormal, which is 0 in the whole.
  at_each_level([&] {
    const auto weights = [&](const Plan& plan) {
      return values_of<float>(run(*cpu::make_backend({})->compile(plan, false, {}), x, {scores}, 1));
    };
    const std::vector<float> whole = weights(plan_of(graph));
    const std::vector<float> expansion = weights(plan_of(graph, {}));
    for (int64_t i = 0; i < std::ssize(whole); ++i) {
      const bool is_undefined = i >= 2 * length && i < 5 * length;
      const bool is_alike = whole[i] == expansion[i] || (whole[i] == 0 && !std::isnormal(expansion[i]));
      ASSERT_TRUE(is_undefined ? std::isnan(whole[i]) && std::isnan(expansion[i]) : is_alike) << i;
    }
  });
}

TEST(Cpu, NormsOfRowsHaveTheBitsOfTheirOperators) {
  for (const int64_t length : {32, 77, 3001}) {
    const Value x = input({DType::f32, {7, length}});
    const Value other = input({DType::f32, {7, length}});
    const auto for_columns = [&] { return constant(noise(DType::f32, {1, length})); };
    const auto for_rows = [] { return constant(noise(DType::f32, {7, 1})); };
    const auto check_bits = [&](const Value& y, const std::string& kernel) {
      const Graph graph{{x, other}, {y}};
      Obstacles obstacles;
      const Graph plain = with_composites_expanded(graph, {}, obstacles);
      check(graph, kernel, 0, [&](const auto& sample) { return numbers_of(evaluate(plain, sample)[0]); });
    };
    const Value standard = standardized(x, {1}, 1e-3);
    const Value rms = rms_normalized(x, {1}, 1e-3);
    for (const Value& y : {standard, standard * for_columns() + for_columns(), standard * for_rows() + for_rows(), rms,
                           for_columns() * rms, standard * for_columns() + other})
      check_bits(y, "norm");
    const Value off_centre = x - mean(other, {1});
    check_bits(max(standard, 0), "strips");
    check_bits(off_centre * (1 / sqrt(mean(off_centre * off_centre, {1}) + 1e-3)), "strips");
    check_bits(x * (2 / sqrt(mean(x * x, {1}) + 1e-3)), "strips");
  }
}

TEST(Cpu, ArgMaxFindsTheFirstNanOrElseTheFirstLargest) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (const int64_t length : {21, 1500}) {
    Tensor scores = noise(DType::f32, {4, length});
    const std::span<float> rows = scores.mutable_values<float>();
    rows[7] = rows[length - 1] = 2;
    rows[length + 2] = infinity;
    rows[length + 11] = rows[2 * length - 1] = std::nanf("");
    rows[3 * length - 1] = infinity;
    std::ranges::fill(rows.last(length), -infinity);
    for (const int axis : {0, 1}) {
      const Tensor given = axis == 1 ? scores : *transposed(constant(scores)).constant();
      const Value x = input({DType::f32, given.shape()});
      const Value y = position_of(ReduceOp::max, x, axis);
      at_each_level([&] {
        const auto executable = cpu::make_backend({})->compile(plan_of({{x}, {y}}), false, {});
        EXPECT_EQ(values_of<int64_t>(run(*executable, y, {given}, 1)), (Shape{7, 11, length - 1, 0}));
      });
    }
  }
}

TEST(Cpu, RequantizationIsExact) {
  for (const int64_t k : {5, 75}) {
    for (const DType dtype : {DType::u8, DType::i8}) {
      const Value x = input({dtype, {1, 5, 7, 8}});
      const Value other = input({dtype, {1, 5, 7, k}});
      const Value sum = cast(conv(x, constant(noise(DType::i8, {k, 1, 1, 8})), {}), DType::f32);
      const Value scaled =
          map(ScalarOp::fma, {sum, constant(noise(DType::f32, {k})) / 100, constant(noise(DType::f32, {k}))});
      const Value joined = map(ScalarOp::fma, {cast(other, DType::f32), scalar(DType::f32, 0.25), scaled});
      check_fused({{x, other}, {saturate(max(joined, -20), dtype)}}, "gemm", 0);
      check_fused({{x}, {saturate(map(ScalarOp::round, {scaled}) + 7, dtype)}}, "gemm", 0);
    }
  }
}

TEST(Cpu, MatMulReadsTransposedAndBroadcastOperands) {
  const Value a = input({DType::f32, {3, 41, 150}});
  const Value b = input({DType::f32, {1, 150, 77}});
  check_fused({{a, b}, {matmul(a, b) * 0.5}}, "gemm", 2e-5);
  check_fused({{a, b}, {abs(matmul(permute(b, {0, 2, 1}), permute(a, {0, 2, 1})))}}, "gemm", 2e-5);
}

TEST(Cpu, MatMulOfManyBlocksGivesWhatItsOperatorsGive) {
  const Value a = input({DType::f32, {2, 53, 20}});
  const Value b = input({DType::f32, {2, 20, 601}});
  const Value bias = input({DType::f32, {1, 53, 601}});
  check_fused({{a, b, bias}, {matmul(a, b) + bias}}, "gemm", 1e-5);
  check_fused({{a, b, bias}, {permute(matmul(a, b) * bias, {2, 0, 1})}}, "gemm", 1e-5);
}

/// Also checks that it gives the bits of its kernels apart.
void check_attention(int64_t queries, int64_t keys, bool is_masked,
                     const std::function<Value(const Value&)>& weights_of) {
  const Value q = input({DType::f32, {2, queries, 12}});
  const Value k = input({DType::f32, {2, keys, 12}});
  const Value v = input({DType::f32, {2, keys, 21}});
  const Graph graph{{q, k, v}, {matmul(weights_of(matmul(q, transposed(k)) * 0.5), v)}};
  Obstacles obstacles;
  const Graph plain = with_composites_expanded(graph, {}, obstacles);
  check(graph, "attention", 2e-6, [&](const auto& sample) { return numbers_of(evaluate(plain, sample)[0]); });
  const std::vector inputs{batch_of(q), batch_of(k), batch_of(v)};
  const auto results = [&](const Plan& plan) {
    return values_of<float>(run(*cpu::make_backend({})->compile(plan, false, {}), graph.outputs[0], inputs, batch));
  };
  const Plan plan = plan_of(graph);
  EXPECT_EQ(results(plan), results(plan_of(graph, {})));
  EXPECT_EQ(std::get<kernel::Attention>(plan.kernels.back().work).tile_kinds.has_value(), is_masked);
}

TEST(Cpu, AttentionIsOneRoutineAtAnyLength) {
  for (const auto& [queries, keys] : {std::pair{1, 300}, {49, 49}, {70, 33}, {131, 96}})
    check_attention(queries, keys, false, [](const Value& scores) { return softmax(scores, {2}); });
}

TEST(Cpu, AttentionSkipsOnlyWhatItsMaskHides) {
  constexpr int64_t length = 200;
  const Value query = along(iota(length), 1, 3);
  const Value key = along(iota(length), 2, 3);
  const auto masked = [](const Value& scores, const Value& is_hidden, double by) {
    return softmax(scores + where(is_hidden, like(scores, by), like(scores, 0)), {2});
  };
  const Value is_later = less(query, key);
  // With the last mask, some queries see no key.
  const Value padded = is_later | less(key, like(key, 70));
  for (const Value& is_hidden : {is_later, is_later | less(key + 40, query), padded})
    check_attention(length, length, true, [&](const Value& scores) { return masked(scores, is_hidden, -3e38); });
  check_attention(length, length, true, [&](const Value& scores) {
    const Value weights = masked(scores, padded, -std::numeric_limits<double>::infinity());
    return where(is_nan(weights), like(weights, 0), weights);
  });
}

TEST(Cpu, NamesTheSampleWhoseIndexIsOutOfRange) {
  const Value ids = input({DType::i64, {1}});
  const Value y = gather(constant(noise(DType::f32, {4, 8})), wrap_indices(ids, 4), 0);
  try {
    run(*cpu::make_backend({})->compile(plan_of({{ids}, {y}}), false, {}), y, {tensor_of<int64_t>({3, -4, 4})}, 3);
    FAIL();
  } catch (const IndexError& error) {
    EXPECT_EQ(error.sample, 2);
  }
}

TEST(Cpu, RunsInPartsOrRefusesWhenMemoryIsShort) {
  const Value x = input({DType::f32, {1, 16, 16, 4}});
  const Value wide = conv(x, constant(noise(DType::f32, {64, 1, 1, 4})), {});
  const Value y = conv(wide, constant(noise(DType::f32, {4, 3, 3, 64})), {.stride = {2, 2}});
  const Plan plan = plan_of({{x}, {y}});
  const auto with = [&](int64_t bytes) { return cpu::make_backend({2, bytes})->compile(plan, false, {}); };
  const Tensor images = batch_of(x);
  EXPECT_EQ(values_of<float>(run(*with(plan.arena_bytes * 7 / 4), y, {images}, batch)),
            values_of<float>(run(*with(0), y, {images}, batch)));
  EXPECT_THROW(with(plan.arena_bytes), Error);
}

}  // namespace
}  // namespace anybatch
