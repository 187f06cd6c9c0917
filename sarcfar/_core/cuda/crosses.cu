// Applies the final morphology steps whose footprint is the 3 x 3 cross, and expands each bit to a byte. Each
// thread processes a patch of 16 x PATCH_ROWS pixels. It stores each row in one word, with a halo of 8
// columns on each side and of one row above and below per step.

constexpr int PATCH_ROWS = 8, PADDED_ROWS = PATCH_ROWS + 2 * CROSSES;

struct Patch {
  u32 image;
  int y, x, height, width;  // the patch's origin and the image's size
};

// Bit i of `erodes` is set if step i is an erosion, computed as the dilation of the complement, so bits
// outside the image are 0. Bit k of `row_mask` is set if rows[k] is inside the image.
INLINE void apply_crosses(const Patch& patch, u32 erodes, u32 row_mask, u32 (&rows)[PADDED_ROWS]) {
  const u32 column_mask = get_range_mask(patch.x - 8, patch.width);
#pragma unroll
  for (int step = 0; step < CROSSES; step++) {
    const u32 flip = erodes >> step & 1 ? ~0u : 0u;
    auto read_masked_row = [&](int k) { return (rows[k] ^ flip) & (row_mask >> k & 1 ? column_mask : 0u); };
    u32 above = read_masked_row(step), current = read_masked_row(step + 1);
#pragma unroll
    for (int k = step + 1; k < PADDED_ROWS - step - 1; k++) {
      const u32 below = read_masked_row(k + 1);
      rows[k] = (above | below | current | current << 1 | current >> 1) ^ flip;
      above = current, current = below;
    }
  }
}

INLINE void apply_interior_crosses(const Patch& patch, u32 erodes, u32 (&rows)[PADDED_ROWS]) {
  apply_crosses(patch, erodes, ~0u, rows);
}
INLINE void apply_edge_crosses(const Patch& patch, u32 erodes, u32 (&rows)[PADDED_ROWS]) {
  apply_crosses(patch, erodes, get_range_mask(patch.y - CROSSES, patch.height), rows);
}

// Expands the four bits from bit `first` to four bytes.
INLINE u32 expand_bits(u32 bits, int first) { return (bits >> first & 15) * 0x00204081 & 0x01010101; }

INLINE void write_aligned(char* bytes, u32 bits) {
  *(uint4*)bytes = {expand_bits(bits, 0), expand_bits(bits, 4), expand_bits(bits, 8), expand_bits(bits, 12)};
}

// For a patch that crosses the image's edge, or whose row addresses are not multiples of 16.
INLINE void write_unaligned(char* bytes, u32 bits, int count) {
  if (count >= 16) {
    const int head_bytes = -(u64)bytes % 4;
#pragma unroll
    for (int offset = 0; offset < 12; offset += 4)
      *(u32*)(bytes + head_bytes + offset) = expand_bits(bits, head_bytes + offset);
#pragma unroll
    for (int index = 0; index < 4; index++) {
      const int offset = index < head_bytes ? index : 12 + index;
      bytes[offset] = bits >> offset & 1;
    }
  } else {
#pragma unroll 1
    for (int offset = 0; offset < count; offset++) bytes[offset] = bits >> offset & 1;
  }
}

// read_row_bits(k) returns row k of the padded patch, and read_valid_bits(k) the 16 validity bits of output
// row k.
template <class ReadRowBits, class ReadValidBits>
INLINE void finish_patch(const Patch& patch, u32 erodes, const Stack& out, ReadRowBits read_row_bits,
                         ReadValidBits read_valid_bits) {
  u32 rows[PADDED_ROWS];
#pragma unroll
  for (int k = 0; k < PADDED_ROWS; k++) rows[k] = read_row_bits(k);
  if (patch.y >= CROSSES && patch.y + PATCH_ROWS + CROSSES <= patch.height)
    apply_interior_crosses(patch, erodes, rows);
  else
    apply_edge_crosses(patch, erodes, rows);
  char* first = locate_pixel(out, patch.image, patch.y, patch.x);
  auto locate_row = [&](int k) { return first + (i64)k * out.row_stride; };
  auto get_row_bits = [&](int k) { return rows[CROSSES + k] >> 8 & read_valid_bits(k); };
  if (patch.x + 16 <= patch.width && patch.y + PATCH_ROWS <= patch.height &&
      ((u64)first | out.row_stride) % 16 == 0) {
#pragma unroll
    for (int k = 0; k < PATCH_ROWS; k++) write_aligned(locate_row(k), get_row_bits(k));
  } else {
#pragma unroll
    for (int k = 0; k < PATCH_ROWS; k++)
      write_unaligned(locate_row(k), get_row_bits(k), patch.y + k < patch.height ? patch.width - patch.x : 0);
  }
}
