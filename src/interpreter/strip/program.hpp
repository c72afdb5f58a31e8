#pragma once

#include <span>

#include "interpreter/strip/code.hpp"

namespace anybatch {

/// Where a buffer is for each sample.
struct SampleArray {
  const std::byte* first = nullptr;
  int64_t stride = 0;  ///< In bytes.

  const std::byte* of(int64_t sample) const { return first + sample * stride; }
};

/// The memory that a nest works on, for one sample.
struct NestMemory {
  std::span<const SampleArray> buffers;  ///< Indexed by a load's buffer number.
  std::byte* result = nullptr;           ///< This sample's part of the buffer that is stored in.
  int64_t sample = 0;
};

/// A LoopNest compiled for the host's interpreter. It runs a block of about a thousand iterations at a time, each step
/// being one vector loop over a strip, which amortises the dispatch. May be run from many threads.
class StripProgram {
 public:
  explicit StripProgram(const LoopNest& nest);

  /// The outer loops are tiled into this many blocks, which may be run in any order and in parallel.
  int64_t blocks() const { return blocks_; }
  /// A rough estimate for all the blocks together.
  int64_t cycles() const { return cycles_; }

  /// Runs the blocks [first, last). Throws IndexOutOfRange.
  void run(const NestMemory& memory, int64_t first, int64_t last) const;

 private:
  strip::Code code_;
  int64_t blocks_ = 1;
  int64_t cycles_ = 0;
};

/// A tile of a product's final accumulators, over the last two loops of its epilogue.
struct SumTile {
  const void* sums = nullptr;  ///< f32 or i32.
  int64_t pitch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

/// A product's epilogue made ready to run on one tile at a time.
class StripEpilogue {
 public:
  explicit StripEpilogue(const LoopNest& nest);

  /// `corner` holds the counter of each loop at the tile's first element.
  void run(const NestMemory& memory, std::span<const int64_t> corner, const SumTile& tile) const;

 private:
  strip::Code code_;
};

}  // namespace anybatch
