#include "cuda/generate/report.hpp"

#include "cuda/generate/printer.hpp"

namespace anybatch::cuda {
namespace {

constexpr int64_t threads = 128;
/// Each takes up to three words of the kernel parameters, which are limited to 4 KB.
constexpr std::size_t most_spoiled_outputs = 160;

}  // namespace

std::vector<int> outputs_to_spoil(const Plan& plan) {
  std::vector<int> outputs = plan.outputs;
  std::erase_if(outputs,
                [&](int i) { return !is_float(plan.buffers[i].dtype) || identical(plan.buffers[i].elements, 0); });
  return outputs.size() <= most_spoiled_outputs ? outputs : std::vector<int>();
}

Variant report_kernel(const Setting& setting) {
  const std::vector<Check>& checks = setting.plan.checks;
  const int64_t members = !checks.empty() && checks.back().outlier ? 32 : 1;
  Printer out(setting);
  out.constants({{"threads", threads}, {"members", members}});
  out.include("report.cuh");
  std::string report = out.word([](const Arguments& at) { return at.report; });
  report += ", " + out.word([](const Arguments& at) { return at.is_awaited; });
  report += ", " + out.word([](const Arguments& at) { return at.first_sample; });
  out.line("INLINE Report report_of(const Frame& f) {{ return {{{}}}; }}", report);
  out.line("INLINE u32 check_inputs(const Frame& f, Offset sample) {{");
  for (std::size_t i = 0; i < checks.size(); ++i) {
    const std::optional<Check::Outlier>& input = checks[i].outlier;
    if (!input || identical(out.buffer(input->buffer).elements, 0)) continue;
    std::string arguments = out.address({input->buffer}, {"sample"});
    arguments += ", " + out.size(out.buffer(input->buffer).elements);
    for (const float limit : {input->lowest, input->highest})
      arguments += ", " + out.number(literal(DType::f32, limit));
    out.line("  if (is_outlier({})) return ~{}U;", arguments, i);
  }
  out.line("  return 0;\n}}");
  out.line("INLINE void spoil_outputs(const Frame& f, Offset sample) {{");
  for (const int output : outputs_to_spoil(setting.plan)) {
    const std::string row = out.address({output}, {"sample"});
    out.line("  fill_with_nan({}, {});", row, out.size(out.buffer(output).elements));
  }
  out.line("}}");
  return out.finish("report", [=](const Arguments& at) {
    return Launch{ceil_div(at.total(members), threads), threads};
  });
}

}  // namespace anybatch::cuda
