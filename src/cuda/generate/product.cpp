#include "cuda/generate/product.hpp"

#include <numeric>

#include "base/rows.hpp"
#include "graph/lazy_tensor.hpp"

namespace anybatch::cuda {
namespace {

template <class To, class From, class Convert>
void fill_rows(Tensor& packed, const Tensor& weights, const std::vector<int64_t>& filters,
               const std::vector<int64_t>& source, Convert convert) {
  const std::span<const From> all = weights.values<From>();
  const int64_t filter_size = weights.size() / weights.shape()[0];
  To* next = packed.mutable_values<To>().data();
  for (const int64_t filter : filters) {
    for (const int64_t weight : source)
      *next++ = filter < 0 || weight < 0 ? To{} : convert(all[filter * filter_size + weight]);
  }
}

}  // namespace

DType element_type(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::f16 ? DType::f16 : arithmetic == Arithmetic::bf16 ? DType::bf16 : DType::f32;
}

DType element_type(const kernel::Conv& conv, const Plan& plan) {
  if (is_byte(conv.weights.dtype())) return plan.buffers[conv.input.buffer].dtype;
  return element_type(conv.geometry.arithmetic);
}

Tensor weights_of(const kernel::Conv& conv) { return conv.lazy_weights ? conv.lazy_weights->made() : conv.weights; }

int64_t depth_of(const kernel::Conv& conv) { return element_count(without_axis(conv.weights.shape(), 0)); }

Tensor pack_weights(const Tensor& weights, DType dtype, const std::vector<int64_t>& filters,
                    const std::vector<int64_t>& source) {
  Tensor packed(is_byte(dtype) ? weights.dtype() : dtype, {std::ssize(filters), std::ssize(source)});
  if (packed.dtype() == DType::u8) {
    fill_rows<std::uint8_t, std::uint8_t>(packed, weights, filters, source, std::identity{});
  } else if (packed.dtype() == DType::i8) {
    fill_rows<std::int8_t, std::int8_t>(packed, weights, filters, source, std::identity{});
  } else if (dtype == DType::f16) {
    fill_rows<Float16, float>(packed, weights, filters, source, to_f16);
  } else if (dtype == DType::bf16) {
    fill_rows<BFloat16, float>(packed, weights, filters, source, to_bf16);
  } else {
    fill_rows<float, float>(packed, weights, filters, source, std::identity{});
  }
  return packed;
}

std::vector<int64_t> padded_sequence(int64_t count, int64_t multiple) {
  std::vector<int64_t> numbers(round_up(count, multiple), -1);
  std::iota(numbers.begin(), numbers.begin() + count, 0);
  return numbers;
}

int64_t common_alignment(std::initializer_list<Size> numbers, int64_t most) {
  for (const Size number : numbers) most = std::gcd(most, known_divisor(number));
  return most;
}

int64_t column_alignment(const Printer& out, const Access& access, Size columns) {
  const Sizes& strides = access.at.strides;
  int64_t alignment = common_alignment({access.at.offset, columns, out.buffer(access.buffer).sample_stride()},
                                       identical(strides.back(), 1) ? 16 : 1);
  for (std::size_t loop = 0; loop + 1 < strides.size(); ++loop)
    alignment = common_alignment({strides[loop]}, alignment);
  return alignment;
}

bool is_padded(const op::Conv& geometry) {
  return !identical({geometry.pad_before[0], geometry.pad_before[1], geometry.pad_after[0], geometry.pad_after[1]},
                    Sizes(4, 0));
}

bool is_pointwise(const kernel::Conv& conv) {
  const Shape& filter = conv.weights.shape();
  return filter[1] * filter[2] * conv.geometry.stride[0] * conv.geometry.stride[1] == 1 && !is_padded(conv.geometry);
}

void print_filter(Printer& out, const kernel::Conv& conv, std::string_view prefix) {
  const op::Conv& geometry = conv.geometry;
  out.constants({{"filter_height", conv.weights.shape()[1]},
                 {"filter_width", conv.weights.shape()[2]},
                 {"stride_y", geometry.stride[0]},
                 {"stride_x", geometry.stride[1]},
                 {"dilation_y", geometry.dilation[0]},
                 {"dilation_x", geometry.dilation[1]}},
                prefix);
}

void print_extent(Printer& out, const kernel::Conv& conv, bool as_rows) {
  std::string sizes;
  if (as_rows) {
    sizes = fmt::format("int({}), 1, 1, 1, 1, 0, 0", out.total_rows(conv.epilogue.loops[0]));
  } else {
    sizes = fmt::format("f.batch * int({})", out.size(conv.image[0]));
    for (const Size size : {conv.image[1], conv.image[2], conv.result[1], conv.result[2]})
      sizes += fmt::format(", int({})", out.size(size));
    for (const Size pad : conv.geometry.pad_before)
      sizes += fmt::format(", int({})", pad.is_free() ? out.size(pad) : to_string(pad));
  }
  out.line("INLINE Extent extent_of(const Frame& f) {{ return {{{}}}; }}", sizes);
}

EpilogueLayout conv_layout(Printer& out, const kernel::Conv& conv, int64_t columns) {
  const Size rows = conv.epilogue.loops[0];
  return {fmt::format("Offset sample = row; const Offset pixel = {}, filter = matrix * {} + column;",
                      out.take_row("sample", rows), columns),
          {"sample", {"pixel", "filter"}, "row", rows},
          columns};
}

EpilogueLayout matmul_layout(Printer& out, const Sizes& loops) {
  const std::size_t leading = loops.size() - 2;
  EpilogueLayout layout{"Offset sample = matrix;", {"sample", std::vector<std::string>(leading)}, loops.back()};
  for (std::size_t loop = leading; loop-- > 0;) {
    layout.counters.loops[loop] = fmt::format("i{}", loop);
    layout.preamble += fmt::format(" const Offset i{} = take_counter(sample, {});", loop, out.size(loops[loop]));
  }
  layout.counters.loops.insert(layout.counters.loops.end(), {"row", "column"});
  return layout;
}

KnownSteps sums_in(const LoopNest& epilogue) {
  KnownSteps sums;
  for (int i = 0; i < std::ssize(epilogue.steps); ++i) {
    if (std::holds_alternative<step::Accumulator>(epilogue.steps[i].action)) sums.emplace(i, "sum");
  }
  return sums;
}

void print_epilogue(Printer& out, const LoopNest& epilogue, const EpilogueLayout& layout, DType element,
                    std::string_view more_parameters, KnownSteps known) {
  const KnownSteps sums = sums_in(epilogue);
  known.insert(sums.begin(), sums.end());
  const Step& last = epilogue.steps.back();
  const bool encodes = last.action == decltype(Step::action)(ScalarOp::e4m3_code);
  const bool quantizes = encodes || last.action == decltype(Step::action)(ScalarOp::saturate);
  // A prologue has no sums, and must round as it does in a kernel of its own.
  out.set_f16_accuracy(!sums.empty() && size_of(element) <= 2 &&
                       (is_half(last.dtype) || (quantizes && is_byte(last.dtype))));
  const int result = encodes ? last.operands[0] : step_to_store(epilogue);
  const bool has_integers = sums.empty() ? is_byte(element) : epilogue.steps[sums.begin()->first].dtype == DType::i32;
  out.line("using Element = {};\nusing Sum = {};\nusing Stored = {};", stored_name(element),
           has_integers ? "i32" : "f32", stored_name(last.dtype));
  out.constants({{"result_alignment", column_alignment(out, epilogue.store, layout.columns)},
                 {"checks_overflow", epilogue.overflow_check ? 1 : 0}});
  out.include("results.cuh");
  out.line("INLINE void fail_overflow_check(const Frame& f, Offset matrix, Offset row) {{");
  if (epilogue.overflow_check)
    out.line("  constexpr int column = 0;\n  {}\n  {}", layout.preamble, out.failure_of(*epilogue.overflow_check));
  out.line("}}");
  out.line(
      "INLINE Stored* result_address(const Frame& f, Offset matrix, Offset row, int column) {{\n  {}\n  return {};\n}}",
      layout.preamble, out.result_address(epilogue.store, layout.counters));

  out.line(
      "template <int n>\nINLINE Pack<Stored, n> epilogue(const Frame& f, const Sum* sums, Offset matrix, "
      "Offset row, int column, int end{}) {{",
      more_parameters);
  out.line("  column = min(column, (end - 1) / n * n);");
  out.line("  const int last = {} % n == 0 ? n - 1 : end - 1 - column;\n  {}", common_alignment({layout.columns}, 16),
           layout.preamble);
  for (const int i : steps_needed(epilogue, result, known)) {
    const auto* load = std::get_if<step::Load>(&epilogue.steps[i].action);
    if (load == nullptr || known.contains(i) || !load->guards.empty() || !epilogue.steps[i].operands.empty()) continue;
    const int64_t alignment = column_alignment(out, load->from, layout.columns);
    if (alignment == 1) continue;
    out.line("  const auto p{} = load_lanes<n, {}>({}, last);", i, alignment, out.address(load->from, layout.counters));
    known.emplace(i, fmt::format("widen(p{}[i])", i));
  }
  Counters of_lane = layout.counters;
  of_lane.loops.back() = fmt::format("({} + min(i, last))", of_lane.loops.back());
  out.line("  {} results[n];", register_name(epilogue.steps[result].dtype));
  out.line("#pragma unroll\n  for (int i = 0; i < n; ++i) {{\n  const Sum sum = sums[i];");
  out.print_steps(epilogue, result, of_lane, known);
  out.line("  results[i] = s{};\n  }}\n  return {}(results);\n}}", result,
           encodes ? "op::e4m3_codes" : "narrow_pack<Stored>");
}

}  // namespace anybatch::cuda
