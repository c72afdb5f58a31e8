#include "cuda/generate/tensors/resample.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace anybatch::cuda {
namespace {

constexpr int64_t threads = 256;
constexpr int64_t alignment = 8;

using Bytes = std::span<const std::byte>;

/// The fields of Job, in kernels/resample.cuh.
struct Job {
  Address tensor;
  std::array<Address, 5> tables;
  Address pixels;
  std::array<int64_t, 14> numbers;
};

std::array<Bytes, 5> tables_of(const Resampling& r) {
  const auto bytes = [](const auto& values) { return std::as_bytes(std::span(values)); };
  return {r.levels.bytes(), bytes(r.across.runs), bytes(r.across.weights), bytes(r.down.runs), bytes(r.down.weights)};
}

int64_t row_bytes(const Image& image) { return int64_t{image.width()} * image.channels(); }

}  // namespace

const Variant& resampling_kernel() {
  static const Variant kernel{"resample",
                              "using Offset = int;\nconstexpr int frame_words = 1;\n#include \"resample.cuh\"\n"};
  return kernel;
}

int64_t packed_bytes(std::span<const Resampling> resamplings) {
  int64_t bytes = 0;
  for (const Resampling& each : resamplings) {
    bytes += static_cast<int64_t>(sizeof(Job)) + alignment + row_bytes(each.image) * each.image.height();
    for (const Bytes table : tables_of(each)) bytes += std::ssize(table);
  }
  return bytes;
}

Launch pack_images(std::span<const Resampling> resamplings, std::span<const Tensor> tensors,
                   std::span<std::byte> packed, Address address) {
  auto end = static_cast<int64_t>(resamplings.size() * sizeof(Job));
  const auto append = [&](Bytes bytes) {
    std::memcpy(&packed[end], bytes.data(), bytes.size());
    return address + std::exchange(end, end + std::ssize(bytes));
  };
  int64_t blocks_each = 1;
  for (std::size_t i = 0; i < resamplings.size(); ++i) {
    const Resampling& r = resamplings[i];
    Job job{.tensor = std::bit_cast<Address>(tensors[i].bytes().data()),
            .numbers = {row_bytes(r.image), r.image.channels(), std::ssize(r.down.runs), std::ssize(r.across.runs),
                        r.height, r.width, r.top, r.left, r.levels.shape()[0],
                        static_cast<int64_t>(size_of(r.levels.dtype())), r.pad, r.channels_last ? 1 : 0,
                        r.reversed ? 1 : 0, r.like_opencv ? 1 : 0}};
    end = round_up(end, alignment);
    std::ranges::transform(tables_of(r), job.tables.begin(), append);
    job.pixels = address + end;
    for (int y = 0; y < r.image.height(); ++y) append(std::as_bytes(std::span(r.image.row(y), row_bytes(r.image))));
    std::memcpy(&packed[i * sizeof(Job)], &job, sizeof(Job));
    blocks_each = std::max(blocks_each, ceil_div(int64_t{r.height} * r.width, threads));
  }
  return {blocks_each * std::ssize(resamplings), threads, {address, static_cast<std::uint64_t>(blocks_each)}};
}

}  // namespace anybatch::cuda
