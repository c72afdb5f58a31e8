// Samples go through the plan in packs, a kernel at a time. Each keeps its own buffers: a GEMM finds its rows through
// pointers, so it needs them neither padded nor adjacent.
#include "cpu/packed_run.hpp"

#include <algorithm>
#include <atomic>
#include <limits>

#include "base/system/threads.hpp"

namespace anybatch::cpu {
namespace {

const CpuExecutable& executable_of(const Family::Member& member) {
  return dynamic_cast<const CpuExecutable&>(*member.executable);
}

struct Pack {
  /// Consecutive samples of one member.
  struct Slice {
    const Family::Member* member;
    int64_t first;
    int64_t samples;
  };

  std::vector<Slice> slices;
  int64_t arena_bytes = 0;
  int64_t cycles = 0;
};

/// Packs of at most `most_bytes`, or of one sample that needs more. The slowest comes first.
std::vector<Pack> packs_of(std::span<const Family::Member> members, int64_t most_bytes) {
  std::vector<const Family::Member*> by_size;
  for (const Family::Member& member : members) by_size.push_back(&member);
  std::ranges::sort(by_size, std::greater(), [](const auto* member) { return executable_of(*member).arena_bytes(); });
  std::vector<Pack> packs;
  for (const Family::Member* member : by_size) {
    const CpuExecutable& executable = executable_of(*member);
    for (int64_t first = 0; first < member->bindings.batch;) {
      if (packs.empty() || packs.back().arena_bytes + executable.arena_bytes() > most_bytes) packs.emplace_back();
      Pack& pack = packs.back();
      const int64_t fitting = (most_bytes - pack.arena_bytes) / executable.arena_bytes();
      const int64_t samples = std::clamp<int64_t>(fitting, 1, member->bindings.batch - first);
      pack.slices.push_back({member, first, samples});
      pack.arena_bytes += samples * executable.arena_bytes();
      pack.cycles += samples * executable.cycles();
      first += samples;
    }
  }
  std::ranges::sort(packs, std::greater(), &Pack::cycles);
  return packs;
}

void run_pack(const Pack& pack, std::byte* arena, int threads) {
  std::vector<std::vector<SampleArray>> buffers;
  std::vector<SampleRange> ranges;
  std::vector<const CompiledKernels*> kernels;
  for (const auto& [member, first, samples] : pack.slices) {
    const CpuExecutable& executable = executable_of(*member);
    buffers.push_back(executable.locate_buffers(member->bindings, first, samples, arena));
    ranges.push_back({buffers.back(), samples, first, threads});
    kernels.push_back(&executable.kernels());
    arena += samples * executable.arena_bytes();
  }
  std::vector<Routine::Member> routines(ranges.size());
  for (std::size_t k = 0; k < kernels.front()->size(); ++k) {
    for (std::size_t i = 0; i < ranges.size(); ++i) routines[i] = {(*kernels[i])[k]->routine.get(), &ranges[i]};
    routines.front().routine->run_packed(routines);
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const std::optional<OverflowCheck>& check = (*kernels[i])[k]->check;
      const std::span<std::optional<int>> failed = pack.slices[i].member->bindings.failed_checks;
      if (check && !failed.empty()) check->run(ranges[i], failed);
    }
  }
}

/// Runs `workers` packs at a time, each of them on `threads` threads.
void run_packs(std::span<const Pack> packs, int workers, int threads, ArenaPool& arenas, int64_t limit) {
  if (packs.empty()) return;
  const int64_t worker_bytes = std::ranges::max_element(packs, {}, &Pack::arena_bytes)->arena_bytes;
  const ArenaPool::Loan arena = arenas.borrow(workers * worker_bytes, limit);
  std::atomic<std::size_t> next = 0;
  parallel_for(workers, [&](int64_t worker) {
    for (std::size_t i = next++; i < packs.size(); i = next++) {
      run_pack(packs[i], arena->data() + worker * worker_bytes, threads);
    }
  });
}

}  // namespace

void run_packed(std::span<const Family::Member> members, Resources& resources) {
  int64_t cycles = 0;
  int64_t bytes = 0;
  int64_t limit = std::numeric_limits<int64_t>::max();
  for (const Family::Member& member : members) {
    cycles += member.bindings.batch * executable_of(member).cycles();
    bytes += member.bindings.batch * executable_of(member).arena_bytes();
    limit = std::min(limit, executable_of(member).arena_limit());
  }
  const int threads = cycles < too_short_to_share ? 1 : resources.threads;
  const int64_t for_a_thread = std::min(executable_of(members.front()).cached_bytes(), limit / threads);
  // If all fits the threads' caches, as the steps of a decoder do, one pack fetches each weight only once.
  const std::vector<Pack> packs = packs_of(members, bytes <= for_a_thread * threads ? bytes : for_a_thread);

  // Whole packs for each thread need no barrier between kernels. Threads split the kernels of a pack that would keep
  // the others waiting, and of those that are left over.
  std::vector<Pack> apart;
  std::vector<Pack> together;
  for (const Pack& pack : packs) {
    const bool is_large = pack.cycles * threads > cycles + cycles / 8 || pack.arena_bytes * threads > limit;
    if (is_large) cycles -= pack.cycles;
    (is_large ? together : apart).push_back(pack);
  }
  for (; apart.size() % threads != 0; apart.pop_back()) together.push_back(std::move(apart.back()));
  with_threads(threads, [&] {
    run_packs(apart, threads, 1, resources.arenas, limit);
    run_packs(together, 1, threads, resources.arenas, limit);
  });
}

}  // namespace anybatch::cpu
