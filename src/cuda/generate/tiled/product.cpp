#include <algorithm>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"
#include "cuda/generate/tiled/coded_weights.hpp"
#include "cuda/generate/wgmma/instruction.hpp"

namespace anybatch::cuda {
namespace {

/// Operands are loaded in pieces of the widest vector access.
constexpr int64_t piece_bytes = 16;

// The bytes of K in one shared-memory stage. Long steps halve the number of barriers.
constexpr int64_t short_step_bytes = 64;
constexpr int64_t long_step_bytes = 128;
/// On tensor cores, long steps need this much shared memory for a block.
constexpr int64_t least_room_for_long_steps = int64_t{96} << 10;
/// On CUDA cores, only tiles with at most this many accumulators for each thread take long steps.
constexpr int64_t most_sums_for_long_steps = 32;
/// Stands in for the number of steps where K may change with the input's size.
constexpr int64_t steps_when_unknown = 8;

// The ring of stages aims at this size, within these numbers of stages, but never has less than a double buffer.
constexpr int64_t tensor_core_ring_bytes = int64_t{64} << 10;
constexpr int64_t cuda_core_ring_bytes = int64_t{32} << 10;
constexpr int64_t fewest_wanted_stages = 3;
constexpr int64_t most_stages = 8;
constexpr int64_t double_buffer = 2;

// Without cp.async a thread's loads wait in registers: this many pieces, beside at most this many accumulators.
constexpr int64_t most_pieces_in_flight = 16;
constexpr int64_t most_sums_for_bursts = 64;
// From Ampere on only coded weights do, at half a piece's registers, and bursts serve the tiles for few rows.
constexpr int64_t most_pieces_beside_codes = 28;
constexpr int64_t most_sums_beside_codes = 16;

/// On Volta, 32 bytes after each of the four planes of a stage that wmma reads.
constexpr int64_t volta_stage_padding = 128;

/// The occupancy that shared memory is budgeted for, in blocks on an SM.
constexpr int64_t wanted_blocks_per_sm = 2;
/// Of each thread of two warpgroups.
constexpr int64_t most_sums_at_wanted_occupancy = 64;
/// Measured: double-buffering the fragments helps every tile but those with this many accumulators for each thread,
/// which it slows by a tenth.
constexpr int64_t sums_hurt_by_reading_ahead = 64;

// The cost model. The first four are the elements of a tile that an SM takes through a short step of K, or through the
// epilogue, in one cycle.
constexpr int64_t wgmma_sums_per_cycle = 64;
constexpr int64_t tensor_core_sums_per_cycle = 40;
constexpr int64_t cuda_core_sums_per_cycle = 7;
constexpr int64_t results_per_cycle = 8;
constexpr int64_t step_latency_cycles = 40;

/// A block's tile: a grid of warps, and each warp's M and N.
struct Tile {
  int64_t warps_down;
  int64_t warps_across;
  int64_t warp_rows;
  int64_t warp_columns;
  bool uses_wgmma = false;

  int64_t warps() const { return warps_down * warps_across; }
  int64_t rows() const { return warps_down * warp_rows; }
  int64_t columns() const { return warps_across * warp_columns; }
  int64_t sums() const { return warp_rows * warp_columns / 32; }  ///< Accumulators for each thread.
};

/// Large tiles suit large batches, and small ones fill the SMs at batch 1.
std::vector<Tile> tiles_for(bool tensor_cores, bool has_wgmma) {
  // {warps down, warps across, rows of a warp, columns of a warp}
  std::vector<Tile> tiles{{2, 2, 64, 32}, {2, 2, 32, 32}, {4, 1, 32, 32},
                          {4, 1, 16, 32}, {2, 2, 16, 16}, {4, 1, 16, 16}};
  if (tensor_cores) {
    tiles.insert(tiles.end(), {{2, 2, 64, 64}, {4, 1, 64, 64}, {2, 2, 16, 32}});
  } else {
    tiles.insert(tiles.end(), {{1, 2, 32, 16}, {2, 2, 8, 16}, {2, 1, 8, 16}});
  }
  if (has_wgmma) {
    tiles.insert(tiles.end(), {{8, 1, 16, 256, true},
                               {8, 1, 16, 128, true},
                               {8, 1, 16, 64, true},
                               {4, 1, 16, 128, true},
                               {4, 1, 16, 64, true}});
  }
  return tiles;
}

int64_t piece_elements(DType element) { return piece_bytes / static_cast<int64_t>(size_of(element)); }

bool uses_tensor_cores(DType element, Arithmetic arithmetic, const Gpu& gpu) {
  if (element == DType::f32) return arithmetic == Arithmetic::tf32 && gpu.tier >= Tier::mma;
  return is_half(element) || gpu.architecture >= 72;  // Xavier's take bytes, and the V100's do not.
}

/// The GEMMs of one sample. The batch multiplies either their number or their M.
struct Product {
  Size matrices;
  Size rows;
  Size columns;
  Size depth_bytes;
  bool batch_adds_rows;
  bool tensor_cores;
  bool suits_cp_async = false;  ///< Whether both operands lie in aligned 16-byte pieces of the multiplied type.
  bool has_codes = false;       ///< Whether B is coded weights, which are widened in registers.
  /// What wgmma would multiply, if it suits the operands. Each tile has its own N.
  std::optional<wgmma::Instruction> instruction;

  /// How many steps of K a tile should load at once through registers.
  int64_t longest_burst(const Tile& tile, int64_t step_bytes, const Gpu& gpu) const {
    const auto share = [&](int64_t rows) { return ceil_div(rows * step_bytes / piece_bytes, 32 * tile.warps()); };
    if (tile.uses_wgmma) return 1;
    if (has_codes && tile.sums() <= most_sums_beside_codes)
      return 2 * most_pieces_beside_codes / (2 * share(tile.rows()) + share(tile.columns()));
    if (gpu.tier >= Tier::mma || !tensor_cores || !suits_cp_async || tile.sums() > most_sums_for_bursts) return 1;
    return most_pieces_in_flight / (share(tile.rows()) + share(tile.columns()));
  }

  int64_t blocks(const Tile& tile, const Arguments& at) const {
    const int64_t row_tiles =
        batch_adds_rows ? ceil_div(at.total(rows), tile.rows()) : at.head.batch * ceil_div(at.size(rows), tile.rows());
    return at.size(matrices) * row_tiles * ceil_div(at.size(columns), tile.columns());
  }

  /// For each short step of K, a block takes the longest of its arithmetic, its shared-memory reads and its L2 reads.
  double estimated_cycles(const Tile& tile, int64_t batch, int64_t sms) const {
    const int64_t area = tile.rows() * tile.columns();
    // Shared memory delivers two rows of a step in a cycle to ldmatrix. The CUDA cores read each row several times.
    const int64_t reading = tile.uses_wgmma ? (tile.rows() + tile.warps() / 4 * tile.columns()) / 2
                            : tensor_cores  ? tile.warps() * (tile.warp_rows + tile.warp_columns) / 2
                                            : tile.warps() * (tile.warp_rows + 2 * tile.warp_columns);
    const int64_t multiplying = area / (tile.uses_wgmma ? wgmma_sums_per_cycle
                                        : tensor_cores  ? tensor_core_sums_per_cycle
                                                        : cuda_core_sums_per_cycle);
    const int64_t loading = (tile.rows() + tile.columns()) * 3 / 2;  // L2 delivers a row's step in 1.5 cycles.
    const int64_t step = std::max({multiplying, reading, loading});
    const int64_t steps = ceil_div(example_of(depth_bytes), short_step_bytes);
    const int64_t waves = ceil_div(blocks(tile, {.head = {.batch = static_cast<int>(batch)}}), sms);
    const int64_t cycles = waves * (steps * step + area / results_per_cycle) + step_latency_cycles * steps;
    return launch_cycles + static_cast<double>(cycles);
  }
};

/// `common` has the epilogue and the operands; each variant adds its tile.
std::vector<Variant> variants(const Printer& common, const Product& product) {
  const Gpu& gpu = common.setting().gpu;
  const bool from_ampere = gpu.tier >= Tier::mma;
  const bool from_turing = gpu.tier >= Tier::mma_turing;
  const int64_t stage_padding = product.tensor_cores && !from_turing ? volta_stage_padding : 0;
  const bool runs_ahead = from_ampere && product.suits_cp_async;
  const int64_t room = gpu.shared_bytes_per_sm / wanted_blocks_per_sm - reserved_shared_bytes;
  const int64_t ring_bytes = product.tensor_cores ? tensor_core_ring_bytes : cuda_core_ring_bytes;

  std::vector<Variant> all;
  for (const Tile& tile : tiles_for(product.tensor_cores, gpu.tier == Tier::wgmma && product.instruction)) {
    // All variants must pad K with the same number of zeros, so the step may depend on the tile only where there is no
    // padding. Only a convolution's K is sure to be the same at every input size.
    const bool takes_long_steps =
        product.tensor_cores
            ? tends_to_exceed(product.depth_bytes, short_step_bytes) && room >= least_room_for_long_steps
            : product.batch_adds_rows && product.depth_bytes % long_step_bytes == 0 &&
                  tile.sums() <= most_sums_for_long_steps;
    const int64_t step_bytes = runs_ahead && takes_long_steps ? long_step_bytes : short_step_bytes;
    const int64_t steps =
        product.batch_adds_rows ? std::max<int64_t>(ceil_div(product.depth_bytes, step_bytes), 1) : steps_when_unknown;
    const int64_t stage_bytes = (tile.rows() + tile.columns()) * step_bytes + stage_padding;
    const int64_t wanted = std::clamp(ring_bytes / stage_bytes, fewest_wanted_stages, most_stages);
    const int64_t burst = std::min({product.longest_burst(tile, step_bytes, gpu), room / stage_bytes, steps});
    const bool fills_in_bursts = burst > 1;
    const bool fills_an_sm = tile.uses_wgmma && tile.sums() > most_sums_at_wanted_occupancy;
    int64_t stages = double_buffer;
    if (fills_in_bursts) {
      stages = ceil_div(steps, ceil_div(steps, burst));
    } else if (runs_ahead) {
      stages = fills_an_sm ? std::min(fewest_wanted_stages + 1, steps + 1)
                           : std::clamp(room / stage_bytes, double_buffer, std::min(wanted, steps + 1));
    }
    const bool reads_ahead =
        runs_ahead && product.tensor_cores && !product.has_codes && tile.sums() != sums_hurt_by_reading_ahead;
    Printer out = common;
    out.constants({{"warps_down", tile.warps_down},
                   {"warps_across", tile.warps_across},
                   {"warp_rows", tile.warp_rows},
                   {"warp_columns", tile.warp_columns},
                   {"blocks_per_sm", runs_ahead && !fills_an_sm ? wanted_blocks_per_sm : 1},
                   {"step_bytes", step_bytes},
                   {"stages", stages},
                   {"stage_padding", stage_padding},
                   {"reads_ahead", reads_ahead ? 1 : 0},
                   {"fills_in_bursts", fills_in_bursts ? 1 : 0},
                   {"uses_tensor_cores", product.tensor_cores ? 1 : 0},
                   {"from_turing", from_turing ? 1 : 0},
                   {"from_ampere", from_ampere ? 1 : 0}});
    if (tile.uses_wgmma) {
      wgmma::Instruction instruction = product.instruction.value_or(wgmma::Instruction{});
      instruction.columns = tile.columns();
      out.line("#define USES_WGMMA");
      out.include("hopper.cuh");
      wgmma::print_multiply(out, "multiply", instruction);
    }
    out.include("tiled_product.cuh");
    Variant& variant = all.emplace_back(out.finish(fmt::format("{} {}x{} {} warps",
                                                               tile.uses_wgmma        ? "tiled wgmma"
                                                               : product.tensor_cores ? "mma"
                                                                                      : "cores",
                                                               tile.rows(), tile.columns(), tile.warps()),
                                                   [=](const Arguments& at) {
                                                     return Launch{product.blocks(tile, at), 32 * tile.warps()};
                                                   }));
    variant.shared_bytes = std::min(stages, steps) * stage_bytes;
    variant.cost = [=, sms = gpu.sm_count](int64_t batch) { return product.estimated_cycles(tile, batch, sms); };
  }
  return all;
}

/// How an operand of a product of two computed matrices lies in memory.
struct Operand {
  bool is_transposed;  ///< Whether its pieces run along M or N, and ldmatrix or wgmma turns them.
  bool suits_cp_async;
};

/// Prints the function that gives a GEMM's operand as rows along K, which is its loop `depth_loop`. The other of its
/// last two loops has `count` iterations. `name` and `part` are "a" and "row", or "b" and "column".
Operand print_operand(Printer& out, std::string_view name, std::string_view part, const kernel::MatMul& matmul,
                      Access access, std::size_t depth_loop, Size count, const EpilogueLayout& layout) {
  const DType element = element_type(matmul.arithmetic);
  const Buffer& buffer = out.buffer(access.buffer);
  const auto has_pieces_along = [&](std::size_t loop, Size length) {
    Sizes on_grid = access.at.strides;
    const Size step = std::exchange(on_grid[loop], length);
    on_grid.insert(on_grid.end(), {access.at.offset, buffer.sample_stride()});
    const auto is_aligned = [&](Size number) { return known_divisor(number) % piece_elements(element) == 0; };
    return identical(step, 1) && std::ranges::all_of(on_grid, is_aligned);
  };
  const std::size_t last = access.at.strides.size() - 1;
  const bool is_transposed = is_half(element) && out.setting().gpu.tier >= Tier::mma_turing &&
                             has_pieces_along(depth_loop == last ? last - 1 : last, count);
  const bool whole_pieces = is_transposed || has_pieces_along(depth_loop, matmul.depth);
  const Size step = std::exchange(access.at.strides[depth_loop], 0);
  out.constants({{fmt::format("{}_{}s_are_neighbours", name, part), identical(step, 1) ? 0 : 1},
                 {fmt::format("{}_is_transposed", name), is_transposed ? 1 : 0}});
  out.line("INLINE MatrixRow<{}, {}> {}_{}(const Frame& f, Offset matrix, Offset row) {{", stored_name(buffer.dtype),
           whole_pieces, name, part);
  const std::string start = out.address(access, layout.counters);
  out.line("  const Offset column = row;\n  {}\n  return {{{}, {}}};\n}}", layout.preamble, start, out.size(step));
  return {is_transposed, whole_pieces && buffer.dtype == element};
}

}  // namespace

bool suits_tiled_wgmma(const kernel::Conv& conv, const Plan& plan) {
  return element_type(conv, plan) != DType::f32 && !is_fp8(conv);
}

Candidates tiled_product(const kernel::Conv& conv, const Setting& setting) {
  const DType element = element_type(conv, setting.plan);
  const int64_t groups = conv.geometry.groups;
  const int64_t channels = conv.weights.shape()[3];
  const int64_t depth = depth_of(conv);
  const BlockCodes* const codes = codes_of(conv);
  const int64_t piece = piece_elements(element);
  const DType source = setting.plan.buffers[conv.input.buffer].dtype;
  const bool whole_pieces = common_alignment({channels, conv.input.first, conv.input.pitch}, piece) == piece;
  Product product{.matrices = groups,
                  .rows = conv.epilogue.loops[0],
                  .columns = conv.result[3] / groups,
                  .depth_bytes = depth * piece_bytes / piece,
                  .batch_adds_rows = true,
                  .tensor_cores = uses_tensor_cores(element, conv.geometry.arithmetic, setting.gpu),
                  .suits_cp_async = whole_pieces && source == element,
                  .has_codes = codes != nullptr};
  if (suits_tiled_wgmma(conv, setting.plan)) product.instruction = {element, 0, false};

  Printer out(setting);
  print_epilogue(out, conv.epilogue, conv_layout(out, conv, product.columns), element);
  print_extent(out, conv, is_pointwise(conv));
  out.include("tiled_operands.cuh");
  out.line("struct Filter {{");
  print_filter(out, conv, "static ");
  out.constants({{"channels", channels}, {"pitch", conv.input.pitch}, {"is_padded", is_padded(conv.geometry) ? 1 : 0}},
                "static ");
  out.line("}};");
  out.constants({{"a_rows_are_neighbours", 0},
                 {"b_columns_are_neighbours", 0},
                 {"a_is_transposed", 0},
                 {"b_is_transposed", 0},
                 {"b_is_constant", 1}});
  out.line("INLINE Sizes sizes_of(const Frame& f) {{ return {{{}, {}, {}}}; }}", out.total_rows(product.rows),
           product.columns, depth);
  out.line("INLINE auto a_row(const Frame& f, Offset group, Offset pixel) {{");
  out.line("  return WindowRow<{}, Filter, {}>::of({} + ({} + group * {}), extent_of(f), pixel);\n}}",
           stored_name(source), whole_pieces, out.pointer(conv.input.buffer), conv.input.first, channels);
  if (codes != nullptr) {
    print_coded_columns(out, *codes);
    Candidates candidates{variants(out, product), [codes] { return pack_codes(*codes); }};
    if (product.suits_cp_async)
      std::ranges::move(variants_for_few_rows(out, conv, *codes), std::back_inserter(candidates.variants));
    return candidates;
  }
  out.line("INLINE MatrixRow<Element, true> b_column(const Frame& f, Offset group, Offset filter) {{");
  out.line("  return {{global<Element>(f.weights) + i64{{group * {} + filter}} * {}, 1}};\n}}", product.columns,
           round_up(depth, piece));
  const auto weights = [=, &conv] {
    return pack_weights(weights_of(conv), element, padded_sequence(conv.result[3]), padded_sequence(depth, piece));
  };
  return {variants(out, product), weights};
}

Candidates tiled_product(const kernel::MatMul& matmul, const Setting& setting) {
  const DType element = element_type(matmul.arithmetic);
  const Sizes& loops = matmul.epilogue.loops;
  const std::size_t leading = loops.size() - 2;
  Product product{.matrices = element_count(Sizes(loops.begin(), loops.end() - 2)),
                  .rows = loops[leading],
                  .columns = loops[leading + 1],
                  .depth_bytes = matmul.depth * size_of(element),
                  .batch_adds_rows = false,
                  .tensor_cores = uses_tensor_cores(element, matmul.arithmetic, setting.gpu)};

  Printer out(setting);
  const EpilogueLayout layout = matmul_layout(out, loops);
  print_epilogue(out, matmul.epilogue, layout, element);
  out.include("tiled_operands.cuh");
  std::string printed_sizes = out.size(product.rows);
  for (const Size size : {product.columns, matmul.depth}) printed_sizes += fmt::format(", int({})", out.size(size));
  out.line("INLINE Sizes sizes_of(const Frame& f) {{ return {{{}}}; }}", printed_sizes);
  out.constants({{"b_is_constant", 0}});
  const Operand a = print_operand(out, "a", "row", matmul, matmul.a, leading + 1, product.rows, layout);
  const Operand b = print_operand(out, "b", "column", matmul, matmul.b, leading, product.columns, layout);
  product.suits_cp_async = a.suits_cp_async && b.suits_cp_async;
  if (is_half(element)) product.instruction = {element, 0, false, b.is_transposed, false, a.is_transposed};
  return {variants(out, product)};
}

}  // namespace anybatch::cuda
