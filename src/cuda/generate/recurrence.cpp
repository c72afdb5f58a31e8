#include <algorithm>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/printer.hpp"

namespace anybatch::cuda {
namespace {

constexpr int64_t warp = 32;
constexpr int64_t slices = 8;
/// The largest that every GPU with clusters can run.
constexpr int64_t largest_cluster = 8;
constexpr int64_t most_held_weights = 128;
/// What a step takes beside its products: two barriers, and the latency of the gates.
constexpr double cycles_of_a_step = 900;

}  // namespace

Candidates recurrence(const kernel::Ordered& kernel, const Setting& setting) {
  const auto& op = std::get<op::Recurrence>(kernel.op);
  const Size steps = kernel.operand_types[0].shape[0];
  const Size n = kernel.operand_types[0].shape[1];
  const int64_t directions = kernel.operand_types[0].shape[2];
  const int64_t units = kernel.operand_types[2].shape[3];
  const int64_t padded_depth = round_up(units, slices);
  const int64_t all_tiles = ceil_div(units, warp);
  const int64_t weights_of_tile = padded_depth / slices * op.gates();  // For each thread.

  Candidates candidates;
  for (const int64_t rows : {1, 2, 4, 8}) {
    const int64_t shared_bytes = (2 * padded_depth + slices * op.gates() * warp) * rows * int64_t{sizeof(float)};
    if (shared_bytes + reserved_shared_bytes > setting.gpu.shared_bytes_per_sm) break;
    const int64_t tiles = ceil_div(all_tiles, setting.gpu.tier == Tier::wgmma ? largest_cluster : 1);
    const int64_t cluster = ceil_div(all_tiles, tiles);
    const bool holds_weights = tiles * weights_of_tile <= most_held_weights;

    Printer out(setting);
    out.constants({{"gates", op.gates()},
                   {"units", units},
                   {"directions", directions},
                   {"reverses_last", op.reverses_last ? 1 : 0},
                   {"slices", slices},
                   {"padded_depth", padded_depth},
                   {"cluster", cluster},
                   {"tiles", tiles},
                   {"rows", rows},
                   {"holds_weights", holds_weights ? 1 : 0}});
    out.line("#define IN_CLUSTERS {}", cluster > 1 ? "__attribute__((cluster_dims(cluster, 1, 1)))" : "");
    out.include("recurrence.cuh");
    out.line("INLINE const f32* weights_of(const Frame& f) {{ return {}; }}", out.pointer(kernel.operands[1]));
    const auto start = [&](int buffer, int64_t width) {
      return out.address({buffer, {0, {directions * width, width}}}, {"sample", {"row", "direction"}});
    };
    out.line("INLINE Sequence sequence_of(const Frame& f, Offset sample, int direction) {{");
    out.line("  const Offset row = take_counter(sample, {});", out.size(n));
    out.line("  return {{sample < f.batch, {}, {}, {}, {}, {}, {}}};\n}}", out.size(steps),
             out.size(n * directions * units), start(kernel.operands[0], op.gates() * units),
             start(kernel.operands[2], units), out.address({kernel.operands[3], {0, {1}}}, {"sample", {"row"}}),
             start(kernel.result, units));

    const auto blocks = [=](int64_t sequences) { return ceil_div(sequences, rows) * directions * cluster; };
    Variant& variant =
        candidates.variants.emplace_back(out.finish(fmt::format("recurrence {} rows", rows), [=](const Arguments& at) {
          return Launch{blocks(at.total(n)), slices * warp};
        }));
    variant.shared_bytes = shared_bytes;
    // Two warps share a scheduler. Weights that are not held come from L2, at about 20 cycles each. Clusters do not
    // fill every SM.
    const auto cycles =
        static_cast<double>(tiles * weights_of_tile * std::max<int64_t>(2 * rows, holds_weights ? 0 : 20));
    const int64_t at_once = setting.gpu.sm_count - (cluster > 1 ? cluster : 0);
    variant.cost = [=](int64_t batch) {
      const int64_t waves = ceil_div(blocks(batch * example_of(n)), at_once);
      return static_cast<double>(example_of(steps) * waves) * (cycles_of_a_step + cycles);
    };
  }
  return candidates;
}

}  // namespace anybatch::cuda
