#include "cuda/generate/wgmma/joints.hpp"
#include "cuda/generate/wgmma/source.hpp"

namespace anybatch::cuda::wgmma {
namespace {

// A block has this many rows, and a warp for each 16 of this many columns, in both layers.
constexpr int64_t tile_rows = 16;
constexpr int64_t tile_columns = 128;
/// Every block does all of the first layer, which only pays where a sample has next to no rows.
constexpr int64_t most_rows = 2;
/// What one SM takes from L2 in a cycle.
constexpr double bytes_per_cycle = 50;

}  // namespace

std::optional<Candidates> squeeze_and_excite(Layer layer, Layer next, const Setting& setting) {
  const Size rows = layer.conv.epilogue.loops[0];
  if (rows.is_free() || rows > most_rows || !layer.is_pointwise || !feeds(layer, next) || !is_half(layer.element) ||
      next.element != layer.element || !is_private(next.conv.input.buffer, setting))
    return std::nullopt;
  const int64_t depth = layer.conv.image[3];
  const int64_t hidden = round_up(layer.columns(), 16);
  const int64_t shared_bytes = 2 * ((tile_rows + hidden) * round_up(depth, 16) + (tile_rows + tile_columns) * hidden);
  if (depth % 8 != 0 || layer.columns() % 8 != 0 || hidden > tile_columns ||
      shared_bytes + reserved_shared_bytes > setting.gpu.shared_bytes_per_sm)
    return std::nullopt;

  Printer out(setting);
  layer.staged_residual.reset();
  next.staged_residual.reset();
  print_layer(out, layer, "layer");
  print_layer(out, next, "next");
  out.line("using Element = layer::Element;");
  out.constants({{"depth", depth}, {"tile_rows", tile_rows}, {"tile_columns", tile_columns}});
  out.include("tile.cuh");
  const Columns& input = layer.conv.input;
  out.line("INLINE Rows inputs_of(const Frame& f) {{ return {{{} + {}, {}, int({})}}; }}", out.pointer(input.buffer),
           input.first, input.pitch, out.total_rows(rows));
  const auto weights_of = [&](std::size_t kernel) {
    return out.word([kernel](const Arguments& at) { return at.weights[kernel]; });
  };
  out.line("INLINE u64 first_weights(const Frame& f) {{ return {}; }}", weights_of(0));
  out.line("INLINE u64 second_weights(const Frame& f) {{ return {}; }}", weights_of(1));
  out.include("squeeze.cuh");

  const int64_t column_tiles = ceil_div(next.columns(), tile_columns);
  const auto blocks = [=](int64_t all_rows) { return ceil_div(all_rows, tile_rows) * column_tiles; };
  Variant variant = out.finish("squeeze and excite", [=](const Arguments& at) {
    return Launch{blocks(at.total(rows)), 2 * tile_columns};
  });
  variant.shared_bytes = shared_bytes;
  variant.cost = [=, sms = setting.gpu.sm_count](int64_t batch) {
    const int64_t waves = ceil_div(blocks(batch * example_of(rows)), sms);
    return 2 * launch_cycles + static_cast<double>(waves * shared_bytes) / bytes_per_cycle;
  };
  return Candidates{.variants = {std::move(variant)}, .kernels = 2, .suits_little_work = true};
}

}  // namespace anybatch::cuda::wgmma
