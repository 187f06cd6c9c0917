// Copies rectangular windows of a stack into one dense buffer, so that they reach the host in one transfer.

struct Params {
  Stack pixels;
  Stack mask;  // data is null if no pixel is masked
  const i64* windows;  // for each: image, top, left, height, width, and its offset in the output in pixels
  char* out_pixels;
  u8* out_mask;
  u32 blocks_per_window;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_windows(const Params p) {
  const i64* window = p.windows + (i64)(blockIdx.x / p.blocks_per_window) * 6;
  const u32 image = window[0];
  const int top = window[1], left = window[2], height = window[3], width = window[4];
  const int first_row = blockIdx.x % p.blocks_per_window * (THREADS / 32) + threadIdx.x / 32;
  for (int row = first_row; row < height; row += p.blocks_per_window * (THREADS / 32))
    for (int col = threadIdx.x % 32; col < width; col += 32) {
      const i64 index = window[5] + (i64)row * width + col;
      const WORD* pixel = (const WORD*)locate_pixel(p.pixels, image, top + row, left + col);
      for (int k = 0; k < WORDS_PER_PIXEL; k++) ((WORD*)p.out_pixels)[index * WORDS_PER_PIXEL + k] = pixel[k];
      if (p.mask.data) p.out_mask[index] = load_value<u8>(locate_pixel(p.mask, image, top + row, left + col));
    }
}
