#pragma once

#include <memory>

#include "cuda/generate/candidates.hpp"
#include "plan/backend.hpp"
#include "plan/target.hpp"

namespace anybatch::cuda {

/// TMA, and the widest loads of every tier, need rows that are aligned to 16 bytes.
constexpr Target target_for(Tier tier) {
  return {.stores_half = true,
          .row_alignment = 16,
          .fuses_attention = tier >= Tier::mma,
          .has_small_groups = tier >= Tier::mma,
          .rereads_recurrent_weights = tier != Tier::wgmma,
          .longest_joint = tier == Tier::wgmma ? 3U : 1U,
          .joins_products = true,
          .needs_fixed_columns = true,
          .rows_at_once = 256,
          .has_many_threads = true,
          .sorts_in_arena = true,
          .takes_lazy_weights = true,
          .multiplies_bf16 = tier >= Tier::mma};
}

/// Ada's tensor cores were the first with FP8, which is no tier's own.
constexpr Target target_for(const Gpu& gpu) {
  Target target = target_for(gpu.tier);
  target.multiplies_fp8 = gpu.architecture >= 89;
  return target;
}

/// Throws a `device` Error that says why if GPU number `ordinal` cannot be used.
std::unique_ptr<Backend> make_backend(int ordinal, BackendSettings settings);

}  // namespace anybatch::cuda
