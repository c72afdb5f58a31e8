#include "cuda/generate/ordered/crew.hpp"

#include <algorithm>
#include <numeric>

namespace anybatch::cuda {
namespace {

constexpr int64_t most_threads = 1024;

}  // namespace

int64_t threads_for(Size tasks) {
  int64_t threads = 32;
  while (threads < most_threads && tends_to_exceed(tasks, threads)) threads *= 2;
  return threads;
}

int64_t lanes_for(Size width, DType dtype) {
  return std::gcd(known_divisor(width), 16 / static_cast<int64_t>(size_of(dtype)));
}

OrderedPrinter::OrderedPrinter(const Setting& setting, int64_t threads) : Printer(setting), threads_(threads) {
  use_generic_pointers();
  constants({{"threads", threads},
             {"sm_count", setting.gpu.sm_count},
             {"meeting_bytes", meeting_bytes},
             {"mailbox_bytes", mailbox_bytes}});
}

void OrderedPrinter::begin_kernel() {
  line("extern \"C\" __global__ void __launch_bounds__(threads) run(const Frame given) {{");
  line("const Frame& f = own_frame(given);");
}

Candidates OrderedPrinter::by_crews(std::string name, const Crews& crews, std::string_view work) {
  // Each sample has an equal share of the SMs, and of the places in the workspace's memory for crews.
  const int64_t sm_count = setting().gpu.sm_count;
  const auto share = [=](const Arguments& at) { return sm_count / at.all_samples; };
  const auto invited = [=](const Arguments& at) {
    const int64_t members =
        std::min(at.size(crews.most_members), share(at) / std::max<int64_t>(at.size(crews.lists), 1));
    return members < crews.fewest_members ? 1 : members;
  };
  const auto is_at_least = [](Size size, int64_t least) { return size.is_free() || size >= least; };
  const bool may_meet = is_at_least(crews.most_members, crews.fewest_members) &&
                        (crews.lists.is_free() || crews.lists * crews.fewest_members <= sm_count);
  begin_kernel();
  line("const u32 invited = {};", may_meet ? word(invited) : "1");
  line("Offset sample = block_number(f) / invited;");
  line("const u32 first_place = {} + sample * invited;",
       word([=](const Arguments& at) { return at.samples_before * share(at); }));
  line("const Offset list = take_counter(sample, {});", size(crews.lists));
  line("release_next_kernel();\nawait_previous_kernel();");
  line("Crew::gather({}, first_place, invited, {}, [&](Crew& crew) {{\n{}\n}});\n}}",
       word([](const Arguments& at) { return at.crew_memory; }), crews.fewest_members, work);
  return {{finish(std::move(name), [=, threads = threads_](const Arguments& at) {
    return Launch{at.total(crews.lists) * invited(at), threads};
  })}};
}

Candidates OrderedPrinter::by_threads(std::string name, Size lists, int64_t threads_each, std::string_view work) {
  const int64_t lists_per_block = threads_ / threads_each;
  begin_kernel();
  line("Offset sample = Offset{{1}} * block_number(f) * {} + threadIdx.x / {};", lists_per_block, threads_each);
  line("const Offset list = take_counter(sample, {});", size(lists));
  line("release_next_kernel();\nawait_previous_kernel();\nif (sample >= f.batch) return;\n{}\n}}", work);
  return {{finish(std::move(name), [=, threads = threads_](const Arguments& at) {
    return Launch{ceil_div(at.total(lists), lists_per_block), threads};
  })}};
}

std::string joining(ReduceOp function) {
  return fmt::format("[](auto a, auto b) {{ return op::{}(a, b); }}", name_of(combiner(function)));
}

}  // namespace anybatch::cuda
