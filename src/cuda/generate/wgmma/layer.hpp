#pragma once

#include "cuda/generate/candidates.hpp"

// Which convolutions the wgmma kernels support, and which work of adjacent kernels they can fuse.
namespace anybatch::cuda::wgmma {

/// Elementwise work that produces the input, done between shared memory and wgmma. TMA then loads that work's operand
/// in place of the image.
struct Prologue {
  LoopNest nest;
  int operand;  ///< The step that loads the image.
};

/// Input channels that an earlier kernel would only copy into place, such as a strided shortcut's. TMA reads them from
/// their source instead.
struct Borrowed {
  Access from;  ///< Over the image's rows, its columns and these channels.
  int64_t sample_stride;
  int64_t start;
  int64_t end;
};

/// A reduction over pixels of the result, which then stays in shared memory. A *band* is a line of the pool's results,
/// or all of a mean's. A tile computes the pixels that some whole bands need, so tiles overlap where windows do.
struct Pool {
  LoopNest nest;  ///< Its outer loops are the bands, the results of one, and the channels.
  int operand;    ///< The step that loads the result.
  int reduction;
  Affine pixel;  ///< Which one that step loads.
  /// The team whose order of sums it keeps.
  int64_t members;
  int64_t spacing;
  /// The first and last pixel of a sample's first band, whether or not they exist.
  int64_t first_pixel;
  int64_t last_pixel;

  int64_t bands() const { return nest.loops[0]; }
  int64_t band_step() const { return pixel.strides[0]; }
};

/// A convolution as the kernel sees it.
struct Layer {
  kernel::Conv conv;
  DType element;
  DType stored;
  Size row_pitch;     ///< From one row of the image to the next, in elements.
  bool is_pointwise;  ///< Whether the image is already the GEMM's A matrix, with no im2col.
  /// The bytes of K in one shared-memory stage: the whole pixel if it is short, else 128.
  int64_t chunk_bytes;
  int64_t chunks;
  /// FP8's accumulators keep only 14 bits. So after this many chunks of one tap each they are *promoted*: added to f32
  /// totals, and cleared. 0 if K is too short for that, and for other types.
  int64_t promotion_period = 0;
  /// Whether the result is stored through shared memory, by TMA.
  bool staged_result;
  std::optional<int> staged_residual;  ///< The epilogue's load that TMA brings to shared memory.
  std::vector<int> channel_values;     ///< The loads of the epilogue that are a constant for each filter.

  std::optional<Prologue> prologue;
  std::optional<Borrowed> borrowed;
  std::optional<Pool> pool;

  int64_t taps() const { return conv.weights.shape()[1] * conv.weights.shape()[2]; }
  int64_t columns() const { return conv.result[3]; }
  /// Of the plan's kernels whose work it does, the number of the convolution, and how many there are.
  std::size_t own_kernel() const { return prologue || borrowed ? 1 : 0; }
  std::size_t kernels() const { return own_kernel() + (pool ? 2 : 1); }
};

inline int64_t bytes_of(DType dtype) { return static_cast<int64_t>(size_of(dtype)); }

/// Why the kernels cannot take a convolution. Empty if they can.
std::string_view obstacle_to(const kernel::Conv& conv, const Plan& plan);
std::optional<Layer> layer_of(const kernel::Conv& conv, const Setting& setting);
/// The layer fused with a nest whose result only it reads.
std::optional<Layer> fed_by(const LoopNest& nest, Layer layer, const Setting& setting);
/// Whether a kernel's result serves one other kernel alone, and so need not be stored.
bool is_private(int buffer, const Setting& setting);
/// Whether `next` is a 1x1 convolution of exactly the results of `layer`, which its epilogue does not read.
bool feeds(const Layer& layer, const Layer& next);
/// Whether `next` can take the results of `layer` from registers, and is likely to gain by it.
bool can_chain(const Layer& layer, const Layer& next);

/// [filter][chunk][tap][channel of the chunk].
Tensor packed_weights(const Layer& layer);

}  // namespace anybatch::cuda::wgmma
