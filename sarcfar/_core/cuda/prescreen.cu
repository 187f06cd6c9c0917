// The ship finder's prescreen, before and after its CFAR step. The CPU equivalents are in `_objects`:
// `band.py` (cell power), `background.py` (censoring) and `seeds.py`. The arithmetic has the same order.
// Each warp processes one block of 32 x 32 cells, with one column per lane.

struct Params {
  Stack pixels;
  Stack mask;  // data is null if no pixel is masked
  float* cells;
  u8* uncensored;
  const u8* flagged;
  u32* seeds;  // the seed count, then for each seed its flat cell index and the bits of its CFAR ratio
  double nodata;  // NaN if there is none
  double floor;
  double saturation;
  double outlier_ratio;
  double ridge_fraction;
  double min_excess;
  int height;
  int width;
  int rows;
  int cols;
  int core_top;
  int core_bottom;
  int core_left;
  int core_right;
  int guard_radius;
  int outer_radius;
  u32 block_count;
};

static_assert(BLOCK_SIDE == 32 && 2 * SEED_RADIUS + 1 <= 32);

constexpr float MAX_POWER = 1e30f;

#ifdef __CUDA_ARCH__
INLINE int count_bits(u32 bits) { return __popc(bits); }
#else  // in the test harness
INLINE int count_bits(u32 bits) { return __builtin_popcount(bits); }
#endif

INLINE float make_nan() { return __uint_as_float(0x7fc00000u); }

struct Block {
  u32 image;
  int top, left;
  i64 image_offset;  // in cells
};

// Return false for the surplus warps of the last thread block.
INLINE bool locate_block(const Params& p, Block& block) {
  const u32 index = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const u32 block_rows = (p.rows + 31) / 32, block_cols = (p.cols + 31) / 32;
  block.image = index / block_cols / block_rows;
  block.top = index / block_cols % block_rows * 32;
  block.left = index % block_cols * 32;
  block.image_offset = (i64)block.image * p.rows * p.cols;
  return index < p.block_count;
}

INLINE float decode_half(u32 bits) {
  if ((bits & 0x7c00) == 0x7c00) return make_nan();  // infinity is invalid too
  return __uint_as_float((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * __uint_as_float(0x77800000u);
}

// Store the pixel's value, or its magnitude if complex, and return whether it is finite and not `nodata`.
INLINE bool read_value(const Params& p, const char* address, float& value) {
  using Real = Conditional<sizeof(PIXEL) <= 2 || (sizeof(PIXEL) == 4 && !IS_INTEGER<PIXEL>), float, double>;
  const PIXEL stored = *(const PIXEL*)address;
  const Real real = IS_HALF ? Real(decode_half(u32(stored))) : Real(stored);
  const bool is_finite = fabs(real) < Real(get_infinity());
  if (IS_COMPLEX) {
    const double imaginary = ((const PIXEL*)address)[1];
    value = float(sqrt(double(real) * real + imaginary * imaginary));
    return is_finite && fabs(imaginary) < get_infinity() && (real != Real(p.nodata) || imaginary != 0);
  }
  value = float(real);
  return is_finite && real != Real(p.nodata);
}

INLINE float compute_cell(const Params& p, u32 image, int row, int col) {
  float total = 0, count = 0;
  for (int j = 0; j < CELL_COLS; j++) {
    float column_total = 0;
    for (int i = 0; i < CELL_ROWS; i++) {
      const int y = row * CELL_ROWS + i, x = col * CELL_COLS + j;
      if (y >= p.height || x >= p.width) continue;
      float value, power;
      bool is_valid = read_value(p, locate_pixel(p.pixels, image, y, x), value);
      if (p.mask.data) is_valid &= load_value<u8>(locate_pixel(p.mask, image, y, x)) != 0;
      if (SCALE == DB) {
        power = float(exp(double(value * 0.23025850929940457f)));
      } else {
        is_valid &= (value != 0 || float(p.nodata) != 0) && (SCALE != AMPLITUDE || value >= 0);
        power = SCALE == AMPLITUDE ? value * value : value > 0 ? value : 0.0f;
      }
      column_total += is_valid ? (power < MAX_POWER ? power : MAX_POWER) : 0.0f;
      count += is_valid ? 1.0f : 0.0f;
    }
    total += column_total;
  }
  return count > 0 ? total / count : make_nan();
}

// The lower median of every fourth valid cell in both directions, or infinity if there are fewer than 4.
INLINE double compute_block_median(const Params& p, const Block& block) {
  const int lane = threadIdx.x % 32;
  u32 samples[2];  // Non-negative floats have the same order as their bits, and NaN sorts last.
  int count = 0;
  for (int half = 0; half < 2; half++) {
    const int row = block.top + 16 * half + lane / 8 * 4, col = block.left + lane % 8 * 4;
    const bool is_inside = row < p.rows && col < p.cols;
    const float cell = is_inside ? p.cells[block.image_offset + (i64)row * p.cols + col] : make_nan();
    samples[half] = __float_as_uint(cell);
    count += count_bits(__ballot_sync(ALL_LANES, cell == cell));
  }
  if (count < 4) return get_infinity();
  u32 median = 0;
  for (int bit = 30; bit >= 0; bit--) {
    const u32 trial = median | 1u << bit;
    int below_count = count_bits(__ballot_sync(ALL_LANES, samples[0] < trial));
    below_count += count_bits(__ballot_sync(ALL_LANES, samples[1] < trial));
    if (below_count <= (count - 1) / 2) median = trial;
  }
  return __uint_as_float(median);
}

// Write `cells` and `uncensored`, and reset the seed count.
extern "C" __global__ void __launch_bounds__(THREADS) compute_cells(const Params p) {
  if (blockIdx.x == 0 && threadIdx.x == 0) p.seeds[0] = 0;
  Block block;
  if (!locate_block(p, block)) return;
  const int col = block.left + threadIdx.x % 32, row_count = col < p.cols ? min(32, p.rows - block.top) : 0;
  const i64 first = block.image_offset + (i64)block.top * p.cols + col;
  for (int i = 0; i < row_count; i++)
    p.cells[first + (i64)i * p.cols] = compute_cell(p, block.image, block.top + i, col);
  __syncwarp();
  const double level = fmax(compute_block_median(p, block), p.floor);
  const float limit = float(fmin(p.outlier_ratio * level, fmax(0.95 * p.saturation, 1.5 * level)));
  for (int i = 0; i < row_count; i++)
    p.uncensored[first + (i64)i * p.cols] = p.cells[first + (i64)i * p.cols] <= limit;
}

// One image's cells, addressed relative to a candidate seed.
struct Neighbourhood {
  const float* cells;
  const u8* uncensored;
  int row, col, rows, cols;

  INLINE bool contains(int down, int right) const {
    return is_within(row + down, rows) && is_within(col + right, cols);
  }
  INLINE i64 get_index(int down, int right) const { return (i64)(row + down) * cols + col + right; }
  INLINE float get_power(int down, int right) const {
    return contains(down, right) ? cells[get_index(down, right)] : make_nan();
  }
  INLINE bool is_uncensored(int down, int right) const {
    return contains(down, right) && uncensored[get_index(down, right)];
  }
};

INLINE Neighbourhood make_neighbourhood(const Params& p, const Block& block, int row, int col) {
  return {p.cells + block.image_offset, p.uncensored + block.image_offset, row, col, p.rows, p.cols};
}

// Ties go to the earlier cell in row-major order.
INLINE bool is_dominant(float power, int down, int right, float peak) {
  return power > peak || (power == peak && (down < 0 || (down == 0 && right < 0)));
}

INLINE bool is_local_maximum(const Neighbourhood& around, float peak) {
  for (int down = -2; down <= 2; down++)
    for (int right = -2; right <= 2; right++)
      if (is_dominant(around.get_power(down, right), down, right, peak)) return false;
  return true;
}

// All lanes of a warp call the next three functions together, for the same candidate.

// Flood fill of the ridge, with one row per lane and one column per bit.
INLINE bool is_ridge_maximum(const Params& p, const Neighbourhood& around, float peak) {
  const int lane = threadIdx.x % 32, down = lane - SEED_RADIUS;
  u32 ridge = 0, dominant = 0;
  for (int bit = 0; bit <= 2 * SEED_RADIUS && down <= SEED_RADIUS; bit++) {
    const float power = around.get_power(down, bit - SEED_RADIUS);
    ridge |= u32(power > p.ridge_fraction * peak) << bit;
    dominant |= u32(is_dominant(power, down, bit - SEED_RADIUS, peak)) << bit;
  }
  u32 filled = down == 0 ? 1u << SEED_RADIUS : 0;
  while (true) {
    // Lane 31 is always empty, so the rotation does not connect the first and last rows.
    u32 dilated = filled | __shfl_sync(ALL_LANES, filled, (lane + 1) % 32);
    dilated |= __shfl_sync(ALL_LANES, filled, (lane + 31) % 32);
    const u32 added = (dilated | dilated << 1 | dilated >> 1) & ridge & ~filled;
    if (__ballot_sync(ALL_LANES, (added & dominant) != 0)) return false;
    if (!__ballot_sync(ALL_LANES, added != 0)) return true;
    filled |= added;
  }
}

// The approximation in `_objects/approximate.py`.
INLINE float approximate_cube_root(float value) {
  const float x = value < 1e-30f ? 1e-30f : value, third = float(1.0 / 3);
  float root = __uint_as_float(u32(float(int(__float_as_uint(x))) * third + float(0.66621 * 0x3f800000)));
  for (int step = 0; step < 2; step++) root = (root + root + x / (root * root)) * third;
  return root;
}

INLINE bool is_extended(const Params& p, const Neighbourhood& around) {
  constexpr int NEAR_SIDE = 2 * NEAR_RADIUS + 1;
  const int lane = threadIdx.x % 32, stride = p.outer_radius / SEED_RADIUS;
  u32 censored_count = 0;
  for (int k = lane; k < NEAR_SIDE * NEAR_SIDE; k += 32) {
    const int down = k / NEAR_SIDE - NEAR_RADIUS, right = k % NEAR_SIDE - NEAR_RADIUS;
    censored_count += around.get_power(down, right) > 0 && !around.is_uncensored(down, right);
  }
  if (sum_warp(censored_count) > NEAR_RADIUS) return true;

  double level = get_infinity(), sigma = get_infinity();
  for (int quadrant = 0; quadrant < 4; quadrant++) {
    const int top = quadrant / 2 ? 1 : -SEED_RADIUS, height = SEED_RADIUS + 1 - quadrant / 2;
    const int left = quadrant % 2 ? 1 : -SEED_RADIUS, width = SEED_RADIUS + 1 - quadrant % 2;
    u32 count = 0;
    double total = 0, squares = 0;
    for (int k = lane; k < height * width; k += 32) {
      const int down = top + k / width, right = left + k % width;
      const bool is_near =
          is_within(down + NEAR_RADIUS, NEAR_SIDE) && is_within(right + NEAR_RADIUS, NEAR_SIDE);
      if (is_near || !around.is_uncensored(down * stride, right * stride)) continue;
      const float root = approximate_cube_root(around.get_power(down * stride, right * stride));
      count++, total += root, squares += root * root;
    }
    count = sum_warp(count), total = sum_warp(total), squares = sum_warp(squares);
    if (count < 30) continue;
    const double mean = total / count;
    level = fmin(level, mean);
    sigma = fmin(sigma, sqrt(fmax(squares / count - mean * mean, 0.0)));
  }
  if (!(level < get_infinity())) return true;

  double excess = 0;
  for (int k = lane; k < NEAR_SIDE * NEAR_SIDE; k += 32) {
    const float power = around.get_power(k / NEAR_SIDE - NEAR_RADIUS, k % NEAR_SIDE - NEAR_RADIUS);
    const double sigmas = (approximate_cube_root(power) - level) / sigma;
    if (power == power && sigmas > 2) excess += (sigmas - 2) * (sigmas - 2);
  }
  return sum_warp(excess) > p.min_excess;
}

// The candidate's power divided by the mean of the uncensored cells in its CFAR ring.
INLINE float compute_ring_ratio(const Params& p, const Neighbourhood& around, float peak) {
  const int lane = threadIdx.x % 32, guard_side = 2 * p.guard_radius + 1;
  u32 count = 0;
  double total = 0;
  for (int down = -p.outer_radius; down <= p.outer_radius; down++)
    for (int right = lane - p.outer_radius; right <= p.outer_radius; right += 32) {
      if (is_within(down + p.guard_radius, guard_side) && is_within(right + p.guard_radius, guard_side))
        continue;
      if (around.is_uncensored(down, right)) count++, total += around.get_power(down, right);
    }
  count = sum_warp(count), total = sum_warp(total);
  return float(double(peak) * count / total);
}

// Append the seeds within the core to `seeds`, in any order. Censored seeds have an infinite ratio.
extern "C" __global__ void __launch_bounds__(THREADS) find_seeds(const Params p) {
  Block block;
  if (!locate_block(p, block)) return;
  const int lane = threadIdx.x % 32, col = block.left + lane;
  u32 candidate_rows = 0;
  if (col >= p.core_left && col < p.core_right) {
    for (int row = max(block.top, p.core_top); row < min(block.top + 32, p.core_bottom); row++) {
      const i64 index = block.image_offset + (i64)row * p.cols + col;
      candidate_rows |= u32((__ldg(p.flagged + index) != 0) | !p.uncensored[index]) << (row - block.top);
    }
  }
  for (u32 pending = candidate_rows; pending; pending &= pending - 1) {
    const int i = __ffs(pending) - 1;
    const Neighbourhood around = make_neighbourhood(p, block, block.top + i, col);
    const float peak = around.get_power(0, 0);
    if (!(peak > float(2 * p.floor) && is_local_maximum(around, peak))) candidate_rows &= ~(1u << i);
  }

  for (u32 lanes = __ballot_sync(ALL_LANES, candidate_rows != 0); lanes; lanes &= lanes - 1) {
    const int j = __ffs(lanes) - 1;
    for (u32 pending = __shfl_sync(ALL_LANES, candidate_rows, j); pending; pending &= pending - 1) {
      const int row = block.top + __ffs(pending) - 1;
      const Neighbourhood around = make_neighbourhood(p, block, row, block.left + j);
      const float peak = around.get_power(0, 0);
      if (!is_ridge_maximum(p, around, peak)) continue;
      if (!(peak > 0.9 * p.saturation || is_extended(p, around))) continue;
      const bool is_censored = !around.is_uncensored(0, 0);
      const float ratio = is_censored ? float(get_infinity()) : compute_ring_ratio(p, around, peak);
      if (lane == 0) {
        u32* seed = p.seeds + 1 + 2 * (i64)atomicAdd(p.seeds, 1u);
        seed[0] = u32(block.image_offset + around.get_index(0, 0));
        seed[1] = __float_as_uint(ratio);
      }
    }
  }
}
