// Stage 1 of the sliding-window kernel (see `sliding_window.cu`): column sums.

struct Params {
  Stack pixels;
  Stack mask;
  Stack out;
  u8* detections;  // with PACKED, the output is bits here instead of bytes in `out`
  u8* valid;
  const double* table;
  const char* inverses;  // an Inverse for each number of cells N: N / table[N]
  double nodata;
  int height;
  int width;
  int band_rows;
  int bands;
  int strips;
  int halo;  // columns on each side of a strip that are thresholded only for morphology: 8 or 0
};

constexpr int THREADS = 32 * WARPS, ROWS = WARPS * ROWS_PER_WARP;
constexpr int STRIP_COLS = 32 * LANE_COLS;
constexpr int MARGIN = round_up(OUTER_COLS + 1, LANE_COLS),
              SPAN = MARGIN + STRIP_COLS + round_up(OUTER_COLS, 4);
static_assert(SPAN <= 4 * THREADS);
static_assert(ALWAYS_VALID || 2 * OUTER_ROWS + 1 <= 255, "a column's count of valid cells is a byte");

constexpr u32 ONES = 0x01010101;

// Extracts cell `index` of a packed array of 8- or 16-bit cells from the word that contains it.
template <class T>
INLINE u32 extract_cell(u32 word, int index) {
  return __byte_perm(word, 0, sizeof(T) == 1 ? 0x4440 + index % 4 : index % 2 ? 0x4432 : 0x4410);
}

// A row of the span in shared memory. A thread writes four columns at once, and a lane reads its LANE_COLS in
// packs of 16 bytes. All lanes' first packs are stored first, then their second packs, so that neither writes
// nor reads have bank conflicts.
template <class T>
struct alignas(16) SharedRow {
  static constexpr int PACK = 16 / sizeof(T) < LANE_COLS ? 16 / sizeof(T) : LANE_COLS;
  static constexpr int PACKS = LANE_COLS / PACK, SHIFT = PACKS > 1 ? 8 / PACKS : 1;
  static constexpr int PITCH = round_up(round_up(SPAN, LANE_COLS) / LANE_COLS + SHIFT, 2 * SHIFT) - SHIFT;
  T cells[PACKS * PITCH * PACK];

  static constexpr __device__ int get_index(u32 column) {
    return (column % LANE_COLS / PACK * PITCH + column / LANE_COLS) * PACK + column % PACK;
  }
  INLINE T& operator[](int column) { return cells[get_index(column)]; }

  // `column` is a multiple of 4, and `quad` is of any type that holds four cells.
  template <class Cells>
  INLINE void write_quad(int column, const Cells& quad) {
    static_assert(sizeof quad == 4 * sizeof(T));
    constexpr int STEP = PACK < 4 ? PACK : 4;
    Words<STEP * sizeof(T)> parts[4 / STEP];
    memcpy(parts, &quad, sizeof quad);
#pragma unroll
    for (int k = 0; k < 4 / STEP; k++)
      store_shared(cells + get_index(column) + k * PACK * PITCH, parts[k]);
  }

  // Returns the 32- or 64-bit word that contains the cell `offset` columns from this lane's first pixel. The
  // compiler loads each pack once.
  INLINE auto read_lane_word(int lane, int offset) const {
    using Word = Conditional<sizeof(T) < 4, u32, T>;
    const int column = MARGIN + offset;
    const T* first = cells + get_index(column - column % PACK) + lane * PACK;
    const auto pack = *(const Pack<Word, PACK * sizeof(T) / sizeof(Word)>*)first;
    return pack.values[column % PACK * sizeof(T) / sizeof(Word)];
  }

  INLINE auto read_lane_cell(int lane, int offset) const {
    if constexpr (sizeof(T) < 4)
      return extract_cell<T>(read_lane_word(lane, offset), MARGIN + offset);
    else
      return read_lane_word(lane, offset);
  }
};

// The output of stage 1 for one image row. A cell's magnitude is its amplitude or, in other scales, its
// power. It is 0 where the cell is invalid.
struct RowBuffer {
  SharedRow<SUM> outer, guard;
  SharedRow<PIXEL> magnitudes;
#if !ALWAYS_VALID
  SharedRow<u8> outer_counts, guard_counts, valid_bytes;
#endif
};

// Four neighbouring cells. Small integers stay packed, since one instruction then serves several.
using Quad = Pack<Conditional<INTEGERS, u32, float>, sizeof(PIXEL)>;
struct QuadCells {
  Quad magnitudes;
  u32 valid_bytes;  // a byte for each, 1 or 0
};

INLINE u32 flag_nonzero_bytes(u32 bytes) { return (((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) >> 7 & ONES; }

template <class T>
INLINE T to_magnitude(T pixel) {
  // A magnitude of 0 is never a detection, so a dB pixel that underflows float32 is clamped above 0.
  if constexpr (SCALE == DB)
    return fmaxf(to_power(pixel), 1e-37f);
  else
    return SCALE == AMPLITUDE ? pixel : to_power(pixel);
}

// Converts pixels to magnitudes. `mask_bytes` has a byte per pixel; with ALL_UNMASKED, all are known to be 1.
template <bool ALL_UNMASKED>
INLINE QuadCells to_cells(const Params& p, Quad quad, u32 mask_bytes) {
  u32 valid_bytes = mask_bytes;
#if INTEGERS
  const u32 nodata = NODATA_IS_ZERO ? 0 : (u32)p.nodata * (sizeof(PIXEL) == 1 ? ONES : 0x10001);
  constexpr int LAST = sizeof(PIXEL) - 1;
  if (HAS_NODATA && sizeof(PIXEL) == 1) valid_bytes &= flag_nonzero_bytes(quad.values[0] ^ nodata);
  if (HAS_NODATA && sizeof(PIXEL) == 2) {
    const u32 data = __byte_perm(__vminu2(quad.values[0] ^ nodata, 0x10001),
                                 __vminu2(quad.values[LAST] ^ nodata, 0x10001), 0x6420);
    valid_bytes = ALL_UNMASKED ? data : valid_bytes & data;
  }
  if (!ALL_UNMASKED || (HAS_NODATA && !NODATA_IS_ZERO)) {
    const u32 keep_mask = valid_bytes * 255;
    quad.values[0] &= sizeof(PIXEL) == 1 ? keep_mask : __byte_perm(keep_mask, 0, 0x1100);
    if (sizeof(PIXEL) == 2) quad.values[LAST] &= __byte_perm(keep_mask, 0, 0x3322);
  }
#else
  valid_bytes = 0;
#pragma unroll
  for (int k = 0; k < 4; k++) {
    const bool is_valid = is_data(p, quad.values[k]) & (ALL_UNMASKED || mask_bytes >> 8 * k & 1);
    // Without the optimization barrier, the compiler selects both words of the double.
    quad.values[k] = make_opaque(is_valid ? to_magnitude(quad.values[k]) : 0);
    add_if(is_valid, valid_bytes, 1u << 8 * k);
  }
#endif
  return {quad, valid_bytes};
}

// sums += the powers of `entering` - the powers of `leaving`. For integers, a² - b² is (a + b)(a - b).
INLINE void update_sums(SUM (&sums)[4], const QuadCells& entering, const QuadCells& leaving) {
#pragma unroll
  for (int k = 0; k < 4; k++) {
    const auto added_word = entering.magnitudes.values[k * sizeof(PIXEL) / 4],
               removed_word = leaving.magnitudes.values[k * sizeof(PIXEL) / 4];
#if INTEGERS
    constexpr int PLUS = 0x0101, MINUS = 0xff01;  // the signed bytes (1, 1) and (1, -1)
    int sum, difference;
    if constexpr (sizeof(PIXEL) == 1) {
      const u32 pairs = __byte_perm(added_word, removed_word, k < 2 ? 0x5140 : 0x7362);
      sum = dot_bytes(pairs, PLUS << k % 2 * 16, 0),
      difference = dot_bytes(pairs, u32(MINUS) << k % 2 * 16, 0);
    } else {
      const u32 pair = __byte_perm(added_word, removed_word, k % 2 ? 0x7632 : 0x5410);
      sum = dot_halves(pair, PLUS), difference = dot_halves(pair, MINUS);
    }
    sums[k] += Conditional<sizeof(SUM) == 4, int, i64>(sum) * difference;
#else
    const double added = added_word, removed = removed_word;
    sums[k] =
        SCALE == AMPLITUDE ? fma(-removed, removed, fma(added, added, sums[k])) : sums[k] + added - removed;
#endif
  }
}

// One thread's four columns, with their sums over the outer box's rows and over the guard's.
struct Columns {
  int column;                 // in the span
  int count;                  // columns inside the image, 0 to 4
  const char *pixels, *mask;  // in row 0
  SUM outer[4] = {}, guard[4] = {};
  u32 outer_counts = 0, guard_counts = 0;  // a byte for each column
  int max_sum_high_word = 0;               // for floats, the high word of the greatest sum so far

  // Columns inside the image are assigned to the first threads, so that they fill whole warps.
  INLINE Columns(const Params& p, u32 image, int left) {
    column = (4 * threadIdx.x + max(MARGIN - left, 0)) % SPAN;
    const int x = left - MARGIN + column;
    count = 4 * threadIdx.x < SPAN && is_within(x, p.width) ? min(p.width - x, 4) : 0;
    pixels = locate_pixel(p.pixels, image, 0, count ? x : 0),
    mask = locate_pixel(p.mask, image, 0, count ? x : 0);
  }

  // Loads four cells of type T and returns them as `Cells`.
  template <bool EDGE, class T, class Cells>
  INLINE Cells read_quad(const char* address) const {
    Words<sizeof(Cells)> words;
    if constexpr (ALIGNED) {
      words = load_value<Words<sizeof(Cells)>>(address);
    } else {
      u32 parts[sizeof(T)] = {};
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const u32 cell = load_value<Words<sizeof(T)>>(address + sizeof(T) * (EDGE ? min(k, count - 1) : k));
        parts[k * sizeof(T) / 4] += cell << k * sizeof(T) % 4 * 8;
      }
      memcpy(&words, parts, sizeof words);
    }
    Cells quad;
    memcpy(&quad, &words, sizeof quad);
    return quad;
  }

  // Without EDGE, the cells must be inside the image. With EDGE, addresses are clamped and the values
  // discarded, because conditional loads would be serialized.
  template <bool EDGE>
  INLINE QuadCells read_cells(const Params& p, int y, bool is_enabled = true) const {
    const int row = EDGE ? min(max(y, 0), p.height - 1) : y;
    u32 mask_bytes = !EDGE ? ONES : !(is_enabled & (row == y)) ? 0 : ALIGNED ? ONES : ONES >> 8 * (4 - count);
    if constexpr (MASKED)
      mask_bytes &= flag_nonzero_bytes(read_quad<EDGE, u8, u32>(mask + (i64)row * p.mask.row_stride));
    const auto quad = read_quad<EDGE, PIXEL, Quad>(pixels + (i64)row * p.pixels.row_stride);
    return to_cells<(!EDGE && !MASKED)>(p, quad, mask_bytes);
  }

  // Reads row y, which must be known to be valid, without a validity check.
  INLINE QuadCells read_valid_cells(const Params& p, int y) const {
    Quad quad = read_quad<false, PIXEL, Quad>(pixels + (i64)y * p.pixels.row_stride);
#pragma unroll
    for (int k = 0; k < sizeof(PIXEL); k++) quad.values[k] = to_magnitude(quad.values[k]);
    return {quad, ONES};
  }

  // Whether the columns have no invalid cell, nor one outside the image, in the outer box's rows.
  INLINE bool is_fully_valid() const { return !count || outer_counts == (2 * OUTER_ROWS + 1) * ONES; }

  INLINE void update_max_sum() {
#pragma unroll
    for (int k = 0; k < 4 && !INTEGERS; k++)
      max_sum_high_word = max(max_sum_high_word, __double2hiint(outer[k]));
  }

  // Adds up to eight rows from `first`, stopping at `end`, to the outer sums.
  INLINE void add_rows(const Params& p, int first, int end) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const QuadCells cells = read_cells<true>(p, first + i, first + i < end);
      outer_counts += cells.valid_bytes;
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const auto word = cells.magnitudes.values[k * sizeof(PIXEL) / 4];
#if INTEGERS
        const u32 magnitude = extract_cell<PIXEL>(word, k);
        outer[k] += (SUM)magnitude * magnitude;
#else
        outer[k] = fma((double)word, SCALE == AMPLITUDE ? (double)word : 1.0, outer[k]);
#endif
      }
    }
  }

  // Initializes the sums of row y: the guard's rows, then the rows above and below them.
  INLINE void initialize_sums(const Params& p, int y) {
#pragma unroll 1
    for (int part = 0; part < 3; part++) {
      const int first = y + (part == 0 ? -GUARD_ROWS : part == 1 ? -OUTER_ROWS : GUARD_ROWS + 1);
      const int end = min(y + (part == 0   ? GUARD_ROWS + 1
                               : part == 1 ? -GUARD_ROWS
                                           : OUTER_ROWS + 1),
                          p.height);
#pragma unroll 1
      for (int row = max(first, 0); row < end; row += 8) add_rows(p, row, end);
      if (part == 0) memcpy(guard, outer, sizeof guard), guard_counts = outer_counts;
    }
    update_max_sum();
  }

  INLINE void store_row(RowBuffer& row_buffer, const QuadCells& centre) const {
    row_buffer.outer.write_quad(column, outer);
    row_buffer.guard.write_quad(column, guard);
    row_buffer.magnitudes.write_quad(column, centre.magnitudes);
#if !ALWAYS_VALID
    row_buffer.outer_counts.write_quad(column, outer_counts);
    row_buffer.guard_counts.write_quad(column, guard_counts);
    row_buffer.valid_bytes.write_quad(column, centre.valid_bytes);
#endif
  }

  // Advances the sums from row y - 1 by COUNT rows, and stores each row. With NO_GAPS, only rows that enter
  // the outer box need a validity check.
  template <bool EDGE, bool NO_GAPS, int COUNT>
  INLINE void slide_rows(const Params& p, int y, RowBuffer* row_buffers) {
    Columns reader = *this;
    if constexpr (!EDGE) {  // Rows counted from y are constants, so each address is one multiply-add.
      reader.pixels += (i64)y * p.pixels.row_stride, reader.mask += (i64)y * p.mask.row_stride, y = 0;
      OPAQUE(reader.pixels);
      if constexpr (MASKED) OPAQUE(reader.mask);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      auto read_relative_row = [&](int offset) {
        const int row = y + i + offset;
        return NO_GAPS && i + offset < OUTER_ROWS ? reader.read_valid_cells(p, row)
                                                  : reader.template read_cells<EDGE>(p, row);
      };
      const QuadCells outer_in = read_relative_row(OUTER_ROWS),
                      outer_out = read_relative_row(-OUTER_ROWS - 1);
      const QuadCells guard_in = read_relative_row(GUARD_ROWS),
                      guard_out = read_relative_row(-GUARD_ROWS - 1);
      update_sums(outer, outer_in, outer_out), update_sums(guard, guard_in, guard_out);
      outer_counts += outer_in.valid_bytes - outer_out.valid_bytes;
      guard_counts += guard_in.valid_bytes - guard_out.valid_bytes;
      update_max_sum();
      store_row(row_buffers[i], read_relative_row(0));
    }
  }

  // The three variants of a step of ROWS rows.
  INLINE void slide_no_gaps(const Params& p, int y, RowBuffer* row_buffers) {
    slide_rows<false, true, ROWS>(p, y, row_buffers);
  }
  INLINE void slide_with_gaps(const Params& p, int y, RowBuffer* row_buffers) {
    slide_rows<false, false, ROWS>(p, y, row_buffers);
  }
  INLINE void slide_at_edge(const Params& p, int y, RowBuffer* row_buffers) {
    constexpr int UNROLL = sizeof(PIXEL) == 1 ? 5 : 3;  // limited by the register count
#pragma unroll UNROLL
    for (int i = 0; i < ROWS; i++) slide_rows<true, false, 1>(p, y + i, row_buffers + i);
  }
};
