#include "cuda/generate/tensors/copies.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace anybatch::cuda {
namespace {

constexpr int64_t threads = 256;
/// The rows' addresses are passed as kernel parameters, which are limited to 4 KB.
constexpr int64_t rows_per_launch = 256;

}  // namespace

const Variant& gathering_kernel() {
  static const Variant kernel{
      "gather",
      fmt::format("using Offset = int;\nconstexpr int frame_words = {};\n#include \"gather.cuh\"\n", rows_per_launch)};
  return kernel;
}

std::vector<Launch> gather_rows(std::span<const Address> rows, int64_t row_bytes, Address to) {
  const int64_t blocks_each = ceil_div(row_bytes, 16 * threads);
  std::vector<Launch> launches;
  for (int64_t first = 0; first < std::ssize(rows) && row_bytes > 0; first += rows_per_launch) {
    const int64_t count = std::min(rows_per_launch, std::ssize(rows) - first);
    // The fields of Rows, in kernels/gather.cuh.
    std::vector<std::uint64_t> words{to + first * row_bytes, static_cast<std::uint64_t>(row_bytes),
                                     static_cast<std::uint64_t>(blocks_each)};
    words.resize(words.size() + rows_per_launch);
    std::ranges::copy(rows.subspan(first, count), words.end() - rows_per_launch);
    launches.push_back({count * blocks_each, threads, std::move(words)});
  }
  return launches;
}

const Variant& compacting_kernel() {
  static const Variant kernel{"compact", fmt::format("using Offset = long long;\nconstexpr int frame_words = {};\n"
                                                     "#include \"compact.cuh\"\n",
                                                     most_strided_axes)};
  return kernel;
}

Launch compact_array(DType dtype, const Shape& shape, const Strides& strides, Address from, Address to) {
  const int64_t elements = element_count(shape);
  // The fields of Strided, in kernels/compact.cuh.
  std::vector<std::uint64_t> words{to, from, static_cast<std::uint64_t>(elements), size_of(dtype), shape.size()};
  const std::size_t size = words.size() + 2 * most_strided_axes;
  for (std::size_t axis = shape.size(); axis-- > 0;)
    words.insert(words.end(), {static_cast<std::uint64_t>(shape[axis]), static_cast<std::uint64_t>(strides[axis])});
  words.resize(size);
  return {ceil_div(elements, threads), threads, std::move(words)};
}

}  // namespace anybatch::cuda
