#include <algorithm>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"
#include "cuda/generate/wgmma/instruction.hpp"
#include "plan/masks.hpp"

namespace anybatch::cuda {
namespace {

/// With mma.sync a block's fixed cost, as the number of queries that would take as long; and a query's cost with wgmma.
constexpr int64_t overhead_in_rows = 48;
constexpr double wgmma_cost_of_a_row = 0.8;
/// With heads up to this size, a thread of the wgmma kernel needs at most 128 registers, so an SM holds 16 warps.
constexpr int64_t widest_head_at_full_occupancy = 64;
constexpr int64_t warps_at_full_occupancy = 16;
/// Up to this size, a thread has registers for its queries. Wider heads also leave none for more rows or more warps.
constexpr int64_t widest_held_head = 128;
constexpr int64_t most_warps_for_wide_heads = 8;
/// Tiles of keys are halved, down to one step of mma.sync, until they fit beside this many queries.
constexpr int64_t usual_queries = 128;
constexpr int64_t fewest_tile_keys = 16;

struct BlockShape {
  int64_t warps;
  int64_t row_blocks;  ///< Of 16 queries, for each warp.
  bool uses_wgmma;
  bool suits_any_length;  ///< The others win only at some lengths, which may be the one that is timed.

  int64_t rows() const { return 16 * warps * row_blocks; }
};

/// Seven warps suit the sequence lengths of 224-pixel images.
constexpr auto block_shapes = std::to_array<BlockShape>({{4, 1, true, true},
                                                         {8, 1, true, true},
                                                         {12, 1, true, false},
                                                         {4, 1, false, true},
                                                         {4, 2, false, true},
                                                         {8, 1, false, true},
                                                         {2, 1, false, false},
                                                         {7, 1, false, false}});

/// The rows that pass through shared memory.
struct Head {
  DType element;
  int64_t depth;
  int64_t width;

  int64_t size() const { return std::max(depth, width); }
  int64_t row_bytes(int64_t length) const { return static_cast<int64_t>(size_of(element)) * round_up(length, 16); }
  /// Keys and values have a double buffer.
  int64_t shared_bytes(int64_t queries, int64_t keys) const {
    return queries * row_bytes(depth) + 2 * keys * (row_bytes(depth) + row_bytes(width));
  }
  bool fits(int64_t queries, int64_t keys, const Gpu& gpu) const {
    return shared_bytes(queries, keys) < gpu.shared_bytes_per_sm - reserved_shared_bytes;
  }

  /// The softmax rescales after each tile, so all variants must have the same. In f32 a whole one is no faster.
  int64_t tile_keys(const Gpu& gpu) const {
    int64_t keys = is_half(element) ? attention_tile : attention_tile / 2;
    while (keys > fewest_tile_keys && !fits(usual_queries, keys, gpu)) keys /= 2;
    return keys;
  }
};

/// Prints the type Mask, `load_masks` for adjacent keys, and `score`.
void print_scores(Printer& out, const LoopNest& scores, const EpilogueLayout& layout) {
  KnownSteps members = sums_in(scores);
  out.line("struct Mask {{");
  for (const int i : mask_steps(scores)) {
    out.line("  {} s{};", register_name(scores.steps[i].dtype), i);
    members.emplace(i, fmt::format("mask.s{}", i));
  }
  out.line("}};\nINLINE f32 score(const Frame& f, f32 sum, const Mask& mask) {{");
  out.print_steps(scores, static_cast<int>(scores.steps.size()) - 1, layout.counters, members);
  out.line("  return s{};\n}}", scores.steps.size() - 1);

  out.constants({{"mask_lanes", common_alignment({scores.loops.back()}, 2)}});
  out.line(
      "template <int n>\nINLINE void load_masks(const Frame& f, Mask (&masks)[n], Offset matrix, Offset row, int "
      "column) {{");
  out.line("  {}", layout.preamble);
  KnownSteps loaded;
  for (int i = 0; i < std::ssize(scores.steps); ++i) {
    const auto* load = std::get_if<step::Load>(&scores.steps[i].action);
    if (load == nullptr || !load->guards.empty() || !scores.steps[i].operands.empty() ||
        column_alignment(out, load->from, scores.loops.back()) == 1)
      continue;
    out.line("  const auto p{} = load_pack<n>({});", i, out.address(load->from, layout.counters));
    loaded.emplace(i, fmt::format("widen(p{}[i])", i));
  }
  Counters of_lane = layout.counters;
  of_lane.loops.back() = "(column + i)";
  for (const int i : mask_steps(scores)) {
    out.line("#pragma unroll\n  for (int i = 0; i < n; ++i) {{");
    out.print_steps(scores, i, of_lane, loaded);
    out.line("  masks[i].s{0} = s{0};\n  }}", i);
  }
  out.line("}}");
}

/// Prints `tile_kind`, whose row and column count tiles.
void print_tile_kinds(Printer& out, const std::optional<Access>& kinds, const EpilogueLayout& layout) {
  out.constants({{"has_tile_kinds", kinds ? 1 : 0},
                 {"mask_tile", attention_tile},
                 {"mixed_tile", static_cast<int>(TileKind::mixed)},
                 {"uniform_tile", static_cast<int>(TileKind::uniform)},
                 {"hidden_tile", static_cast<int>(TileKind::hidden)}});
  out.line("constexpr f32 hidden_score = {};", hidden_score);
  out.line("INLINE int tile_kind(const Frame& f, Offset matrix, int row, int column) {{");
  if (kinds) {
    out.line("  {}\n  return *({});\n}}", layout.preamble, out.address(*kinds, layout.counters));
  } else {
    out.line("  return mixed_tile;\n}}");
  }
}

bool suits(const BlockShape& shape, const kernel::Attention& kernel, const Head& head, const Gpu& gpu) {
  const Sizes& loops = kernel.mix.epilogue.loops;
  // wgmma transposes only 16-bit values.
  const bool has_wgmma = gpu.tier == Tier::wgmma && kernel.keys_per_split == 0 && is_half(head.element);
  if ((shape.uses_wgmma && !has_wgmma) || !head.fits(shape.rows(), head.tile_keys(gpu), gpu)) return false;
  const bool has_choice = head.fits(attention_tile, head.tile_keys(gpu), gpu);
  if (loops[loops.size() - 2].is_free() && has_choice && (!shape.suits_any_length || shape.uses_wgmma != has_wgmma))
    return false;
  // Tiles are skipped by whole warps, and by blocks that start where a tile does or lie within one.
  const bool fits_tiles =
      shape.row_blocks == 1 && (shape.rows() % attention_tile == 0 || shape.rows() < attention_tile);
  if (kernel.tile_kinds && !fits_tiles) return false;
  // The tuner sees no mask, and so not that the smallest blocks skip the most.
  const bool skips_most = shape.uses_wgmma && shape.rows() == attention_tile;
  if (kernel.tile_kinds && has_wgmma && head.size() <= widest_head_at_full_occupancy && !skips_most) return false;
  return shape.row_blocks * head.size() <= widest_held_head ||
         (shape.row_blocks == 1 && shape.warps <= most_warps_for_wide_heads);
}

}  // namespace

Candidates attention(const kernel::Attention& kernel, const Setting& setting) {
  const Sizes& loops = kernel.mix.epilogue.loops;
  const std::size_t leading = loops.size() - 2;
  const Size matrices = element_count(Sizes(loops.begin(), loops.end() - 2));
  const Size queries = loops[leading];
  const Size keys = kernel.mix.depth;
  const Size splits = kernel.keys_per_split > 0 ? ceil_div(keys, kernel.keys_per_split) : Size(1);
  const Head head{element_type(kernel.mix.arithmetic), kernel.scores.depth, loops.back()};
  const auto& [element, depth, width] = head;
  const int64_t tile_keys = head.tile_keys(setting.gpu);
  const bool holds_queries = is_half(element) && head.size() <= widest_held_head;

  Printer common(setting);
  const EpilogueLayout layout = matmul_layout(common, loops);
  print_epilogue(common, kernel.mix.epilogue, layout, element);
  common.constants({{"depth", depth},
                    {"width", width},
                    {"tile_keys", tile_keys},
                    {"keeps_f32", kernel.mix.arithmetic == Arithmetic::f32 ? 1 : 0},
                    {"zero_for_nan", kernel.zero_for_nan ? 1 : 0},
                    {"keys_per_split", kernel.keys_per_split},
                    {"split_statistics", kernel::split_statistics}});
  print_scores(common, kernel.scores.epilogue, layout);
  print_tile_kinds(common, kernel.tile_kinds, layout);

  common.include("tile.cuh");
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
  for (const BlockShape& shape : block_shapes) {
    if (!suits(shape, kernel, head, setting.gpu)) continue;
    const auto blocks = [=](const Arguments& at) {
      return at.size(matrices) * at.size(splits) * ceil_div(at.size(queries), shape.rows());
    };
    // Unless it is told the occupancy, ptxas saves registers by waiting for each TF32 product in turn.
    int64_t blocks_per_sm = is_half(element) ? 0 : 1;
    if (shape.uses_wgmma && head.size() <= widest_head_at_full_occupancy)
      blocks_per_sm = warps_at_full_occupancy / shape.warps;
    Printer out = common;
    out.constants({{"warps", shape.warps},
                   {"row_blocks", shape.row_blocks},
                   {"holds_queries", holds_queries && !shape.uses_wgmma ? 1 : 0},
                   {"summed_columns", shape.uses_wgmma ? width : round_up(width, 16)},
                   {"blocks_per_sm", blocks_per_sm}});
    if (shape.uses_wgmma) {
      out.include("hopper.cuh");
      wgmma::print_multiply(out, "multiply_keys", {element, tile_keys, false});
      wgmma::print_multiply(out, "multiply_values", {element, width, true, true});
    }
    out.include(shape.uses_wgmma   ? "attention_wgmma.cuh"
                : is_half(element) ? "attention_mma.cuh"
                                   : "attention_tf32.cuh");
    out.include("attention.cuh");
    Variant variant = out.finish(
        fmt::format("attention {} {}x{}", shape.uses_wgmma ? "wgmma" : "mma", shape.warps, 16 * shape.row_blocks),
        [blocks, threads = 32 * shape.warps](const Arguments& at) {
          return Launch{at.head.batch * blocks(at), threads};
        });
    variant.shared_bytes = head.shared_bytes(shape.rows(), tile_keys);
    variant.cost = [=, sms = setting.gpu.sm_count](int64_t batch) {
      const auto rows = static_cast<double>(shape.rows());
      const double each = shape.uses_wgmma ? rows * wgmma_cost_of_a_row : rows + overhead_in_rows;
      return static_cast<double>(ceil_div(batch * blocks({}), sms)) * each;
    };
    candidates.variants.push_back(std::move(variant));
  }
  return candidates;
}

}  // namespace anybatch::cuda
