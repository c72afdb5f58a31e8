#pragma once

#include "cuda/resources.hpp"

namespace anybatch::cuda {

/// A plan with its constants on the GPU and a choice of code for each kernel.
struct Program {
  struct Choice {
    int64_t batch;  ///< What it was chosen for.
    Variant variant;
    Function function;
  };

  struct Step {
    std::shared_ptr<const DeviceMemory> weights;
    std::vector<Choice> choices;

    /// The one made for the nearest batch.
    const Choice& choice_for(int64_t batch) const;
  };

  Plan plan;
  std::vector<std::shared_ptr<const DeviceMemory>> constants;  ///< For each buffer.
  std::vector<Step> steps;                                     ///< For each kernel.

  /// The largest batch that one lane may take, and whether memory allows a second lane beside it.
  int64_t largest_part = 1;
  bool has_room_for_two_lanes = true;
};

/// Launches the kernels of a program on one lane, at one batch.
class Launcher {
 public:
  Launcher(const Program& program, const Layout& layout, const Lane& lane);

  void launch(std::size_t kernel) const;
  void launch(std::size_t kernel, const Variant& variant, const Function& function) const;
  /// The seconds that a variant takes within a CUDA graph.
  double time(std::size_t kernel, const Variant& variant, const Function& function) const;

 private:
  const Program& program_;
  const Layout& layout_;
  const Lane& lane_;
  std::vector<Address> buffers_;
};

}  // namespace anybatch::cuda
