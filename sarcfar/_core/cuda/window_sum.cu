// Box sums, by the same column and row windows as the rings.

struct Params {
  Stack pixels;
  Stack out;
  char* spill;
  int height;
  int width;
  u32 tiles;
};

static_assert(PLANE * sizeof(SUM) <= SCRATCH_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) run_window_sum(const Params p) {
  visit_tiles(p, [&](const Tile& tile, SUM* plane) {
    SUM sums[ROWS];
    const int top_row = tile.y - OUTER_ROWS;
    visit_columns<1>(tile, plane, [&](int x, int column) {
      const char* pixels = locate_pixel(p.pixels, tile.image, top_row, x);
      OPAQUE(pixels);
      auto read_pixel = [&](int k) { return load_value<PIXEL>(pixels + (i64)k * p.pixels.row_stride); };
      auto read_padded_pixel = [&](int k) {
        const int row = clamp_row(tile, top_row, k);
        const PIXEL pixel = read_pixel(row);
        return SUM(row == k ? pixel : PIXEL(0));
      };
      clear_sums(sums);
      if (top_row >= 0 && top_row + ROWS + 2 * OUTER_ROWS <= p.height)
        add_windows<2 * OUTER_ROWS + 1>([&](int k) { return SUM(read_pixel(k)); }, 0, sums);
      else
        add_windows<2 * OUTER_ROWS + 1>(read_padded_pixel, 0, sums);
      store_sums(plane + column, PITCH, sums);
    });
    __syncthreads();
    const int offset = get_segment_offset(tile);
    clear_sums(sums);
    if (offset >= 0) add_windows<2 * OUTER_COLS + 1>([&](int k) { return plane[offset + k]; }, 0, sums);
    __syncthreads();
    if (offset >= 0) store_sums(plane + offset, 1, sums);
    __syncthreads();
    for (int index = threadIdx.x; index < ROWS * COLS; index += THREADS) {
      const int row = index / COLS, col = index % COLS;
      if (tile.y + row < p.height && tile.x + col < p.width)
        *(SUM*)locate_pixel(p.out, tile.image, tile.y + row, tile.x + col) = plane[row * PITCH + col];
    }
  });
}
