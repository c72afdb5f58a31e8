#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <variant>

#include "base/sizes/size.hpp"
#include "graph/scalar.hpp"

namespace anybatch {

class LazyTensor;

/// The type of a value for one sample. Values are dense and row-major.
struct Type {
  DType dtype = DType::f32;
  Sizes shape;

  bool operator==(const Type&) const = default;
};

/// The type in which a product of floats multiplies. The accumulator is always f32.
enum class Arithmetic : std::uint8_t { f32, tf32, f16, bf16 };

/// The core operators. Each has one result; infer.cpp states its type and element.cpp one element of it. A composite
/// one has an expansion in builder/composites.cpp instead, which replaces it unless a back end takes it whole.
namespace op {

struct Input {
  Type type;
  bool shared = false;  ///< One tensor serves all samples.
};

struct Constant {
  Tensor tensor;
  std::shared_ptr<const LazyTensor> lazy;  ///< If it is set, it stands in for the tensor.
};

/// A constant that follows from free sizes, such as a tensor's shape or the positions along an axis.
struct Table {
  Type type;
  Sizes arguments;
  /// Makes it from the values of the arguments. If null, those are its i64 elements.
  std::function<Tensor(const Shape&)> fill;

  /// Pins any argument that is free.
  Tensor contents() const;
};

/// Elementwise. The operands have one rank, and along each axis one size or size 1.
struct Map {
  ScalarOp function;
  DType dtype;  ///< Of the result.
};

/// result[i] = the operand's element number offset + i . strides: any reshape, transpose, slice, broadcast or window.
struct View {
  Sizes shape;
  Sizes strides;
  Size offset = 0;
};

struct Pad {
  Sizes before;
  Sizes after;
  Literal fill;
};

struct Concat {
  int axis;
};

/// (data, i64 indices): data's `axis` is replaced by the axes of the indices, which are in range.
struct Gather {
  int axis;
};

/// Reduced axes keep size 1. `axes` ascend.
struct Reduce {
  ReduceOp function;
  Axes axes;
};

/// (data [rows, n], i64 indices [m] in range, updates [m, n]): each update in turn replaces its row or is combined with
/// it.
struct Scatter {
  bool replace = true;
  ReduceOp function = ReduceOp::sum;
};

/// [rows, n] to the inclusive running reduction of each row, from left to right.
struct Scan {
  ReduceOp function;
};

/// [rows, n] to the i64 positions [rows, k] of each row's first k in sorted order. NaN counts as largest, and ties go
/// to the lower position.
struct TopK {
  Size k;
  bool largest = true;
};

/// Greedy non-maximum suppression of f32 (boxes [images, n, 1 or classes, 4], scores [images, n, classes], ceilings
/// [images, n]), to i64 [images, limit]: where in its image's scores each survivor lies, best first, and then -1.
///
/// A box is two opposite corners. Equal scores go to the lower position, and NaN is no candidate. No candidate's score
/// exceeds its box's ceiling, so most scores need not be read.
struct Nms {
  int64_t limit = 0;
  float least_score = 0;
  float most_overlap = 0;   ///< An intersection over union above this suppresses.
  int64_t background = -1;  ///< A class that is never a candidate.
  bool across_classes = false;
  /// Only this many of the best candidates take part: either of an image or of each of its classes. 0 for all.
  int64_t most_candidates = 0;
  int64_t most_of_a_class = 0;
  /// Added to the width and height of a box and of an intersection, for coordinates that include the last pixel.
  float area_margin = 0;
  float overlap_margin = 0;
};

/// All the steps of a recurrent layer, in f32 whatever the precision. Its gates are in ONNX's order.
///
/// Takes (inputs [steps, n, directions, gates * hidden], which are what the layer's input gives to each gate; constant
/// weights [directions, hidden + 1, gates * hidden], whose last row is a bias; first states [states, n, directions,
/// hidden]; i32 lengths [n]). Gives [steps + states, n, directions, hidden]: the outputs, which are 0 from a sequence's
/// length on, and then the last states.
struct Recurrence {
  enum class Cell : std::uint8_t {
    rnn,  ///< With tanh.
    gru,  ///< Its reset gate comes after the product.
    lstm,
  };

  Cell cell;
  bool reverses_last = false;  ///< Whether the last direction runs from the end to the start.

  int64_t gates() const { return cell == Cell::rnn ? 1 : cell == Cell::gru ? 3 : 4; }
  int64_t states() const { return cell == Cell::lstm ? 2 : 1; }
};

/// [..., m, k] x [..., k, n], f32. The operands have one rank, and leading sizes that are equal or 1.
struct MatMul {
  Arithmetic arithmetic = Arithmetic::f32;
};

/// (image [n, h, w, c], constant weights [k, r, s, c / groups]) to [n, p, q, k], padded with zeros.
/// f32 x f32 gives f32; u8 or i8 x i8 gives an exact i32; u8 x u8 are E4M3 codes, and give f32. Pairs are {vertical,
/// horizontal}.
struct Conv {
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 2> dilation{1, 1};
  std::array<Size, 2> pad_before{0, 0};
  std::array<Size, 2> pad_after{0, 0};
  int64_t groups = 1;
  Arithmetic arithmetic = Arithmetic::f32;
};

/// Composite: floats, each shifted and scaled by statistics along `axes`, which ascend.
struct Normalize {
  enum class Kind : std::uint8_t {
    softmax,
    log_softmax,
    standard,  ///< (x - mean) / sqrt(variance + epsilon)
    rms,       ///< x / sqrt(mean(x * x) + epsilon)
  };

  Kind kind;
  Axes axes;
  double epsilon = 0;
};

/// Composite: a MatMul of (scores, values) that first takes the softmax of each row of the scores. Those are an
/// ordinary value, so any scale, mask or bias may follow the product of the queries and the keys.
struct Attention {
  Arithmetic arithmetic = Arithmetic::f32;
  bool zero_for_nan = false;  ///< Whether a row whose softmax is NaN, as when all is masked out, gives zeros.
};

}  // namespace op

using Op = std::variant<op::Input, op::Constant, op::Table, op::Map, op::View, op::Pad, op::Concat, op::Gather,
                        op::Reduce, op::Scatter, op::Scan, op::TopK, op::Nms, op::Recurrence, op::MatMul, op::Conv,
                        op::Normalize, op::Attention>;

/// Whether an element of the result depends on those before it, so that no loop nest can state it.
bool is_ordered(const Op& op);
bool is_composite(const Op& op);

/// The axes of a Reduce or a Normalize, else null.
Axes* reduced_axes(Op& op);
inline const Axes* reduced_axes(const Op& op) { return reduced_axes(const_cast<Op&>(op)); }
/// That of a MatMul, a Conv or an Attention, else null.
Arithmetic* arithmetic_in(Op& op);
inline const Arithmetic* arithmetic_in(const Op& op) { return arithmetic_in(const_cast<Op&>(op)); }

/// Is shown a size, and may change it.
using SizeVisitor = std::function<void(Size&)>;
void for_each_size(Op& op, const SizeVisitor& visit);

/// The type of the result, or an error that says why the operands do not fit.
Type infer(const Op& op, std::span<const Type> operands);

/// [n, p, q, k], or an error if the filters do not fit the image.
Sizes convolved_shape(const op::Conv& op, const Sizes& image, const Sizes& weights);

/// Lets lambdas serve as the cases of std::visit.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace anybatch
