// All the steps of a recurrent layer in one launch. A cluster of blocks takes one direction of `rows` sequences. Each
// block computes some tiles of 32 units, and sends their new states to the shared memory of all. Each warp adds a slice
// of K, and the slices are added in order, so `rows` changes no bit. generate/recurrence.cpp prints the constants, and
// defines what is only declared here.
#pragma once

constexpr int threads = 32 * slices;
constexpr int slice_depth = padded_depth / slices;
constexpr int tile_unroll = holds_weights ? tiles : 1;
constexpr int state_count = gates == 4 ? 2 : 1;

/// Each pointer is to the sequence's first row, and the next lies `period` units on.
struct Sequence {
  bool exists;
  Offset steps, period;
  const f32* inputs;
  const f32* first_states;
  const i32* length;
  f32* results;
};

INLINE Sequence sequence_of(const Frame& f, Offset number, int direction);
INLINE const f32* weights_of(const Frame& f);

struct SharedMemory {
  Pack<f32, rows> hidden[2][padded_depth];  ///< Steps take turns, so one barrier a step is enough.
  f32 partial[slices][rows][gates][32];
};

/// Waits for all threads of the cluster, and for what they stored in each other's shared memory.
INLINE void meet() {
  if constexpr (cluster > 1) {
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
  } else {
    __syncthreads();
  }
}

INLINE void store_in_all_blocks(f32& place, f32 value) {
  if constexpr (cluster > 1) {
    const u32 own = __cvta_generic_to_shared(&place);
#pragma unroll
    for (u32 block = 0; block < cluster; ++block) {
      asm volatile("{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1; st.shared::cluster.f32 [to], %2; }" ::"r"(own),
                   "r"(block), "f"(value)
                   : "memory");
    }
  } else {
    place = value;
  }
}

/// Updates the hidden state and, of an LSTM, the cell state.
INLINE void advance(f32 (&state)[state_count], const f32* recalled, const f32* input) {
  const auto open = [&](int gate) { return op::sigmoid(recalled[gate] + input[gate]); };
  if constexpr (gates == 1) {
    state[0] = op::tanh(recalled[0] + input[0]);
  } else if constexpr (gates == 3) {
    const f32 update = open(0);
    state[0] = (1 - update) * op::tanh(open(1) * recalled[2] + input[2]) + update * state[0];
  } else {
    state[state_count - 1] = open(2) * state[state_count - 1] + open(0) * op::tanh(recalled[3] + input[3]);
    state[0] = open(1) * op::tanh(state[state_count - 1]);
  }
}

extern "C" __global__ void __launch_bounds__(threads) IN_CLUSTERS run(const Frame given) {
  const Frame& f = own_frame(given);
  extern __shared__ __align__(16) char memory[];
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(memory);
  const int warp = warp_number();
  const int lane = threadIdx.x % 32;
  Offset group = block_number(f);
  const int first_unit = take_counter(group, cluster) * tiles * 32 + lane;
  const int direction = take_counter(group, directions);

  // Weights outside the layer are zeros. Row `units` is the bias.
  const auto weight = [&](int tile, int k, int gate, bool exists) {
    const int unit = first_unit + 32 * tile;
    return load_pack<1>(weights_of(f) + ((direction * (units + 1) + k) * gates + gate) * units + unit,
                        exists && unit < units)[0];
  };
  const auto slice_weight = [&](int tile, int i, int gate) {
    return weight(tile, warp * slice_depth + i, gate, warp * slice_depth + i < units);
  };
  f32 held[holds_weights ? tiles : 1][holds_weights ? slice_depth : 1][gates];
  if constexpr (holds_weights) {
#pragma unroll
    for (int i = 0; i < tiles * slice_depth * gates; ++i) {
      const int tile = i / gates / slice_depth;
      held[tile][i / gates % slice_depth][i % gates] = slice_weight(tile, i / gates % slice_depth, i % gates);
    }
  }
  await_previous_kernel();

  // Warp r also has the cells of row r.
  const Sequence sequence = sequence_of(f, group * rows + warp, direction);
  const bool has_row = warp < rows && sequence.exists;
  const auto has_cell = [&](int tile) { return has_row && first_unit + 32 * tile < units; };
  const int length = has_row ? *sequence.length : 0;
  for (int k = lane; warp < rows && k < padded_depth; k += 32) {
    shared.hidden[0][k][warp] = load_pack<1>(sequence.first_states + k, has_row && k < units)[0];
    shared.hidden[1][k][warp] = 0;
  }
  f32 state[tiles][state_count];
#pragma unroll(tile_unroll)
  for (int tile = 0; tile < tiles; ++tile) {
    for (int i = 0; i < state_count; ++i)
      state[tile][i] =
          load_pack<1>(sequence.first_states + i * sequence.period + first_unit + 32 * tile, has_cell(tile))[0];
  }
  meet();

  for (int turn = 0; turn < sequence.steps; ++turn) {
    const Offset step = reverses_last && direction == directions - 1 ? sequence.steps - 1 - turn : turn;
#pragma unroll(tile_unroll)
    for (int tile = 0; tile < tiles; ++tile) {
      const int unit = first_unit + 32 * tile;
      f32 input[gates], recalled[gates];
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {  // Early, so that the product hides their latency.
        input[gate] =
            load_pack<1>(sequence.inputs + step * sequence.period * gates + gate * units + unit, has_cell(tile))[0];
        recalled[gate] = weight(tile, units, gate, has_row);
      }

      f32 sums[rows][gates] = {};
#pragma unroll(holds_weights ? slice_depth : 8)
      for (int i = 0; i < slice_depth; ++i) {
        const Pack<f32, rows> hidden = shared.hidden[turn % 2][warp * slice_depth + i];
#pragma unroll
        for (int gate = 0; gate < gates; ++gate) {
          const f32 factor =
              holds_weights ? held[holds_weights ? tile : 0][holds_weights ? i : 0][gate] : slice_weight(tile, i, gate);
#pragma unroll
          for (int row = 0; row < rows; ++row) sums[row][gate] = op::fma(hidden[row], factor, sums[row][gate]);
        }
      }
      if (tile > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < rows * gates; ++i)
        shared.partial[warp][i / gates][i % gates][lane] = sums[i / gates][i % gates];
      __syncthreads();

      if (has_cell(tile)) {
#pragma unroll
        for (int i = 0; i < slices * gates; ++i)
          recalled[i % gates] += shared.partial[i / gates][warp][i % gates][lane];
        if (step < length) advance(state[tile], recalled, input);
        store_in_all_blocks(shared.hidden[1 - turn % 2][unit][warp], state[tile][0]);
      }
      __syncwarp();
    }
    meet();
    // After the barrier, which would wait for these stores.
#pragma unroll(tile_unroll)
    for (int tile = 0; tile < tiles; ++tile) {
      if (has_cell(tile))
        sequence.results[step * sequence.period + first_unit + 32 * tile] = step < length ? state[tile][0] : 0;
    }
  }

  release_next_kernel();
#pragma unroll(tile_unroll)
  for (int tile = 0; tile < tiles; ++tile) {
    for (int i = 0; i < state_count && has_cell(tile); ++i)
      sequence.results[(sequence.steps + i) * sequence.period + first_unit + 32 * tile] = state[tile][i];
  }
}
