// Shared by the tiled CFAR kernels: parameters, ring iteration, and output of masks and thresholds.

struct Params {
  Stack pixels;
  Stack mask;
  const double* table;
  const float* float_table;
  const double* node;
  const double* grid;
  u32* detections;
  u32* valid;
  char* thresholds;
  char* spill;
  double nodata;
  int threshold_bytes;
  int height;
  int width;
  int grid_rows;
  int grid_cols;
  u32 tiles;
};

// Calls visit(y, x) for each ring cell inside the image, row by row. Stops when is_done() holds after a row.
template <class Visit, class IsDone>
INLINE void visit_ring_cells(const Params& p, int y, int x, Visit visit, IsDone is_done) {
  const int left = max(x - OUTER_COLS, 0), right = min(x + OUTER_COLS + 1, p.width);
  for (int row = max(y - OUTER_ROWS, 0); row < min(y + OUTER_ROWS + 1, p.height) && !is_done(); row++) {
    const bool crosses_guard = row >= y - GUARD_ROWS && row <= y + GUARD_ROWS;
    for (int col = left; col < (crosses_guard ? x - GUARD_COLS : right); col++) visit(row, col);
    for (int col = crosses_guard ? x + GUARD_COLS + 1 : right; col < right; col++) visit(row, col);
  }
}

struct Decision {
  bool is_detection, is_valid, is_ambiguous = false;
};

// Writes decide_pixel(y, x) as bits or, with THRESHOLDS, compute_limit(y, x) in the image's scale, one warp
// per row. With PRESCREEN, it first calls the faster prescreen_pixel(y, x, has_full_rings), and calls
// decide_pixel only for rows with an ambiguous pixel. `has_full_rings` means that every ring in the tile has
// all of its cells.
template <bool PRESCREEN, class Prescreen, class Decide, class ComputeLimit>
INLINE void write_tile(const Params& p, const Tile& tile, bool has_full_rings, Prescreen prescreen_pixel,
                       Decide decide_pixel, ComputeLimit compute_limit) {
  const int lane = threadIdx.x % 32, word_count = (p.width + 31) / 32;
  for (int y = tile.y + threadIdx.x / 32; y < min(tile.y + ROWS, p.height); y += THREADS / 32) {
    const i64 row_index = (i64)tile.image * p.height + y;
    if constexpr (THRESHOLDS) {
      for (int x = tile.x + lane; x < min(tile.x + COLS, p.width); x += 32) {
        double value = compute_limit(y, x);
        if (DOMAIN == LOG_POWER)
          value = SCALE == DB ? value / NEPERS_PER_DB : exp(SCALE == AMPLITUDE ? value / 2 : value);
        if (DOMAIN == POWER)
          value = SCALE == DB ? log(value) / NEPERS_PER_DB : SCALE == AMPLITUDE ? sqrt(value) : value;
        if (p.threshold_bytes == 4)
          ((float*)p.thresholds)[row_index * p.width + x] = value;
        else
          ((double*)p.thresholds)[row_index * p.width + x] = value;
      }
    } else {
      u32 detections = 0, valid_bits = 0;
      bool has_ambiguous_pixel = !PRESCREEN;
      // Lanes past the edge repeat the last pixel, which avoids a branch. Their bits are never read.
      auto get_column = [&](int word) { return min(tile.x + 32 * word + lane, p.width - 1); };
      auto record_decision = [&](int word, Decision decision) {
        const u32 detection_ballot = __ballot_sync(ALL_LANES, decision.is_detection);
        const u32 valid_ballot = ALWAYS_VALID ? 0 : __ballot_sync(ALL_LANES, decision.is_valid);
        if (lane == word) detections = detection_ballot, valid_bits = valid_ballot;
        has_ambiguous_pixel |= decision.is_ambiguous;
      };
      if constexpr (PRESCREEN) {
        if (has_full_rings) {
#pragma unroll
          for (int word = 0; word < COLS / 32; word++)
            record_decision(word, prescreen_pixel(y, tile.x + 32 * word + lane, true));
        } else {
#pragma unroll
          for (int word = 0; word < COLS / 32; word++)
            record_decision(word, prescreen_pixel(y, get_column(word), false));
        }
      }
      if (__ballot_sync(ALL_LANES, has_ambiguous_pixel)) {
#pragma unroll 1
        for (int word = 0; word < COLS / 32 && tile.x + 32 * word < p.width; word++)
          record_decision(word, decide_pixel(y, get_column(word)));
      }
      const int word = tile.x / 32 + lane;
      if (lane < COLS / 32 && word < word_count) {
        p.detections[row_index * word_count + word] = detections;
        if (!ALWAYS_VALID && p.valid) p.valid[row_index * word_count + word] = valid_bits;
      }
    }
  }
}
