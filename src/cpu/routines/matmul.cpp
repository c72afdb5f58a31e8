// GEMM of two matrices that are both computed at run time, so each task packs the part of B that it needs. An attention
// is two of them, with a block of scores in between that never leaves the cache.
#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/routines/epilogue.hpp"
#include "cpu/routines/gemm.hpp"
#include "plan/masks.hpp"

namespace anybatch::cpu {
namespace {

/// The packed columns of B should stay in the L2 cache while the rows of A pass, beside those rows' accumulators.
constexpr int64_t most_packed_bytes = 192 << 10;
constexpr int64_t most_columns = 512;
constexpr int64_t most_rows = 48;
/// As many as the epilogue interleaves.
constexpr int64_t rows_finished_at_once = 4;

/// Rows that lie an odd number of cache lines apart do not map to one cache set.
int64_t pitch_for(int64_t columns) { return round_up(columns, 2 * strip::unit) + strip::unit; }

/// The steps of a product, for each of its matrices. These are numbered through all the samples of a range.
class Product {
 public:
  struct Matrix {
    int64_t sample = 0;
    Shape corner;  ///< The counter of each loop of the epilogue.
  };

  Product(const Plan& plan, const kernel::MatMul& matmul)
      : a_(matmul.a),
        b_(matmul.b),
        loops_(matmul.epilogue.loops),
        gemm_(Word::one_float, columns(), 1, {{0, matmul.depth}}),
        epilogue_(plan, matmul.epilogue) {
    const auto note = [&](const Access& access) {
      const strip::Pitches pitches = pitches_of(access);
      if (pitches.column == 1 && pitches.row == columns() && plan.buffers[access.buffer].dtype == DType::f32)
        streams_.push_back(access);
    };
    note(matmul.epilogue.store);
    for (const Step& step : matmul.epilogue.steps) {
      if (const auto* load = std::get_if<step::Load>(&step.action)) note(load->from);
    }
  }

  const Gemm& gemm() const { return gemm_; }
  int64_t rows() const { return loops_[row_loop()]; }
  int64_t columns() const { return loops_.back(); }
  int64_t matrices(const SampleRange& range) const {
    return range.samples * element_count(loops_) / rows() / columns();
  }

  Matrix matrix(int64_t number) const {
    Shape corner(loops_.size());
    for (std::size_t loop = row_loop(); loop-- > 0; number /= loops_[loop]) corner[loop] = number % loops_[loop];
    return {number, std::move(corner)};
  }

  /// Of a matrix's first element.
  int64_t position(const Affine& at, const Matrix& matrix) const {
    int64_t sum = at.offset;
    for (std::size_t loop = 0; loop < row_loop(); ++loop) sum += matrix.corner[loop] * at.strides[loop].number();
    return sum;
  }

  /// The panels follow one another.
  const std::byte* packed(const SampleRange& range, const Matrix& matrix, std::span<const Panel> panels,
                          Scratch where) const {
    const strip::Pitches pitches = pitches_of(b_);
    const std::byte* b = range.read(b_.buffer, matrix.sample) + position(b_.at, matrix) * word_bytes;
    const auto offset = [&](int64_t column) { return (column - panels.front().first) * gemm_.depth() * word_bytes; };
    std::byte* to = scratch_bytes(where, offset(panels.back().first + panels.back().width));
    for (const Panel& panel : panels) {
      Gemm::pack(panel, b + panel.first * pitches.column * word_bytes, pitches, gemm_.depth(),
                 to + offset(panel.first));
    }
    return to;
  }

  /// Copied, unless K is their dense axis.
  Rows rows_of_a(const SampleRange& range, const Matrix& matrix, Share rows) const {
    const strip::Pitches pitches = pitches_of(a_);
    const std::byte* a =
        range.read(a_.buffer, matrix.sample) + (position(a_.at, matrix) + rows.first * pitches.row) * word_bytes;
    if (pitches.column == 1) return {a, pitches.row * word_bytes};
    const int64_t depth = gemm_.depth();
    std::byte* dense = scratch_bytes(Scratch::pixels, rows.size() * depth * word_bytes);
    strip::move_for(word_bytes)(dense, {depth, 1}, a, pitches, rows.size(), depth);
    return {dense, depth * word_bytes};
  }

  /// `weights` and `sums` start at the first of the panels. `depth` is the part of K to take. Meanwhile it prefetches
  /// what the epilogue will read and write.
  void multiply(const SampleRange& range, const Matrix& matrix, Share rows, Rows a, std::span<const Panel> panels,
                const std::byte* weights, Rows sums, Share depth) const {
    const std::span starts(scratch<const std::byte*>(Scratch::rows, rows.size()), rows.size());
    for (int64_t r = 0; r < rows.size(); ++r) starts[r] = a.at(r);
    std::optional<Gemm> shorter;
    if (depth.size() < gemm_.depth())
      shorter.emplace(Word::one_float, columns(), 1, std::vector{Segment{0, depth.size()}});
    const int64_t per_stream =
        streams_.empty() || panels.size() < gemm_.panels().size() ? 0 : panels.size() / streams_.size();
    for (int64_t i = 0; i < std::ssize(panels); ++i) {
      const int64_t column = panels[i].first - panels.front().first;
      PanelProduct product{starts, depth.first * word_bytes, &panels[i],
                           weights + (column * gemm_.depth() + depth.first * panels[i].width) * word_bytes};
      if (i < per_stream * std::ssize(streams_)) {
        const Access& stream = streams_[i / per_stream];
        const Share part(rows.size() * columns(), per_stream, i % per_stream);
        const int64_t first = position(stream.at, matrix) + rows.first * columns() + part.first;
        product.upcoming =
            std::span(range.read(stream.buffer, matrix.sample) + first * word_bytes, part.size() * word_bytes);
      }
      (shorter ? *shorter : gemm_).multiply(product, Rows{sums.first + column * word_bytes, sums.pitch});
    }
  }

  /// Runs the epilogue on a few whole rows at a time, so that it goes through memory in order.
  void finish(const NestMemory& memory, Matrix& matrix, Share rows, Share columns, Rows sums, int64_t at_once) const {
    matrix.corner.back() = columns.first;
    for (int64_t r = 0; r < rows.size(); r += at_once) {
      matrix.corner[row_loop()] = rows.first + r;
      epilogue_.run(memory, matrix.corner,
                    {sums.at(r), sums.pitch / word_bytes, std::min(at_once, rows.size() - r), columns.size()});
    }
  }

 private:
  std::size_t row_loop() const { return loops_.size() - 2; }
  strip::Pitches pitches_of(const Access& x) const { return {x.at.strides[row_loop()], x.at.strides.back()}; }

  Access a_;
  Access b_;
  Shape loops_;
  Gemm gemm_;
  Epilogue epilogue_;
  std::vector<Access> streams_;  ///< The epilogue's accesses that go through whole matrices in order.
};

/// How many rows fill a strip, in multiples of those that the epilogue interleaves.
int64_t rows_in_a_strip(int64_t columns) {
  return std::max<int64_t>(strip::capacity / columns / rows_finished_at_once, 1) * rows_finished_at_once;
}

class MatMul final : public Routine {
 public:
  MatMul(const Plan& plan, const kernel::MatMul& matmul)
      : product_(plan, matmul), result_(matmul.epilogue.store.buffer) {}

  void run(const SampleRange& range) const override {
    const Gemm& gemm = product_.gemm();
    const int64_t matrices = product_.matrices(range);
    const int64_t wanted = range.tasks_wanted(matrices * product_.rows() * gemm.cycles_per_row());
    const int64_t panels = std::ssize(gemm.panels());
    const int64_t row_blocks = ceil_div(product_.rows(), most_rows);
    const int64_t fitting = std::clamp<int64_t>(most_packed_bytes / word_bytes / gemm.depth(), 1, most_columns);
    const int64_t column_blocks =
        std::min(panels, std::max(ceil_div(product_.columns(), fitting), ceil_div(wanted, matrices * row_blocks)));
    const int64_t pieces = matrices * column_blocks * row_blocks;
    const int64_t tasks = std::min(wanted, pieces);
    range.run_product_tasks(tasks, [&](int64_t task) {
      const Share share(pieces, tasks, task);
      for (int64_t i = share.first / row_blocks; i * row_blocks < share.last; ++i) {
        const Share own(panels, column_blocks, i % column_blocks);
        const auto [first, last] = share.within(i, row_blocks);
        run_blocks(range, product_.matrix(i / column_blocks), std::span(gemm.panels()).subspan(own.first, own.size()),
                   row_blocks, {first, last});
      }
    });
  }

  std::string name() const override { return "gemm " + product_.gemm().tile_name(); }

 private:
  void run_blocks(const SampleRange& range, Product::Matrix matrix, std::span<const Panel> panels, int64_t row_blocks,
                  Share blocks) const {
    const std::byte* weights = product_.packed(range, matrix, panels, Scratch::operand);
    const Share columns(panels.front().first, panels.back().first + panels.back().columns);
    const int64_t pitch = pitch_for(columns.size()) * word_bytes;
    const Rows sums{scratch_bytes(Scratch::sums, most_rows * pitch), pitch};
    for (int64_t block = blocks.first; block < blocks.last; ++block) {
      const Share rows(product_.rows(), row_blocks, block);
      product_.multiply(range, matrix, rows, product_.rows_of_a(range, matrix, rows), panels, weights, sums,
                        {0, product_.gemm().depth()});
      product_.finish(range.memory(result_, matrix.sample), matrix, rows, columns, sums,
                      rows_in_a_strip(columns.size()));
    }
  }

  Product product_;
  int result_;
};

/// The product with its results in rows of `pitch` elements, at the same place for every matrix.
kernel::MatMul into_rows(kernel::MatMul matmul, int64_t pitch) {
  Affine& at = matmul.epilogue.store.at;
  at = {0, Sizes(at.strides.size() - 2, 0)};
  at.strides.insert(at.strides.end(), {pitch, 1});
  return matmul;
}

/// It takes a tile of queries at a time, and gives the bits that the two products and the softmax do apart.
class Attention final : public Routine {
 public:
  Attention(const Plan& plan, const kernel::Attention& attention)
      : pitch_(pitch_for(attention.mix.depth)),
        scores_(plan, into_rows(attention.scores, pitch_)),
        mix_(plan, attention.mix),
        tile_kinds_(attention.tile_kinds),
        zero_for_nan_(attention.zero_for_nan),
        result_(attention.mix.epilogue.store.buffer) {}

  void run(const SampleRange& range) const override {
    const int64_t tiles = ceil_div(mix_.rows(), attention_tile);
    const int64_t matrices = mix_.matrices(range);
    const int64_t cycles = matrices * mix_.rows() * (scores_.gemm().cycles_per_row() + mix_.gemm().cycles_per_row());
    const int64_t tasks = std::min(range.tasks_wanted(cycles), matrices * tiles);
    range.run_product_tasks(tasks, [&](int64_t task) {
      const Share share(matrices * tiles, tasks, task);
      for (int64_t i = share.first / tiles; i * tiles < share.last; ++i) {
        Head head{mix_.matrix(i)};
        head.keys = scores_.packed(range, head.matrix, scores_.gemm().panels(), Scratch::operand);
        head.values = mix_.packed(range, head.matrix, mix_.gemm().panels(), Scratch::weights);
        for (auto [tile, last] = share.within(i, tiles); tile < last; ++tile) run_tile(range, head, tile);
      }
    });
  }

  std::string name() const override { return "attention"; }

 private:
  struct Head {
    Product::Matrix matrix;
    const std::byte* keys = nullptr;
    const std::byte* values = nullptr;
  };

  void run_tile(const SampleRange& range, Head& head, int64_t tile) const {
    const Share rows(tile * attention_tile, std::min((tile + 1) * attention_tile, mix_.rows()));
    Share keys = keys_seen(range, head.matrix, tile);
    float* scores = scores_of(range, head, rows, keys);
    // A query whose keys are all hidden attends to all of them alike.
    if (keys.size() < scores_.columns() && !all_see_a_key(scores + keys.first, rows.size(), keys.size())) {
      keys = {0, scores_.columns()};
      scores = scores_of(range, head, rows, keys);
    }
    take_softmax(scores + keys.first, rows.size(), keys.size());

    const int64_t pitch = pitch_for(mix_.columns()) * word_bytes;
    const Rows sums{scratch_bytes(Scratch::pixels, rows.size() * pitch), pitch};
    mix_.multiply(range, head.matrix, rows, {reinterpret_cast<const std::byte*>(scores), pitch_ * word_bytes},
                  mix_.gemm().panels(), head.values, sums, keys);
    mix_.finish(range.memory(result_, head.matrix.sample), head.matrix, rows, {0, mix_.columns()}, sums,
                rows_in_a_strip(mix_.columns()));
  }

  /// From the first tile of keys that the mask does not hide to the last.
  Share keys_seen(const SampleRange& range, const Product::Matrix& matrix, int64_t tile) const {
    if (!tile_kinds_) return {0, scores_.columns()};
    const Affine& at = tile_kinds_->at;
    const auto* kinds = reinterpret_cast<const TileKind*>(range.read(tile_kinds_->buffer, matrix.sample)) +
                        scores_.position(at, matrix) + tile * at.strides[at.strides.size() - 2].number();
    Share seen(0, ceil_div(scores_.columns(), attention_tile));
    while (seen.size() > 1 && kinds[seen.last - 1] == TileKind::hidden) --seen.last;
    while (seen.size() > 1 && kinds[seen.first] == TileKind::hidden) ++seen.first;
    return {seen.first * attention_tile, std::min(seen.last * attention_tile, scores_.columns())};
  }

  /// Gives the first row. The epilogue writes a few rows behind the accumulators that it reads, in the same buffer.
  float* scores_of(const SampleRange& range, Head& head, Share rows, Share keys) const {
    const int64_t behind = rows_in_a_strip(keys.size());
    const int64_t pitch = pitch_ * word_bytes;
    std::byte* scores = scratch_bytes(Scratch::sums, (behind + rows.size()) * pitch);
    const std::vector<Panel>& all = scores_.gemm().panels();
    const std::span panels(std::ranges::upper_bound(all, keys.first, {}, &Panel::first) - 1,
                           std::ranges::lower_bound(all, keys.last, {}, &Panel::first));
    const int64_t depth = scores_.gemm().depth();
    const int64_t start = panels.front().first * word_bytes;
    const std::byte* sums = scores + behind * pitch;
    scores_.multiply(range, head.matrix, rows, scores_.rows_of_a(range, head.matrix, rows), panels,
                     head.keys + start * depth, {sums + start, pitch}, {0, depth});
    scores_.finish({range.buffers, scores - rows.first * pitch, head.matrix.sample}, head.matrix, rows, keys,
                   {sums + keys.first * word_bytes, pitch}, behind);
    return reinterpret_cast<float*>(scores);
  }

  bool all_see_a_key(const float* scores, int64_t rows, int64_t length) const {
    for (int64_t r = 0; r < rows; ++r, scores += pitch_) {
      if (std::none_of(scores, scores + length, [](float score) { return score > hidden_score / 2; })) return false;
    }
    return true;
  }

  /// The rows have room to be padded to whole trees of a sum, which spares them a tail.
  void take_softmax(float* scores, int64_t rows, int64_t length) const {
    const int64_t padded = round_up(length, strip::terms_in_a_tree);
    for (int64_t r = 0; r < rows; ++r) {
      std::fill_n(scores + r * pitch_ + length, padded - length, -std::numeric_limits<float>::infinity());
    }
    softmax_rows(scores, scores, rows, padded, pitch_, false);
    for (int64_t r = 0; zero_for_nan_ && r < rows; ++r) {
      if (std::isnan(scores[r * pitch_])) std::fill_n(scores + r * pitch_, length, 0.F);
    }
  }

  int64_t pitch_;  ///< Of the scores.
  Product scores_;
  Product mix_;
  std::optional<Access> tile_kinds_;
  bool zero_for_nan_;
  int result_;
};

}  // namespace

std::unique_ptr<Routine> make_matmul(const Plan& plan, const kernel::MatMul& matmul) {
  return std::make_unique<MatMul>(plan, matmul);
}

std::unique_ptr<Routine> make_attention(const Plan& plan, const kernel::Attention& attention) {
  return std::make_unique<Attention>(plan, attention);
}

}  // namespace anybatch::cpu
