#pragma once

#include <optional>

#include "plan/plan.hpp"

namespace anybatch::cuda {

/// For each of a series of kernels or launches, the earlier ones that it waits for. None of them implies another.
using Waits = std::vector<std::vector<std::size_t>>;

/// Each of `count` waits for the one before.
Waits in_a_row(std::size_t count);

/// Which kernels of a plan may run side by side. Each element of a buffer is written once, so a kernel need only wait
/// for those that write what it reads, provided that buffers share no memory while their kernels may overlap.
class Branches {
 public:
  /// Nothing if nearly all kernels are on the longest path.
  static std::optional<Branches> of(const Plan& plan);

  /// For each kernel, the last that may run while it does.
  const std::vector<std::size_t>& last_beside() const { return last_beside_; }
  /// For launches that begin at the kernels `firsts`. A first past the plan's end waits for all before it.
  Waits waits_of(const std::vector<std::size_t>& firsts) const;

 private:
  Waits waits_;
  std::vector<std::size_t> last_beside_;
};

}  // namespace anybatch::cuda
