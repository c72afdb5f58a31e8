#pragma once

#include "passes/fuse/grouping.hpp"
#include "plan/plan.hpp"

namespace anybatch::fusion {

/// What one attempt at fusion passes to the next. Both sets only grow, so the iteration terminates.
struct Decisions {
  ValueSet stored;      ///< Never a reshape, which aliases its operand.
  ValueSet on_its_own;  ///< Stored values that cannot lie inside a container.

  std::size_t count() const { return stored.size() + on_its_own.size(); }
};

/// Where a stored value lies: as a view of a buffer.
struct Place {
  int buffer = 0;
  op::View view;
};

/// The buffers of a plan, and the place of each stored value in them. To save a copy, a value may be written straight
/// into a container: the concat that it is a part of, or its own transpose.
class Storage {
 public:
  Storage(const Graph& graph, const Analysis& analysis, Decisions& decisions, Plan& plan);

  bool is_stored(const Value& value) const { return decisions_.stored.contains(value); }
  /// Also marks `value` as stored.
  const Place& place_of(const Value& value);
  /// Where the element at `position` of `value` lies. If that is not affine within its container, moves the value out.
  Access locate(const Value& value, const Affine& position, const Sizes& loops);
  /// The buffer that holds `value` and nothing else.
  int whole_buffer(const Value& value);

  /// Whether operand number `part` of `container` is written straight into it.
  bool lies_in(const Value& container, int part) const;
  /// Gives `value` a buffer of its own from the next attempt on. False if it has one already.
  bool move_out(const Value& value);

  int add_buffer(Buffer::Role role, const Type& type);

 private:
  struct Containment {
    Value container;
    int part;
    op::View region;
  };

  void place_inside(const Value& container, int part, const op::View& region);
  Place new_place(const Value& value);

  Decisions& decisions_;
  Plan& plan_;
  ValueMap<Place> places_;
  ValueMap<Containment> containments_;
};

std::vector<Type> operand_types(const Value& value);

}  // namespace anybatch::fusion
