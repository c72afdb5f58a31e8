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

  explicit Program(Plan planned);

  std::uint64_t id;  ///< Tells its graphs from those of other plans in the same lanes.
  Plan plan;
  std::map<int, std::vector<std::size_t>> users;  ///< The kernels that touch each input and output.
  bool checks_indices = false;
  std::vector<std::shared_ptr<const DeviceMemory>> constants;  ///< For each buffer.
  std::vector<Step> steps;                                     ///< For each kernel.

  /// The largest batch that one lane may take, and whether memory allows a second lane beside it.
  int64_t largest_part = 1;
  bool has_room_for_two_lanes = true;
};

/// The calls of a program's kernels on one lane, at one batch.
class Launcher {
 public:
  Launcher(const Program& program, const Layout& layout, Lane& lane);

  /// Has a buffer used at an address outside the lane.
  void move(int buffer, Address address) { buffers_[buffer] = address; }
  /// All the kernels. A CUDA graph is captured once for a batch; where a buffer has moved, only its users change.
  void replay(const Stream& stream) const;
  /// The seconds that a variant takes within a CUDA graph.
  double time(std::size_t kernel, const Variant& variant, const Function& function) const;

 private:
  KernelCall call_of(std::size_t kernel) const;
  KernelCall call_of(std::size_t kernel, const Variant& variant, const Function& function) const;
  Recording record() const;

  const Program& program_;
  const Layout& layout_;
  Lane& lane_;
  std::vector<Address> buffers_;
};

}  // namespace anybatch::cuda
