// The integral image, with one write per output pixel. The image is split into bands of BAND rows, with one
// thread per column of a band. The sum of all rows above a band is stored temporarily in the band's first row
// of `out`.

struct Params {
  Stack pixels;
  Stack out;
  int height;
  int width;
  int bands;
  int blocks_per_row;
};

constexpr int WARPS = THREADS / 32;
static_assert(BAND == 32, "a lane keeps the running sum of one row");

INLINE SUM& get_output_cell(const Params& p, u32 image, int y, int x) {
  return *(SUM*)locate_pixel(p.out, image, y, x);
}

// 1. Each band's column totals go to the first row of the next band.
extern "C" __global__ void sum_bands(const Params p) {
  const u32 flat_band = blockIdx.x / p.blocks_per_row, image = flat_band / (p.bands - 1);
  const int top = flat_band % (p.bands - 1) * BAND, x = blockIdx.x % p.blocks_per_row * THREADS + threadIdx.x;
  if (x >= p.width) return;
  const char* pixels = locate_pixel(p.pixels, image, top, x);
  OPAQUE(pixels);
  SUM total = 0;
#pragma unroll
  for (int row = 0; row < BAND; row++)
    total += SUM(load_value<PIXEL>(pixels + (i64)row * p.pixels.row_stride));
  get_output_cell(p, image, top + BAND, x) = total;
}

// 2. Prefix sums of the totals down each column, with many loads in flight because there are few threads.
extern "C" __global__ void accumulate_bands(const Params p) {
  constexpr int BATCH_SIZE = 32;
  const u32 image = blockIdx.x / p.blocks_per_row;
  const int x = blockIdx.x % p.blocks_per_row * THREADS + threadIdx.x;
  if (x >= p.width) return;
  SUM above = 0, totals[BATCH_SIZE];
  for (int band = 1; band < p.bands; band += BATCH_SIZE) {
#pragma unroll
    for (int k = 0; k < BATCH_SIZE; k++)
      totals[k] = get_output_cell(p, image, min(band + k, p.bands - 1) * BAND, x);
#pragma unroll
    for (int k = 0; k < BATCH_SIZE; k++) {
      above += totals[k];
      if (band + k < p.bands) get_output_cell(p, image, (band + k) * BAND, x) = above;
    }
  }
}

// 3. A block processes a band from left to right, summing down each column and then along each row. Rows and
// columns past the image's end repeat its last ones, and affect no sum that is written.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) integrate_band(const Params p) {
  DYNAMIC_SHARED(memory);
  auto& warp_totals = *(SUM(*)[WARPS][BAND])memory;
  const u32 image = blockIdx.x / p.bands;
  const int top = blockIdx.x % p.bands * BAND;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  SUM row_prefix = 0;  // in lane r: the sum of row r left of the current columns
#pragma unroll 1
  for (int left = 0; left < p.width; left += THREADS) {
    const int x = left + threadIdx.x;
    const char* pixels = locate_pixel(p.pixels, image, top, min(x, p.width - 1));
    char* out = locate_pixel(p.out, image, top, min(x, p.width - 1));
    int row_count = min(p.height - top, BAND);
    OPAQUE_INT(row_count);  // otherwise every row's offset stays in a register throughout the loop
    SUM column = top > 0 && x < p.width ? *(SUM*)out : SUM(0), sums[BAND];
    // Plain loads must precede the barrier, so all are in flight at once. The compiler could defer a
    // `load_value`.
#pragma unroll
    for (int row = 0; row < BAND; row++)
      sums[row] = column += SUM(*(const PIXEL*)(pixels + (i64)min(row, row_count - 1) * p.pixels.row_stride));
    __syncthreads();  // the last totals have been read
#pragma unroll
    for (int row = 0; row < BAND; row++) {
      sums[row] = scan_warp(sums[row]);
      if (lane == 31) warp_totals[warp][row] = sums[row];
    }
    __syncthreads();
    SUM warp_prefix = 0;
#pragma unroll
    for (int other = 0; other < WARPS; other++) {
      if (other == warp) warp_prefix = row_prefix;
      row_prefix += warp_totals[other][lane];
    }
#pragma unroll
    for (int row = 0; row < BAND; row++) {
      const SUM sum = __shfl_sync(ALL_LANES, warp_prefix, row) + sums[row];
      if (x < p.width && row < row_count) *(SUM*)(out + (i64)row * p.out.row_stride) = sum;
    }
  }
}
