// Ranks the listed peaks and writes the result.

INLINE bool is_ranked_before(const ListEntry& entry, const ListEntry& other) {
  return (entry.power > other.power) |
         ((entry.power == other.power) & (entry.result_cell < other.result_cell));
}

// One pass of a merge sort: each entry finds its index in the other run of its pair by binary search.
extern "C" __global__ void __launch_bounds__(THREADS) merge_runs(const __grid_constant__ Params p) {
  const i64 total = *p.total;
  for (i64 source = get_thread_index(); source < total; source += get_thread_count()) {
    const ListEntry entry = p.list[source];
    const i64 run_start = source & -p.run_length, other_start = run_start ^ p.run_length;
    i64 low = other_start, high = min(other_start + p.run_length, total);
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (is_ranked_before(p.list[middle], entry))
        low = middle + 1;
      else
        high = middle;
    }
    p.merged_list[min(run_start, other_start) + (source - run_start) + (low - other_start)] = entry;
  }
}

// The number of entries that rank before list[source], counted by a warp until it reaches `row_count`.
// The scan goes outwards from `source`, so that it also ends early in a list that is nearly sorted.
INLINE i64 count_stronger_peaks(const Params& p, i64 source, i64 total) {
  const ListEntry entry = p.list[source];
  i64 rank = 0;
  for (i64 first = 0; first < total && rank < p.row_count; first += 256) {
    u32 count = 0;
#pragma unroll
    for (int part = 0; part < 256; part += 32) {
      const i64 step = first + part + threadIdx.x % 32;
      i64 other = step >= total ? source : step & 1 ? source - (step + 1) / 2 : source + step / 2;
      other += other < 0 ? total : other >= total ? -total : 0;
      count += is_ranked_before(p.list[other], entry);
    }
    rank += sum_warp(count);
  }
  return rank;
}

// The vertex of the parabola through three log scores, relative to the middle one; 0 if it is undefined.
INLINE double interpolate_offset(double before, double centre, double after) {
  const double rise = log(centre / before), fall = log(centre / after);
  const double offset = 0.5 * (rise - fall) / (rise + fall);
  return fabs(offset) < get_infinity() ? offset : 0;
}

// A warp takes a peak. Rows beyond the peaks are padded.
extern "C" __global__ void __launch_bounds__(THREADS) write_peaks(const __grid_constant__ Params p) {
  const i64 total = *p.total, count = min(total, p.row_count);
  const int lane = threadIdx.x % 32;
  if (p.count && get_thread_index() == 0) *p.count = count;
  for (i64 row = count + get_thread_index(); row < p.row_count; row += get_thread_count()) {
    p.power[row] = p.noise[row] = p.snr_db[row] = get_nan();
    for (int axis = 0; axis < p.ndim; axis++)
      p.index[row * p.ndim + axis] = -1, p.position[row * p.ndim + axis] = get_nan();
  }

  const i64 source_count = p.is_sorted ? count : total;
  for (i64 source = get_thread_index() / 32; source < source_count; source += get_thread_count() / 32) {
    const i64 row = p.is_sorted ? source : count_stronger_peaks(p, source, total);
    if (row >= p.row_count) continue;
    const i64 result_cell = p.list[source].result_cell;
    i64 stack_cell = 0;
    for (int axis = lane; axis < p.ndim; axis += 32)
      stack_cell += result_cell / p.axes[axis].result_stride % p.axes[axis].size * p.axes[axis].stack_stride;
    const Measurement cell = measure_cell(p, to_location(p, sum_warp(stack_cell)));

    const double centre = __shfl_sync(ALL_LANES, cell.score, CENTRE);
    const int step = lane % 2 ? 1 : 3;  // Even lanes interpolate along the rows' axis, odd ones the columns'.
    const double before = __shfl_sync(ALL_LANES, cell.score, CENTRE - step);
    const double after = __shfl_sync(ALL_LANES, cell.score, CENTRE + step);
    const double offset = interpolate_offset(before, centre, after);
    const double row_offset = __shfl_sync(ALL_LANES, offset, 0);
    const double col_offset = __shfl_sync(ALL_LANES, offset, 1);
    for (int axis = lane; axis < p.ndim; axis += 32) {
      const i64 size = p.axes[axis].size, index = result_cell / p.axes[axis].result_stride % size;
      // Only a wrapped axis has a neighbour before index 0, and so a negative position.
      double position = index + (axis == p.row_axis ? row_offset : axis == p.col_axis ? col_offset : 0);
      if (position < 0) position = position + size < size ? position + size : 0;
      p.index[row * p.ndim + axis] = index, p.position[row * p.ndim + axis] = position;
    }
    if (lane == 0) {
      p.power[row] = cell.power, p.noise[row] = cell.noise;
      p.snr_db[row] = 10 * log10(cell.power / cell.noise);
    }
  }
}
