#include "cuda/generate/generators.hpp"
#include "cuda/generate/ordered/crew.hpp"

namespace anybatch::cuda {

Candidates scan(const kernel::Ordered& kernel, const Setting& setting) {
  constexpr int64_t longest_for_a_thread = 64;
  constexpr int64_t in_flight = 8;
  const ReduceOp function = std::get<op::Scan>(kernel.op).function;
  const Type& data = kernel.operand_types[0];
  const Size width = data.shape[1];
  // A part of a product of floats may overflow where the whole is 0.
  const bool is_tiled =
      tends_to_exceed(width, longest_for_a_thread) && (function != ReduceOp::product || !is_float(data.dtype));
  const int64_t threads = is_tiled && !width.is_free() ? threads_for(ceil_div(width, in_flight)) : 256;

  OrderedPrinter out(setting, threads);
  out.constants({{"in_flight", in_flight}});
  out.include("scan.cuh");
  std::string operands;
  for (const int buffer : {kernel.operands[0], kernel.result}) operands += out.list_in(buffer, width) + ", ";
  operands += out.size(width);
  if (!is_tiled)
    return out.by_threads("scan", data.shape[0], 1, fmt::format("scan({}, {});", operands, joining(function)));
  return out.by_crews(
      "scan in tiles", {data.shape[0], ceil_div(width, in_flight * threads)},
      fmt::format("scan_in_tiles<{}>(crew, {}, {}, {});", std::min(lanes_for(width, data.dtype), in_flight), operands,
                  out.number(identity(function, data.dtype)), joining(function)));
}

}  // namespace anybatch::cuda
