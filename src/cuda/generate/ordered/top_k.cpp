#include "cuda/generate/generators.hpp"
#include "cuda/generate/ordered/crew.hpp"
#include "plan/sorting.hpp"

namespace anybatch::cuda {

Candidates top_k(const kernel::Ordered& kernel, const Setting& setting) {
  const auto& op = std::get<op::TopK>(kernel.op);
  const Type& data = kernel.operand_types[0];
  const Size width = data.shape[1];
  const std::optional<SortedLists> sorted = lists_to_sort(kernel);
  // Small blocks leave room on an SM for other rows, whose loads then overlap this one's selecting.
  const int64_t for_row = std::max(threads_for(width / 32), std::min<int64_t>(threads_for(width / 8), 256));
  const int64_t threads = sorted ? std::max<int64_t>(threads_for(width), 64) : std::max(threads_for(op.k), for_row);
  const int64_t room = std::min(4 * threads, keys_in_tile(data.dtype));
  const int64_t most_in_flight = keys_in_tile(data.dtype) / 512;
  const int64_t in_flight =
      width.is_free() ? most_in_flight : std::min<int64_t>(most_in_flight, ceil_div(width, threads));
  const int64_t longest_alone = 4 * most_in_flight * threads;

  OrderedPrinter out(setting, threads);
  out.constants({{"room", room}, {"in_flight", in_flight}, {"longest_alone", longest_alone}});
  out.include("top_k.cuh");
  std::string operands = "crew, " + out.list_in(kernel.operands[0], width);
  operands += fmt::format(", {}, ", out.size(width));
  operands += out.list_in(kernel.result, op.k);
  operands += ", " + out.size(op.k);
  if (sorted) {
    operands += ", " + out.list_in(kernel.operands.back(), sorted->words_each());
    return out.by_crews("top-k by sorting", {data.shape[0], ceil_div(width, room)},
                        fmt::format("top_k_by_sorting<{}>({}, {});", op.largest, operands, out.size(sorted->capacity)));
  }
  const Size members = width.is_free() || width > longest_alone ? ceil_div(width, in_flight * threads) : Size(1);
  return out.by_crews("top-k", {data.shape[0], members},
                      fmt::format("top_k<{}, {}>({});", op.largest, ceil_div(op.k, threads), operands));
}

}  // namespace anybatch::cuda
