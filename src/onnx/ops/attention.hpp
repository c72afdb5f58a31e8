#pragma once

#include "onnx/ops/common.hpp"

// The one form that every attention operator lowers to, so that the passes find it whichever the model has.
namespace anybatch::onnx {

/// [batch, time, heads * size] as [batch, heads, time, size].
Value split_heads(const Value& x, int64_t heads);
Value join_heads(const Value& x);

/// One over the root of a head's size.
double usual_scale(const Value& q);

struct Scoring {
  double scale;
  double cap = 0;                ///< If positive, tanh squeezes the scores to within this.
  Value bias;                    ///< Added to the scores, unless it is null.
  Value sink;                    ///< Unless it is null, the score of one more key, whose value is zero.
  DType precision = DType::f32;  ///< The least that the softmax has.
};

/// The scores after each step, and the result.
struct Attended {
  Value raw;
  Value capped;
  Value biased;
  Value weights;
  Value y;
};

/// Of heads that are split. `q` has at least 32 bits, and may have a multiple of the others' heads.
Attended attend(const Value& q, const Value& k, const Value& v, const Scoring& scoring);

}  // namespace anybatch::onnx
