// A kernel gives each result of a reduction to one team of threads, so a long one with few results leaves the device
// idle. It is cut at fixed positions: a term's place in the order of the sum then depends on neither the length nor the
// batch.
#include "passes/staged_reductions.hpp"

#include <algorithm>
#include <bit>

#include "builder/functions.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// When a reduction is cut, and into chunks of what length.
struct Limits {
  int64_t longest_whole;
  int64_t chunk;
};
constexpr Limits along_rows{.longest_whole = 32768, .chunk = 8192};
/// As over the pixels of a channels-last picture, where one thread takes a chunk of several channels.
constexpr Limits across_rows{.longest_whole = 4096, .chunk = 64};
/// A GPU gives a chunk to a team, and cuts a fixed length so that its two stages are about equally long.
constexpr int64_t longest_whole_on_gpu = 1024;
constexpr int64_t longest_chunk_on_gpu = 512;
/// More columns than this fill a device as they are.
constexpr int64_t most_columns = 16384;
/// A free length is judged where every free size is large. Only the pixels of a picture's first layers then pass this.
constexpr int64_t longest_whole_if_free = 1 << 21;

/// Runs of terms that are shorter than this, such as a pixel's channels of one group, waste most of each vector.
constexpr int64_t shortest_run = 32;
/// Up to this many terms, the time goes to launches rather than to loads.
constexpr int64_t most_terms_of_small_reduction = 1024;

/// [outer, length, ...] to [outer, chunks, ...].
Value reduced_in_chunks(ReduceOp function, const Value& x, int64_t chunk) {
  const Value partial = reduce(function, in_chunks(x, 1, chunk, identity(function, x.dtype())), {2});
  return reshape(partial, joined({sizes(partial, 0, 2), sizes(x, 2, x.rank())}));
}

/// The first stage of a reduction takes the outermost run of adjacent axes.
struct FirstStage {
  FirstStage(const Axes& axes, const Value& x, const Target& target) {
    const int first = axes.front();
    int last = first;
    while (last < x.rank() && (identical(x.dim(last), 1) || std::ranges::count(axes, last) > 0)) ++last;
    for (const int axis : axes) {
      if (axis >= last) later.push_back(axis - last + 2);
    }
    const Size length = size_between(x, first, last);
    shape = joined({{size_between(x, 0, first), length}, sizes(x, last, x.rank())});

    limits = last == x.rank() ? along_rows : across_rows;
    if (last < x.rank() && target.has_many_threads && !length.is_free()) {
      const int64_t root = int64_t{1} << std::bit_width(static_cast<std::uint64_t>(length.number())) / 2;
      limits = {longest_whole_on_gpu, std::clamp(root, limits.chunk, longest_chunk_on_gpu)};
    }
    const int64_t most_results = last == x.rank() ? target.rows_at_once - 1 : most_columns;
    is_cut = tends_to_exceed(length, length.is_free() ? longest_whole_if_free : limits.longest_whole) &&
             !tends_to_exceed(shape[0] * size_between(x, last, x.rank()), most_results);
  }

  Sizes shape;    ///< Of the operand, with that run as axis 1.
  Axes later{1};  ///< The axes that the second stage reduces.
  Limits limits{};
  bool is_cut = false;
};

/// Null if one stage is best.
Value in_stages(const op::Reduce& op, const Value& x, const Target& target) {
  const FirstStage stage(op.axes, x, target);
  const Size length = stage.shape[1];
  const Size terms = element_count(select_axes(x.shape(), op.axes));
  const bool has_short_runs = stage.later.size() > 1 && op.axes.back() == x.rank() - 1 &&
                              tends_to_exceed(shortest_run, x.dim(-1)) && tends_to_exceed(length, shortest_run) &&
                              tends_to_exceed(terms, most_terms_of_small_reduction);
  if (!stage.is_cut && !has_short_runs) return {};

  const Value rows = reshape(x, stage.shape);
  const Value partial =
      stage.is_cut ? reduced_in_chunks(op.function, rows, stage.limits.chunk) : reduce(op.function, rows, {1});
  const bool is_still_long = stage.is_cut && !length.is_free() && partial.dim(1) > across_rows.longest_whole;
  const Value staged = is_still_long ? in_stages({op.function, stage.later}, partial, target) : Value();
  return staged ? staged : reduce(op.function, partial, stage.later);
}

/// The moments of each chunk of [outer, length, ...], as [outer, chunks, ...]. One kernel sums both the elements and
/// the squares of their distances from the chunk's first. As that is one of them, those squares come to at most
/// `length` times those from the mean, so few digits cancel.
class Chunks {
 public:
  Chunks(const Value& rows, int64_t length) : all_(rows.dim(1)), length_(length) {
    const Literal zero = literal(rows.dtype(), 0);
    const Value cut = in_chunks(rows, 1, length, zero);
    shape_ = joined({sizes(cut, 0, 2), sizes(rows, 2, rows.rank())});
    const Size width = size_between(rows, 2, rows.rank());
    const Value twice =
        broadcast_to(reshape(cut, {shape_[0], shape_[1], 1, length, width}), {shape_[0], shape_[1], 2, length, width});
    firsts_ = slice(twice, 3, 0, 1);
    Value distance = twice - firsts_;
    if (!are_full()) {
      const Value exists = in_chunks(broadcast_to(like(rows, 1), {all_}), 0, length, zero);
      distance = distance * reshape(exists, {shape_[1], 1, length, 1});
    }
    sums_ = sum(where(cast(along(iota(2), 2, 5), DType::boolean), distance * distance, twice), {3});
  }

  // A new value each time, so that each kernel computes it instead of loading it.
  Value sums() const { return part(sums_, 0); }
  /// Of the squares of the elements' distances from `centre`.
  Value squares_from(const Value& centre) const {
    const Value counts = this->counts();
    const Value means = sums() * (1 / max(counts, 1));
    const Value shift = means - part(firsts_, 0);
    const Value apart = means - centre;
    return max(part(sums_, 1) - counts * shift * shift, 0) + counts * apart * apart;
  }

 private:
  bool are_full() const { return identical(shape_[1] * length_, all_); }
  Value part(const Value& both, int which) const { return reshape(slice(both, 2, which, 1), shape_); }

  Value counts() const {
    const auto length = static_cast<double>(length_);
    if (are_full()) return like(sums_, length);
    const Value left = size_as(DType::i64, all_) - iota(shape_[1]) * length;
    return along(cast(clamp(left, 0, length), sums_.dtype()), 1, static_cast<int>(shape_.size()));
  }

  Size all_;
  int64_t length_;
  Sizes shape_;
  Value firsts_;
  Value sums_;
};

/// A number for each short run of `shape`, such as the mean of a group of channels, as one for each element of the run.
/// A gather is stored, so the loops that read it need not stop at the end of each run.
Value for_whole_runs(const Value& x, const Sizes& shape, ValueMap<Value>& made) {
  const int last = x.rank() - 1;
  const bool applies = last > 0 && identical(x.dim(last), 1) && !x.size().is_free() && x.dim(last - 1) > 1 &&
                       !shape[last].is_free() && shape[last] > 1 && shape[last] < shortest_run &&
                       tends_to_exceed(element_count(shape), x.size() * most_terms_of_small_reduction);
  if (!applies) return x;
  Value& runs = made[x];
  if (!runs || runs.dim(last) != shape[last]) runs = gather(x, full(DType::i64, {shape[last]}, 0), last);
  return runs;
}

}  // namespace

Value in_chunks(const Value& x, int axis, int64_t chunk, const Literal& fill) {
  const Size length = x.dim(axis);
  // A free length gets a spare chunk, since a single one would be a case with a plan of its own.
  const Size chunks = ceil_div(length, chunk) + (length.is_free() ? 1 : 0);
  Sizes after(x.rank(), 0);
  after[axis] = chunks * chunk - length;
  return reshape(pad(x, Sizes(x.rank(), 0), after, fill),
                 joined({sizes(x, 0, axis), {chunks, chunk}, sizes(x, axis + 1, x.rank())}));
}

int64_t chunk_for(Size length, int64_t shortest, int64_t longest, int64_t multiple) {
  for (int64_t chunk = longest; chunk >= shortest && !length.is_free(); chunk -= multiple) {
    if (length.number() % chunk == 0) return chunk;
  }
  return longest;
}

Value standardized_in_stages(const op::Normalize& op, const Value& x, const Target& target) {
  if (op.kind != op::Normalize::Kind::standard || !target.has_many_threads) return {};
  const FirstStage stage(op.axes, x, target);
  if (!stage.is_cut) return {};
  const int64_t chunk = chunk_for(stage.shape[1], shortest_run, std::min(stage.limits.chunk, longest_chunk_on_gpu));
  const Chunks chunks(reshape(x, stage.shape), chunk);
  const auto per_element = [&](const Value& sums) {
    return sum(sums, stage.later) / size_as(x.dtype(), element_count(select_axes(x.shape(), op.axes)));
  };
  const Value average = per_element(chunks.sums());
  const Value scale = 1 / sqrt(per_element(chunks.squares_from(average)) + op.epsilon);
  Sizes shape = x.shape();
  for (const int axis : op.axes) shape[axis] = 1;
  return (x - reshape(average, shape)) * reshape(scale, shape);
}

Graph with_reductions_staged(const Graph& graph, const Target& target) {
  ValueMap<Value> runs;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    if (target.interprets_nests && old.as<op::Map>() != nullptr) {
      for (Value& x : operands) x = for_whole_runs(x, old.shape(), runs);
    }
    const auto* reduction = old.as<op::Reduce>();
    const Value staged = reduction != nullptr ? in_stages(*reduction, operands[0], target) : Value();
    return staged ? reshape(staged, old.shape()) : apply(old.op(), std::move(operands));
  });
}

}  // namespace anybatch
