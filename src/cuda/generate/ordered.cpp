#include "cuda/generate/generators.hpp"
#include "cuda/generate/printer.hpp"

namespace anybatch::cuda {

Candidates ordered(const kernel::Ordered& kernel, const Setting& setting) {
  constexpr int64_t widest_row_for_small_blocks = 4096;
  const Type& data = kernel.operand_types[0];
  const Size rows = data.shape[0];
  const Size width = data.shape[1];
  const auto* top = std::get_if<op::TopK>(&kernel.op);
  const auto* scan = std::get_if<op::Scan>(&kernel.op);
  const int64_t threads = tends_to_exceed(width, widest_row_for_small_blocks) && scan == nullptr ? 1024 : 256;
  // A scatter has a block for each sample, top-k a block for each row, and a scan a thread for each row.
  const Size tasks = top != nullptr || scan != nullptr ? rows : Size(1);

  Printer out(setting);
  out.include("ordered.cuh");
  out.line(
      "extern \"C\" __global__ void __launch_bounds__({}) run(const Frame given) {{\nconst Frame& f = "
      "own_frame(given);",
      threads);
  out.line("Offset sample = {};",
           scan != nullptr ? "Offset{1} * block_number(f) * blockDim.x + threadIdx.x" : "block_number(f)");
  out.line("const Offset row = take_counter(sample, {}), width = {};", out.size(tasks), out.size(width));
  out.line("release_next_kernel();\nawait_previous_kernel();\nif (sample >= f.batch) return;");
  const auto declare = [&](std::string_view name, int buffer, Size row_size) {
    out.line("auto* const {} = {};", name, out.address({buffer, {0, {row_size}}}, {"sample", {"row"}}));
  };
  const auto joined_by = [](ReduceOp function) {
    return fmt::format("[](auto a, auto b) {{ return op::{}(a, b); }}", name_of(combiner(function)));
  };
  declare("data", kernel.operands[0], width);
  declare("result", kernel.result, top != nullptr ? top->k : width);
  if (top != nullptr) {
    out.line("top_k<{}>(SortedRow<{}, {}>{{data, u32(width)}}, result, {});", threads, stored_name(data.dtype),
             top->largest, out.size(top->k));
  } else if (scan != nullptr) {
    out.line("scan(data, result, width, {});", joined_by(scan->function));
  } else {
    const auto& scatter = std::get<op::Scatter>(kernel.op);
    declare("indices", kernel.operands[1], 0);
    declare("updates", kernel.operands[2], 0);
    out.line("const Offset count = {};", out.size(kernel.operand_types[1].shape[0]));
    out.line("scatter(data, indices, updates, result, {}, count, width, {});", out.size(rows * width),
             scatter.replace ? "[](auto, auto update) { return update; }" : joined_by(scatter.function));
  }
  out.line("}}");
  const int64_t tasks_per_block = scan != nullptr ? threads : 1;
  return {{out.finish("ordered", [=](const Arguments& at) {
    return Launch{ceil_div(at.total(tasks), tasks_per_block), threads};
  })}};
}

}  // namespace anybatch::cuda
