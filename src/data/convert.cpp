#include "data/convert.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/shape.hpp"

namespace anybatch {
namespace {

/// Holds every value of every type exactly, 64-bit integers too.
using Wide = long double;
static_assert(std::numeric_limits<Wide>::digits >= 64);

template <class T>
Wide widened(T value) {
  if constexpr (is_half(dtype_of<T>())) {
    return to_float(value);
  } else {
    return static_cast<Wide>(value);
  }
}

template <class T>
T narrowed(Wide value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_f16(static_cast<float>(value));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bf16(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<T>) {
    const bool in_range = value >= std::numeric_limits<T>::min() && value <= std::numeric_limits<T>::max();
    return in_range ? static_cast<T>(value) : T{};
  } else {
    return static_cast<T>(value);
  }
}

void widen(const TensorView& tensor, int64_t first, std::span<Wide> into) {
  visit_dtype(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    std::ranges::transform(tensor.values<T>().subspan(first, into.size()), into.begin(), widened<T>);
  });
}

/// Converts through a buffer of wide values, so that n types need 2n instantiations and not n squared.
template <class T>
void convert(const TensorView& given, std::span<T> converted) {
  const bool may_round = is_float(given.dtype()) && is_float(dtype_of<T>());
  std::vector<Wide> strip;
  for (int64_t first = 0; first < given.size(); first += std::ssize(strip)) {
    strip.resize(std::min<int64_t>(given.size() - first, 1024));
    widen(given, first, strip);
    for (int64_t i = 0; i < std::ssize(strip); ++i) {
      converted[first + i] = narrowed<T>(strip[i]);
      const Wide kept = widened(converted[first + i]);
      if (may_round ? std::isinf(kept) == std::isinf(strip[i]) : kept == strip[i]) continue;
      throw Error(ErrorKind::bad_input,
                  fmt::format("got {} with the value {}, which the model's {} cannot hold", name_of(given.dtype()),
                              static_cast<double>(strip[i]), name_of(dtype_of<T>())),
                  "check the data, or convert it yourself if that loss is what you want");
    }
  }
}

}  // namespace

Tensor convert_input(const Tensor& given, DType wanted) {
  const DType type = given.dtype();
  if (type == wanted) return given;
  if (is_float(type) != is_float(wanted) && type != DType::i64 && type != DType::f64) {
    throw Error(ErrorKind::bad_input, fmt::format("got {}, but the model takes {}", name_of(type), name_of(wanted)),
                "convert it first, or pass images and let preprocess do it");
  }
  Tensor converted(wanted, given.shape());
  visit_dtype(wanted, [&]<class T>(std::type_identity<T>) { convert(given, converted.mutable_values<T>()); });
  return converted;
}

std::vector<double> to_doubles(const TensorView& tensor) {
  std::vector<double> values(tensor.size());
  visit_dtype(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    std::ranges::transform(tensor.values<T>(), values.begin(), [](T x) { return static_cast<double>(widened(x)); });
  });
  return values;
}

bool shape_fits(const Shape& given, const Shape& wanted) {
  return std::ranges::equal(given, wanted, [](int64_t size, int64_t asked) { return asked < 0 || size == asked; });
}

std::string layout_hint(const Shape& given, const Shape& wanted) {
  if (given.size() < 3 || wanted.size() < 3) return {};
  const Shape ours(given.end() - 3, given.end());
  const Shape theirs(wanted.end() - 3, wanted.end());
  if (shape_fits(ours, theirs)) return {};
  if (shape_fits(select_axes(ours, {2, 0, 1}), theirs)) {
    return "the data looks like NHWC, but the model takes NCHW: transpose it with (0, 3, 1, 2)";
  }
  if (shape_fits(select_axes(ours, {1, 2, 0}), theirs)) {
    return "the data looks like NCHW, but the model takes NHWC: transpose it with (0, 2, 3, 1)";
  }
  return {};
}

}  // namespace anybatch
