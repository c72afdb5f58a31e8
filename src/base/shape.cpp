#include "base/shape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/error.hpp"

namespace anybatch {

int64_t element_count(const Shape& shape) {
  int64_t count = 1;  // Of the sizes other than 0, so that an empty tensor's strides cannot overflow either.
  for (const int64_t size : shape) {
    if (size < 0) throw Error(ErrorKind::bad_input, fmt::format("the shape {} has a negative size", to_string(shape)));
    if (size > max_elements / count) {
      throw Error(ErrorKind::out_of_memory,
                  fmt::format("a tensor of shape {} passes the limit of 2^40 elements", to_string(shape)));
    }
    count *= std::max<int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

Strides dense_strides(const Shape& shape) {
  Strides strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Axes axis_range(int first, int last) {
  Axes axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Axes inverse(const Axes& order) {
  Axes result(order.size());
  for (int i = 0; i < std::ssize(order); ++i) result.at(order[i]) = i;
  return result;
}

}  // namespace anybatch
