#include <algorithm>
#include <numeric>

#include "cuda/generate/nest/division.hpp"
#include "cuda/generate/product.hpp"
#include "cuda/generate/wgmma/joints.hpp"

namespace anybatch::cuda::wgmma {
namespace {

constexpr int outer_loops = 3;
constexpr int channel_loop = 2;
/// One thread takes all the terms of a result, unrolled.
constexpr int64_t most_terms = 256;

/// Applies `change` to the loops, and to the strides of all that the nest reads and writes.
template <class Change>
LoopNest with_loops(LoopNest nest, Change change) {
  change(nest.loops, 1);
  change(nest.store.at.strides, 0);
  for (Step& step : nest.steps) {
    for (Affine* at : affines_of(step)) change(at->strides, 0);
  }
  return nest;
}

/// The one step that passes a test, or -1.
template <class Test>
int only_step(const LoopNest& nest, Test test) {
  if (std::ranges::count_if(nest.steps, test) != 1) return -1;
  return static_cast<int>(std::ranges::find_if(nest.steps, test) - nest.steps.begin());
}

/// The pixel that a load reads, if it takes all the channels of each alike.
std::optional<Affine> pixel_of(const step::Load& load, int64_t channels) {
  const auto ignores_channel = [](const Bound& guard) { return guard.position.strides[channel_loop] == 0; };
  Affine pixel = load.from.at;
  if (std::exchange(pixel.strides[channel_loop], 0) != 1 || !std::ranges::all_of(load.guards, ignores_channel) ||
      pixel.offset % channels != 0)
    return std::nullopt;
  pixel.offset = pixel.offset / channels;
  for (Size& stride : pixel.strides) {
    if (stride < 0 || stride % channels != 0) return std::nullopt;
    stride = stride / channels;
  }
  return pixel;
}

std::optional<Pool> as_pool(const LoopNest& written, const Layer& layer, const Plan& plan) {
  const int outer = written.outer_loops();
  if (outer > outer_loops || written.loops[outer - 1] != layer.columns() || written.store.at.strides.back() != 0 ||
      element_count(Sizes(written.loops.begin() + outer, written.loops.end())) > most_terms)
    return std::nullopt;
  const LoopNest nest = with_loops(
      written, [&](Sizes& each, int filler) { each.insert(each.begin() + outer - 1, outer_loops - outer, filler); });
  const int reduction =
      only_step(nest, [](const Step& step) { return std::holds_alternative<step::Reduce>(step.action); });
  const int operand = only_step(nest, [&](const Step& step) {
    const auto* load = std::get_if<step::Load>(&step.action);
    return load != nullptr && load->from.buffer == layer.conv.epilogue.store.buffer;
  });
  if (reduction < 0 || operand < 0 || !nest.steps[operand].operands.empty()) return std::nullopt;
  const DType dtype = nest.steps[reduction].dtype;
  const std::optional<Affine> pixel = pixel_of(std::get<step::Load>(nest.steps[operand].action), layer.columns());
  const Division division = divide(written, plan);
  const auto after = steps_needed(nest, static_cast<int>(nest.steps.size()) - 1, KnownSteps{{reduction, ""}});
  if (!pixel || division.along_rows || (dtype != DType::f32 && !is_byte(dtype)) ||
      std::ranges::count(after, operand) > 0)
    return std::nullopt;

  int64_t last = pixel->offset;
  for (std::size_t loop = 1; loop < nest.loops.size(); ++loop) last += pixel->strides[loop] * (nest.loops[loop] - 1);
  return Pool{nest, operand, reduction, *pixel, division.members, division.spacing, pixel->offset, last};
}

/// A pixel that no tile computed would escape the overflow check.
bool covers_all(const Pool& pool, int64_t pixels) {
  return pool.first_pixel <= 0 && pool.band_step() <= pool.last_pixel - pool.first_pixel + 1 &&
         pool.last_pixel + (pool.bands() - 1) * pool.band_step() >= pixels - 1;
}

}  // namespace

std::optional<Layer> pooled_by(const LoopNest& nest, Layer layer, const Setting& setting) {
  const LoopNest& epilogue = layer.conv.epilogue;
  const bool is_whole_buffer = epilogue.store.at == Affine{0, {layer.columns(), 1}};
  bool is_fixed = !setting.sizes_vary && !is_free(layer.conv.image) && !is_free(layer.conv.result);
  LoopNest copy = nest;
  for_each_size(copy, [&](Size& size) { is_fixed &= !size.is_free(); });
  if (nest.inner_loops == 0 || !is_fixed || !is_whole_buffer || !is_private(epilogue.store.buffer, setting) ||
      layer.promotion_period > 0)
    return std::nullopt;
  layer.pool = as_pool(nest, layer, setting.plan);
  if (!layer.pool || !covers_all(*layer.pool, epilogue.loops[0])) return std::nullopt;
  layer.staged_result = false;
  layer.staged_residual.reset();
  return layer;
}

void print_pool(Printer& out, const Layer& layer, const Pool& pool) {
  const LoopNest& nest = pool.nest;
  const Step& reduction = nest.steps[pool.reduction];
  const ReduceOp function = std::get<step::Reduce>(reduction.action).function;
  LoopNest ending = with_loops(nest, [](Sizes& each, int /*filler*/) { each.resize(outer_loops); });
  ending.inner_loops = 0;
  const EpilogueLayout layout = matmul_layout(out, ending.loops);
  out.line("#define HAS_POOL\nnamespace pool {{");
  print_epilogue(out, ending, layout, reduction.dtype, "", {{pool.reduction, "sum"}});
  out.constants({{"band_results", nest.loops[1]},
                 {"terms", element_count(Sizes(nest.loops.begin() + outer_loops, nest.loops.end()))},
                 {"members", pool.members},
                 {"spacing", pool.spacing},
                 {"lanes", pool.members > 1 ? 1 : std::gcd(layer.columns(), pack_bytes / bytes_of(layer.stored))}});
  out.line("using Term = {};", register_name(reduction.dtype));
  out.line("INLINE Term identity(const Frame& f) {{ return {}; }}", out.number(identity(function, reduction.dtype)));
  out.line("INLINE Term join(Term a, Term b) {{ return op::{}(a, b); }}", name_of(combiner(function)));

  Counters counters = layout.counters;
  std::string preamble = layout.preamble;
  counters.loops.resize(nest.loops.size());
  for (std::size_t loop = nest.loops.size(); loop-- > outer_loops;) {
    counters.loops[loop] = fmt::format("i{}", loop);
    preamble += fmt::format(" const Offset i{} = take_counter(term, {});", loop, out.size(nest.loops[loop]));
  }
  out.line("INLINE int pixel_of(Offset matrix, Offset row, Offset term) {{\n  {}", preamble);
  out.line("  return {} ? sample * {} + {} : -1;\n}}",
           out.all_hold(std::get<step::Load>(nest.steps[pool.operand].action).guards, counters),
           out.size(layer.conv.epilogue.loops[0]), out.position(pool.pixel, counters.loops));
  out.line(
      "INLINE Term term_of(const Frame& f, Offset matrix, Offset row, int column, Offset term, {} result) {{\n  {}",
      stored_name(layer.stored), preamble);
  out.print_steps(nest, reduction.operands[0], counters, {{pool.operand, "widen(result)"}});
  out.line("  return s{};\n}}\n}}", reduction.operands[0]);
}

}  // namespace anybatch::cuda::wgmma
