// Lists peaks by cell averaging with a small ring, without writing a mask.

constexpr int HALO_ROWS = TILE_ROWS == 1 ? 0 : OUTER_ROWS + !OUTER_ROWS, HALO_COLS = OUTER_COLS + !OUTER_COLS;
constexpr int TILE_PITCH = TILE_COLS + 2 * HALO_COLS, PLANE_CELLS = (TILE_ROWS + 2 * HALO_ROWS) * TILE_PITCH;

struct SharedTile {
  u32 candidate_count;
  float power[PLANE_CELLS];  // 0 for no data; positive values are clamped to [SINGLE_LOW, SINGLE_HIGH]
  u16 candidates[TILE_ROWS * TILE_COLS];
};
static_assert(sizeof(SharedTile) == SHARED_BYTES);

INLINE const float* get_tile_cell(const SharedTile& tile, int cell) {
  return tile.power + (cell / TILE_COLS + HALO_ROWS) * TILE_PITCH + cell % TILE_COLS + HALO_COLS;
}

// Rounding is monotonic, so a local maximum in float64 is also one here, possibly with ties.
INLINE bool is_rounded_maximum(const float* centre) {
  float max_neighbour = fmaxf(centre[-1], centre[1]);
  if constexpr (HALO_ROWS > 0) {
#pragma unroll
    for (int dx = -1; dx <= 1; dx++)
      max_neighbour = fmaxf(max_neighbour, fmaxf(centre[dx - TILE_PITCH], centre[dx + TILE_PITCH]));
  }
  return (*centre > 0) & (*centre >= max_neighbour);
}

// False only if part of the ring already proves that the cell is below its threshold. For clutter, about a
// third of the ring does. The margins cover the clamping and the rounding of a float32 sum.
INLINE bool passes_prescreen(const float* centre, float max_sum_ratio) {
  if (*centre >= float(SINGLE_HIGH)) return true;
  const float max_sum = *centre * max_sum_ratio * 1.001f + 1e-24f;
  float sum = 0;
#pragma unroll 1
  for (int dy = -OUTER_ROWS; dy <= OUTER_ROWS && !(sum > max_sum); dy++) {
    const float* row = centre + dy * TILE_PITCH;
#pragma unroll 16
    for (int dx = GUARD_COLS + 1; dx <= OUTER_COLS; dx++) sum += row[-dx] + row[dx];
    if (dy < -GUARD_ROWS || dy > GUARD_ROWS) {
#pragma unroll 16
      for (int dx = -GUARD_COLS; dx <= GUARD_COLS; dx++) sum += row[dx];
    }
  }
  return !(sum > max_sum);
}

// A block takes a tile. Only local maxima need a threshold, and a float32 prescreen rejects nearly all of
// them. A warp decides each remaining one in float64, by the comparison of the CFAR kernels.
extern "C" __global__ void __launch_bounds__(THREADS, 4) detect_and_list(const __grid_constant__ Params p) {
  DYNAMIC_SHARED(shared);
  SharedTile& tile = *(SharedTile*)shared;
  const u32 tiles_across = (p.width + TILE_COLS - 1) / TILE_COLS;
  const u32 tiles_down = (p.height + TILE_ROWS - 1) / TILE_ROWS;
  const int left = blockIdx.x % tiles_across * TILE_COLS;
  const int top = blockIdx.x / tiles_across % tiles_down * TILE_ROWS;
  const i64 image = blockIdx.x / tiles_across / tiles_down;

  if (threadIdx.x == 0) tile.candidate_count = 0;
#pragma unroll 8
  for (int first = 0; first < PLANE_CELLS; first += THREADS) {
    const int cell = min(first + (int)threadIdx.x, PLANE_CELLS - 1);
    const double power =
        read_power(p, image, 0, top - HALO_ROWS + cell / TILE_PITCH, left - HALO_COLS + cell % TILE_PITCH);
    const float clamped = min(max((float)power, float(SINGLE_LOW)), float(SINGLE_HIGH));
    if (first + (int)threadIdx.x < PLANE_CELLS) tile.power[cell] = power > 0 ? clamped : 0;
  }
  __syncthreads();

  for (int cell = threadIdx.x; cell < TILE_ROWS * TILE_COLS; cell += THREADS) {
    const bool is_inside = (top + cell / TILE_COLS < p.height) & (left + cell % TILE_COLS < p.width);
    if (is_inside & is_rounded_maximum(get_tile_cell(tile, cell)))
      tile.candidates[atomicAdd(&tile.candidate_count, 1u)] = cell;
  }
  __syncthreads();

  const u32 lane = threadIdx.x % 32, candidate_count = tile.candidate_count;
  for (u32 first = threadIdx.x - lane; first < candidate_count; first += THREADS) {
    const bool is_candidate =
        first + lane < candidate_count &&
        passes_prescreen(get_tile_cell(tile, tile.candidates[first + lane]), (float)p.max_sum_ratio);
    for (u32 lanes = __ballot_sync(ALL_LANES, is_candidate); lanes; lanes &= lanes - 1) {
      const int cell = tile.candidates[first + __ffs(lanes) - 1];
      const Location at = {image, top + cell / TILE_COLS, left + cell % TILE_COLS};
      const double power = read_local_maximum(p, at);
      const RingSum ring = sum_ring(p, at, 0, WHOLE_RING);
      if (lane == 0 && power * ring.count > p.multipliers[ring.count] * ring.sum) append_peak(p, at, power);
    }
  }
}
