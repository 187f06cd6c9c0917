// Morphology on masks packed into rows of 32-bit words. Bits past the end of a row are arbitrary. Erosion is
// computed as the dilation of the complement, so bits outside the image are always 0.

struct Params {
  Stack bytes;
  const u32* source;
  const u32* valid;
  u32* target;
  const int* runs;
  i64 tasks;
  int height;
  int width;
  int run_count;
  u32 erodes;
};

// A thread's work item: an image, a row (of pixels or patches) and a group of columns.
struct Task {
  bool is_active;
  u32 image;
  int row, group;
};

INLINE Task get_thread_task(const Params& p, u32 row_count, u32 group_count) {
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const u32 flat_row =
      p.tasks >> 32 ? u32(index / group_count) : (u32)index / group_count;  // 64-bit division is slow
  return {index < p.tasks, flat_row / row_count, int(flat_row % row_count),
          int((u32)index - flat_row * group_count)};
}

// Each thread packs 16 pixels, with a 1 for each non-zero pixel.
extern "C" __global__ void pack_bits(const Params p) {
  const int half_word_count = (p.width + 31) / 32 * 2;
  const Task task = get_thread_task(p, p.height, half_word_count);
  if (!task.is_active) return;
  const int x = 16 * task.group;
  const char* pixels = locate_pixel(p.bytes, task.image, task.row, x);
  u32 bits = 0;
  if (sizeof(PIXEL) == 1 && p.bytes.col_stride == 1 && x + 16 <= p.width && (u64)pixels % 16 == 0) {
    const uint4 loaded = load_value<uint4>(pixels);
    auto pack_nibble = [](u32 four_bytes) {
      return ((((four_bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | four_bytes) & 0x80808080) * 0x00204081 >> 28;
    };
    bits = pack_nibble(loaded.x) | pack_nibble(loaded.y) << 4 | pack_nibble(loaded.z) << 8 |
           pack_nibble(loaded.w) << 12;
  } else {
#pragma unroll
    for (int k = 0; k < 16; k++)
      if (x + k < p.width) bits |= u32(load_value<PIXEL>(pixels + (i64)k * p.bytes.col_stride) != 0) << k;
  }
  ((u16*)p.target)[((i64)task.image * p.height + task.row) * half_word_count + task.group] = bits;
}

// One morphology step with a footprint given as runs of (row, first column, length). One thread per word.
extern "C" __global__ void apply_footprint(const Params p) {
  const int word_count = (p.width + 31) / 32;
  const Task task = get_thread_task(p, p.height, word_count);
  if (!task.is_active) return;
  const u32 flip = p.erodes ? ~0u : 0u, last_word_mask = get_range_mask(32 * (word_count - 1), p.width);
  u32 result = 0;
  for (const int* run = p.runs; run < p.runs + 3 * p.run_count; run += 3) {
    if (!is_within(task.row + run[0], p.height)) continue;
    const u32* row = p.source + ((i64)task.image * p.height + task.row + run[0]) * word_count;
    auto read_word = [&](int index) {
      return is_within(index, word_count)
                 ? (row[index] ^ flip) & (index == word_count - 1 ? last_word_mask : ~0u)
                 : 0u;
    };
    for (int offset = 0; offset < run[2]; offset += 32) {
      const int x = 32 * task.group + run[1] + offset, length = min(run[2] - offset, 32);
      const u32 a = read_word(x >> 5), b = read_word((x >> 5) + 1), c = read_word((x >> 5) + 2);
      u64 dilated = __funnelshift_r(a, b, x) | (u64)__funnelshift_r(b, c, x) << 32;
      for (int dilated_length = 1; dilated_length < length; dilated_length *= 2)
        dilated |= dilated >> min(dilated_length, length - dilated_length);
      result |= (u32)dilated;
    }
  }
  p.target[((i64)task.image * p.height + task.row) * word_count + task.group] = result ^ flip;
}

// Applies the last CROSSES steps and expands each bit to a byte. One thread per patch.
extern "C" __global__ void unpack_bits(const Params p) {
  const int half_word_count = (p.width + 31) / 32 * 2;
  const Task task = get_thread_task(p, (p.height + PATCH_ROWS - 1) / PATCH_ROWS, (p.width + 15) / 16);
  if (!task.is_active) return;
  const Patch patch = {task.image, task.row * PATCH_ROWS, 16 * task.group, p.height, p.width};
  // Rows and neighbours outside the image are masked out later, so their addresses are clamped.
  auto locate_half_word = [&](const u32* bits, int y) {
    return (const u16*)bits + ((i64)task.image * p.height + min(max(y, 0), p.height - 1)) * half_word_count +
           task.group;
  };
  const int left = task.group > 0 ? -1 : 0, right = task.group + 1 < half_word_count ? 1 : 0;
  auto read_row_bits = [&](int k) {
    const u16* half_word = locate_half_word(p.source, patch.y - CROSSES + k);
    const u32 halo_bits = CROSSES ? __ldg(half_word + left) >> 8 | (u32)__ldg(half_word + right) << 24 : 0;
    return (u32)__ldg(half_word) << 8 | halo_bits;
  };
  auto read_valid_bits = [&](int k) {
    return p.valid ? (u32)__ldg(locate_half_word(p.valid, patch.y + k)) : ~0u;
  };
  finish_patch(patch, p.erodes, p.bytes, read_row_bits, read_valid_bits);
}
