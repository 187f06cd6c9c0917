// Lists the peaks among the cells that a CFAR kernel has flagged.

extern "C" __global__ void __launch_bounds__(THREADS) list_flagged(const __grid_constant__ Params p) {
  const int lane = threadIdx.x % 32;
  for (i64 first = get_thread_index() - lane; first < p.cell_count; first += get_thread_count()) {
    const bool is_flagged = first + lane < p.cell_count && p.flags[first + lane];
    if constexpr (HAS_CHANNELS) {  // A score needs each channel's noise, so a warp takes each flagged cell.
      for (u32 lanes = __ballot_sync(ALL_LANES, is_flagged); lanes; lanes &= lanes - 1) {
        const Location at = to_location(p, first + __ffs(lanes) - 1);
        const Measurement cell = measure_cell(p, at);
        const double score = __shfl_sync(ALL_LANES, cell.score, CENTRE);
        const bool is_peak = !__ballot_sync(ALL_LANES, is_suppressed(p, at, score, lane % 9, cell.score));
        if (lane == 0 && is_peak) append_peak(p, at, cell.power);
      }
    } else if (is_flagged) {
      const Location at = to_location(p, first + lane);
      const double power = read_local_maximum(p, at);
      if (power == power) append_peak(p, at, power);
    }
  }
}
