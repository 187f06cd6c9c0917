// Computes a threshold from ring sums with the formulas of `clutter.Rule`. The operations have the same order
// as in the CPU kernels, so integer images give identical masks on both backends.

constexpr bool HALVES = STATISTIC == GREATEST || STATISTIC == SMALLEST;
constexpr bool SQUARES = STATISTIC == SPREAD || STATISTIC == TEXTURE;

// The sums of the ring and of its squares, or of its left and right halves.
template <class T>
struct Sums {
  T first, second;
  int count, second_count;
};

struct Fraction {
  double numerator, denominator;
};

INLINE double interpolate_grid(const Params& p, double row, double col) {
  col = col < p.grid_cols - 1 ? col : p.grid_cols - 1;  // also replaces NaN
  const int i = min((int)row, p.grid_rows - 2), j = min((int)col, p.grid_cols - 2);
  const double row_weight = row - i, col_weight = col - j, *cell = p.grid + i * p.grid_cols + j;
  const double top = cell[0] * (1 - col_weight) + cell[1] * col_weight;
  const double bottom = cell[p.grid_cols] * (1 - col_weight) + cell[p.grid_cols + 1] * col_weight;
  return top * (1 - row_weight) + bottom * row_weight;
}

template <class T>
INLINE Fraction compute_threshold(const Params& p, const Sums<T>& sums) {
  const int count = sums.count, second = sums.second_count;
  if constexpr (STATISTIC == MEAN) return {p.table[count] * (double)sums.first, (double)count};
  double mean = (double)sums.first / count;
  if constexpr (SQUARES) {
    const double variance = (double)sums.second / count - mean * mean,
                 sigma = sqrt(variance < 0 ? 0 : variance);
    if (STATISTIC == SPREAD) return {mean + p.table[count] * sigma + fabs(mean) * FLAT_MARGIN, 1};
    return {p.table[count] * mean * interpolate_grid(p, p.node[count], sigma / mean * TEXTURE_STEPS), 1};
  }
  double second_mean = (double)sums.second / second, limit;
  if (STATISTIC == GREATEST) {
    limit = p.table[count + second] * (second_mean > mean || count == 0 ? second_mean : mean);
  } else {
    mean *= p.table[2 * count], second_mean *= p.table[2 * second];
    limit = second_mean < mean || count == 0 ? second_mean : mean;
  }
  return {count == second ? limit : limit * interpolate_grid(p, p.node[count], p.node[second]), 1};
}

template <class T>
INLINE bool exceeds_threshold(const Params& p, T value, const Sums<T>& sums) {
  const Fraction limit = compute_threshold(p, sums);
  return (double)value * limit.denominator > limit.numerator;
}
