#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"

namespace anybatch::cuda {
namespace {

constexpr int64_t tile_keys = 64;
/// A block's fixed cost, as the number of queries that would take as long.
constexpr int64_t overhead_in_rows = 48;
/// {warps, blocks of 16 queries for each warp}. Seven warps suit the sequence lengths of 224-pixel images.
constexpr std::array<std::array<int64_t, 2>, 5> block_shapes{{{4, 1}, {4, 2}, {8, 1}, {2, 1}, {7, 1}}};
/// The first few are good at any length. The others win only at some, which may be the one that is timed.
constexpr std::size_t shapes_for_any_length = 3;

/// A row in shared memory: a multiple of 16 elements, and 16 bytes of padding against bank conflicts.
int64_t row_bytes(int64_t length) { return 2 * round_up(length, 16) + 16; }

}  // namespace

Candidates attention(const kernel::Attention& kernel, const Setting& setting) {
  const Sizes& loops = kernel.mix.epilogue.loops;
  const std::size_t leading = loops.size() - 2;
  const Size matrices = element_count(Sizes(loops.begin(), loops.end() - 2));
  const Size queries = loops[leading];
  const Size keys = kernel.mix.depth;
  const Size splits = kernel.keys_per_split > 0 ? ceil_div(keys, kernel.keys_per_split) : Size(1);
  const int64_t depth = kernel.scores.depth;
  const int64_t width = loops.back();

  Printer common(setting);
  const EpilogueLayout layout = matmul_layout(common, loops);
  print_epilogue(common, kernel.mix.epilogue, layout, DType::f16);
  common.constants({{"depth", depth},
                    {"width", width},
                    {"tile_keys", tile_keys},
                    {"zero_for_nan", kernel.zero_for_nan ? 1 : 0},
                    {"keys_per_split", kernel.keys_per_split},
                    {"split_statistics", kernel::split_statistics}});

  const LoopNest& scores = kernel.scores.epilogue;
  common.line("INLINE f32 score(const Frame& f, f32 sum, Offset matrix, Offset row, int column) {{\n  {}",
              layout.preamble);
  common.print_steps(scores, static_cast<int>(scores.steps.size()) - 1, layout.counters, sums_in(scores));
  common.line("  return s{};\n}}", scores.steps.size() - 1);

  common.line("struct Rows {{ const f16* first; Offset step; int count; }};");
  const auto print_rows = [&](std::string_view name, const Access& access, std::size_t row_loop, Size count) {
    common.line("INLINE Rows {}(const Frame& f, Offset matrix) {{\n  constexpr int row = 0, column = 0;\n  {}", name,
                layout.preamble);
    const std::string first = common.address(access, layout.counters);
    const std::string step = common.size(access.at.strides[row_loop]);
    common.line("  return {{{}, {}, int({})}};\n}}", first, step, common.size(count));
  };
  print_rows("queries_of", kernel.scores.a, leading, queries);
  print_rows("keys_of", kernel.scores.b, leading + 1, keys);
  print_rows("values_of", kernel.mix.b, leading, keys);

  Candidates candidates;
  for (const auto& [warps, row_blocks] :
       std::span(block_shapes).first(queries.is_free() ? shapes_for_any_length : block_shapes.size())) {
    if (row_blocks * std::max(depth, width) > kernel::widest_attention_head)
      continue;  // The accumulators would not fit in registers.
    const int64_t rows = 16 * warps * row_blocks;
    const auto blocks = [=](const Arguments& at) {
      return at.size(matrices) * at.size(splits) * ceil_div(at.size(queries), rows);
    };
    Printer out = common;
    out.constants({{"warps", warps},
                   {"row_blocks", row_blocks},
                   {"key_row_bytes", row_bytes(depth)},
                   {"value_row_bytes", row_bytes(width)}});
    out.include("attention.cuh");
    Variant variant = out.finish(fmt::format("attention {}x{}", warps, 16 * row_blocks),
                                 [blocks, threads = 32 * warps](const Arguments& at) {
                                   return Launch{at.head.batch * blocks(at), threads};
                                 });
    variant.shared_bytes = rows * row_bytes(depth) + 2 * tile_keys * (row_bytes(depth) + row_bytes(width));
    variant.cost = [=, sms = setting.gpu.sm_count](int64_t batch) {
      return static_cast<double>(ceil_div(batch * blocks({}), sms) * (rows + overhead_in_rows));
    };
    if (variant.shared_bytes < setting.gpu.shared_bytes_per_sm - reserved_shared_bytes)
      candidates.variants.push_back(std::move(variant));
  }
  return candidates;
}

}  // namespace anybatch::cuda
