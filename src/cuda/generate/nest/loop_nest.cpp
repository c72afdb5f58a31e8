// A loop nest as a kernel.
#include <algorithm>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/nest/division.hpp"
#include "cuda/generate/printer.hpp"

namespace anybatch::cuda {
namespace {

/// Inner loops are unrolled in full up to this many elements for each thread, and otherwise by `partial_unroll`.
constexpr int64_t most_unrolled_elements = 96;
constexpr int64_t partial_unroll = 8;
/// A launch with fewer threads for each SM waits on the latency of its loads, and has registers to spare.
constexpr int64_t threads_of_a_busy_sm = 512;

class NestPrinter {
 public:
  NestPrinter(const LoopNest& nest, const Division& division, const Setting& setting)
      : nest_(nest), division_(division), out_(setting) {}

  /// The constants, such as a norm's scales, that a row's results need only once it is reduced.
  std::vector<int> late_constants() const {
    if (!fills_rows() || !unrolls()) return {};
    std::vector<int> steps = axis_range(0, static_cast<int>(nest_.steps.size()));
    std::erase_if(steps, [&](int i) {
      const step::Load* load = as_pack_load(nest_.steps[i], division_.lanes);
      return load == nullptr || out_.buffer(load->from.buffer).role != Buffer::Role::constant;
    });
    return steps;
  }

  /// The steps `early` are loaded while the kernel before still runs.
  Variant print(std::vector<int> early = {}) && {
    early_ = std::move(early);
    const int64_t teams = division_.threads / division_.members;
    out_.include("team.cuh");
    out_.constants({{"threads", division_.threads}, {"members", division_.members}, {"spacing", division_.spacing}});
    out_.line(
        "extern \"C\" __global__ void __launch_bounds__(threads) run(const Frame given) {{\nconst Frame& f = "
        "own_frame(given);");
    out_.line("const int member = threadIdx.x / spacing % members;");
    out_.line(
        "Offset sample = Offset{{1}} * block_number(f) * {} + threadIdx.x / (members * spacing) * spacing + "
        "threadIdx.x % "
        "spacing;",
        teams);
    out_.line("bool has_work = sample < Offset{{f.batch}} * {};", out_.size(division_.outer_packs));
    out_.line("if (!has_work) sample = 0;  // It stays, for its block's barriers.");
    take_outer_counters();
    out_.line("IndexCheck indices{{f, sample}};");
    out_.line("release_next_kernel();");
    for (const int i : early_) print_early_load(i);
    out_.line("await_previous_kernel();\nif (members == 1 && !has_work) return;");
    for (int i = 0; i < std::ssize(nest_.steps); ++i) {
      if (const auto* reduce = std::get_if<step::Reduce>(&nest_.steps[i].action)) print_reduction(i, reduce->function);
    }
    print_store();
    out_.line("}}");

    Variant variant =
        out_.finish(nest_.inner_loops > 0 ? "reduce" : "map", [division = division_, teams](const Arguments& at) {
          return Launch{ceil_div(at.total(division.outer_packs), teams), division.threads};
        });
    variant.shared_bytes = shared_bytes_;
    return variant;
  }

 private:
  int depth() const { return static_cast<int>(nest_.loops.size()); }

  /// A small pooling window's sizes do not follow the input's, so they are literals and its loops unroll.
  bool is_window() const {
    return !division_.along_rows && !division_.inner_packs.is_free() && division_.inner_packs < long_reduction;
  }
  std::string size_of_loop(int loop, Size value) {
    return loop >= nest_.outer_loops() && is_window() ? to_string(value) : out_.size(value);
  }

  bool fills_rows() const {
    return std::any_of(nest_.store.at.strides.begin() + nest_.outer_loops(), nest_.store.at.strides.end(),
                       [](Size stride) { return !identical(stride, 0); });
  }
  Size rounds() const { return ceil_div(division_.inner_packs, division_.members); }
  /// A short loop is unrolled, so that its loads are all in flight at once and a later pass finds them in registers.
  bool unrolls() const {
    return is_window() || (!out_.setting().sizes_vary && !division_.inner_packs.is_free() &&
                           rounds() * element_count(division_.lanes) <= most_unrolled_elements);
  }

  void take_outer_counters() {
    for (int loop = 0; loop < nest_.outer_loops(); ++loop) out_.line("Offset i{} = 0;", loop);
    for (const Digit& digit : division_.digits)
      out_.line("i{} += take_counter(sample, {}) * {};", digit.loop, out_.size(digit.count), digit.step);
    if (division_.overshoots) {
      const int loop = division_.digits.front().loop;
      out_.line("has_work &= i{} < {};", loop, out_.size(nest_.loops[loop]));
    }
  }

  void take_inner_counters() {
    for (int loop = depth() - 1; loop > nest_.outer_loops(); --loop) {
      const int64_t lanes = division_.lanes[loop];
      out_.line("const Offset i{} = take_counter(index, {}) * {};", loop, size_of_loop(loop, nest_.loops[loop] / lanes),
                lanes);
    }
    // What is left of the index needs no division, which for a free size would cost more than a sum's term.
    out_.line("const Offset i{} = index * {};", nest_.outer_loops(), division_.lanes[nest_.outer_loops()]);
  }

  Counters counters(std::string_view letter) const {
    Counters counters{"sample"};
    for (int loop = 0; loop < depth(); ++loop) counters.loops.push_back(fmt::format("{}{}", letter, loop));
    return counters;
  }

  void open_inner_loops() {
    const std::string packs = size_of_loop(depth(), division_.inner_packs);
    if (unrolls()) {
      out_.line("#pragma unroll\nfor (int round = 0; round < {}; ++round) {{", rounds().number());
      out_.line("Offset index = round * members + member;\nif (index >= {}) continue;", packs);
    } else {  // With no test in its body, so that the loads of several rounds can be issued together.
      out_.line("#pragma unroll {}\nfor (Offset place = member; place < {}; place += members) {{",
                fills_rows() ? partial_unroll / 2 : partial_unroll, packs);
      out_.line("Offset index = place;");
    }
    take_inner_counters();
  }

  void print_early_load(int number) {
    const Step& step = nest_.steps[number];
    out_.line("Pack<{}, {}> early{}[{}] = {{}};", stored_name(step.dtype), element_count(division_.lanes), number,
              rounds().number());
    open_inner_loops();
    out_.line("early{}[round] = {};\n}}", number, loaded(std::get<step::Load>(step.action), division_.lanes));
  }

  void open_lanes(const Shape& lanes) {
    out_.line("#pragma unroll\nfor (int lane = 0; lane < {}; ++lane) {{", element_count(lanes));
    const Strides below = dense_strides(lanes);
    for (int loop = 0; loop < depth(); ++loop)
      out_.line("  const Offset j{0} = i{0} + lane / {1} % {2};", loop, below[loop], lanes[loop]);
  }

  /// Whether the lanes of an access are contiguous, and aligned for a vector load or store.
  bool is_pack(const Access& access, const Shape& lanes) const {
    const Buffer& buffer = out_.buffer(access.buffer);
    const int64_t alignment = std::min(element_count(lanes), pack_bytes / static_cast<int64_t>(size_of(buffer.dtype)));
    const Strides below = dense_strides(lanes);
    for (int loop = 0; loop < depth(); ++loop) {
      const Size stride = access.at.strides[loop];
      if (lanes[loop] > 1 && !identical(stride, below[loop])) return false;
      if (!identical(nest_.loops[loop], lanes[loop]) && known_divisor(stride) * lanes[loop] % alignment != 0)
        return false;
    }
    return known_divisor(access.at.offset) % alignment == 0 && known_divisor(buffer.sample_stride()) % alignment == 0;
  }

  /// Null unless all the lanes of a step can be loaded at once.
  const step::Load* as_pack_load(const Step& step, const Shape& lanes) const {
    const auto holds_for_all_lanes = [&](const Bound& guard) {
      return std::ranges::all_of(axis_range(0, depth()), [&](int loop) {
        return lanes[loop] == 1 || identical(guard.position.strides[loop], 0);
      });
    };
    const auto* load = std::get_if<step::Load>(&step.action);
    const bool can = load != nullptr && step.operands.empty() && is_pack(load->from, lanes) &&
                     std::ranges::all_of(load->guards, holds_for_all_lanes);
    return can ? load : nullptr;
  }

  std::string loaded(const step::Load& load, const Shape& lanes) {
    const std::string from = out_.address(load.from, counters("i"));
    return fmt::format("load_pack<{}>({}, {})", element_count(lanes), from, out_.all_hold(load.guards, counters("i")));
  }

  /// Prints vector loads where it can, then opens a loop over the lanes that computes step `result`.
  void open_computation(int result, const Shape& lanes) {
    KnownSteps known = reductions_;
    for (const int i : steps_needed(nest_, result, reductions_)) {
      const step::Load* load = as_pack_load(nest_.steps[i], lanes);
      if (load == nullptr) continue;
      const bool is_early = std::ranges::count(early_, i) > 0;
      out_.line("const auto p{} = {};", i, is_early ? fmt::format("early{}[round]", i) : loaded(*load, lanes));
      known.emplace(i, fmt::format("widen(p{}[lane])", i));
    }
    open_lanes(lanes);
    out_.print_steps(nest_, result, counters("j"), known);
  }

  /// The step's load, if it reads whole words of unsigned bytes and any padding is the zeros that a guarded load gives.
  const step::Load* as_words_of_bytes(const Step& step) const {
    if (step.dtype != DType::u8 || element_count(division_.lanes) % 4 != 0) return nullptr;
    if (step.action != decltype(Step::action)(ScalarOp::select)) return as_pack_load(step, division_.lanes);
    const auto* inside = std::get_if<step::Inside>(&nest_.steps[step.operands[0]].action);
    const step::Load* load = as_pack_load(nest_.steps[step.operands[1]], division_.lanes);
    const auto* fill = std::get_if<Literal>(&nest_.steps[step.operands[2]].action);
    const bool pads = inside != nullptr && load != nullptr && fill != nullptr && inside->bounds == load->guards;
    return pads && fill->integer == 0 ? load : nullptr;
  }

  /// Compares packed bytes, because one byte at a time a max pool would be compute-bound.
  void print_largest_bytes(int number, const step::Load& load) {
    out_.line("LargestBytes<{}> r{};", element_count(division_.lanes), number);
    open_inner_loops();
    out_.line("r{}.take({});\n}}", number, loaded(load, division_.lanes));
    reductions_.emplace(number, fmt::format("r{}[lane]", number));
  }

  void print_reduction(int number, ReduceOp function) {
    const Step& step = nest_.steps[number];
    if (function == ReduceOp::max && division_.members == 1 && !division_.along_rows) {
      if (const step::Load* load = as_words_of_bytes(nest_.steps[step.operands[0]]))
        return print_largest_bytes(number, *load);
    }
    const int64_t totals = division_.along_rows ? 1 : element_count(division_.lanes);
    const std::string total = fmt::format("r{}[{}]", number, division_.along_rows ? "0" : "lane");
    const std::string_view join = name_of(combiner(function));
    out_.line("{} r{}[{}];", register_name(step.dtype), number, totals);
    out_.line("for (auto& total : r{}) total = {};", number, out_.number(identity(function, step.dtype)));
    open_inner_loops();
    open_computation(step.operands[0], division_.lanes);
    out_.line("  {0} = op::{1}({0}, s{2});\n}}\n}}", total, join, step.operands[0]);
    const auto reduces = [](const Step& each) { return std::holds_alternative<step::Reduce>(each.action); };
    const bool all_need_it = fills_rows() || std::any_of(nest_.steps.begin() + number + 1, nest_.steps.end(), reduces);
    out_.line("join_team<threads, members, spacing, {}>(r{}, [](auto a, auto b) {{ return op::{}(a, b); }});",
              all_need_it, number, join);
    reductions_.emplace(number, total);
    if (division_.members > 1) {
      shared_bytes_ = std::max(shared_bytes_, division_.threads * totals *
                                                  static_cast<int64_t>(std::max<std::size_t>(size_of(step.dtype), 4)));
    }
  }

  void print_store() {
    const Shape lanes = division_.along_rows && !fills_rows() ? Shape(depth(), 1) : division_.lanes;
    out_.line("if (!has_work{}) return;", fills_rows() ? "" : " || member > 0");
    if (nest_.overflow_check) out_.line("OverflowWatch watch;");
    if (fills_rows()) {
      open_inner_loops();
    } else {
      for (int loop = nest_.outer_loops(); loop < depth(); ++loop) out_.line("constexpr Offset i{} = 0;", loop);
    }
    const int result = step_to_store(nest_);
    out_.line("{} results[{}];", register_name(nest_.steps[result].dtype), element_count(lanes));
    open_computation(result, lanes);
    out_.line("  results[lane] = s{};\n}}", result);
    out_.line("const auto pack = narrow_pack<{}>(results);", stored_name(nest_.steps.back().dtype));
    if (nest_.overflow_check) out_.line("watch.take(pack);");
    if (is_pack(nest_.store, lanes)) {
      out_.line("store_pack({}, pack);", out_.address(nest_.store, counters("i")));
    } else {
      open_lanes(lanes);
      out_.line("  *({}) = pack[lane];\n}}", out_.address(nest_.store, counters("j")));
    }
    if (fills_rows()) out_.line("}}");
    if (nest_.overflow_check) out_.line("if (watch.has_overflowed()) {}", out_.failure_of(*nest_.overflow_check));
  }

  const LoopNest& nest_;
  Division division_;
  Printer out_;
  KnownSteps reductions_;
  std::vector<int> early_;
  int64_t shared_bytes_ = 0;
};

}  // namespace

Candidates loop_nest(const LoopNest& nest, const Setting& setting) {
  const Division division = divide(nest, setting.plan);
  const NestPrinter printer(nest, division, setting);
  Candidates candidates{{NestPrinter(printer).print()}};
  if (std::vector<int> constants = printer.late_constants(); !constants.empty()) {
    Variant& eager = candidates.variants.emplace_back(NestPrinter(printer).print(std::move(constants)));
    eager.name += " eager";
    const int64_t threads = example_of(division.outer_packs) * division.members;
    const int64_t busy = threads_of_a_busy_sm * setting.gpu.sm_count;
    eager.cost = [=](int64_t batch) { return launch_cycles * (batch * threads < busy ? 0.9 : 1.1); };
  }
  return candidates;
}

}  // namespace anybatch::cuda
