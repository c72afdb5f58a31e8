// How the wgmma convolution divides its work and its shared memory. The constants that this file and its users take
// as given are explained in generate/wgmma/layer.hpp and tiling.hpp.
// Included once for each layer of a kernel, in that layer's namespace.

constexpr int taps = filter_height * filter_width;
constexpr int chunk_channels = chunk_bytes / sizeof(Element);
constexpr int tile_rows = 64 * row_blocks * team_size;
constexpr int column_tiles = ceil_div(columns, tile_columns);
constexpr int consumer_warps = 4 * team_size * teams, team_threads = 128 * team_size;
constexpr bool pools = bands_per_tile > 0;
constexpr bool halo = halo_pitch > 0;
/// The taps that one stage serves, and the stages that one tile takes.
constexpr int step_taps = halo ? halo_lines * filter_width : 1;
constexpr int steps = chunks * taps / step_taps;
constexpr int weight_tile_bytes = tile_columns * chunk_bytes;

INLINE void await_team() {
  asm volatile("bar.sync %0, %1;" ::"r"(2 + threadIdx.x / team_threads), "n"(team_threads) : "memory");
}

struct Maps {
  TensorMap image, weights, result, residual, borrowed;

  INLINE void prefetch() const {
    weights.prefetch();
    image.prefetch();
    if (staged_result && !halo) result.prefetch();
    if (staged_residual) residual.prefetch();
    if (borrowed_end > 0) borrowed.prefetch();
  }
};

struct Shared {
  char* start;
  u32 address;

  INLINE u32 image(int stage) const { return address + stage * image_stage_bytes; }
  INLINE u32 weights(int slot) const { return address + weights_offset + slot * step_taps * weight_tile_bytes; }
  INLINE f32* channel_values() const { return reinterpret_cast<f32*>(start + channel_values_offset); }
  /// For a pool, each team has its whole tile here. A row is 16 bytes longer than its results, to spread the banks.
  INLINE Stored* result(int row, int column) const {
    const int own_row = threadIdx.x / team_threads * tile_rows + row;
    return reinterpret_cast<Stored*>(start + staging_offset + own_row * (tile_columns * int{sizeof(Stored)} + 16)) +
           column;
  }

  INLINE Barrier filled() const { return {address + barriers_offset}; }
  INLINE Barrier drained() const { return filled()[stages]; }
  /// An mbarrier's parity cannot tell a phase from the one two later, so teams that share the ring must take turns.
  INLINE Barrier turn() const { return drained()[stages]; }
  INLINE Barrier residual_loaded() const { return turn()[teams]; }

  INLINE void init_barriers(int lane) const {
    for (int i = lane; i < 2 * stages + teams + consumer_warps; i += 32) {
      const bool counts_warps = i >= stages && i < 2 * stages + teams;
      filled()[i].init(counts_warps ? 4 * team_size : 1);
    }
    publish_barriers();
  }
};

/// A place in the ring of stages.
struct Ring {
  u32 stage;
  u32 parity;

  INLINE void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

/// The GEMM's M axis: output pixels, and with a halo also the padding between them.
struct Rows {
  Extent extent;
  u32 width, height;
  u32 tiles;
  bool backwards;

  INLINE explicit Rows(const Frame& f) : extent(extent_of(f)) {
    width = halo ? halo_pitch : extent.out_width;
    height = halo ? extent.in_height + extent.pad_top : extent.out_height;
    tiles = pools ? ceil_div(f.batch * bands, bands_per_tile) : ceil_div(extent.images * height * width, tile_rows);
    backwards = f.backwards;
  }

  /// This block's tile number `turn`. In a chain it takes all the tiles of some rows, one after another.
  INLINE static u32 tile(u32 turn) {
    constexpr int run = is_chained ? column_tiles : 1;
    return (blockIdx.x + turn / run * gridDim.x) * run + turn % run;
  }
  INLINE bool has_turn(u32 turn) const { return tile(turn) < tiles * column_tiles; }

  INLINE u32 row_tile(u32 tile) const { return backwards ? tiles - 1 - tile / column_tiles : tile / column_tiles; }
  INLINE int first_band(u32 tile) const { return row_tile(tile) * bands_per_tile; }
  INLINE u32 first_row(u32 tile) const {
    if (!pools) return row_tile(tile) * tile_rows;
    const int band = first_band(tile);
    return row(band / bands * sample_pixels + max(band_start + band % bands * band_step, 0));
  }
  INLINE static u32 first_column(u32 tile) { return tile % column_tiles * tile_columns; }

  /// Where a warp's warpgroup begins within a tile.
  INLINE static int warpgroup_row(int warp) { return warp / 4 % team_size * row_blocks * 64; }
  INLINE u32 first_row(u32 tile, int warp) const { return first_row(tile) + warpgroup_row(warp) + warp % 4 * 16; }

  INLINE u32 row(u32 pixel) const {
    if (!halo) return pixel;
    const u32 line = pixel / extent.out_width;
    return pixel + line * (width - extent.out_width) + line / extent.out_height * (height - extent.out_height) * width;
  }

  /// The output pixel of a row, or -1 if it has none.
  INLINE int pixel(u32 row) const {
    if (!halo) return row < extent.images * height * width ? static_cast<int>(row) : -1;
    const int x = row % width, y = row / width % height, image = row / (width * height);
    const bool exists = image < extent.images && y < extent.out_height && x < extent.out_width;
    return exists ? (image * extent.out_height + y) * extent.out_width + x : -1;
  }
};
