#include "interpreter/ordered.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <vector>

#include "interpreter/arithmetic.hpp"
#include "interpreter/nms.hpp"
#include "interpreter/recurrence.hpp"

namespace anybatch {
namespace {

/// The element, converted to a type that C++ can compute with.
template <class T>
auto number(T x) {
  if constexpr (std::is_arithmetic_v<T>) {
    return x;
  } else {
    return to_float(x);
  }
}

template <class T, class Number>
T element(Number x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_f16(x);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bf16(x);
  } else {
    return x;
  }
}

template <class T>
void combine_rows(ReduceOp function, T* row, const T* update, int64_t width) {
  // Not vectorised: rows are mostly one element wide.
  for (T& x : std::span(row, width)) x = element<T>(combine(function, number(x), number(*update++)));
}

void scatter(const op::Scatter& op, std::span<const Type> types, std::span<const std::byte* const> operands,
             std::byte* result) {
  const int64_t width = types[0].shape[1];
  const std::size_t row_bytes = width * size_of(types[0].dtype);
  if (result != operands[0]) std::memcpy(result, operands[0], types[0].shape[0] * row_bytes);
  const std::byte* update = operands[2];
  for (const int64_t index : std::span(reinterpret_cast<const int64_t*>(operands[1]), types[1].shape[0])) {
    std::byte* row = result + index * row_bytes;
    if (op.replace) {
      std::memcpy(row, update, row_bytes);
    } else {
      visit_dtype(types[0].dtype, [&]<class T>(std::type_identity<T>) {
        combine_rows(op.function, reinterpret_cast<T*>(row), reinterpret_cast<const T*>(update), width);
      });
    }
    update += row_bytes;
  }
}

template <class T>
void scan_row(ReduceOp function, const T* row, int64_t width, T* result) {
  auto total = number(result[0] = row[0]);
  for (int64_t i = 1; i < width; ++i) {
    total = combine(function, total, number(row[i]));
    result[i] = element<T>(total);
  }
}

/// An integer that sorts as the number does, with NaN last and -0 equal to 0.
template <class Number>
std::uint64_t sort_key(Number x) {
  constexpr std::uint64_t sign = std::uint64_t{1} << 63;
  if constexpr (std::is_floating_point_v<Number>) {
    if (std::isnan(x)) return std::numeric_limits<std::uint64_t>::max();
    const auto bits = std::bit_cast<std::uint64_t>(static_cast<double>(x) + 0.0);
    return (bits & sign) != 0 ? ~bits : bits | sign;
  } else {
    return std::is_signed_v<Number> ? wrapping(x) ^ sign : wrapping(x);
  }
}

void top_k(const op::TopK& op, const Type& type, const std::byte* data, int64_t* result) {
  const int64_t width = type.shape[1];
  std::vector<std::pair<std::uint64_t, int64_t>> ranked(width);
  const auto kept = ranked.begin() + op.k;
  for (int64_t r = 0; r < type.shape[0]; ++r) {
    visit_dtype(type.dtype, [&]<class T>(std::type_identity<T>) {
      const T* row = reinterpret_cast<const T*>(data) + r * width;
      const std::uint64_t flip = op.largest ? ~std::uint64_t{0} : 0;
      for (int64_t i = 0; i < width; ++i) ranked[i] = {sort_key(number(row[i])) ^ flip, i};
    });
    // A heap is fastest when k is a small share of the row, and slowest when it is most of it.
    if (op.k * 16 < width) {
      std::partial_sort(ranked.begin(), kept, ranked.end());
    } else {
      std::nth_element(ranked.begin(), kept, ranked.end());
      std::sort(ranked.begin(), kept);
    }
    result = std::transform(ranked.begin(), kept, result, [](const auto& entry) { return entry.second; });
  }
}

void suppress(const op::Nms& op, std::span<const Type> types, std::span<const std::byte* const> operands,
              int64_t* result) {
  for (int64_t image = 0; image < types[0].shape[0]; ++image, result += op.limit) {
    const auto part = [&](int operand) {
      const int64_t size = element_count(types[operand].shape) / types[operand].shape[0];
      return std::span(reinterpret_cast<const float*>(operands[operand]) + image * size, size);
    };
    std::fill(std::ranges::copy(nms_survivors(op, part(0), part(1), part(2)), result).out, result + op.limit, -1);
  }
}

void recur(const op::Recurrence& op, std::span<const Type> types, std::span<const std::byte* const> operands,
           std::byte* result) {
  const RecurrentLayer layer(op, types[0].shape);
  std::vector<float> weights(layer.packed_size());
  layer.pack(reinterpret_cast<const float*>(operands[1]), weights.data());
  for (int64_t direction = 0; direction < layer.directions; ++direction) {
    std::vector<Sequence> sequences;
    layer.add_sequences(operands, result, direction, sequences);
    layer.run(weights.data(), direction, sequences);
  }
}

}  // namespace

void run_ordered(const Op& op, std::span<const Type> types, std::span<const std::byte* const> operands,
                 std::byte* result) {
  if (const auto* scattering = std::get_if<op::Scatter>(&op)) return scatter(*scattering, types, operands, result);
  if (const auto* sorting = std::get_if<op::TopK>(&op)) {
    return top_k(*sorting, types[0], operands[0], reinterpret_cast<int64_t*>(result));
  }
  if (const auto* nms = std::get_if<op::Nms>(&op)) {
    return suppress(*nms, types, operands, reinterpret_cast<int64_t*>(result));
  }
  if (const auto* layer = std::get_if<op::Recurrence>(&op)) return recur(*layer, types, operands, result);
  const int64_t width = types[0].shape[1];
  visit_dtype(types[0].dtype, [&]<class T>(std::type_identity<T>) {
    for (int64_t start = 0; start < types[0].shape[0] * width; start += width) {
      scan_row(std::get<op::Scan>(op).function, reinterpret_cast<const T*>(operands[0]) + start, width,
               reinterpret_cast<T*>(result) + start);
    }
  });
}

}  // namespace anybatch
