// What the kernels of `peaks` share. `peak_search/host.py` has the same definitions for the host.
//
// `reset_total` zeroes a counter. `detect_and_list` (which also runs cell averaging) or `list_flagged` (which
// reads a CFAR mask) appends the peaks to a list in any order. `write_peaks` ranks them, measures them and
// writes the result's rows. For a long result, `merge_runs` sorts the list first.

struct alignas(16) ListEntry {
  double power;
  i64 result_cell;  // flat index in the result's shape, which orders peaks of equal power
};

// One axis of the result, with its element strides in the (N, H, W) stack and in the result's shape.
struct ResultAxis {
  i64 size, stack_stride, result_stride;
};

// Strides are in bytes.
struct Params {
  const char* pixels;
  i64 image_stride;
  i64 channel_stride;
  i64 row_stride;
  i64 col_stride;
  const char* valid;
  i64 valid_image_stride;
  i64 valid_channel_stride;
  i64 valid_row_stride;
  i64 valid_col_stride;
  const u8* flags;
  const u8* zero_is_fill;  // per image; null if false for all
  const int* looks_indices;  // per image, its row of `quantile_ratios`; null if 0 for all
  const ResultAxis* axes;
  const double* multipliers;
  const int* ranks;
  const double* quantile_ratios;
  u64* total;
  ListEntry* list;
  ListEntry* merged_list;
  i64* index;
  double* position;
  double* power;
  double* noise;
  double* snr_db;
  i64* count;
  double nodata;  // NaN for none
  double max_sum_ratio;  // a cell is not flagged if its ring's sum exceeds this times its power
  i64 cell_count;
  i64 row_count;
  i64 run_length;
  int height;
  int width;
  int channel_count;
  int wraps_rows;
  int wraps_cols;
  int ndim;
  int row_axis;  // -1 for profiles
  int col_axis;
  int is_sorted;
};

constexpr double LOG_POWER_PER_DB = 0.23025850929940457;
constexpr int BOX_ROWS = 2 * OUTER_ROWS + 1, BOX_COLS = 2 * OUTER_COLS + 1;
constexpr int RING_CELLS = BOX_ROWS * BOX_COLS - (2 * GUARD_ROWS + 1) * (2 * GUARD_COLS + 1);
constexpr int CENTRE = 4;  // of the 3 x 3 neighbours in row-major order

struct Location {
  i64 image;
  int y, x;
};

INLINE double get_nan() { return __longlong_as_double(0x7ff8000000000000LL); }
INLINE i64 get_thread_index() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
INLINE i64 get_thread_count() { return (i64)gridDim.x * THREADS; }

// An index up to `size` outside a wrapped axis is mapped into it. Any other is returned unchanged.
INLINE int wrap_index(int index, int size, bool wraps) {
  return index + (!wraps ? 0 : index < 0 ? size : index >= size ? -size : 0);
}

INLINE Location to_location(const Params& p, i64 stack_cell) {
  const i64 line = stack_cell / p.width;
  return {line / p.height, int(line % p.height), int(stack_cell % p.width)};
}

// Linear power, or NaN where there is no data. It has no branch, so that an unrolled loop overlaps its loads.
INLINE double read_power(const Params& p, i64 image, int channel, int y, int x) {
  y = wrap_index(y, p.height, p.wraps_rows), x = wrap_index(x, p.width, p.wraps_cols);
  bool is_valid = is_within(y, p.height) & is_within(x, p.width);
  y = is_valid ? y : 0, x = is_valid ? x : 0;
  const char* pixel =
      p.pixels + image * p.image_stride + channel * p.channel_stride + y * p.row_stride + x * p.col_stride;
  const double real = load_value<PIXEL>(pixel);
  if constexpr (MASKED)
    is_valid &= load_value<u8>(p.valid + image * p.valid_image_stride + channel * p.valid_channel_stride +
                               y * p.valid_row_stride + x * p.valid_col_stride) != 0;
  is_valid &= fabs(real) < get_infinity();
  if constexpr (IS_COMPLEX) {
    const double imaginary = load_value<PIXEL>(pixel + sizeof(PIXEL));
    is_valid &= (fabs(imaginary) < get_infinity()) & ((real != p.nodata) | (imaginary != 0));
    return is_valid ? real * real + imaginary * imaginary : get_nan();
  } else {
    is_valid &= (real != p.nodata) & ((SCALE != AMPLITUDE) | (real >= 0));
    const double power = SCALE == AMPLITUDE ? real * real
                         : SCALE == DB      ? exp(real * LOG_POWER_PER_DB)
                                            : (real > 0 ? real : 0);
    return is_valid ? power : get_nan();
  }
}

// Calls visit(power, is_left_half) on this lane's part of the ring's valid cells.
template <class Visit>
INLINE void visit_ring(const Params& p, const Location& at, int channel, Visit visit) {
  const bool zero_is_fill = p.zero_is_fill && p.zero_is_fill[at.image];
#pragma unroll 4
  for (int cell = threadIdx.x % 32; cell < BOX_ROWS * BOX_COLS; cell += 32) {
    const int dy = cell / BOX_COLS - OUTER_ROWS, dx = cell % BOX_COLS - OUTER_COLS;
    const bool is_guard = (dy >= -GUARD_ROWS) & (dy <= GUARD_ROWS) & (dx >= -GUARD_COLS) & (dx <= GUARD_COLS);
    const double power = read_power(p, at.image, channel, at.y + dy, at.x + dx);
    if (!is_guard & (zero_is_fill ? power > 0 : power >= 0)) visit(power, dx < 0 || (dx == 0 && dy < 0));
  }
}

struct RingSum {
  double sum;
  u32 count;
};

enum RingPart { WHOLE_RING, LEFT_HALF, RIGHT_HALF };

// The functions from here to `measure_cell` are called by a whole warp with one location.
INLINE RingSum sum_ring(const Params& p, const Location& at, int channel, RingPart part) {
  double sum = 0;
  u32 count = 0;
  visit_ring(p, at, channel, [&](double power, bool is_left_half) {
    if (part == WHOLE_RING || is_left_half == (part == LEFT_HALF)) sum += power, count++;
  });
  return {sum_warp(sum), sum_warp(count)};
}

// The rank-th smallest valid cell, bit by bit: non-negative doubles are ordered like their bit patterns.
INLINE double select_ring_cell(const Params& p, const Location& at, int channel, u32 rank) {
  i64 bits = 0;
#pragma unroll 1
  for (int bit = 62; bit >= 0; bit--) {
    const double pivot = __longlong_as_double(bits | 1LL << bit);
    u32 below_count = 0;
    visit_ring(p, at, channel, [&](double power, bool) { below_count += !(power >= pivot); });
    if (sum_warp(below_count) < rank) bits |= 1LL << bit;
  }
  return __longlong_as_double(bits);
}

// The clutter's power as METHOD estimates it. It is 0 for a ring with no valid cell.
INLINE double estimate_noise(const Params& p, const Location& at, int channel) {
  double noise;
  if constexpr (METHOD == GREATEST || METHOD == SMALLEST) {
    const RingSum left = sum_ring(p, at, channel, LEFT_HALF), right = sum_ring(p, at, channel, RIGHT_HALF);
    const double left_mean = left.sum / left.count, right_mean = right.sum / right.count;
    noise = METHOD == GREATEST ? fmax(left_mean, right_mean) : fmin(left_mean, right_mean);
  } else {
    const RingSum ring = sum_ring(p, at, channel, WHOLE_RING);
    noise = ring.sum / ring.count;
    if constexpr (METHOD == ORDERED) {
      const i64 table_row = p.looks_indices ? p.looks_indices[at.image] : 0;
      if (ring.count)
        noise = select_ring_cell(p, at, channel, p.ranks[ring.count]) /
                p.quantile_ratios[table_row * (RING_CELLS + 1) + ring.count];
    }
  }
  return noise == noise ? noise : 0;
}

struct Measurement {
  double power, noise;
  double score;  // what cells are compared by, of neighbour lane % 9
};

INLINE Measurement measure_cell(const Params& p, const Location& at) {
  const int neighbour = threadIdx.x % 32 % 9, y = at.y + neighbour / 3 - 1, x = at.x + neighbour % 3 - 1;
  if constexpr (!HAS_CHANNELS) {
    const double score = read_power(p, at.image, 0, y, x);
    return {__shfl_sync(ALL_LANES, score, CENTRE), estimate_noise(p, at, 0), score};
  } else {
    double score = 0, total_power = 0, ratio_sum = 0;
    int ratio_count = 0;
    for (int channel = 0; channel < p.channel_count; channel++) {
      const double noise = estimate_noise(p, at, channel), power = read_power(p, at.image, channel, y, x);
      const double term = power / fmax(noise, 1e-200), centre_power = __shfl_sync(ALL_LANES, power, CENTRE);
      const double ratio = centre_power / noise;
      if (term == term) score += term;
      if (centre_power == centre_power) total_power += centre_power;
      if (ratio == ratio) ratio_sum += ratio, ratio_count++;
    }
    return {total_power, total_power / (ratio_sum / ratio_count), score};
  }
}

// Whether a neighbour suppresses the cell. Of equal scores, the first in the stack is the peak.
INLINE bool is_suppressed(const Params& p, const Location& at, double score, int neighbour,
                          double neighbour_score) {
  const int y = wrap_index(at.y + neighbour / 3 - 1, p.height, p.wraps_rows);
  const int x = wrap_index(at.x + neighbour % 3 - 1, p.width, p.wraps_cols);
  return neighbour_score > score || (neighbour_score == score && (y < at.y || (y == at.y && x < at.x)));
}

// The power of a single-channel cell that is a local maximum, else NaN.
INLINE double read_local_maximum(const Params& p, const Location& at) {
  const double power = read_power(p, at.image, 0, at.y, at.x);
  bool is_maximum = true;
#pragma unroll 3
  for (int neighbour = 0; neighbour < 9; neighbour++) {
    const double other = read_power(p, at.image, 0, at.y + neighbour / 3 - 1, at.x + neighbour % 3 - 1);
    is_maximum &= !is_suppressed(p, at, power, neighbour, other);
  }
  return is_maximum ? power : get_nan();
}

INLINE void append_peak(const Params& p, const Location& at, double power) {
  const i64 stack_cell = (at.image * p.height + at.y) * p.width + at.x;
  i64 result_cell = 0;
  for (int axis = 0; axis < p.ndim; axis++)
    result_cell += stack_cell / p.axes[axis].stack_stride % p.axes[axis].size * p.axes[axis].result_stride;
  p.list[atomicAdd(p.total, 1ULL)] = {power, result_cell};
}

extern "C" __global__ void reset_total(const __grid_constant__ Params p) {
  if (threadIdx.x == 0) *p.total = 0;
}
