#include "cuda/generate/generators.hpp"
#include "cuda/generate/ordered/crew.hpp"

namespace anybatch::cuda {
namespace {

/// A round has a candidate for each thread, and should usually be enough to reach the limit.
int64_t candidates_per_round(const op::Nms& op, Size count, int64_t classes) {
  const bool counts_fill_shared_memory = op.most_of_a_class > 0 && classes > 1024;
  const int64_t most = counts_fill_shared_memory ? 256 : op.limit > 400 ? 1024 : 512;
  return std::min(threads_for(count * classes), most);
}

}  // namespace

Candidates nms(const kernel::Ordered& kernel, const Setting& setting) {
  const auto& op = std::get<op::Nms>(kernel.op);
  const Sizes& boxes = kernel.operand_types[0].shape;
  const Size count = boxes[1];
  const int64_t classes = kernel.operand_types[1].shape[2];
  const int64_t threads = candidates_per_round(op, count, classes);
  const int64_t in_flight = tends_to_exceed(count * classes, threads) ? 8 : 1;

  OrderedPrinter out(setting, threads);
  out.constants({{"room", classes == 1 ? 4 * threads : std::min<int64_t>(4 * threads, 2048)},
                 {"in_flight", in_flight},
                 {"longest_alone", 3 * in_flight * threads},
                 {"classes", classes},
                 {"boxes_each", boxes[2]},
                 {"background", op.background >= 0 && op.background < classes ? op.background : -1},
                 {"across_classes", op.across_classes ? 1 : 0},
                 {"caps_classes", op.most_of_a_class > 0 ? 1 : 0}});
  out.include("nms.cuh");
  std::string fields;
  for (const auto& [buffer, size] :
       {std::pair(kernel.operands[0], count * boxes[2] * 4), std::pair(kernel.operands[1], count * classes),
        std::pair(kernel.operands[2], count), std::pair(kernel.result, Size(op.limit))}) {
    fields += out.list_in(buffer, size) + ", ";
  }
  const auto capped = [&](int64_t most) { return most > 0 ? std::min<Size>(most, count * classes) : count * classes; };
  for (const Size size : {count, Size(op.limit), capped(op.most_candidates), capped(op.most_of_a_class)})
    fields += fmt::format("u32({}), ", out.size(size));
  for (const float number : {op.least_score, op.most_overlap, op.area_margin, op.overlap_margin})
    fields += out.number(literal(DType::f32, number)) + ", ";

  // A crew compares all pairs, which is worth it from four members on. Eight have mailboxes for the largest matrix.
  static_assert(8 * mailbox_bytes >= 1024 * 1024 / 8 + 8 * 1024 / 8);
  const int64_t fewest = threads > 512 ? 8 : 4;
  const Size members = threads > 128 ? threads / 32 + count / (in_flight * threads) : Size(1);
  return out.by_crews("nms", {boxes[0], members, fewest}, fmt::format("Nms{{{}}}.run(crew);", fields));
}

}  // namespace anybatch::cuda
