#include "interpreter/recurrence.hpp"

#include <algorithm>

#include "interpreter/strip/ops.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "interpreter/recurrence.cpp"
#include <hwy/foreach_target.h>

#include "interpreter/strip/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using Cell = op::Recurrence::Cell;
constexpr int64_t unit_block = RecurrentLayer::unit_block;
/// Their sums fill the 16 registers of AVX2.
constexpr int most_rows = 3;

/// What the hidden states of some rows give to a block of units, as [rows, gates, unit_block].
template <int Gates, int Rows>
void recall(const float* weights, const float* states, int64_t hidden, int64_t pitch, float* results) {
  constexpr int width = Gates * unit_block;
  constexpr int vectors = std::min<int>(width / lanes, Gates * (Rows == 1 ? 2 : 1));
  for (int first = 0; first < width; first += vectors * lanes) {
    std::array<std::array<Floats, vectors>, Rows> sums;
    for (auto& row : sums) {
      for (int v = 0; v < vectors; ++v) row[v] = hn::LoadU(floats, weights + hidden * width + first + v * lanes);
    }
    for (int64_t k = 0; k < hidden; ++k) {
      for (int v = 0; v < vectors; ++v) {
        const Floats weight = hn::LoadU(floats, weights + k * width + first + v * lanes);
        for (int row = 0; row < Rows; ++row)
          sums[row][v] = hn::MulAdd(splat(states[row * pitch + k]), weight, sums[row][v]);
      }
    }
    for (int row = 0; row < Rows; ++row) {
      for (int v = 0; v < vectors; ++v) hn::StoreU(sums[row][v], floats, results + row * width + first + v * lanes);
    }
  }
}

/// The next hidden state of a block of units. An LSTM also updates `memory`, its cell state.
void advance(Cell cell, const float* inputs, const float* recalled, const float* before, float* memory, float* after) {
  for (int64_t i = 0; i < unit_block; i += lanes) {
    const auto input = [&](int gate) HWY_ATTR { return hn::LoadU(floats, inputs + gate * unit_block + i); };
    const auto state = [&](int gate) HWY_ATTR { return hn::LoadU(floats, recalled + gate * unit_block + i); };
    const auto open = [&](int gate) HWY_ATTR { return sigmoid(state(gate) + input(gate)); };
    if (cell == Cell::rnn) {
      hn::StoreU(tanh(state(0) + input(0)), floats, after + i);
    } else if (cell == Cell::gru) {
      const Floats update = open(0);
      const Floats proposal = tanh(open(1) * state(2) + input(2));
      hn::StoreU((splat(1.F) - update) * proposal + update * hn::LoadU(floats, before + i), floats, after + i);
    } else {
      const Floats kept = open(2) * hn::LoadU(floats, memory + i) + open(0) * tanh(state(3) + input(3));
      hn::StoreU(kept, floats, memory + i);
      hn::StoreU(open(1) * tanh(kept), floats, after + i);
    }
  }
}

template <int Gates>
void run_sequences(const RecurrentLayer& layer, const float* weights, bool is_backwards,
                   std::span<const Sequence> sequences) {
  constexpr std::array recalls{recall<Gates, 1>, recall<Gates, 2>, recall<Gates, most_rows>};
  constexpr int64_t width = Gates * unit_block;
  const int64_t rows = std::ssize(sequences);
  const int64_t hidden = layer.hidden;
  const int64_t pitch = layer.padded_units();
  const int64_t period = layer.period() * hidden;
  std::array<std::vector<float>, 2> states{std::vector<float>(rows * pitch), std::vector<float>(rows * pitch)};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t s = 0; s < layer.op.states(); ++s)
      std::copy_n(sequences[row].first_states + s * period, hidden, &states.at(s)[row * pitch]);
  }

  std::vector<float> next = states[0];
  std::array<float, most_rows * width> recalled{};
  std::array<float, width> inputs{};
  for (int64_t turn = 0; turn < layer.steps; ++turn) {
    const int64_t step = is_backwards ? layer.steps - 1 - turn : turn;
    for (int64_t place = 0; place < pitch; place += unit_block) {
      // Every other step goes through the weights from their end, where the last step left them in cache.
      const int64_t unit = turn % 2 == 0 ? place : pitch - unit_block - place;
      const int64_t units = std::min(unit_block, hidden - unit);
      for (int64_t row = 0; row < rows; ++row) {
        if (row % most_rows == 0) {
          recalls.at(std::min<int64_t>(rows - row, most_rows) - 1)(
              weights + unit * (hidden + 1) * Gates, &states[0][row * pitch], hidden, pitch, recalled.data());
        }
        const Sequence& sequence = sequences[row];
        const int64_t at = row * pitch + unit;
        float* const output = sequence.results + step * period + unit;
        if (step >= sequence.length) {
          std::copy_n(&states[0][at], unit_block, &next[at]);
          std::fill_n(output, units, 0.F);
          continue;
        }
        for (int gate = 0; gate < Gates; ++gate)
          std::copy_n(sequence.inputs + step * period * Gates + gate * hidden + unit, units,
                      &inputs[gate * unit_block]);
        advance(layer.op.cell, inputs.data(), &recalled[row % most_rows * width], &states[0][at], &states[1][at],
                &next[at]);
        std::copy_n(&next[at], units, output);
      }
    }
    std::swap(states[0], next);
  }

  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t s = 0; s < layer.op.states(); ++s)
      std::copy_n(&states.at(s)[row * pitch], hidden, sequences[row].results + (layer.steps + s) * period);
  }
}

}  // namespace

void run_layer(const RecurrentLayer& layer, const float* weights, bool is_backwards,
               std::span<const Sequence> sequences) {
  const Cell cell = layer.op.cell;
  (cell == Cell::rnn   ? run_sequences<1>
   : cell == Cell::gru ? run_sequences<3>
                       : run_sequences<4>)(layer, weights, is_backwards, sequences);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(run_layer);

RecurrentLayer::RecurrentLayer(const op::Recurrence& op, const Sizes& inputs)
    : op(op), steps(inputs[0]), n(inputs[1]), directions(inputs[2]), hidden(inputs[3] / op.gates()) {}

void RecurrentLayer::pack(const float* weights, float* packed) const {
  std::fill_n(packed, packed_size(), 0.F);
  const int64_t rows = (hidden + 1) * op.gates();
  for (int64_t direction = 0; direction < directions; ++direction) {
    for (int64_t unit = 0; unit < hidden; unit += unit_block) {
      for (int64_t row = 0; row < rows; ++row, packed += unit_block)
        std::copy_n(weights + (direction * rows + row) * hidden + unit, std::min(unit_block, hidden - unit), packed);
    }
  }
}

void RecurrentLayer::add_sequences(std::span<const std::byte* const> operands, std::byte* result, int64_t direction,
                                   std::vector<Sequence>& sequences) const {
  for (int64_t i = 0; i < n; ++i) {
    const int64_t at = (i * directions + direction) * hidden;
    sequences.push_back({reinterpret_cast<const float*>(operands[0]) + at * op.gates(),
                         reinterpret_cast<const float*>(operands[2]) + at, reinterpret_cast<float*>(result) + at,
                         reinterpret_cast<const std::int32_t*>(operands[3])[i]});
  }
}

void RecurrentLayer::run(const float* packed, int64_t direction, std::span<const Sequence> sequences) const {
  const float* const weights = packed + direction * packed_size() / directions;
  const bool is_backwards = op.reverses_last && direction == directions - 1;
  while (!sequences.empty()) {
    const std::span some = sequences.first(std::min<std::size_t>(sequences.size(), sequences_at_once));
    HWY_DYNAMIC_DISPATCH(run_layer)(*this, weights, is_backwards, some);
    sequences = sequences.subspan(some.size());
  }
}

}  // namespace anybatch
#endif
