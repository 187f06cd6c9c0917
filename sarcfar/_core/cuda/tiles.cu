// A block processes tiles of ROWS x COLS pixels, in planes that have a halo of OUTER_COLS on each side. It
// sums down the columns (one thread per column), then along the rows (one thread per ROWS pixels). The planes
// are in shared memory or, with SPILL, in the block's slice of a global buffer.

constexpr int SPAN = COLS + 2 * OUTER_COLS;
constexpr int PITCH = SPAN | 1;  // odd, so that a column's cells are in different banks
constexpr int PLANE = ROWS * PITCH;
static_assert(COLS % ROWS == 0 && COLS % 32 == 0 && THREADS >= COLS);

struct Tile {
  u32 image;
  int y, x, height, width;
};

// Calls process_tile(tile, planes) for each tile of this block.
template <class Params, class ProcessTile>
INLINE void visit_tiles(const Params& p, ProcessTile process_tile) {
  DYNAMIC_SHARED(shared);
  const u32 tiles_per_row = (p.width + COLS - 1) / COLS, tiles_per_column = (p.height + ROWS - 1) / ROWS;
  auto get_tile = [&](u32 index) {
    return Tile{index / tiles_per_row / tiles_per_column,
                int(index / tiles_per_row % tiles_per_column * ROWS), int(index % tiles_per_row * COLS),
                p.height, p.width};
  };
  if constexpr (SPILL) {
    for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x) {
      process_tile(get_tile(index), (SUM*)(p.spill + blockIdx.x * (i64)SCRATCH_BYTES));
      __syncthreads();
    }
  } else {
    process_tile(get_tile(blockIdx.x), (SUM*)shared);
  }
}

// Clamps row k, relative to `top_row`, to the image. The caller reads the clamped row and discards the value,
// because conditional loads would be serialized.
INLINE int clamp_row(const Tile& tile, int top_row, int k) {
  return min(max(k, -top_row), tile.height - 1 - top_row);
}

// out[i] += read_term(first + i) + ... + read_term(first + i + LENGTH - 1).
template <int LENGTH, class ReadTerm>
INLINE void add_windows(ReadTerm read_term, int first, SUM (&out)[ROWS]) {
  constexpr int UNROLL = LENGTH <= 64 ? 64 : 8;
  if constexpr (LENGTH > 0 && IS_INTEGER<SUM>) {
    SUM sum = 0;
#pragma unroll UNROLL
    for (int k = 0; k < LENGTH; k++) sum += read_term(first + k);
    out[0] += sum;
#pragma unroll
    for (int i = 1; i < ROWS; i++) {
      sum += SUM(read_term(first + i + LENGTH - 1)) - SUM(read_term(first + i - 1));
      out[i] += sum;
    }
  } else if constexpr (LENGTH > 0) {
    // Floats are never subtracted, because a bright target would leave its rounding error in the sum. Each
    // window is a suffix of one segment plus a prefix of the next.
    constexpr int STEP = LENGTH < ROWS ? LENGTH : ROWS;
#pragma unroll
    for (int start = 0; start < ROWS; start += STEP) {
      SUM sum = read_term(first + start + LENGTH - 1);
#pragma unroll UNROLL
      for (int k = LENGTH - 2; k >= STEP - 1; k--) sum += read_term(first + start + k);
#pragma unroll
      for (int k = STEP - 1; k >= 0; k--) {
        if (k < STEP - 1) sum += read_term(first + start + k);
        if (start + k < ROWS) out[start + k] += sum;
      }
#pragma unroll
      for (int k = 1; k < STEP; k++) {
        if (start + k >= ROWS) break;
        sum =
            k == 1 ? SUM(read_term(first + start + LENGTH)) : sum + read_term(first + start + LENGTH + k - 1);
        out[start + k] += sum;
      }
    }
  }
}

// The compiler can eliminate an addition to -0.0, but not one to +0.0.
INLINE void clear_sums(SUM (&sums)[ROWS]) {
#pragma unroll
  for (int i = 0; i < ROWS; i++) sums[i] = IS_INTEGER<SUM> ? SUM(0) : -SUM(0);
}

INLINE void store_sums(SUM* cell, int stride, const SUM (&sums)[ROWS]) {
#pragma unroll
  for (int i = 0; i < ROWS; i++) cell[i * stride] = sums[i];
}

// Calls process_column(x, column) for each column of the span that is inside the image, and zeroes the other
// columns of COUNT planes.
template <int COUNT, class ProcessColumn>
INLINE void visit_columns(const Tile& tile, SUM* planes, ProcessColumn process_column) {
  const int left = tile.x - OUTER_COLS, first = max(-left, 0), count = min(tile.width - left, SPAN) - first;
  // The columns inside come first, so that they fill whole warps.
#pragma unroll 1
  for (int pass = 0; pass < (SPAN + THREADS - 1) / THREADS; pass++) {
    const int index = pass * THREADS + threadIdx.x,
              column = index + first < SPAN ? index + first : index + first - SPAN;
    if (index < count) {
      process_column(left + column, column);
    } else if (index < SPAN) {
#pragma unroll 8
      for (int row = 0; row < COUNT * ROWS; row++) planes[row * PITCH + column] = 0;
    }
  }
}

// The offset of this thread's ROWS pixels in a plane, or -1 if it has none.
INLINE int get_segment_offset(const Tile& tile) {
  const int row = threadIdx.x % ROWS, col = threadIdx.x / ROWS * ROWS;
  return col < COLS && tile.x + col < tile.width ? row * PITCH + col : -1;
}
