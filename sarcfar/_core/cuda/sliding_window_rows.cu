// Stage 2 of the sliding-window kernel (see `sliding_window.cu`): ring sums along a row, and thresholding.

// With 32-bit sums, an inverse is in fixed point with 16 bits of fraction, rounded down.
using Inverse = Conditional<sizeof(SUM) == 4, u32, Conditional<INTEGERS, float, double>>;

// A block's output region. It also thresholds CROSSES rows above and below, and `halo` columns on each side.
struct Band {
  u32 image;
  int top, bottom;
  int left;  // the first thresholded column
};

// The index of a lane's first cell in the box centred on the column just left of the strip.
template <int RADIUS, class T>
INLINE int get_first_index(int lane) {
  int index = SharedRow<T>::get_index(MARGIN - 1 - RADIUS + lane);
  OPAQUE_INT(index);  // keeps it in a register instead of recomputing it for every row
  return index;
}

// Slides the ring along a row. The sum of a lane's pixel k is the returned value plus changes[k].
template <class Cell, class Total>
struct Slider {
  int lane, outer_index, guard_index;

  INLINE Slider(int lane)
      : lane(lane),
        outer_index(get_first_index<OUTER_COLS, Cell>(lane)),
        guard_index(get_first_index<GUARD_COLS, Cell>(lane)) {}

  // This lane's partial sum of a box, whose columns are interleaved across the lanes.
  template <int RADIUS>
  INLINE Total sum_box_part(const Cell* first) const {
    Total sum = 0;
#pragma unroll
    for (int offset = 0; offset <= 2 * RADIUS; offset += 32)
      if (offset + 31 <= 2 * RADIUS || offset + lane <= 2 * RADIUS)
        sum += first[SharedRow<Cell>::get_index(offset)];
    return sum;
  }

  // `sum`, plus or minus the cell `offset` columns from the lane's first pixel.
  INLINE Total add_cell(Total sum, int sign, const SharedRow<Cell>& row, int offset) const {
    if constexpr (sizeof(Cell) == 1)
      return dot_bytes(row.read_lane_word(lane, offset), u32(u8(sign)) << (MARGIN + offset) % 4 * 8, sum);
    else
      return sign > 0 ? sum + row.read_lane_cell(lane, offset) : sum - row.read_lane_cell(lane, offset);
  }

  INLINE Total slide_ring(const SharedRow<Cell>& outer, const SharedRow<Cell>& guard,
                          Total (&changes)[LANE_COLS]) const {
    Total change = 0;
#pragma unroll
    for (int k = 0; k < LANE_COLS; k++) {
      // float64 addition has a long latency, so it avoids one long dependency chain. Adding to -0.0 is free.
      Total step = IS_INTEGER<Total> ? change : -Total(0);
      step = add_cell(add_cell(step, 1, outer, k + OUTER_COLS), -1, outer, k - OUTER_COLS - 1);
      step = add_cell(add_cell(step, -1, guard, k + GUARD_COLS), 1, guard, k - GUARD_COLS - 1);
      changes[k] = change = IS_INTEGER<Total> || k == 0 ? step : change + step;
    }
    const Total partial_sum = sum_box_part<OUTER_COLS>(outer.cells + outer_index) -
                              sum_box_part<GUARD_COLS>(guard.cells + guard_index);
    return sum_warp(partial_sum) + scan_warp(change) - change;
  }
};

// For each of a lane's pixels, the number N of valid ring cells and the inverse N / table[N]. A pixel is a
// detection when its power times the inverse exceeds its ring's sum.
struct RingSizes {
  Inverse inverses[LANE_COLS];

#if ALWAYS_VALID
  bool full_height = false;

  INLINE RingSizes(int) {}

  INLINE int count_cells(const Params& p, int y, int x, int k) const {
    OPAQUE_INT(x);  // otherwise every column's overlap stays in a register throughout the band
    return count_ring_cells(p, y, min(max(x + k, 0), p.width - 1));
  }

  INLINE void update_edge_inverses(const Params& p, int y, int x) {
#pragma unroll
    for (int k = 0; k < LANE_COLS; k++)
      inverses[k] = __ldg((const Inverse*)p.inverses + count_cells(p, y, x, k));
  }

  // With no invalid cells, the sizes change only near the top and bottom of the image.
  INLINE void update_inverses(const Params& p, const RowBuffer&, int y, int x) {
    const bool was_full_height = full_height;
    full_height = y >= OUTER_ROWS && y < p.height - OUTER_ROWS;
    if (!(was_full_height && full_height)) update_edge_inverses(p, y, x);
  }
#else
  Slider<u8, u32> slider;
  u32 base, changes[LANE_COLS];

  INLINE RingSizes(int lane) : slider(lane) {}

  INLINE int count_cells(const Params&, int, int, int k) const { return base + changes[k]; }

  INLINE void update_inverses(const Params& p, const RowBuffer& row_buffer, int, int) {
    base = slider.slide_ring(row_buffer.outer_counts, row_buffer.guard_counts, changes);
    const Inverse* first = (const Inverse*)p.inverses + base;
    OPAQUE(first);
#pragma unroll
    for (int k = 0; k < LANE_COLS; k++) inverses[k] = __ldg(first + (int)changes[k]);
  }
#endif
};

// Bit k is set if the lane's pixel k is valid.
INLINE u32 read_valid_bits(const RowBuffer& row_buffer, int lane) {
  u32 bits = ~0u;
#if !ALWAYS_VALID
#pragma unroll
  for (int k = LANE_COLS - 4; k >= 0; k -= 4)
    bits = __funnelshift_l(row_buffer.valid_bytes.read_lane_word(lane, k) * 0x10204080, bits,
                           4);  // gathers four flag bytes into the top bits
#endif
  return bits;
}

using SumSlider = Slider<SUM, SUM>;

#if INTEGERS

// For the few pixels too close to their threshold for the fast test: the CPU's float64 comparison.
INLINE u32 threshold_exactly(const Params& p, const RowBuffer& row_buffer, const RingSizes& sizes, int y,
                             int x, int lane, SUM base, const SUM (&changes)[LANE_COLS]) {
  u32 detections = 0;
#pragma unroll
  for (int k = 0; k < LANE_COLS; k++) {
    const int cells = sizes.count_cells(p, y, x, k);
    const double magnitude = row_buffer.magnitudes.read_lane_cell(lane, k);
    detections |= u32(magnitude * magnitude * cells > p.table[cells] * (double)SUM(base + changes[k])) << k;
  }
  return detections;
}

INLINE u32 threshold_lane(const Params& p, const Band& band, RowBuffer& row_buffer, const SumSlider& slider,
                          const RingSizes& sizes, int y, int) {
  const int lane = slider.lane;
  SUM changes[LANE_COLS];
  const SUM base = slider.slide_ring(row_buffer.outer, row_buffer.guard, changes);
  u32 detections = 0;
  bool ambiguous = false;
  if constexpr (sizeof(SUM) == 4) {
    // The magnitude is scaled by 256, so that the product's high word is the power times the inverse. That
    // underestimates by less than 2, so only a margin of 0 or 1 is ambiguous, unless all pixels are 0.
    u32 min_margin = ~0u, nonzero_bits = 0;
#pragma unroll
    for (int k = LANE_COLS - 1; k >= 0; k--) {
      const u32 word = row_buffer.magnitudes.read_lane_word(lane, k),
                magnitude = __byte_perm(word, 0, 0x4404 + k % 4 * 16);
      const u32 margin = base + changes[k] - __umulhi(magnitude * magnitude, sizes.inverses[k]);
      detections = __funnelshift_l(margin, detections, 1);  // its sign
      min_margin = min(min_margin, margin), nonzero_bits |= word;
    }
    ambiguous = (min_margin < 2) & (nonzero_bits != 0);
  } else {
#pragma unroll
    for (int k = LANE_COLS - 1; k >= 0; k--) {
      const float magnitude = row_buffer.magnitudes.read_lane_cell(lane, k), sum = SUM(base + changes[k]);
      const float margin = fmaf(-magnitude, magnitude * sizes.inverses[k], sum);
      detections = __funnelshift_l(__float_as_uint(margin), detections, 1);
      ambiguous |= fabs(margin) < sum * 4e-7f;  // twice the bound on three rounding errors
    }
  }
  return ambiguous
             ? threshold_exactly(p, row_buffer, sizes, y, band.left + lane * LANE_COLS, lane, base, changes)
             : detections;
}

#else

// Thresholds the `ambiguous` pixels without subtraction. The warp first recomputes the required column sums
// from the image, reusing the row buffer: over the outer box's rows, and over those outside the guard.
INLINE u32 threshold_exactly(const Params& p, const Band& band, RowBuffer& row_buffer, int y, int lane,
                             u32 ambiguous, u32 lanes) {
  const int first = MARGIN + (__ffs(lanes) - 1) * LANE_COLS - OUTER_COLS;
  const int end = MARGIN + (32 - __clz(lanes)) * LANE_COLS + OUTER_COLS;
  __syncwarp();
#pragma unroll 1
  for (int column = first + lane; column < end; column += 32) {
    const int x = band.left - MARGIN + column;
    if (!is_within(x, p.width)) continue;
    double outer_sum = 0, outside_guard = 0;
#pragma unroll 4
    for (int row = max(y - OUTER_ROWS, 0); row < min(y + OUTER_ROWS + 1, p.height); row++) {
      const double power = read_cell<double>(p, band.image, row, x).value;
      outer_sum += power, outside_guard += is_within(row - y + GUARD_ROWS, 2 * GUARD_ROWS + 1) ? 0 : power;
    }
    row_buffer.outer[column] = outer_sum, row_buffer.guard[column] = outside_guard;
  }
  __syncwarp();
  u32 detections = 0;
#pragma unroll 1
  for (; ambiguous; ambiguous &= ambiguous - 1) {
    const int k = __ffs(ambiguous) - 1, centre = MARGIN + lane * LANE_COLS + k;
    double sum = 0;
    u32 cells = 0;
#pragma unroll 1
    for (int offset = -OUTER_COLS; offset <= OUTER_COLS; offset++) {
      const bool crosses_guard = is_within(offset + GUARD_COLS, 2 * GUARD_COLS + 1);
      sum += (crosses_guard ? row_buffer.guard : row_buffer.outer)[centre + offset];
      cells += row_buffer.outer_counts[centre + offset] -
               (crosses_guard ? row_buffer.guard_counts[centre + offset] : 0);
    }
    const double power = read_cell<double>(p, band.image, y, band.left - MARGIN + centre).value;
    detections |= u32(power * cells > p.table[cells] * sum) << k;
  }
  return detections;
}

// Clears the bits of `candidates` whose pixel has power 0, which exceeds no threshold.
INLINE u32 drop_zero_pixels(const RowBuffer& row_buffer, int lane, u32 candidates) {
#pragma unroll
  for (int k = 0; k < LANE_COLS; k++)
    candidates &= ~(u32(row_buffer.magnitudes.read_lane_cell(lane, k) == 0) << k);
  return candidates;
}

INLINE u32 threshold_lane(const Params& p, const Band& band, RowBuffer& row_buffer, const SumSlider& slider,
                          const RingSizes& sizes, int y, int max_sum_high_word) {
  const int lane = slider.lane;
  // No column sum has exceeded `max_sum_high_word`. Each is rounded twice per row, and a ring sum another
  // four times per column. In dB, float32 also underflows for the smallest cells.
  constexpr double HALF_ULP = 1.12e-16, UNDERFLOW_ERROR = SCALE == DB ? 1e-28 : 0;
  constexpr double ROUNDINGS = 8 * (MAX_BAND_ROWS + 2 * OUTER_ROWS + 2 * ROWS + 16) + 16 * SPAN;
  const double error =
      __hiloint2double(max_sum_high_word + 1, 0) * (HALF_ULP * (2 * OUTER_COLS + 1) * ROUNDINGS) +
      UNDERFLOW_ERROR;

  double changes[LANE_COLS];
  const double lower_bound = slider.slide_ring(row_buffer.outer, row_buffer.guard, changes) - error;
  u32 certain = 0, possible = 0;
#pragma unroll
  for (int k = 0; k < LANE_COLS; k++) {
    const double magnitude = row_buffer.magnitudes.read_lane_cell(lane, k),
                 power = SCALE == AMPLITUDE ? magnitude * magnitude : magnitude;
    const double excess = fma(power, sizes.inverses[k], -changes[k]);
    add_if(excess > lower_bound + 2 * error, certain, 1 << k);
    add_if(!(excess <= lower_bound), possible, 1 << k);  // also true for NaN
  }
  u32 ambiguous = possible & ~certain & read_valid_bits(row_buffer, lane);
  if (ambiguous) ambiguous = drop_zero_pixels(row_buffer, lane, ambiguous);
  const u32 lanes = __ballot_sync(ALL_LANES, ambiguous);
  return lanes ? certain | threshold_exactly(p, band, row_buffer, y, lane, ambiguous, lanes) : certain;
}

#endif
