#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/loop_nest.hpp"

// What a back end is given: buffers and the kernels that fill them, described for one sample. A run does each kernel
// for every sample of its batch.
namespace anybatch {

/// Dense memory: [batch, elements], or just [elements] if shared by all samples.
struct Buffer {
  enum class Role : std::uint8_t { input, output, constant, scratch, table };

  Role role = Role::scratch;
  DType dtype = DType::f32;
  Size elements = 0;
  bool shared = false;  ///< True of constants, tables and shared inputs.
  Tensor constant;      ///< A table has one too, once the sizes are known.
  /// A scratch buffer's offset in the arena of one sample, in bytes. For a batch of n, the offset is n times this.
  int64_t arena_offset = 0;
  op::Table table;  ///< What makes a table, which only a plan with free sizes has.

  Size bytes() const { return elements * static_cast<int64_t>(size_of(dtype)); }
  /// From one sample to the next, in elements.
  Size sample_stride() const { return shared ? Size() : elements; }
};

/// Columns [first, first + width) of a scratch buffer or an output that is read as rows of `pitch` elements.
/// The rows of one sample fill the buffer, so a batch is simply more rows.
struct Columns {
  int buffer = 0;
  Size first = 0;
  Size pitch = 0;
};

namespace kernel {

/// op::Conv, which also serves for a matrix product with constant weights.
///
/// The epilogue has two loops, the n * p * q pixels and the k channels. It has no reduction, and its loads have neither
/// guards nor operands. It stores to whole Columns: strides {pitch, 1}.
struct Conv {
  op::Conv geometry;
  Sizes image;     ///< [n, h, w, c], read from `input` with a row for each pixel.
  Sizes result;    ///< [n, p, q, k].
  Columns input;   ///< Never shared.
  Tensor weights;  ///< [k, r, s, c / groups]: f32; or if the input is bytes, i8, or u8 for E4M3 codes.
  LoopNest epilogue;
  /// Those that `stays_lazy`, in passes/weights.hpp, leaves to the back end to make. `weights` then has a k of 0.
  std::shared_ptr<const LazyTensor> lazy_weights;
};

/// op::MatMul. The epilogue's loops are the leading axes (perhaps none), then m, then n, and it has no reduction.
/// `a` runs over the leading axes, m and k; `b` over the leading axes, k and n. Either may be shared.
struct MatMul {
  Arithmetic arithmetic = Arithmetic::f32;
  Size depth = 0;  ///< k
  Access a;
  Access b;
  LoopNest epilogue;
};

/// op::Attention, with the product that gives its scores, which are never stored. Only for a Target that asks for it.
///
/// The two products have the same leading axes and arithmetic. The queries, keys and values have its type, in
/// contiguous rows of at most plan/heads.hpp's `widest_head` elements, 16-byte aligned at both ends. The store of
/// `scores` and `mix.a` are unused.
/// A Target that `has_softmax` is given it in f32 instead, with any layout and size of head.
struct Attention {
  MatMul scores;
  MatMul mix;
  bool zero_for_nan = false;
  std::string scores_origin;  ///< The kernel's main node is that of `mix`.
  /// If not 0, each run of this many keys is attended to apart, and a later kernel merges the runs. A row of the f32
  /// result then holds, for each run: the unnormalised mix, the largest score and the sum of the weights.
  int64_t keys_per_split = 0;
  /// The TileKind of plan/masks.hpp for each tile of scores, over the leading axes and the tiles' rows and columns.
  std::optional<Access> tile_kinds;
};
/// The elements that follow each run's mix in the result of a split Attention. Only two are used.
constexpr int64_t split_statistics = 8;

/// An operator that `is_ordered`, on whole buffers. Likewise a softmax of [rows, n], for a Target that `has_softmax`.
struct Ordered {
  Op op;
  std::vector<Type> operand_types;
  std::vector<int> operands;
  int result = 0;
};

}  // namespace kernel

struct Kernel {
  std::variant<LoopNest, kernel::Conv, kernel::MatMul, kernel::Attention, kernel::Ordered> work;
  /// The ONNX nodes that it computes, its main one first.
  std::vector<std::string> origins;
  /// The node to name if an index is out of range, if the kernel checks any.
  std::string checks_indices_of;
  /// "bf16" or "fp8", for a product whose operands were rounded to that format, and whose arithmetic only holds them.
  std::string imitates;
};

/// Something that the kernels watch for in each sample, because it would spoil that sample's results.
struct Check {
  /// An input is an outlier by the rule of calibration/statistics/outliers.hpp. Only a GPU looks, for tensors that the
  /// host cannot read.
  struct Outlier {
    std::string name;
    int buffer;
    float lowest;
    float highest;
  };

  /// For an f16 overflow: the products that would have to run in f32 for the value not to be rounded.
  std::vector<std::string> layers;
  std::optional<Outlier> outlier;  ///< Instead of an overflow.
};

/// For each attention that is not one kernel, by the node of its last product: the reason.
using Obstacles = std::map<std::string, std::string>;

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;  ///< In an order in which they can run.
  std::vector<int> inputs;      ///< A buffer for each input of the graph, never written.
  std::vector<int> outputs;     ///< A buffer of its own for each output of the graph.
  int64_t arena_bytes = 0;      ///< Scratch memory for one sample.
  std::vector<Check> checks;    ///< Overflows in the order of their kernels, then outliers.
  Obstacles expanded_attentions;
};

/// Scratch buffers start at multiples of this many bytes.
constexpr int64_t buffer_alignment = 128;

/// The nest that computes a kernel's stored values, or null for kernel::Ordered.
const LoopNest* nest_of(const Kernel& kernel);
LoopNest* nest_of(Kernel& kernel);
/// What a kernel reads besides the loads of its nest.
std::vector<int> operand_buffers(const Kernel& kernel);
/// The buffers that a kernel reads, each once, in order of first use.
std::vector<int> buffers_read(const Kernel& kernel);
int buffer_written(const Kernel& kernel);
/// For each buffer, how many kernels read it.
std::vector<int> count_readers(const Plan& plan);

/// Empty unless the kernel is a product of floats.
std::optional<Arithmetic> float_arithmetic(const Kernel& kernel);
/// For one sample; 0 unless the kernel is a product.
Size multiply_adds(const Kernel& kernel);
/// Such as "conv 3x3 64>128".
std::string summary_of(const Kernel& kernel);
/// Such as "fp16" or "int8" for a product, or the format that it imitates; else the type that the kernel stores.
std::string precision_of(const Plan& plan, const Kernel& kernel);
/// Of weights and other constants, as the plan's precisions store them. Tied weights count once.
int64_t weight_bytes(const Plan& plan);
/// Scratch memory, inputs and outputs for one sample.
int64_t bytes_per_sample(const Plan& plan);

std::string to_string(const Plan& plan);

}  // namespace anybatch
