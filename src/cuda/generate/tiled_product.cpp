#include <algorithm>
#include <numeric>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"

namespace anybatch::cuda {
namespace {

constexpr int64_t threads = 256;
constexpr std::array<std::array<int64_t, 2>, 5> tiles{{{128, 128}, {128, 64}, {64, 64}, {128, 32}, {64, 16}}};

int64_t piece_elements(DType element) { return 16 / static_cast<int64_t>(size_of(element)); }

bool uses_tensor_cores(DType element, Arithmetic arithmetic, Tier tier) {
  return element == DType::f32 ? arithmetic == Arithmetic::tf32 && tier >= Tier::mma : tier >= Tier::mma_turing;
}

/// The products of one sample. The batch multiplies either the matrices or their rows.
struct Sizes {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  bool batch_adds_rows;
};

/// `common` has the epilogue and the operands; each variant adds its tile.
std::vector<Variant> variants(const Printer& common, Sizes sizes, bool tensor_cores) {
  const Gpu& gpu = common.setting().gpu;
  std::vector<Variant> all;
  for (const auto& [tile_rows, tile_columns] : tiles) {
    Printer out = common;
    out.constants({{"tile_rows", tile_rows},
                   {"tile_columns", tile_columns},
                   {"uses_tensor_cores", tensor_cores ? 1 : 0},
                   {"has_deep_mma", gpu.tier >= Tier::mma ? 1 : 0}});
    out.include("tiled_product.cuh");
    const auto blocks = [sizes, down = tile_rows, across = tile_columns](int64_t batch) {
      const int64_t row_tiles =
          sizes.batch_adds_rows ? ceil_div(batch * sizes.rows, down) : batch * ceil_div(sizes.rows, down);
      return sizes.matrices * row_tiles * ceil_div(sizes.columns, across);
    };
    all.push_back(out.finish(fmt::format("{} {}x{}", tensor_cores ? "mma" : "cores", tile_rows, tile_columns),
                             [=](const Addresses& at) {
                               return Launch{blocks(at.batch), threads};
                             }));
    const int64_t step_cost = tile_rows * tile_columns / (tensor_cores ? 4 : 1) + 24 * (tile_rows + tile_columns);
    all.back().cost = [=, sms = gpu.sm_count](int64_t batch) {
      return static_cast<double>(ceil_div(blocks(batch), sms) * step_cost + 2000);
    };
  }
  return all;
}

/// Prints the function that gives a matrix product's operand as rows along the depth, which is its loop `depth_loop`.
void print_matrix_operand(Printer& out, std::string_view function, std::string_view flag, const kernel::MatMul& matmul,
                          Access access, std::size_t depth_loop, const EpilogueLayout& layout, DType element) {
  const Buffer& buffer = out.buffer(access.buffer);
  Strides& strides = access.at.strides;
  const int64_t step = std::exchange(strides[depth_loop], 0);
  int64_t alignment =
      common_alignment({access.at.offset, buffer.sample_stride(), matmul.depth}, piece_elements(element));
  for (const int64_t stride : strides) alignment = std::gcd(alignment, stride);
  out.constants({{flag, step == 1 ? 0 : 1}});
  out.line("INLINE MatrixRow<{}, {}> {}(const Frame& f, Offset matrix, Offset row) {{", stored_name(buffer.dtype),
           step == 1 && alignment == piece_elements(element), function);
  const std::string start = out.address(access, layout.counters);
  out.line("  const Offset column = row;\n  {}\n  return {{{}, {}}};\n}}", layout.preamble, start, out.size(step));
}

}  // namespace

Recipe tiled_product(const kernel::Conv& conv, const Setting& setting) {
  const DType element = element_type(conv, setting.plan);
  const int64_t groups = conv.geometry.groups;
  const int64_t channels = conv.weights.shape()[3];
  const int64_t depth = conv.weights.size() / conv.result[3];
  const int64_t piece = piece_elements(element);
  const Sizes sizes{groups, conv.epilogue.loops[0], conv.result[3] / groups, true};

  Printer out(setting);
  print_epilogue(out, conv.epilogue, conv_layout(out, conv, sizes.columns), element);
  print_extent(out, conv);
  out.include("tiled_operands.cuh");
  out.line("struct Filter {{");
  print_filter(out, conv, "static ");
  out.constants({{"channels", channels}, {"pitch", conv.input.pitch}}, "static ");
  out.line("}};");
  out.constants({{"a_rows_are_neighbours", 0}, {"b_columns_are_neighbours", 0}});
  out.line("INLINE Sizes sizes_of(const Frame& f) {{ return {{Offset{{f.batch}} * {}, {}, {}}}; }}",
           out.size(sizes.rows), sizes.columns, depth);
  out.line("INLINE auto a_row(const Frame& f, Offset group, Offset pixel) {{");
  out.line("  return WindowRow<{}, Filter, {}>::of({} + ({} + group * {}), extent_of(f), pixel);\n}}",
           stored_name(out.buffer(conv.input.buffer).dtype),
           common_alignment({channels, conv.input.first, conv.input.pitch}, piece) == piece,
           out.pointer(conv.input.buffer), conv.input.first, channels);
  out.line("INLINE MatrixRow<Element, true> b_column(const Frame& f, Offset group, Offset filter) {{");
  out.line("  return {{global<Element>(f.weights) + i64{{group * {} + filter}} * {}, 1}};\n}}", sizes.columns,
           round_up(depth, piece));
  return {variants(out, sizes, uses_tensor_cores(element, conv.geometry.arithmetic, setting.gpu.tier)),
          pack_weights(conv.weights, element, padded_sequence(conv.result[3]), padded_sequence(depth, piece))};
}

Recipe tiled_product(const kernel::MatMul& matmul, const Setting& setting) {
  const DType element = matmul.arithmetic == Arithmetic::f16 ? DType::f16 : DType::f32;
  const Shape& loops = matmul.epilogue.loops;
  const std::size_t leading = loops.size() - 2;
  const Sizes sizes{element_count({loops.begin(), loops.end() - 2}), loops[leading], loops[leading + 1], false};

  Printer out(setting);
  const EpilogueLayout layout = matmul_layout(out, loops);
  print_epilogue(out, matmul.epilogue, layout, element);
  out.include("tiled_operands.cuh");
  std::string printed_sizes = out.size(sizes.rows);
  for (const int64_t size : {sizes.columns, matmul.depth}) printed_sizes += fmt::format(", int({})", out.size(size));
  out.line("INLINE Sizes sizes_of(const Frame& f) {{ return {{{}}}; }}", printed_sizes);
  print_matrix_operand(out, "a_row", "a_rows_are_neighbours", matmul, matmul.a, leading + 1, layout, element);
  print_matrix_operand(out, "b_column", "b_columns_are_neighbours", matmul, matmul.b, leading, layout, element);
  return {variants(out, sizes, uses_tensor_cores(element, matmul.arithmetic, setting.gpu.tier))};
}

}  // namespace anybatch::cuda
