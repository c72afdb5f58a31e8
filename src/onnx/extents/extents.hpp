#pragma once

#include <deque>
#include <map>
#include <ranges>

#include "onnx/extents/amounts.hpp"
#include "onnx/extents/positions.hpp"

// An axis whose size depends on the data has a fixed number of positions, its *bound*, and a mask of those that are
// *live*. The model sees the live ones, in their order. Selecting rows only changes the mask, so nothing moves until a
// row's number matters. Dead positions may hold anything, NaN included: whatever would mind masks them first.
namespace anybatch::onnx {

/// Which positions along an axis are live, for one sample.
struct Extent {
  Value live;  ///< Booleans, one for each position.
  Amount count;
  bool is_packed = false;  ///< Whether the live positions come first.

  /// If each position of `base` was repeated `inner` times, and all of that `outer` times, as a reshape does.
  const Extent* base = nullptr;
  Size outer = 1;
  Size inner = 1;
  /// If it is a few packed parts end to end, their bounds and counts.
  std::vector<std::pair<Size, Amount>> parts;
  bool is_in_scope = true;
};

/// An axis. Without an extent, all its positions are live.
struct Axis {
  Size bound;
  const Extent* extent = nullptr;

  Amount count() const { return extent != nullptr ? extent->count : Amount(bound); }
  bool is_packed() const { return extent == nullptr || extent->is_packed; }
  bool is_single() const { return extent == nullptr && bound == 1; }
};
using Layout = std::vector<Axis>;

/// A tensor at its bounds.
struct Counted {
  Counted() = default;
  /// With no extents.
  explicit Counted(const Value& tensor) : value(tensor), extents(tensor.rank()) {}
  /// `layout` has the tensor's sizes.
  Counted(const Value& tensor, const Layout& layout);

  int rank() const { return value.rank(); }
  Axis axis(int number) const { return {value.dim(number), extents.at(number)}; }
  Layout layout(int first, int last) const;
  Layout layout() const { return layout(0, rank()); }
  bool has_extents() const;

  Value value;
  std::vector<const Extent*> extents;
};

Sizes bounds_of(const Layout& layout);
Layout joined(Layout first, const Layout& second);
/// Booleans that broadcast to the layout and say where all of `axes` are live. Null if none has an extent.
Value live_in(const Layout& layout, const Axes& axes);
Value live_in(const Layout& layout);
/// `x` with `fill` wherever one of `axes` is dead.
Value masked(const Counted& x, const Axes& axes, const Value& fill);
/// x cut to `size` along `axis`, or padded with zeros.
Value resized(const Value& x, int axis, Size size);
/// The tensor that x is a broadcast of, so that work on it is not repeated along those axes.
Value unbroadcast(const Value& x);
/// a AND b, where a null value is true.
Value both(const Value& a, const Value& b);
Value negated(const Value& x);

/// The extents of one stage, and what it assumes about them. Whatever cannot be done throws NeedsValue.
class Extents {
 public:
  Amounts& amounts() { return amounts_; }
  Positions& positions() { return positions_; }
  std::size_t size() const { return extents_.size(); }
  /// The extents from number `first` on were made in a loop's body, and are not to be given out again.
  void leave_scope(std::size_t first) {
    for (Extent& extent : extents_ | std::views::drop(first)) extent.is_in_scope = false;
  }

  /// The axis on which these positions are live. `count` is how many those are, if that is at hand.
  Axis where_live(const Value& live, bool is_packed, const std::optional<Amount>& count = {});
  /// A packed axis of `count` rows, which are from 0 to `bound`.
  Axis first(const Amount& count, Size bound);
  /// An axis of this size, laid out as the one that it is the count of, if there is one.
  Axis of_size(const Amount& size);
  /// The axes end to end.
  Axis chained(const Layout& parts);
  Axis repeated(const Extent& base, Size outer, Size inner);
  /// The axis that operands with these axes are brought to, when they must have one size.
  Axis common(const Axis& a, const Axis& b);

  /// For each position, the number that the model knows its row by.
  Value numbers(const Axis& axis);
  /// Where along `axis` the rows lie that have these numbers. The live ones are checked, and may count from the end.
  Value positions_of(const Counted& indices, const Axis& axis);
  /// The first `bound` rows of x along an axis, with the live ones first.
  Value packed(const Counted& x, int axis, Size bound);
  Counted packed(const Counted& x, int axis);
  /// x with one axis laid out as `wanted`, which is assumed to have the same count.
  Counted conformed(const Counted& x, int axis, const Axis& wanted);
  /// x conformed to the layout that it broadcasts to. Its rank, and its single positions, stay.
  Counted conformed(Counted x, const Layout& layout);
  Layout broadcast(Layout a, Layout b);

  /// A sample for which this boolean is false goes through host steps instead.
  void assume(const Value& condition);
  void assume_equal(const Amount& a, const Amount& b);
  /// The truth of each assumption, as a boolean of rank 0.
  std::vector<Value> assumptions;
  /// Whether a sample takes the branch that is being lowered. Null outside all branches.
  Value is_taken;
  /// Whether a size with no bound gets `open_bound`.
  bool allows_open_axes = false;

 private:
  auto in_scope() const { return extents_ | std::views::filter(&Extent::is_in_scope); }
  Axis add(Extent extent);
  /// The positions of the first `count` rows. Past the last, they are only in range.
  Value places(const Extent& extent, Size count);
  Value running_count(const Extent& extent);

  Amounts amounts_;
  Positions positions_;
  std::deque<Extent> extents_;
  std::map<const Extent*, Value> numbers_;
  std::map<const Extent*, Value> running_counts_;
  std::map<const Extent*, std::vector<Value>> places_;
};

}  // namespace anybatch::onnx
