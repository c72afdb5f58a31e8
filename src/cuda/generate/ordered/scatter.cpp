#include "cuda/generate/generators.hpp"
#include "cuda/generate/ordered/crew.hpp"
#include "plan/sorting.hpp"

namespace anybatch::cuda {

Candidates scatter(const kernel::Ordered& kernel, const Setting& setting) {
  const auto& op = std::get<op::Scatter>(kernel.op);
  const Type& data = kernel.operand_types[0];
  const Size width = data.shape[1];
  const Size elements = element_count(data.shape);
  const Size count = kernel.operand_types[1].shape[0];
  const bool sorts = lists_to_sort(kernel).has_value();
  const int64_t lanes = lanes_for(width, data.dtype);
  const Size packs = (elements + count * width) / lanes;
  const int64_t threads = sorts ? std::max<int64_t>({64, threads_for(count), threads_for(packs / 8)}) : 256;
  const int64_t room = tends_to_exceed(count, threads) ? 4 * threads : threads;

  OrderedPrinter out(setting, threads);
  out.constants({{"room", room}, {"in_flight", lanes > 1 ? 4 : 8}});
  out.include("scatter.cuh");
  std::string fields;
  for (const int buffer : {kernel.operands[0], kernel.operands[1], kernel.operands[2], kernel.result})
    fields += out.list_in(buffer, 0) + ", ";
  for (const Size size : {data.shape[0], width, count}) fields += out.size(size) + ", ";
  const std::string work = fmt::format("Scatter<{}>{{{}}}", stored_name(out.buffer(kernel.result).dtype), fields);
  const std::string join = op.replace ? "[](auto, auto update) { return update; }" : joining(op.function);
  if (sorts) {
    return out.by_crews("scatter by sorting", {1, ceil_div(packs + count, 8 * threads)},
                        fmt::format("{}.by_sorting<{}, {}>(crew, {}, {});", work, lanes, op.replace,
                                    out.list_in(kernel.operands.back(), 0), join));
  }
  return out.by_threads("scatter", ceil_div(elements, searched_span), 32,
                        fmt::format("{0}.by_searching(list * {1}, op::min<Offset>((list + 1) * {1}, {2}), {3});", work,
                                    searched_span, out.size(elements), join));
}

}  // namespace anybatch::cuda
