// The ordered-statistic detector. A pixel is a detection when at least `rank` of its ring's cells are below
// power / multiplier, so a count suffices. Counting stops once too many cells are above.

constexpr int COLUMN_HEIGHT = ROWS + 2 * OUTER_ROWS;
static_assert(COLUMN_HEIGHT * PITCH * sizeof(SUM) <= SCRATCH_BYTES);

// Returns the rank-th smallest valid cell by a read-only quickselect: each pass counts the cells below and at
// the pivot, and picks the next pivot on each side by a hash of the cell's position.
template <class ReadPower>
INLINE double select_cell(const Params& p, int y, int x, int rank, ReadPower read_power) {
  double low = -1, high = get_infinity(), pivot = 0;
  while (true) {
    int below = 0, equal = 0;
    u32 lower_hash = 0, upper_hash = 0;
    double lower = 0, upper = high;
    auto visit_cell = [&](int row, int col) {
      const double cell = read_power(row, col);
      u32 hash = (u32)(row * 4099 + col) * 2654435761u;
      hash = (hash ^ hash >> 15) * 2246822519u;
      below += cell >= 0 && cell < pivot, equal += cell == pivot;
      if (cell > low && cell < pivot && hash >= lower_hash) lower = cell, lower_hash = hash;
      if (cell > pivot && cell < high && hash >= upper_hash) upper = cell, upper_hash = hash;
    };
    visit_ring_cells(p, y, x, visit_cell, [] { return false; });
    if (below >= rank)
      high = pivot, pivot = lower;
    else if (below + equal >= rank)
      return pivot;
    else
      low = pivot, pivot = upper;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) run_ordered_statistic(const Params p) {
  visit_tiles(p, [&](const Tile& tile, SUM* plane) {
    const int top = tile.y - OUTER_ROWS, left = tile.x - OUTER_COLS;
    bool all_valid = true;
    for (int index = threadIdx.x; index < COLUMN_HEIGHT * SPAN; index += THREADS) {
      const int row = index / SPAN, col = index % SPAN;
      if (!is_within(top + row, p.height) || !is_within(left + col, p.width)) continue;
      const Cell<SUM> cell = read_cell<SUM>(p, tile.image, top + row, left + col);
      plane[row * PITCH + col] = cell.is_valid ? cell.value : -1;
      all_valid &= cell.is_valid;
    }
    const bool has_invalid = __syncthreads_or(!all_valid);

    auto read_power = [&](int y, int x) { return plane[(y - top) * PITCH + x - left]; };
    auto count_valid_cells = [&](int y, int x) {
      if (!has_invalid) return count_ring_cells(p, y, x);
      int count = 0;
      visit_ring_cells(
          p, y, x, [&](int row, int col) { count += read_power(row, col) >= 0; }, [] { return false; });
      return count;
    };
    auto decide_pixel = [&](int y, int x) {
      const double power = read_power(y, x);
      if (power <= 0) return Decision{false, power == 0};
      const int count = count_valid_cells(y, x), max_above = count - (int)p.node[count];
      const double multiplier = p.table[count];
      int above = 0;
      auto visit_cell = [&](int row, int col) { above += read_power(row, col) * multiplier >= power; };
      visit_ring_cells(p, y, x, visit_cell, [&] { return above > max_above; });
      return Decision{above <= max_above, true};
    };
    auto compute_limit = [&](int y, int x) {
      const int count = count_valid_cells(y, x);
      return p.table[count] * (count ? select_cell(p, y, x, (int)p.node[count], read_power) : 0);
    };
    write_tile<false>(p, tile, false, nullptr, decide_pixel, compute_limit);
  });
}
