#include "cpu/routines/plain_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "graph/lazy_tensor.hpp"
#include "interpreter/evaluate.hpp"

namespace anybatch::cpu {
namespace {

DType held_type(const kernel::Conv& conv) {
  if (conv.geometry.arithmetic == Arithmetic::f16) return DType::f16;
  const std::shared_ptr<const LazyTensor>& halves = conv.lazy_weights->recipe().halves;
  return halves ? halves->dtype() : conv.weights.dtype();
}

Tensor made_as(DType dtype, const LazyTensor& weights) {
  const std::shared_ptr<const LazyTensor>& halves = weights.recipe().halves;
  if (halves && halves->dtype() == dtype) return halves->made();
  return dtype == weights.dtype() ? weights.made()
                                  : evaluate(op::Map{ScalarOp::cast, dtype}, std::array{weights.made()});
}

void widen_byte_pairs(const strip::Results& words, const strip::Operand* pairs) {
  std::copy_n(pairs->at<std::int8_t>(0, 0), 2 * words.columns, words.at<std::int16_t>(0, 0));
}

}  // namespace

PlainWeights::PlainWeights(const kernel::Conv& conv, const Gemm& gemm, LayerWeights& store) {
  const DType dtype = held_type(conv);
  const LazyTensor& weights = *conv.lazy_weights;
  const int64_t held_word_bytes = dtype == DType::f32 ? word_bytes : 2;
  column_bytes = element_count(weights.shape()) / weights.shape()[0] * static_cast<int64_t>(size_of(dtype));
  const int64_t depth = column_bytes / held_word_bytes;
  if (dtype != DType::f32) widen = dtype == DType::i8 ? widen_byte_pairs : strip::conversion(dtype, DType::f32);
  const auto pack = [&] {
    const Tensor filters = made_as(dtype, weights);
    Memory panels(gemm.padded_columns() * column_bytes);
    for (const Panel& panel : gemm.panels()) {
      std::byte* to = panels.data() + panel.width_before * column_bytes;
      if (panel.columns < panel.width) std::memset(to, 0, panel.width * column_bytes);
      strip::move_for(held_word_bytes)(to, {panel.width, 1}, &filters.bytes()[panel.first * column_bytes], {1, depth},
                                       depth, panel.columns);
    }
    return panels;
  };
  packed = store.packed(
      conv.weights, fmt::format("plain {} {} {}", conv.geometry.groups, name_of(dtype), weights.recipe().name), pack);
}

}  // namespace anybatch::cpu
