// Pixel validity and scale conversion for the CFAR kernels, as defined in `_base/pixels.py`.

constexpr double NEPERS_PER_DB = 0.23025850929940457;

template <class T>
struct Cell {
  T value;  // 0 where invalid
  bool is_valid;
};

// T is an integer type for amplitudes of 8 or 16 bits, and otherwise a float that holds the pixel.
template <class T, class Params>
INLINE bool is_data(const Params& p, T pixel) {
  const T nodata = NODATA_IS_ZERO ? T(0) : T(p.nodata);
  if constexpr (IS_INTEGER<T>)
    return !HAS_NODATA || pixel != nodata;
  else if constexpr (SCALE == AMPLITUDE && NODATA_IS_ZERO)
    return (pixel > 0) & (pixel < T(get_infinity()));
  else if constexpr (SCALE == AMPLITUDE)
    return (pixel >= 0) & (pixel < T(get_infinity())) & (!HAS_NODATA | (pixel != nodata));
  else
    return (fabs(pixel) < T(get_infinity())) & (!HAS_NODATA | (pixel != nodata));
}

template <class T>
INLINE T to_power(T pixel) {
  if constexpr (SCALE == AMPLITUDE)
    return pixel * pixel;
  else if constexpr (SCALE == INTENSITY)
    return pixel > 0 ? pixel : 0;
  else if constexpr (sizeof(T) == 4)
    return exp10f(pixel * 0.1f);
  else
    return exp(fmin(fmax(pixel * NEPERS_PER_DB, -700.0), 700.0));
}

// Converts a pixel to the rule's DOMAIN: power, log power, or the stored value.
template <class T, class Params>
INLINE Cell<T> convert_pixel(const Params& p, PIXEL pixel, bool is_valid) {
  if constexpr (IS_INTEGER<T>) {
    is_valid &= is_data<u32>(p, pixel);
    return {is_valid ? T(to_power<u32>(pixel)) : T(0), is_valid};
  } else {
    T value = pixel;
    is_valid &= is_data(p, value);
    if constexpr (DOMAIN == LOG_POWER && SCALE == DB) {
      value *= NEPERS_PER_DB;
    } else if constexpr (DOMAIN == LOG_POWER) {
      is_valid &= value >= 2.2250738585072014e-308;  // the smallest normal double
      value = log(value) * (SCALE == AMPLITUDE ? 2 : 1);
    } else if constexpr (DOMAIN == POWER) {
      value = to_power(value);
    }
    return {is_valid ? value : T(0), is_valid};
  }
}

template <class T, class Params>
INLINE Cell<T> read_cell(const Params& p, u32 image, int y, int x) {
  const bool is_unmasked = !MASKED || load_value<u8>(locate_pixel(p.mask, image, y, x));
  return convert_pixel<T>(p, load_value<PIXEL>(locate_pixel(p.pixels, image, y, x)), is_unmasked);
}

// The number of ring cells inside the image.
template <class Params>
INLINE int count_ring_cells(const Params& p, int y, int x) {
  return count_overlap(y, OUTER_ROWS, p.height) * count_overlap(x, OUTER_COLS, p.width) -
         count_overlap(y, GUARD_ROWS, p.height) * count_overlap(x, GUARD_COLS, p.width);
}
