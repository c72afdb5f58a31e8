#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/sizes/trace.hpp"
#include "cuda/kernels/frame.cuh"
#include "plan/plan.hpp"

// From a kernel of a plan to CUDA source and launch arguments. Nothing in this folder needs a GPU.
namespace anybatch::cuda {

using Address = std::uint64_t;

/// The fastest instructions that GEMMs may use. Each tier includes those before it.
enum class Tier : std::uint8_t { mma_volta, mma_turing, mma, wgmma };

struct Gpu {
  int architecture = 0;  ///< Such as 90 for sm_90.
  int sm_count = 0;
  int64_t shared_bytes_per_sm = 0;
  Tier tier = Tier::mma_volta;
};

Tier best_tier(int architecture);

/// The driver keeps this much of an SM's shared memory for each block.
constexpr int64_t reserved_shared_bytes = 1024;

/// A workspace has this much for each SM, for the crews of kernels/crew.cuh: a meeting place, and two mailboxes.
constexpr int64_t meeting_bytes = 128;
constexpr int64_t mailbox_bytes = 16384 + 128;

/// A size at the example that its plan was traced for. Unlike a conversion it pins nothing, so it suits estimates.
inline int64_t example_of(Size size) { return size.number(); }

/// What one launch is for: some samples of one size, and where their memory is.
struct Arguments {
  FrameHead head{};
  const SizeValues* sizes = nullptr;  ///< Null for the example.
  std::span<const Address> buffers;
  std::span<const Address> weights;  ///< Of each kernel of the plan, from this one on.
  /// For Packing::rows, the rows of all the launch's samples, whatever their sizes. Otherwise 0.
  int64_t packed_rows = 0;

  // For the kernel that reports the checks.
  Address report = 0;
  bool is_awaited = false;
  int64_t first_sample = 0;

  // For kernels that divide the SMs, and the workspace's memory for crews, among the samples of all sizes.
  Address crew_memory = 0;
  int64_t samples_before = 0;
  int64_t all_samples = 1;

  int64_t size(Size size) const { return sizes != nullptr ? (*sizes)(size) : example_of(size); }
  /// The whole launch's count of something of which a sample has `each`.
  int64_t total(Size each) const { return packed_rows > 0 ? packed_rows : head.batch * size(each); }
};

/// A TMA tensor map, innermost axis first. With four axes it is an image, read in im2col mode.
struct TensorMapSpec {
  Address address = 0;
  DType dtype = DType::f16;  ///< f32 is rounded to TF32 as it is read.
  Shape sizes;
  Strides stride_bytes;  ///< Of all axes but the first.
  int64_t box_row_bytes = 0;
  int64_t box_rows = 0;
  std::array<int, 2> lower_corner{};  ///< The corners and the step are {x, y}.
  std::array<int, 2> upper_corner{};
  std::array<int64_t, 2> step{1, 1};
};

struct Launch {
  int64_t blocks = 0;
  int64_t threads = 0;
  std::vector<std::uint64_t> frame;  ///< The kernel's Frame, of kernels/base.cuh.
  std::vector<TensorMapSpec> maps;   ///< Its second argument, if it has one.
};

/// What the smallest kernel takes in a CUDA graph.
constexpr double launch_cycles = 2000;

/// How a kernel takes samples of unlike sizes, which lie end to end in each buffer.
enum class Packing : std::uint8_t {
  samples,  ///< It does not depend on their sizes, so they are one batch.
  rows,     ///< It depends only on the M of a GEMM, so their rows are one matrix. A table has each row's sample.
  frames,   ///< Each size has some of the blocks of one launch, which find their parameters in a table.
  apart,    ///< A launch for each size.
};

/// One way to run a kernel.
struct Variant {
  std::string name;
  std::string source;  ///< Defines the entry point `run`.
  int64_t shared_bytes = 0;
  /// It only evaluates free sizes, since their trace is sealed by then.
  std::function<Launch(const Arguments&)> launch;
  Packing packing = Packing::samples;
  Size rows = 0;  ///< Of one sample, for Packing::rows.
  /// The estimated time for a batch: in cycles wherever a joint competes, and otherwise in any unit.
  std::function<double(int64_t batch)> cost = [](int64_t) { return launch_cycles; };
};

/// How far the estimates may be off: the fastest variant is taken to be among the best `places`, and to have at most
/// `margin` times the lowest estimate.
struct Doubt {
  std::size_t places = 6;
  double margin = 1.7;
};

/// The variants from which the tuner chooses for a kernel. All give the same bits and read the same packed weights.
struct Candidates {
  std::vector<Variant> variants;
  /// Packs them. It refers to the plan, and touches no free size.
  std::function<Tensor()> weights = [] { return Tensor(); };
  /// More than 1 for a joint, which fuses consecutive kernels into one launch. It uses their packed weights, and gives
  /// the bits that they give separately.
  std::size_t kernels = 1;
  Doubt doubt = {};
  /// Whether it is timed even if it has few multiply-adds, since what it saves is a launch.
  bool suits_little_work = false;
};

/// The most elements of a buffer that a launch may index with 32 bits. It leaves room below 2^31 for one more sample,
/// and for tiles, padding and halos that reach past a tensor's end.
constexpr int64_t most_narrow_elements = int64_t{1} << 29;

/// What all kernels of a plan are generated for.
struct Setting {
  const Plan& plan;
  Gpu gpu;
  /// Whether plans for other sizes will follow. Then even sizes that are not free are given at launch, to share code.
  bool sizes_vary = false;
  bool wide_offsets = false;
  std::vector<int> reader_counts;  ///< For each buffer.

  Setting(const Plan& plan, const Gpu& gpu, bool sizes_vary);
};

/// The candidates for kernel number `first` of the plan alone, then those for each joint that starts with it.
std::vector<Candidates> candidates_for(std::size_t first, const Setting& setting);

/// A faster kernel that the GPU has for this kind of layer, and why it cannot take this one.
struct Declined {
  std::string_view path;
  std::string_view reason;
};
std::optional<Declined> path_declined(const Kernel& kernel, const Setting& setting);

}  // namespace anybatch::cuda
