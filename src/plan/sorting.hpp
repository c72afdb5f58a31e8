#pragma once

#include "plan/plan.hpp"

// On a GPU, a TopK that keeps many elements and a scatter of many updates sort keys, for which they need memory.
namespace anybatch {

/// How many keys a block sorts in shared memory, for elements of this type.
int64_t keys_in_tile(DType dtype);

/// A scatter that does not sort gives a warp this many elements, for which it searches all the indices.
constexpr int64_t searched_span = 1024;

/// Each list is merged back and forth between two arrays of keys.
struct SortedLists {
  Size count;
  Size capacity;  ///< Of an array.
  int64_t key_words;

  Size words_each() const { return 2 * capacity * key_words; }
};

/// Empty for a kernel that needs no memory.
std::optional<SortedLists> lists_to_sort(const kernel::Ordered& kernel);

/// Whether several blocks may work on one of its lists. They meet in memory that all such kernels of a run share.
bool may_have_crews(const Kernel& kernel);

/// Gives each kernel that needs it a scratch buffer of u64, as a last operand that has no type.
Plan with_room_to_sort(Plan plan);

}  // namespace anybatch
