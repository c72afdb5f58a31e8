#pragma once

#include "graph/element.hpp"
#include "passes/fuse/storage.hpp"

namespace anybatch::fusion {

/// Writes the loop nest of one kernel: a value, with every operand that is not stored inlined into it. An operand that
/// cannot or should not be inlined is marked as stored.
class KernelWriter {
 public:
  /// Loops over the elements of `value`, which is computed here or, if `may_load` and it is stored, copied.
  static KernelWriter for_value(Storage& storage, const Value& value, bool may_load);
  /// The epilogue that computes `end` from the accumulators of `product`. Only an attention's scores, which
  /// would otherwise wait for a bias of their own size, `take_gathers`.
  static KernelWriter for_epilogue(Storage& storage, const Value& product, const Value& end, bool take_gathers = false);

  const Sizes& loops() const { return writer_.nest().loops; }
  /// The position of the element that each iteration computes.
  const Affine& position() const { return at_.position; }

  const std::vector<std::string>& origins() const { return origins_; }

  LoopNest nest(Access store) const { return writer_.finish(result_, std::move(store)); }
  Kernel kernel(decltype(Kernel::work) work) const;

 private:
  KernelWriter(Storage& storage, const Sizes& loops, int inner_loops)
      : storage_(&storage), writer_(loops, inner_loops) {}

  int read(const Value& value, const Index& at);
  std::optional<int> expand(const Value& value, const Index& at);
  bool is_worth_expanding(const Value& value, const Index& at) const;
  int load(const Value& value, const Index& at);
  void note(const Value& value);

  Storage* storage_;
  NestWriter writer_;
  Index at_;
  int result_ = 0;
  Value product_;
  bool takes_gathers_ = false;
  ValueMap<std::vector<std::pair<Index, int>>> steps_;
  std::vector<std::string> origins_;
  std::string checks_indices_of_;
};

}  // namespace anybatch::fusion
