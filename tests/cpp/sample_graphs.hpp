#pragma once

#include <string>
#include <vector>

#include "passes/pipeline.hpp"
#include "plan/backend.hpp"
#include "plan/target.hpp"

// Small graphs that between them reach every pass and every kind of kernel, and a way to run them on any back end.
namespace anybatch::samples {

struct Sample {
  std::string name;
  Graph (*make)();
  /// Whether it has products, and so depends on the arithmetic and has variants.
  bool multiplies = false;
};

const std::vector<Sample>& all();
Graph named(std::string_view name);
/// An embedding, a window, attention and a mean, over a length that may be free.
Graph encoder(Size length);

/// Floats are normal, bytes fill their range, and other integers lie in [-4, 4).
Tensor random_tensor(DType dtype, const Shape& shape, unsigned seed);

Plan plan_of(const Graph& graph, Arithmetic arithmetic, const Target& target);

/// The outputs, as [output][sample], for samples number `first` onwards of an endless series of different ones.
using Rows = std::vector<std::vector<Tensor>>;
Rows run(const Executable& executable, const Graph& graph, int first, int count);
Rows evaluate_each(const Graph& graph, int first, int count);

/// Integers must be equal. A float may be off by `tolerance` of its own size plus the tensor's typical size.
void expect_close(const Rows& got, const Rows& expected, double tolerance);
void expect_same_bits(const Rows& got, const Rows& expected, int first_expected = 0);

double tolerance_of(Arithmetic arithmetic);
/// NaN, infinities and extreme values in one sample leave the bits of its neighbours as they were.
void expect_isolation(const Executable& executable, const Graph& graph);
/// Which samples fail a check, where every third has floats nearly as large as f16 holds.
std::vector<bool> failures_among_loud_samples(const Executable& executable, const Graph& graph, int count);

}  // namespace anybatch::samples
