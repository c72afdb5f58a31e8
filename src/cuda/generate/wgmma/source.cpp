#include "cuda/generate/wgmma/source.hpp"

#include "cuda/generate/product.hpp"
#include "cuda/generate/wgmma/instruction.hpp"
#include "cuda/generate/wgmma/joints.hpp"

namespace anybatch::cuda::wgmma {
namespace {

/// Printed as an epilogue with the image's elements for accumulators, so that it rounds as it does in its own kernel.
void print_prologue(Printer& out, const kernel::Conv& conv, const Prologue& prologue) {
  const DType operand = prologue.nest.steps[prologue.operand].dtype;
  out.line("#define HAS_PROLOGUE\nnamespace prologue {{\nusing Operand = {};", stored_name(operand));
  out.constants({{"channels", conv.image[3]}});
  print_epilogue(out, prologue.nest, conv_layout(out, conv, conv.image[3]), is_byte(operand) ? operand : DType::f32, "",
                 {{prologue.operand, "sum"}});
  out.line("}}");
}

/// An epilogue that is not staged stalls on its loads once for each sub-tile, so those are as wide as registers allow.
int64_t block_columns(const Layer& layer, const Tiling& tiling) {
  if (layer.staged_result) return tiling.block_row_bytes(layer.stored) / bytes_of(layer.stored);
  int64_t columns = tiling.row_blocks == 1 ? 80 : 64;
  while (tiling.columns % columns != 0) columns -= 16;
  return columns;
}

}  // namespace

void print_layer(Printer& out, const Layer& layer, std::string_view name) {
  const kernel::Conv& conv = layer.conv;
  const LoopNest& epilogue = conv.epilogue;
  if (layer.prologue) print_prologue(out, conv, *layer.prologue);
  if (layer.pool) print_pool(out, layer, *layer.pool);
  out.include("hopper.cuh");
  out.line("namespace {} {{", name);
  print_filter(out, conv);
  print_extent(out, conv, layer.is_pointwise && !layer.borrowed);
  out.constants({{"columns", layer.columns()},
                 {"chunk_bytes", layer.chunk_bytes},
                 {"chunks", layer.chunks},
                 {"promotion_period", layer.promotion_period},
                 {"pointwise", layer.is_pointwise ? 1 : 0},
                 {"borrowed_start", layer.borrowed ? layer.borrowed->start : 0},
                 {"borrowed_end", layer.borrowed ? layer.borrowed->end : 0},
                 {"staged_result", layer.staged_result ? 1 : 0},
                 {"staged_residual", layer.staged_residual ? 1 : 0},
                 {"bands", layer.pool ? layer.pool->bands() : 1},
                 {"band_start", layer.pool ? layer.pool->first_pixel : 0},
                 {"band_step", layer.pool ? layer.pool->band_step() : 0},
                 {"sample_pixels", layer.pool ? epilogue.loops[0].number() : 0},
                 {"channel_value_count", std::ssize(layer.channel_values)}});

  KnownSteps known;
  out.line("INLINE f32 channel_value(const Frame& f, int value, int column) {{");
  for (int value = 0; value < std::ssize(layer.channel_values); ++value) {
    const int step = layer.channel_values[value];
    const Access& from = std::get<step::Load>(epilogue.steps[step].action).from;
    out.line("  if (value == {}) return *({});", value, out.address(from, {"0", {"0", "column"}}));
    known.emplace(step, fmt::format("channel[{}][i]", value));
  }
  out.line("  return 0;\n}}");
  if (layer.staged_residual) known.emplace(*layer.staged_residual, "widen(residual[i])");
  out.line("using Residual = {};",
           stored_name(layer.staged_residual ? epilogue.steps[*layer.staged_residual].dtype : layer.stored));
  print_epilogue(out, epilogue, conv_layout(out, conv, layer.columns()), layer.element,
                 ", const Pack<f32, n>* channel, const Pack<Residual, n>& residual", known);
  out.line("}}");
}

void print_tiling(Printer& out, const Layer& layer, const Tiling& tiling, std::string_view name,
                  std::string_view header) {
  out.line("namespace {} {{", name);
  // With two consumer warpgroups or with three, these counts and the producer's fill an SM's 64 K registers.
  const bool two = tiling.warpgroups() == 2;
  out.constants({{"row_blocks", tiling.row_blocks},
                 {"team_size", tiling.team_size},
                 {"teams", tiling.teams},
                 {"tile_columns", tiling.columns},
                 {"block_columns", block_columns(layer, tiling)},
                 {"threads", tiling.threads()},
                 {"blocks_per_sm", tiling.blocks_per_sm},
                 {"consumer_registers", tiling.moves_registers() ? (two ? 232 : 160) : 0},
                 {"producer_registers", tiling.moves_registers() ? (two ? 40 : 32) : 0},
                 {"is_chained", tiling.chained_columns > 0 ? 1 : 0},
                 {"bands_per_tile", tiling.bands},
                 {"halo_pitch", tiling.halo_pitch},
                 {"halo_lines", tiling.halo_lines},
                 {"image_rows", tiling.image_rows},
                 {"resident_weights", tiling.resident_weights ? 1 : 0},
                 {"fixed_columns", tiling.fixed_columns ? 1 : 0},
                 {"stages", tiling.stages},
                 {"staging_blocks", tiling.staging_blocks},
                 {"image_stage_bytes", tiling.image_stage_bytes},
                 {"weights_offset", tiling.weights_offset},
                 {"staging_offset", tiling.staging_offset},
                 {"channel_values_offset", tiling.channel_values_offset},
                 {"barriers_offset", tiling.barriers_offset}});
  for (const bool from_registers : {false, true}) {
    if (!from_registers || layer.element != DType::f32)
      print_multiply(out, "multiply", {layer.element, tiling.columns, from_registers, false, is_fp8(layer.conv)});
  }
  out.include(header);
  out.line("}}");
}

}  // namespace anybatch::cuda::wgmma
