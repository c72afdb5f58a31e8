#pragma once

#include "cuda/generate/printer.hpp"

// What the kernels of the operators that depend on an order have in common. Each works on *lists*: a sample's rows, or
// its images, or all its updates.
namespace anybatch::cuda {

/// A thread for each of `tasks` as far as a block can have them, as a power of two.
int64_t threads_for(Size tasks);

/// How many elements of rows of this width one load can take.
int64_t lanes_for(Size width, DType dtype);

/// How the blocks of kernels/crew.cuh take a sample's lists.
struct Crews {
  Size lists;
  Size most_members = 1;  ///< More would have nothing to do.
  int64_t fewest_members = 2;
};

class OrderedPrinter : public Printer {
 public:
  /// Prints the constants of kernels/crew.cuh, which every template has.
  OrderedPrinter(const Setting& setting, int64_t threads);

  /// The address of this `list` of this `sample`.
  std::string list_in(int buffer, Size stride) { return address({buffer, {0, {stride}}}, {"sample", {"list"}}); }

  /// A kernel whose `work` is done by a `crew` for each list.
  Candidates by_crews(std::string name, const Crews& crews, std::string_view work);
  /// One whose `work` is done by `threads_each` threads, a part of a block, for each list.
  Candidates by_threads(std::string name, Size lists, int64_t threads_each, std::string_view work);

 private:
  void begin_kernel();

  int64_t threads_;
};

/// A function of two values, as a lambda.
std::string joining(ReduceOp function);

}  // namespace anybatch::cuda
