#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "base/shape.hpp"

// The microkernels, compiled for each instruction set. The functions here choose the best that the processor has. Each
// result element is computed by the same operations wherever it lies in a tile, so tiling never changes a bit.
namespace anybatch::cpu {

constexpr int64_t cache_line = 64;

std::string_view instruction_set();
/// For tests: uses only this Highway target from now on, or with 0 the best again.
void restrict_instruction_set(int64_t target);
/// Whether one instruction sums products of bytes without saturating: VNNI on x86, SDOT on Arm.
bool has_byte_dot_product();
/// Whether one sums them in pairs, to 16 bits. That cannot saturate if no weight exceeds `largest_small_weight`.
bool has_byte_pair_product();
constexpr int largest_small_weight = 64;
/// Whether one adds two products of bf16 to an f32 (AVX-512 BF16).
bool has_bf16_dot_product();
/// Rounds `bytes` bytes of f32 to bf16, with subnormals taken for 0. Only for a processor that has that product.
void narrow_to_bf16(const std::byte* from, int64_t bytes, std::byte* to);

/// Rows in memory, or none if `first` is null.
struct Rows {
  const std::byte* first = nullptr;
  int64_t pitch = 0;  ///< In bytes.

  const std::byte* at(int64_t row) const { return first + row * pitch; }
  Rows from(int64_t row) const { return first != nullptr ? Rows{at(row), pitch} : Rows{}; }
};

// The common epilogue.

enum class Activation : std::uint8_t { none, swish, gelu, gelu_tanh, hard_swish, leaky };

/// clamp(x * slope + offset), which a hard swish multiplies x by.
struct Ramp {
  float slope = 1;
  float offset = 0;
  float lowest = 0;
  float highest = 0;
};

/// result = clamp(residual * residual_scale + activation((sum + offset) * scale + bias)), then rounded and offset by
/// the zero point if it is 8-bit. `sums` are the accumulators. A pitch is a row stride, here in elements.
struct FinishTile {
  const void* sums = nullptr;
  int64_t sums_pitch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  const float* scale = nullptr;  ///< For each column. Like the sums and the bias, readable for a vector past the end.
  const float* bias = nullptr;
  const std::int32_t* offset = nullptr;  ///< For each column of integer sums, if there are any offsets.
  bool has_one_scale = false;            ///< Whether the first scale serves all columns.
  Activation activation = Activation::none;
  Ramp ramp;
  const float* leak = nullptr;  ///< For each column, like the scale: the slope of a leaky ReLU below 0.
  const void* residual = nullptr;
  int64_t residual_pitch = 0;
  float residual_scale = 1;
  float lowest = 0;
  float highest = 0;
  std::int32_t zero_point = 0;
  void* result = nullptr;
  int64_t result_pitch = 0;
};

using FinishKernel = void (*)(const FinishTile&);
/// Accumulators are f32 or i32; the residual and the result are f32, u8 or i8.
FinishKernel finish_kernel(DType sums, std::optional<DType> residual, DType result);

/// FinishTile from f32 to f32 without an activation. It is short enough for a microkernel to apply while the
/// accumulators are still in registers.
struct ShortFinish {
  const float* scale = nullptr;
  const float* bias = nullptr;
  float residual_scale = 1;
  float lowest = 0;
  float highest = 0;
  Rows residual;
  Rows result;

  ShortFinish from(int64_t row) const {
    return {scale, bias, residual_scale, lowest, highest, residual.from(row), result.from(row)};
  }
};

// GEMM. A is the activations, [M, K], and B the weights, [K, N].

/// The unit of K: the 4 bytes that one step of the microkernel takes from a row of A and from each column of B.
enum class Word : std::uint8_t { one_float, two_shorts, four_bytes, two_byte_pairs, two_bf16 };
constexpr int64_t word_bytes = 4;

/// A contiguous stretch of K, at the same byte offset from the start of every row of A.
struct Segment {
  int64_t offset = 0;
  int64_t words = 0;
};

/// The microkernel's arguments: sums = start + rows x weights, in register tiles of a few rows by a few vectors.
struct GemmTiles {
  int64_t count = 0;  ///< Of tiles, consecutive along M.
  const std::byte* const* rows = nullptr;
  int64_t row_offset = 0;  ///< Added to each row, in bytes.
  std::span<const Segment> segments;
  const std::byte* weights = nullptr;  ///< A packed panel: [K, columns] words.
  Rows start;
  Rows sums;
  std::optional<ShortFinish> finish;  ///< If given, it is applied in registers and `sums` is not written.

  /// What to prefetch: `upcoming_step` bytes with each step along K, so that the arithmetic hides the latency.
  const std::byte* upcoming = nullptr;
  int64_t upcoming_step = 0;
};

struct GemmKernels {
  static constexpr int max_rows = 6;

  int64_t lanes = 0;
  int64_t max_vectors = 0;
  /// The microkernel for each size of tile, at [rows - 1][vectors - 1].
  std::array<std::array<void (*)(const GemmTiles&), 4>, max_rows> by_size{};

  /// One row of f32 by `row_panels` consecutive panels of full width. With only one panel, each multiply-add would wait
  /// for the one before.
  void (*multiply_row)(const float* row, int64_t depth, const float* weights, float* sums) = nullptr;
  int64_t row_panels = 0;
};

GemmKernels gemm_kernels(Word word);

// Depthwise convolution.

/// Adjacent taps in one row of a filter. The microkernel slides them along an input row, and so loads each column once.
struct Comb {
  int64_t taps = 1;
  int64_t stride = 1;  ///< In columns.

  bool operator==(const Comb&) const = default;
};

/// Where a comb's first tap lies for the first pixel. Offsets in elements.
struct Tap {
  int64_t input = 0;
  int64_t weights = 0;
};

/// The microkernel's arguments: adjacent output pixels, for each of which every comb overlaps the image.
struct DepthwiseRun {
  /// The accumulators of this many pixels, the longest comb and one input vector fit in 16 registers.
  static constexpr int pixels_at_once = 7;

  const void* input = nullptr;
  int64_t column_step = 0;  ///< In elements.
  std::span<const Tap> combs;
  /// The columns that are not padding, counted from the first pixel's first tap.
  int64_t first_column = 0;
  int64_t last_column = 0;
  const void* weights = nullptr;  ///< f32, or i16 padded with zeros to 32 bits. Readable for a vector past the end.
  int64_t block_weights = 0;      ///< For small groups: how many each block has.
  int64_t pixels = 0;
  int64_t channels = 0;
  void* sums = nullptr;               ///< [pixels, channels], f32 or i32. Writable for a vector past the end.
  Rows result;                        ///< Prefetched for the epilogue.
  std::optional<ShortFinish> finish;  ///< If given, `sums` is not written. The channels must fill a vector.
};

using DepthwiseKernel = void (*)(const DepthwiseRun&);
/// Null if the comb has no microkernel. A single tap has one, and it alone takes channels that do not fill a vector.
DepthwiseKernel depthwise_kernel(DType input, Comb comb);
/// For f32 groups of `size` channels and as many filters, several to a vector, else null. It takes single taps, and
/// channels in whole `group_block`s. The weights are [blocks, taps, size, group_block], where row j of a tap has what
/// channel c gives to filter c XOR j.
DepthwiseKernel small_group_kernel(int64_t size);
constexpr int64_t group_block = 16;

// Winograd's 3x3 convolution, in tiles of `side` x `side` outputs. A transformed tile has (side + 2)^2 points. For an
// 8-bit image the points are i16 and the accumulators i32. Pitches are in bytes.

/// Transforms `channels` channels, which fill at least a vector, of a tile's input pixels into its points.
using WinogradInput = void (*)(const std::byte* const* pixels, int64_t channels, std::byte* points,
                               int64_t point_pitch);
/// Transforms a tile's accumulators, of `channels` in whole vectors, into output pixels, dense within each line.
using WinogradOutput = void (*)(const std::byte* sums, int64_t point_pitch, int64_t channels, std::byte* pixels,
                                int64_t line_pitch);

/// Transforms f32 filters [3, 3, count] into one line of their points. `matrix` has each point's coefficients for the
/// three taps along an axis, and `count` is of whole vectors.
using WinogradFilters = void (*)(const float* filters, int64_t count, std::span<const std::array<float, 3>> matrix,
                                 int64_t line, std::byte* points, int64_t point_pitch);

struct WinogradKernels {
  WinogradInput input = nullptr;
  WinogradOutput output = nullptr;
  WinogradFilters filters = nullptr;
};

/// `side` is 2 or 4.
WinogradKernels winograd_kernels(DType input, int side);

/// The softmax of each row, which may be in place, or its logarithm. Its sums have the order of a loop nest's.
void softmax_rows(const float* x, float* results, int64_t rows, int64_t length, int64_t pitch, bool logarithm);

/// result = (x - mean) / sqrt(variance + epsilon) * scale + bias, for rows that fill a vector. Steps are in elements.
struct NormRows {
  struct Parameters {
    const float* first = nullptr;
    int64_t row_step = 0;
    bool vary_along_row = false;
  };

  const float* x = nullptr;
  int64_t pitch = 0;
  int64_t length = 0;
  bool centres = false;  ///< If not, the mean is taken for 0.
  float epsilon = 0;
  Parameters scale;
  Parameters bias;
  float* results = nullptr;
  int64_t result_pitch = 0;
};

/// The rows [first, last). Its sums have the order of a loop nest's.
void normalize_rows(const NormRows& norm, int64_t first, int64_t last);

}  // namespace anybatch::cpu
