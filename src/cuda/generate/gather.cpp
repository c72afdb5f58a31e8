#include "cuda/generate/gather.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace anybatch::cuda {
namespace {

constexpr int64_t threads = 256;
/// Their addresses are the kernel's argument, which may have 4 KB.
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

}  // namespace anybatch::cuda
