#include "cuda/generate/tiled/coded_weights.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/generate/product.hpp"

namespace anybatch::cuda {
namespace {

/// A filter's codes lie in runs of this many, each followed by that of the next filter.
constexpr int64_t codes_together = 32;

// For few rows: the M of a block, and the runs of weights that a thread has registers for.
constexpr int64_t block_rows = 16;
constexpr int64_t most_runs_in_flight = 12;
/// {warps, blocks of 8 columns for each warp}
constexpr std::array<std::array<int64_t, 2>, 3> block_shapes{{{2, 1}, {4, 1}, {4, 2}}};
// The cycles of a step of 16 along K: the latency of its mma.sync, and an SM's time for each 8 columns.
constexpr int64_t step_latency_cycles = 40;
constexpr int64_t step_work_cycles = 7;

bool has_tables(const CodeFormat& format) { return format.values.size() == 16 || !format.scale_values.empty(); }

/// As the kernel's CodeTables.
Tensor tables_of(const CodeFormat& format) {
  Tensor tables = Tensor::zeros(DType::f32, {16 + 256});
  if (format.values.size() == 16) std::ranges::copy(format.values, tables.mutable_values<float>().begin());
  std::ranges::copy(format.scale_values, tables.mutable_values<float>().begin() + 16);
  return tables;
}

/// [filters, ...] as [runs, filters, bytes], of which the last run is filled up with zeros.
Tensor in_runs(const Tensor& rows, int64_t bytes) {
  const int64_t filters = rows.shape()[0];
  const int64_t length = std::ssize(rows.bytes()) / filters;
  Tensor runs = Tensor::zeros(DType::u8, {ceil_div(length, bytes), filters, bytes});
  for (int64_t filter = 0; filter < filters; ++filter) {
    for (int64_t at = 0; at < length; at += bytes) {
      std::memcpy(&runs.mutable_bytes()[at * filters + filter * bytes], &rows.bytes()[filter * length + at],
                  std::min(bytes, length - at));
    }
  }
  return runs;
}

}  // namespace

const BlockCodes* codes_of(const kernel::Conv& conv) {
  if (!conv.lazy_weights) return nullptr;
  const std::optional<BlockCodes>& format = conv.lazy_weights->recipe().codes;
  return format ? &*format : nullptr;
}

void print_coded_columns(Printer& out, const BlockCodes& format) {
  out.constants({{"code_bits", format.bits},
                 {"are_integers", format.values.empty() ? 1 : 0},
                 {"fraction_bits", format.fraction_bits},
                 {"exponent_bias", format.exponent_bias},
                 {"has_tables", has_tables(format) ? 1 : 0},
                 {"has_zeros", format.zero_type ? 1 : 0},
                 {"common_zero", format.common_zero},
                 {"code_block", format.block},
                 {"codes_together", codes_together},
                 {"coded_filters", format.filters},
                 {"coded_depth", format.depth}});
  out.line("using Scale = {};\nusing Zero = {};", stored_name(format.scale_type),
           stored_name(format.zero_type.value_or(DType::f32)));
  out.include("coded_weights.cuh");
}

std::vector<Variant> variants_for_few_rows(const Printer& common, const kernel::Conv& conv, const BlockCodes& format) {
  const Setting& setting = common.setting();
  const int64_t run_depth = format.bits == 4 && format.block % 32 == 0 ? 32 : 16;  // At most 16 bytes.
  if (setting.gpu.tier < Tier::mma || element_type(conv, setting.plan) != DType::f16 || format.bits < 4 ||
      format.block % run_depth != 0 || !is_pointwise(conv))
    return {};
  const int64_t all_runs = ceil_div(format.depth, run_depth);
  const int64_t steps = ceil_div(format.depth, 16);
  std::vector<Variant> variants;
  for (const auto& [warps, column_blocks] : block_shapes) {
    const int64_t runs = ceil_div(all_runs, ceil_div(all_runs, most_runs_in_flight / column_blocks));
    const int64_t columns = 8 * warps * column_blocks;
    const auto blocks = [rows = conv.epilogue.loops[0], across = ceil_div(int64_t{conv.result[3]}, columns)](
                            const Arguments& at) { return ceil_div(at.total(rows), block_rows) * across; };
    Printer out = common;
    out.constants({{"warps", warps}, {"column_blocks", column_blocks}, {"runs", runs}, {"run_depth", run_depth}});
    out.include("coded_rows.cuh");
    Variant& variant = variants.emplace_back(out.finish(fmt::format("mma {}x{} from codes", block_rows, columns),
                                                        [blocks, threads = 32 * warps](const Arguments& at) {
                                                          return Launch{blocks(at), threads};
                                                        }));
    variant.shared_bytes = 2 * block_rows * (2 * runs * run_depth + 16);
    variant.cost = [=, sms = setting.gpu.sm_count](int64_t batch) {
      const int64_t waves = ceil_div(blocks({.head = {.batch = static_cast<int>(batch)}}), sms);
      return launch_cycles +
             static_cast<double>(steps * std::max(step_latency_cycles, waves * columns / 8 * step_work_cycles));
    };
  }
  return variants;
}

Tensor pack_codes(const BlockCodes& format) {
  const CodeTensors given = format.make();
  const auto by_block = [](const Tensor& rows) { return in_runs(rows, static_cast<int64_t>(size_of(rows.dtype()))); };
  const std::array parts{has_tables(format) ? tables_of(format) : Tensor(), by_block(given.scales),
                         format.zero_type ? by_block(given.zeros) : Tensor(),
                         in_runs(given.codes, codes_together * format.bits / 8)};
  const auto padded = [](const Tensor& part) { return round_up(std::ssize(part.bytes()), int64_t{16}); };
  int64_t bytes = 0;
  for (const Tensor& part : parts) bytes += padded(part);
  Tensor packed = Tensor::zeros(DType::u8, {bytes});
  std::byte* start = packed.mutable_bytes().data();
  for (const Tensor& part : parts) {
    std::ranges::copy(part.bytes(), start);
    start += padded(part);
  }
  return packed;
}

}  // namespace anybatch::cuda
