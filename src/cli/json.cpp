#include "cli/json.hpp"

#include <array>
#include <charconv>

#include "base/dtype.hpp"

namespace anybatch::cli {
namespace {

/// Takes the elements that fill `shape` off the front of `values`.
template <class T>
Json nested(std::span<const T>& values, std::span<const std::int64_t> shape) {
  if (!shape.empty()) {
    Json::array_t list(shape.front());
    for (Json& entry : list) entry = nested(values, shape.subspan(1));
    return list;
  }
  const T value = values.front();
  values = values.subspan(1);
  if constexpr (is_half(dtype_of<T>())) {
    return json_number(to_float(value));
  } else if constexpr (std::is_same_v<T, float>) {
    return json_number(value);
  } else {
    return value;
  }
}

}  // namespace

Json json_number(float value) {
  // The library holds only doubles, so it gets the one nearest to the float's shortest decimal.
  std::array<char, 32> digits{};
  double nearest = 0;
  std::from_chars(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr, nearest);
  return nearest;
}

Json json_values(const TensorView& tensor) {
  return visit_dtype(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    std::span<const T> values = tensor.values<T>();
    return nested(values, tensor.shape());
  });
}

}  // namespace anybatch::cli
