#pragma once

#include <memory>
#include <optional>

#include "plan/backend.hpp"
#include "plan/target.hpp"

namespace anybatch::cpu {

/// What the CPU's kernels can run of another device's target, whose passes can thus be tested without that device.
constexpr Target within_reach(Target target) {
  target.stores_half = false;
  target.fuses_attention = false;
  target.multiplies_bf16 = false;
  target.has_small_groups = false;
  target.rereads_recurrent_weights = true;
  target.longest_joint = 1;
  return target;
}

/// Its plans are made for `target`, if one is given.
std::unique_ptr<Backend> make_backend(const BackendSettings& settings, const std::optional<Target>& target = {});

}  // namespace anybatch::cpu
