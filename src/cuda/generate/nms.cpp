#include "cuda/generate/generators.hpp"
#include "cuda/generate/printer.hpp"

namespace anybatch::cuda {

Candidates nms(const kernel::Ordered& kernel, const Setting& setting) {
  constexpr int64_t threads = 512;
  const auto& op = std::get<op::Nms>(kernel.op);
  const Sizes& boxes = kernel.operand_types[0].shape;
  const Size images = boxes[0];
  const Size count = boxes[1];
  const int64_t classes = kernel.operand_types[1].shape[2];

  Printer out(setting);
  out.constants({{"threads", threads},
                 {"classes", classes},
                 {"boxes_each", boxes[2]},
                 {"background", op.background >= 0 && op.background < classes ? op.background : -1},
                 {"across_classes", op.across_classes ? 1 : 0},
                 {"caps_classes", op.most_of_a_class > 0 ? 1 : 0}});
  out.include("nms.cuh");
  out.line(
      "extern \"C\" __global__ void __launch_bounds__(threads) run(const Frame given) {{\nconst Frame& f = "
      "own_frame(given);");
  out.line("Offset sample = block_number(f);\nconst Offset image = take_counter(sample, {});", out.size(images));
  std::string fields;
  for (const auto& [buffer, size] :
       {std::pair(kernel.operands[0], count * boxes[2] * 4), std::pair(kernel.operands[1], count * classes),
        std::pair(kernel.operands[2], count), std::pair(kernel.result, Size(op.limit))}) {
    fields += out.address({buffer, {0, {size}}}, {"sample", {"image"}}) + ", ";
  }
  const auto capped = [&](int64_t most) { return most > 0 ? std::min<Size>(most, count * classes) : count * classes; };
  for (const Size size : {count, Size(op.limit), capped(op.most_candidates), capped(op.most_of_a_class)})
    fields += fmt::format("u32({}), ", out.size(size));
  for (const float number : {op.least_score, op.most_overlap, op.area_margin, op.overlap_margin})
    fields += out.number(literal(DType::f32, number)) + ", ";
  out.line("release_next_kernel();\nawait_previous_kernel();\nNms{{{}}}.run();\n}}", fields);
  return {{out.finish("nms", [=](const Arguments& at) { return Launch{at.total(images), threads}; })}};
}

}  // namespace anybatch::cuda
