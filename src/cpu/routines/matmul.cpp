// GEMM of two matrices that are both computed at run time, so each task packs the panel of B that it needs.
#include <algorithm>

#include "cpu/routines/epilogue.hpp"
#include "cpu/routines/gemm.hpp"

namespace anybatch::cpu {
namespace {

constexpr int64_t most_rows = 384;

class MatMul final : public Routine {
 public:
  MatMul(const Plan& plan, const kernel::MatMul& matmul)
      : a_(matmul.a),
        b_(matmul.b),
        leading_(matmul.epilogue.loops.begin(), matmul.epilogue.loops.end() - 2),
        rows_(matmul.epilogue.loops[leading_.size()]),
        gemm_(Word::one_float, matmul.epilogue.loops.back(), 1, {{0, matmul.depth}}),
        epilogue_(plan, matmul.epilogue) {}

  void run(const SampleRange& range) const override {
    const int64_t matrices = range.samples * element_count(leading_);
    const int64_t wanted = range.tasks_wanted(matrices * rows_ * gemm_.cycles_per_row());
    const int64_t panels = std::ssize(gemm_.panels());
    const int64_t row_blocks =
        std::max(ceil_div(rows_, most_rows), std::min(ceil_div(wanted, matrices * panels), ceil_div(rows_, 24)));
    const int64_t pieces = matrices * row_blocks * panels;
    const int64_t tasks = std::min(wanted, pieces);
    range.run_product_tasks(tasks, [&](int64_t task) {
      const Share share(pieces, tasks, task);
      for (int64_t piece = share.first; piece < share.last; ++piece) {
        run_piece(range, piece / panels / row_blocks, Share(rows_, row_blocks, piece / panels % row_blocks),
                  gemm_.panels()[piece % panels]);
      }
    });
  }

  std::string name() const override { return "gemm " + gemm_.tile_name(); }

 private:
  void run_piece(const SampleRange& range, int64_t matrix, Share rows, const Panel& panel) const {
    const std::size_t m = leading_.size();
    Shape corner(m + 2);
    int64_t a_start = a_.at.offset + rows.first * a_.at.strides[m];
    int64_t b_start = b_.at.offset + panel.first * b_.at.strides[m + 1];
    for (std::size_t axis = m; axis-- > 0; matrix /= leading_[axis]) {
      corner[axis] = matrix % leading_[axis];
      a_start += corner[axis] * a_.at.strides[axis];
      b_start += corner[axis] * b_.at.strides[axis];
    }
    const int64_t sample = matrix;
    const int64_t depth = gemm_.depth();

    std::byte* weights = scratch_bytes(Scratch::operand, depth * panel.width * word_bytes);
    Gemm::pack(panel, range.read(b_.buffer, sample) + b_start * word_bytes, {b_.at.strides[m], b_.at.strides[m + 1]},
               depth, weights);

    const std::byte* a = range.read(a_.buffer, sample) + a_start * word_bytes;
    strip::Pitches pitches{a_.at.strides[m], a_.at.strides[m + 1]};
    if (pitches.column != 1) {
      std::byte* dense = scratch_bytes(Scratch::pixels, rows.size() * depth * word_bytes);
      strip::move_for(word_bytes)(dense, {depth, 1}, a, pitches, rows.size(), depth);
      a = dense;
      pitches = {depth, 1};
    }
    const std::span starts(scratch<const std::byte*>(Scratch::rows, rows.size()), rows.size());
    for (int64_t r = 0; r < rows.size(); ++r) starts[r] = a + r * pitches.row * word_bytes;

    corner[m + 1] = panel.first;
    gemm_.multiply({starts, 0, &panel, weights}, [&](int64_t row, const SumTile& tile) {
      corner[m] = rows.first + row;
      epilogue_.run(range, sample, corner, tile);
    });
  }

  Access a_;
  Access b_;
  Shape leading_;
  int64_t rows_;
  Gemm gemm_;
  Epilogue epilogue_;
};

}  // namespace

std::unique_ptr<Routine> make_matmul(const Plan& plan, const kernel::MatMul& matmul) {
  return std::make_unique<MatMul>(plan, matmul);
}

}  // namespace anybatch::cpu
