// A loop nest as a kernel. A thread takes a pack of adjacent elements at a time, as SIMD lanes; where the nest reduces,
// a team of threads shares the inner loops. Both depend only on the sizes of one sample, so the order of sums does not
// change with the batch. Nor do they depend on what a free size comes to, so a term's place in the order follows from
// its position alone.
#include <algorithm>
#include <numeric>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/printer.hpp"

namespace anybatch::cuda {
namespace {

/// Enough outputs in one sample to keep a GPU busy with a thread for each.
constexpr int64_t plenty_of_threads = 4096;
/// A team grows only while each member still has this many iterations.
constexpr int64_t turns_per_member = 3;
/// The widest vector load or store.
constexpr int64_t pack_bytes = 16;
/// A reduction of this many terms is long: a team may share it, and a thread takes fewer lanes of it.
constexpr int64_t long_reduction = 32;
constexpr int64_t most_lanes = 16;
constexpr int64_t most_lanes_of_long_reduction = 8;

constexpr int64_t usual_threads = 256;
/// A block is larger if the inner loops have at least `huge_row_packs`.
constexpr int64_t threads_for_huge_rows = 512;
constexpr int64_t huge_row_packs = 4096;
/// A free row counts as huge if it grows faster than one axis does, as a picture's pixels do.
constexpr int64_t huge_free_row_packs = int64_t{1} << 20;
/// A free row may well be short, so where there are this many rows each gets only a warp.
constexpr int64_t plenty_of_rows = 1024;
constexpr int64_t warp = 32;
/// Teams along rows have small blocks, so that few rows still spread over many SMs.
constexpr int64_t fewest_threads = 128;
/// Teams across rows leave room in a block for this many side by side, so that their loads coalesce.
constexpr int64_t adjacent_teams = 4;

/// Inner loops are unrolled in full up to this many elements for each thread, and otherwise by `partial_unroll`.
constexpr int64_t most_unrolled_elements = 64;
constexpr int64_t partial_unroll = 4;

struct Division {
  Shape lanes;              ///< For each loop, how many iterations a thread takes at once.
  bool along_rows = false;  ///< Whether lanes and adjacent threads run along the inner loops.
  int64_t threads = usual_threads;
  int64_t members = 1;
  Size outer_packs = 1;
  Size inner_packs = 1;

  int64_t spacing() const { return along_rows ? 1 : threads / members; }
};

bool tends_to_reach(Size size, int64_t number) { return tends_to_exceed(size, number - 1); }

/// The largest power of two, from 1 to `most`, that `size` tends to hold `times` times.
int64_t power_of_two_in(Size size, int64_t times, int64_t most) {
  while (most > 1 && !tends_to_reach(size, most * times)) most /= 2;
  return most;
}

Division divide(const LoopNest& nest, const Plan& plan) {
  const int outer = nest.outer_loops();
  const auto depth = static_cast<int>(nest.loops.size());
  const Size terms = element_count(Sizes(nest.loops.begin() + outer, nest.loops.end()));
  Division division{Shape(depth, 1)};
  // A constant does so whichever way it is read, but for a table of embeddings.
  const auto stays_in_cache = [&](const Step& step) {
    const auto* load = std::get_if<step::Load>(&step.action);
    return load == nullptr || (plan.buffers[load->from.buffer].role == Buffer::Role::constant && step.operands.empty());
  };
  const bool reads_only_constants = std::ranges::all_of(nest.steps, stays_in_cache);
  std::size_t narrowest = size_of(nest.steps.back().dtype);
  for (const Step& step : nest.steps) {
    const auto* load = std::get_if<step::Load>(&step.action);
    if (load == nullptr || (stays_in_cache(step) && !reads_only_constants)) continue;
    narrowest = std::min(narrowest, size_of(step.dtype));
    division.along_rows |=
        outer < depth && identical(load->from.at.strides.back(), 1) && !identical(load->from.at.strides[outer - 1], 1);
  }

  const bool is_long = tends_to_reach(terms, long_reduction);
  int64_t wanted =
      std::min(pack_bytes / static_cast<int64_t>(narrowest), is_long ? most_lanes_of_long_reduction : most_lanes);
  for (int loop = (division.along_rows ? depth : outer) - 1; loop >= (division.along_rows ? outer : 0); --loop) {
    division.lanes[loop] = std::gcd(known_divisor(nest.loops[loop]), wanted);
    wanted /= division.lanes[loop];
    if (!identical(division.lanes[loop], nest.loops[loop])) break;
  }
  for (int loop = 0; loop < depth; ++loop) {
    (loop < outer ? division.outer_packs : division.inner_packs) *= nest.loops[loop] / division.lanes[loop];
  }

  const bool is_free = division.inner_packs.is_free();
  const bool is_huge = tends_to_reach(division.inner_packs, is_free ? huge_free_row_packs : huge_row_packs);
  if (is_huge) division.threads = threads_for_huge_rows;
  if (division.along_rows) {
    const bool takes_a_warp = is_free && !is_huge && tends_to_reach(division.outer_packs, plenty_of_rows);
    division.members = power_of_two_in(division.inner_packs, turns_per_member, takes_a_warp ? warp : division.threads);
    division.threads = std::max(division.members, fewest_threads);
  } else if (is_long && !tends_to_reach(division.outer_packs, plenty_of_threads)) {
    const int64_t side_by_side = power_of_two_in(division.outer_packs, 1, adjacent_teams);
    division.members = power_of_two_in(division.inner_packs, turns_per_member, division.threads / side_by_side);
  }
  return division;
}

class NestPrinter {
 public:
  NestPrinter(const LoopNest& nest, const Setting& setting)
      : nest_(nest), division_(divide(nest, setting.plan)), out_(setting) {}

  Variant print() && {
    const int64_t teams = division_.threads / division_.members;
    out_.include("team.cuh");
    out_.constants({{"threads", division_.threads}, {"members", division_.members}, {"spacing", division_.spacing()}});
    out_.line(
        "extern \"C\" __global__ void __launch_bounds__(threads) run(const Frame given) {{\nconst Frame& f = "
        "own_frame(given);");
    out_.line("const int member = threadIdx.x / spacing % members;");
    out_.line(
        "Offset sample = Offset{{1}} * block_number(f) * {} + threadIdx.x / (members * spacing) * spacing + "
        "threadIdx.x % "
        "spacing;",
        teams);
    out_.line("const bool has_work = sample < Offset{{f.batch}} * {};", out_.size(division_.outer_packs));
    out_.line("if (!has_work) sample = 0;  // It stays, for its block's barriers.");
    take_counters("sample", 0, nest_.outer_loops());
    out_.line("IndexCheck indices{{f, sample}};");
    out_.line("release_next_kernel();\nawait_previous_kernel();\nif (members == 1 && !has_work) return;");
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

  void take_counters(std::string_view index, int first, int last) {
    for (int loop = last - 1; loop >= first; --loop) {
      const int64_t lanes = division_.lanes[loop];
      // What is left of an inner index needs no division, which for a free size would cost more than a sum's term.
      const std::string counter =
          loop == nest_.outer_loops()
              ? std::string(index)
              : fmt::format("take_counter({}, {})", index, size_of_loop(loop, nest_.loops[loop] / lanes));
      out_.line("const Offset i{} = {} * {};", loop, counter, lanes);
    }
  }

  Counters counters(std::string_view letter) const {
    Counters counters{"sample"};
    for (int loop = 0; loop < depth(); ++loop) counters.loops.push_back(fmt::format("{}{}", letter, loop));
    return counters;
  }

  /// A short loop is unrolled, so that its loads are all in flight at once and a later pass finds them in registers.
  void open_inner_loops() {
    const Size rounds = ceil_div(division_.inner_packs, division_.members);
    const bool unrolls = is_window() || (!out_.setting().sizes_vary && !division_.inner_packs.is_free() &&
                                         rounds * element_count(division_.lanes) <= most_unrolled_elements);
    out_.line("#pragma unroll {}", unrolls ? rounds.number() : partial_unroll);
    out_.line("for (Offset round = 0; round < {}; ++round) {{", size_of_loop(depth(), rounds));
    out_.line("Offset index = round * members + member;");
    if (!unrolls || division_.inner_packs % division_.members != 0) {
      out_.line("if (index >= {}) continue;", size_of_loop(depth(), division_.inner_packs));
    }
    take_counters("index", nest_.outer_loops(), depth());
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
      out_.line("const auto p{} = {};", i, loaded(*load, lanes));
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
    out_.line("join_team<threads, members, spacing>(r{}, [](auto a, auto b) {{ return op::{}(a, b); }});", number,
              join);
    reductions_.emplace(number, total);
    if (division_.members > 1) {
      shared_bytes_ = std::max(shared_bytes_, division_.threads * totals *
                                                  static_cast<int64_t>(std::max<std::size_t>(size_of(step.dtype), 4)));
    }
  }

  void print_store() {
    const bool fills_rows =
        std::any_of(nest_.store.at.strides.begin() + nest_.outer_loops(), nest_.store.at.strides.end(),
                    [](Size stride) { return !identical(stride, 0); });
    const Shape lanes = division_.along_rows && !fills_rows ? Shape(depth(), 1) : division_.lanes;
    out_.line("if (!has_work{}) return;", fills_rows ? "" : " || member > 0");
    if (nest_.overflow_check) out_.line("OverflowWatch watch;");
    if (fills_rows) {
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
    if (fills_rows) out_.line("}}");
    if (nest_.overflow_check) out_.line("if (watch.has_overflowed()) {}", out_.failure_of(*nest_.overflow_check));
  }

  const LoopNest& nest_;
  Division division_;
  Printer out_;
  KnownSteps reductions_;
  int64_t shared_bytes_ = 0;
};

}  // namespace

Candidates loop_nest(const LoopNest& nest, const Setting& setting) { return {{NestPrinter(nest, setting).print()}}; }

}  // namespace anybatch::cuda
