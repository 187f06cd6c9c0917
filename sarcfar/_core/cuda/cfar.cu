// The general CFAR kernel: masks and thresholds from ring sums, for every rule but the ordered statistic.
//
// Each term (values, squared values, valid cell counts) is summed in sequence. A term uses WORK_PLANES planes
// and stores its ring sums in the first RESULT_PLANES of them; the next term starts after those.

enum Term { VALUES, VALUE_SQUARES, CELLS };
constexpr int RESULT_PLANES = HALVES ? 2 : 1, WORK_PLANES = RESULT_PLANES + 1;
constexpr int COUNTS_OFFSET = (SQUARES ? 2 : 1) * RESULT_PLANES * PLANE;
constexpr int PLANES_END = COUNTS_OFFSET + (ALWAYS_VALID ? WORK_PLANES - RESULT_PLANES : WORK_PLANES) * PLANE;

constexpr int BAND_ROWS = OUTER_ROWS - GUARD_ROWS, BAND_COLS = OUTER_COLS - GUARD_COLS;
constexpr int COLUMN_HEIGHT = ROWS + 2 * OUTER_ROWS;
constexpr int FULL_RING_CELLS =
    (2 * OUTER_ROWS + 1) * (2 * OUTER_COLS + 1) - (2 * GUARD_ROWS + 1) * (2 * GUARD_COLS + 1);

// A short column is read once into registers, and its validity bits are stored after the planes.
constexpr bool IN_REGISTERS = COLUMN_HEIGHT * sizeof(TERM_TYPE) <= 384;
constexpr int VALID_WORDS = 3;
static_assert(PLANES_END * sizeof(SUM) + VALID_WORDS * SPAN * sizeof(u32) <= SCRATCH_BYTES);

// One column's sums over the full height and over the bands above and below the guard. With HALVES, the two
// bands are stored separately.
template <class ReadTerm>
INLINE void sum_column(ReadTerm read_term, SUM* top) {
  SUM sums[ROWS];
  clear_sums(sums);
  add_windows<BAND_ROWS>(read_term, 0, sums);
  if constexpr (HALVES) {
    store_sums(top + 2 * PLANE, PITCH, sums);
    SUM lower[ROWS];
    clear_sums(lower);
    add_windows<BAND_ROWS>(read_term, OUTER_ROWS + GUARD_ROWS + 1, lower);
    store_sums(top + PLANE, PITCH, lower);
#pragma unroll
    for (int i = 0; i < ROWS; i++) sums[i] += lower[i];
  } else {
    add_windows<BAND_ROWS>(read_term, OUTER_ROWS + GUARD_ROWS + 1, sums);
    store_sums(top + PLANE, PITCH, sums);
  }
  add_windows<2 * GUARD_ROWS + 1>(read_term, BAND_ROWS, sums);
  store_sums(top, PITCH, sums);
}

// Stores a term's ring sums in `planes`, and returns whether the tile's rings contain an invalid pixel.
template <Term TERM>
INLINE bool sum_rings(const Params& p, const Tile& tile, SUM* planes, u32* column_valid_bits) {
  bool all_valid = true;
  const int top_row = tile.y - OUTER_ROWS;
  visit_columns<WORK_PLANES>(tile, planes, [&](int x, int column) {
    const char *pixels = locate_pixel(p.pixels, tile.image, top_row, x),
               *mask = locate_pixel(p.mask, tile.image, top_row, x);
    OPAQUE(pixels);
    if constexpr (MASKED) OPAQUE(mask);
    auto read_column_cell = [&](int k, bool is_inside) {
      const i64 row = is_inside ? k : clamp_row(tile, top_row, k);
      const PIXEL pixel = load_value<PIXEL>(pixels + row * p.pixels.row_stride);
      const bool is_unmasked = !MASKED || load_value<u8>(mask + row * p.mask.row_stride);
      return convert_pixel<TERM_TYPE>(p, pixel, is_unmasked & (row == k));
    };
    const bool is_interior = top_row >= 0 && top_row + COLUMN_HEIGHT <= p.height;
    auto to_term = [](Cell<TERM_TYPE> cell) {
      return TERM == CELLS ? TERM_TYPE(cell.is_valid) : TERM == VALUES ? cell.value : cell.value * cell.value;
    };
    if constexpr (!IN_REGISTERS) {
      auto read_column_term = [&](int k, bool is_inside) {
        const Cell<TERM_TYPE> cell = read_column_cell(k, is_inside);
        all_valid &= cell.is_valid | !(is_inside || is_within(top_row + k, p.height));
        return to_term(cell);
      };
      if (is_interior)
        sum_column([&](int k) { return read_column_term(k, true); }, planes + column);
      else
        sum_column([&](int k) { return read_column_term(k, false); }, planes + column);
    } else if constexpr (TERM == CELLS) {
      const u32 valid_bits[VALID_WORDS] = {column_valid_bits[column], column_valid_bits[SPAN + column],
                                           column_valid_bits[2 * SPAN + column]};
      sum_column([&](int k) { return valid_bits[k / 32] >> k % 32 & 1 ? TERM_TYPE(1) : TERM_TYPE(0); },
                 planes + column);
    } else {
      TERM_TYPE terms[COLUMN_HEIGHT];
      u32 inside_bits[VALID_WORDS], valid_bits[VALID_WORDS] = {};
#pragma unroll
      for (int word = 0; word < VALID_WORDS; word++)
        inside_bits[word] =
            get_range_mask(top_row + 32 * word, p.height) & get_range_mask(32 * word, COLUMN_HEIGHT);
      auto load_column = [&](bool is_inside) {
#pragma unroll
        for (int k = 0; k < COLUMN_HEIGHT; k++) {
          const Cell<TERM_TYPE> cell = read_column_cell(k, is_inside);
          terms[k] = to_term(cell);
          if (cell.is_valid) valid_bits[k / 32] |= 1u << k % 32;
        }
      };
      if (is_interior)
        load_column(true);
      else
        load_column(false);
      if constexpr (TERM == VALUES && !ALWAYS_VALID) {
#pragma unroll
        for (int word = 0; word < VALID_WORDS; word++)
          column_valid_bits[word * SPAN + column] = valid_bits[word],
                                          all_valid &= valid_bits[word] == inside_bits[word];
      }
      sum_column([&](int k) { return terms[k]; }, planes + column);
    }
  });
  const bool has_invalid = __syncthreads_or(!ALWAYS_VALID && TERM == VALUES && !all_valid);

  // In the guard's columns the ring consists of the two bands; in the others it has the full height.
  const int offset = get_segment_offset(tile);
  SUM left[ROWS], right[ROWS];
  if (offset >= 0) {
    auto read_full_sum = [&](int k) { return planes[offset + k]; };
    auto read_band_sum = [&](int k) {
      return HALVES ? planes[PLANE + offset + k] + planes[2 * PLANE + offset + k]
                    : planes[PLANE + offset + k];
    };
    clear_sums(left);
    add_windows<BAND_COLS>(read_full_sum, 0, left);
    add_windows<HALVES ? GUARD_COLS : 2 * GUARD_COLS + 1>(read_band_sum, BAND_COLS, left);
    if constexpr (HALVES) {
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        left[i] += planes[2 * PLANE + offset + OUTER_COLS + i];
        right[i] = planes[PLANE + offset + OUTER_COLS + i];
      }
      add_windows<GUARD_COLS>(read_band_sum, OUTER_COLS + 1, right);
    }
    add_windows<BAND_COLS>(read_full_sum, OUTER_COLS + GUARD_COLS + 1, HALVES ? right : left);
  }
  __syncthreads();  // the results overwrite the column sums
  if (offset >= 0) {
    store_sums(planes + offset, 1, left);
    if (HALVES) store_sums(planes + PLANE + offset, 1, right);
  }
  return has_invalid;
}

// For the rare pixels whose power is outside float32's range: the ring in float64, cell by cell.
__device__ __noinline__ Sums<double> sum_ring_exactly(const Params& p, u32 image, int y, int x) {
  Sums<double> sums = {};
  auto add_cell = [&](int row, int col) {
    const Cell<double> cell = read_cell<double>(p, image, row, col);
    if (HALVES && (col > x || (col == x && row > y)))
      sums.second += cell.value, sums.second_count += cell.is_valid;
    else
      sums.first += cell.value, sums.count += cell.is_valid;
  };
  visit_ring_cells(p, y, x, add_cell, [] { return false; });
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    run_cfar(const __grid_constant__ Params p) {
  visit_tiles(p, [&](const Tile& tile, SUM* planes) {
    u32* column_valid_bits = (u32*)(planes + PLANES_END);
    const bool has_invalid = sum_rings<VALUES>(p, tile, planes, column_valid_bits);
    if constexpr (SQUARES) sum_rings<VALUE_SQUARES>(p, tile, planes + PLANE, column_valid_bits);
    if constexpr (!ALWAYS_VALID) {
      if (has_invalid) sum_rings<CELLS>(p, tile, planes + COUNTS_OFFSET, column_valid_bits);
    }
    __syncthreads();

    // In most tiles every ring is complete, so its cell count and multiplier are constants.
    const bool has_full_rings = !has_invalid && tile.y >= OUTER_ROWS &&
                                tile.y + ROWS + OUTER_ROWS <= p.height && tile.x >= OUTER_COLS &&
                                tile.x + COLS + OUTER_COLS <= p.width;
    auto read_ring_sums = [&](int y, int x, bool is_full_ring = false) {
      const SUM* cell = planes + (y - tile.y) * PITCH + x - tile.x;
      Sums<SUM> sums = {cell[0], HALVES || SQUARES ? cell[PLANE] : SUM(0), 0, 0};
      if (is_full_ring) {
        sums.count = FULL_RING_CELLS / RESULT_PLANES, sums.second_count = HALVES ? sums.count : 0;
      } else if (!ALWAYS_VALID && has_invalid) {
        sums.count = cell[COUNTS_OFFSET];
        if (HALVES) sums.second_count = cell[COUNTS_OFFSET + PLANE];
      } else {
        sums.count = count_ring_cells(p, y, x);
        if (HALVES) {
          const int left = count_overlap(y, OUTER_ROWS, p.height) * min(x, OUTER_COLS) -
                           count_overlap(y, GUARD_ROWS, p.height) * min(x, GUARD_COLS) + min(y, OUTER_ROWS) -
                           min(y, GUARD_ROWS);
          sums.second_count = sums.count - left, sums.count = left;
        }
      }
      return sums;
    };
    constexpr bool SINGLE = !IS_INTEGER<SUM> && sizeof(SUM) == 4;
    auto is_in_range = [](SUM power) { return power >= float(SINGLE_LOW) && power <= float(SINGLE_HIGH); };
    // Most GPUs are slow in float64, so float32 decides the pixels that are not close to their threshold.
    constexpr bool PRESCREEN = !SQUARES && (SINGLE || IS_INTEGER<SUM>);
    auto prescreen_pixel = [&](int y, int x, bool is_full_ring) {
      const Cell<SUM> cell = read_cell<SUM>(p, tile.image, y, x);
      const Sums<SUM> sums = read_ring_sums(y, x, is_full_ring);
      const SUM total =
          !HALVES || (STATISTIC == GREATEST) == (sums.first > sums.second) ? sums.first : sums.second;
      const float left = (float)cell.value * sums.count;
      const float right = __ldg(p.float_table + RESULT_PLANES * sums.count) * (float)total;
      const bool is_detection = left > right * 1.000002f,
                 is_certain = is_detection | (left <= right * 0.999998f);
      const bool is_supported =
          (!HALVES | (sums.count == sums.second_count)) & (!SINGLE | is_in_range(cell.value));
      return Decision{is_detection, cell.is_valid, bool(cell.is_valid & !(is_certain & is_supported))};
    };
    auto decide_pixel = [&](int y, int x) {
      const Cell<SUM> cell = read_cell<SUM>(p, tile.image, y, x);
      if constexpr (SINGLE) {
        if (cell.is_valid && !is_in_range(cell.value)) {
          const double power = read_cell<double>(p, tile.image, y, x).value;
          return Decision{power > 0 && exceeds_threshold(p, power, sum_ring_exactly(p, tile.image, y, x)),
                          true};
        }
      }
      // An invalid cell has power 0, which exceeds no threshold.
      return Decision{
          exceeds_threshold(p, cell.value, read_ring_sums(y, x)) && (DOMAIN == POWER || cell.is_valid),
          cell.is_valid};
    };
    auto compute_limit = [&](int y, int x) {
      const Sums<SUM> sums = read_ring_sums(y, x);
      Fraction fraction = compute_threshold(p, sums);
      if constexpr (SINGLE) {
        if ((sums.count && !is_in_range(sums.first)) || (sums.second_count && !is_in_range(sums.second)))
          fraction = compute_threshold(p, sum_ring_exactly(p, tile.image, y, x));
      }
      return fraction.numerator / fraction.denominator;
    };
    write_tile<PRESCREEN>(p, tile, has_full_rings, prescreen_pixel, decide_pixel, compute_limit);
  });
}
