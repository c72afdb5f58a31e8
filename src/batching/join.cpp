#include <algorithm>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "base/text.hpp"
#include "batching/batch.hpp"

namespace anybatch {

bool Outputs::contains(std::string_view name) const { return std::ranges::count(entries_, name, &Entry::first) > 0; }

const Tensor& Outputs::at(std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found != entries_.end()) return found->second;
  throw Error(ErrorKind::bad_input, fmt::format("the model has no output '{}'", name),
              "its outputs are " + quoted_list(entries_, &Entry::first));
}

namespace engine {
namespace {

constexpr int64_t fewest_bytes_for_threads = int64_t{1} << 20;

std::string shape_name(const std::string& output) { return output + ".shape"; }

/// Puts one output together from the pieces that calls gave.
class Joiner {
 public:
  Joiner(const BatchRule& rule, const OutputRule& output, std::span<const Piece> pieces)
      : output_(output), pieces_(pieces), joined_(output.batch_axis.kind == BatchAxis::Kind::declared) {
    for (const Piece& piece : pieces) {
      const Shape shape = without_axis(piece.values.shape(), 0);
      if (!joined_ || (axis() < std::ssize(shape) && shape[axis()] == rule.model_batch)) continue;
      if (!output.tentative && shape.size() > 1 && axis() < std::ssize(shape) && shape[axis()] == 0) continue;
      if (!output.tentative) throw unjoinable(shape, rule.model_batch);
      joined_ = false;
    }
    largest_ = pieces.empty() ? declared_row() : row_shape(pieces.front());
    for (const Piece& piece : pieces) widen(row_shape(piece));
  }

  bool sizes_differ() const { return sizes_differ_; }

  Tensor values(int64_t samples, const Calls& calls) const {
    const Shape shape = with_axis(largest_, axis(), samples);
    if (pieces_.empty()) return {output_.dtype, shape};
    // A lone piece has its calls in order.
    const Tensor& first = pieces_.front().values;
    const bool batch_is_outermost = element_count(Shape(shape.begin(), shape.begin() + axis())) == 1;
    const int64_t rows_held = first.shape()[0] * (joined_ ? first.shape()[axis() + 1] : 1);
    if (pieces_.size() == 1 && batch_is_outermost && rows_held == samples) return first.reshaped(shape);

    ensure(!is_on_gpu(first), "outputs that need rearranging are on the host");
    Tensor all = sizes_differ_ ? Tensor::zeros(first.dtype(), shape) : Tensor(first.dtype(), shape);
    const auto copy = [&](const Piece& piece, int64_t call, int64_t slot, int64_t sample) {
      copy_row(joined_ ? row(piece.values, call) : rows(piece.values, call, 1), slot, all, sample, axis());
    };
    if (std::ssize(all.bytes()) < fewest_bytes_for_threads) {
      for (const Piece& piece : pieces_) for_each_sample(piece, calls, copy);
    } else {
      parallel_for(std::ssize(pieces_), [&](int64_t i) { for_each_sample(pieces_[i], calls, copy); });
    }
    return all;
  }

  Tensor true_shapes(int64_t samples, const Calls& calls) const {
    const int64_t rank = std::ssize(largest_);
    Tensor shapes(DType::i64, {samples, rank});
    for (const Piece& each : pieces_) {
      for_each_sample(each, calls, [&](const Piece& piece, int64_t, int64_t, int64_t sample) {
        std::ranges::copy(row_shape(piece), shapes.mutable_values<int64_t>().begin() + sample * rank);
      });
    }
    return shapes;
  }

 private:
  int axis() const { return joined_ ? output_.batch_axis.axis : 0; }

  Shape row_shape(const Piece& piece) const {
    Shape call = without_axis(piece.values.shape(), 0);
    if (!joined_) return call;
    // A branch that has nothing to give leaves even the batch axis empty, where each sample needs a row.
    return call[axis()] == 0 ? resized(without_axis(call, axis()), 0, 0) : without_axis(call, axis());
  }

  /// For a batch of no samples.
  Shape declared_row() const {
    Shape shape = output_.shape;
    if (joined_) shape.resize(std::max<std::size_t>(shape.size(), axis() + 1));
    std::ranges::replace(shape, -1, 0);
    return joined_ ? without_axis(shape, axis()) : shape;
  }

  void widen(const Shape& shape) {
    if (shape.size() != largest_.size()) {
      throw Error(ErrorKind::bad_input,
                  fmt::format("output '{}' has the shape {} for one sample and {} for another, which cannot share a "
                              "tensor",
                              output_.name, to_string(largest_), to_string(shape)),
                  "run these samples in separate batches");
    }
    sizes_differ_ = sizes_differ_ || shape != largest_;
    std::ranges::transform(shape, largest_, largest_.begin(), std::ranges::max);
  }

  Error unjoinable(const Shape& shape, int64_t model_batch) const {
    return {ErrorKind::bad_model,
            fmt::format("output '{}' is declared to have its samples on axis {}, but a batch of {} gave the shape {}",
                        output_.name, axis(), model_batch, to_string(shape)),
            fmt::format("set batch_axis to {}:new to stack it instead", output_.name)};
  }

  template <class Visit>
  static void for_each_sample(const Piece& piece, const Calls& calls, const Visit& visit) {
    for (int64_t call = 0; call < std::ssize(piece.calls); ++call) {
      int64_t slot = 0;
      for (int64_t sample = piece.calls[call]; sample >= 0; ++slot) {
        visit(piece, call, slot, sample);
        sample = calls.next_sample.empty() ? -1 : calls.next_sample[sample];
      }
    }
  }

  const OutputRule& output_;
  std::span<const Piece> pieces_;
  bool joined_;
  Shape largest_;
  bool sizes_differ_ = false;
};

}  // namespace

bool joins_in_place(const BatchRule& rule, const Batch& batch, const Calls& calls) {
  const auto batch_is_outermost = [](const OutputRule& output) {
    const BatchAxis& samples = output.batch_axis;
    if (samples.kind != BatchAxis::Kind::declared || samples.axis == 0) return true;
    return std::ssize(output.shape) >= samples.axis &&
           std::all_of(output.shape.begin(), output.shape.begin() + samples.axis, [](int64_t n) { return n == 1; });
  };
  if (calls.groups.size() != 1 || batch.samples == 0) return false;
  if (batch.bare || rule.batching == Batching::single_call) return true;
  return rule.batching != Batching::copies && batch.samples % rule.samples_per_call() == 0 &&
         std::ranges::all_of(rule.outputs, batch_is_outermost);
}

Outputs join(const BatchRule& rule, const Batch& batch, const Calls& calls, const Results& results) {
  const bool listed = std::ranges::any_of(batch.inputs, &Given::listed);
  std::vector<Outputs::Entry> entries;
  for (const OutputRule& output : rule.outputs) {
    const auto found = results.find(output.name);
    ensure(found != results.end() || batch.samples == 0, "each output comes from some stage");
    if (batch.bare || rule.batching == Batching::single_call) {
      entries.emplace_back(output.name, row(found->second.front().values, 0));
      continue;
    }
    const Joiner joiner(rule, output, found == results.end() ? std::span<const Piece>() : found->second);
    entries.emplace_back(output.name, joiner.values(batch.samples, calls));
    if (output.ragged || (output.follows_sizes && listed) || joiner.sizes_differ()) {
      entries.emplace_back(shape_name(output.name), joiner.true_shapes(batch.samples, calls));
    }
  }
  return Outputs(std::move(entries));
}

}  // namespace engine
}  // namespace anybatch
