// Cell-averaging CFAR fused with morphology, at a cost per pixel that is independent of the window size.
//
// A block processes a band of rows in a strip of STRIP_COLS columns, ROWS rows per step:
//
// 1. Each thread updates four columns' sums over the outer box's rows and the guard's rows: it adds one cell
//    and subtracts one. The span of columns is the strip plus the ring's margin.
//    (`sliding_window_columns.cu`)
// 2. Each warp slides the ring along one row: per box, it adds one column sum and subtracts one. Each lane
//    does so for LANE_COLS pixels, and a warp scan provides the lanes' initial sums. The pixels are
//    thresholded to bits. (`sliding_window_rows.cu`)
// 3. Once there are enough bit rows for all threads, they are opened, closed and written. (`crosses.cu`)
//
// Integer sums are exact. Floats are summed in float64, where subtracting a bright target leaves a rounding
// error. That error is bounded, and a pixel whose decision it could change is recomputed from the image.

// Bit rows are stored in a circular buffer, in groups of PATCH_ROWS. A patch reads its group and the next.
// Byte 0 of a row holds the eight columns left of the strip's first output pixel.
constexpr int PATCH_GRID_COLS = STRIP_COLS / 16, PATCH_GRID_ROWS = THREADS / PATCH_GRID_COLS,
              GROUPS = PATCH_GRID_ROWS + 1;
constexpr bool KEEPS_VALID = !ALWAYS_VALID && (CROSSES > 0 || PACKED);  // a closing can set an invalid pixel
constexpr int STEPS_PER_FINISH = PATCH_GRID_ROWS * PATCH_ROWS / ROWS;
static_assert(PADDED_ROWS <= 2 * PATCH_ROWS && PATCH_GRID_ROWS * PATCH_ROWS % ROWS == 0);

struct BitRow {
  u16 detections[PATCH_GRID_COLS + 2], valid[ALWAYS_VALID ? 2 : PATCH_GRID_COLS + 2];
};

struct Shared {
  RowBuffer row_buffers[ROWS];
  BitRow bits[GROUPS * PATCH_ROWS];
  int max_sum_high_word;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Writes a lane's bits of one row. With PACKED, only the first `byte_count` bytes of `row` exist.
INLINE void write_bits(u8* row, int byte_count, int lane, u32 bits) {
#pragma unroll
  for (int byte = 0; byte < LANE_COLS / 8; byte++)
    if (!PACKED || lane * (LANE_COLS / 8) + byte < byte_count)
      row[lane * (LANE_COLS / 8) + byte] = bits >> 8 * byte;
}

INLINE void threshold_row(const Params& p, const Band& band, Shared& shared, const SumSlider& slider,
                          RingSizes& sizes, int y, RowBuffer& row_buffer, BitRow& bits) {
  const int lane = slider.lane;
  sizes.update_inverses(p, row_buffer, y, band.left + lane * LANE_COLS);
  const u32 valid_bits = read_valid_bits(row_buffer, lane),
            detections = threshold_lane(p, band, row_buffer, slider, sizes, y, shared.max_sum_high_word);
  if constexpr (PACKED) {
    const int row_bytes = (p.width + 31) / 32 * 4, byte_count = row_bytes - band.left / 8;
    const i64 offset = ((i64)band.image * p.height + y) * row_bytes + band.left / 8;
    write_bits(p.detections + offset, byte_count, lane, detections);
    if (KEEPS_VALID) write_bits(p.valid + offset, byte_count, lane, valid_bits);
  } else {
    write_bits((u8*)bits.detections + !p.halo, 0, lane, detections);
    if (KEEPS_VALID) write_bits((u8*)bits.valid + !p.halo, 0, lane, valid_bits);
  }
}

// Opens, closes and writes one patch of the band's patch row `group`.
INLINE void finish_group(const Params& p, const Band& band, const Shared& shared, u32 group) {
  const int patch_col = threadIdx.x % PATCH_GRID_COLS, x = band.left + p.halo + 16 * patch_col;
  if (16 * patch_col >= STRIP_COLS - 2 * p.halo || x >= p.width) return;
  const BitRow *upper = shared.bits + group % GROUPS * PATCH_ROWS,
               *lower = shared.bits + (group + 1) % GROUPS * PATCH_ROWS;
  auto get_bit_row = [&](int k) -> const BitRow& {
    return k < PATCH_ROWS ? upper[k] : lower[k - PATCH_ROWS];
  };
  auto read_word = [&](const u16* halves) { return halves[patch_col] | (u32)halves[patch_col + 1] << 16; };
  const Patch patch = {band.image, band.top + int(group) * PATCH_ROWS, x, p.height, p.width};
  finish_patch(
      patch, ERODES, p.out, [&](int k) { return read_word(get_bit_row(k).detections); },
      [&](int k) { return KEEPS_VALID ? read_word(get_bit_row(CROSSES + k).valid) >> 8 : ~0u; });
}

// Finishes the patch rows that have become complete since the last call. Rows above `y` are thresholded.
INLINE void finish_groups(const Params& p, const Band& band, const Shared& shared, int y) {
  const u32 completed_rows = y + CROSSES - band.top,
            previous_groups = (completed_rows - 1) / (PATCH_GRID_ROWS * PATCH_ROWS) * PATCH_GRID_ROWS;
  const bool is_last_step = y >= band.bottom + CROSSES;
  const u32 first = previous_groups ? previous_groups - 1 : 0;
  const u32 end = is_last_step ? u32(band.bottom - band.top + PATCH_ROWS - 1) / PATCH_ROWS
                               : completed_rows / PATCH_ROWS - 1;
#pragma unroll 1
  for (u32 group = first + threadIdx.x / PATCH_GRID_COLS; group < end; group += PATCH_GRID_ROWS)
    finish_group(p, band, shared, group);
}

INLINE void process_band(const Params& p, const Band& band, Shared& shared, Columns& columns,
                         bool has_partial_columns) {
  const int first = band.top - CROSSES, end = band.bottom + CROSSES;
  // Broadcasting the warp index from one lane tells the compiler that branches on it are uniform.
  const int warp = __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0);
  const SumSlider slider(threadIdx.x % 32);
  RingSizes sizes(slider.lane);
  int bit_row = warp, steps_to_finish = STEPS_PER_FINISH;
#pragma unroll 1
  for (int y = first; y < end; y += ROWS) {
    const bool has_gaps = !ALWAYS_VALID && __ballot_sync(ALL_LANES, !columns.is_fully_valid());
    if (columns.count) {
      if (has_partial_columns || y <= OUTER_ROWS || y + ROWS + OUTER_ROWS > p.height)
        columns.slide_at_edge(p, y, shared.row_buffers);
      else if (has_gaps)
        columns.slide_with_gaps(p, y, shared.row_buffers);
      else
        columns.slide_no_gaps(p, y, shared.row_buffers);
      if constexpr (!IS_INTEGER<SUM>) atomicMax(&shared.max_sum_high_word, columns.max_sum_high_word);
    }
    __syncthreads();  // the row buffers are complete, and no patch is still reading the bits

#pragma unroll 1
    for (int i = warp; i < ROWS; i += WARPS) {
      if (is_within(y + i, min(end, p.height)))
        threshold_row(p, band, shared, slider, sizes, y + i, shared.row_buffers[i], shared.bits[bit_row]);
      bit_row += bit_row < GROUPS * PATCH_ROWS - WARPS ? WARPS : WARPS - GROUPS * PATCH_ROWS;
    }
    __syncthreads();  // the bits are complete, and the row buffers can be reused

    if (!PACKED && (--steps_to_finish == 0 || y + ROWS >= end)) {
      finish_groups(p, band, shared, y + ROWS);
      steps_to_finish = STEPS_PER_FINISH;
    }
  }
}

// Columns outside the image stay zero for the whole band.
INLINE void clear_outside_columns(const Columns& columns, Shared& shared) {
#pragma unroll 1
  for (int i = 0; i < ROWS; i++) columns.store_row(shared.row_buffers[i], {});
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) run_sliding_window(const Params p) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const u32 strip = blockIdx.x % p.strips, flat_band = blockIdx.x / p.strips;
  const int top = flat_band % p.bands * p.band_rows;
  const Band band = {flat_band / p.bands, top, min(top + p.band_rows, p.height),
                     int(strip) * (STRIP_COLS - 2 * p.halo) - p.halo};

  Columns columns(p, band.image, band.left);
  if (columns.count)
    columns.initialize_sums(p, band.top - CROSSES - 1);
  else if (4 * threadIdx.x < SPAN)
    clear_outside_columns(columns, shared);
  if (threadIdx.x == 0) shared.max_sum_high_word = 0;
  __syncthreads();
  // If one thread's four columns cross the image's edge, its whole warp takes the slower path.
  const bool has_partial_columns = !ALIGNED && __ballot_sync(ALL_LANES, columns.count % 4);
  process_band(p, band, shared, columns, has_partial_columns);
}
