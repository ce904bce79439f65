#include "cuda/linear/repack.cuh"

#include <cuda_fp16.h>

#include "cuda/linear/codes.cuh"

namespace {

constexpr int kThreads = 128;

// A row of a plane has `items` items of `item_bytes`, and room for `room` once packed.
struct PlaneShape {
  int items;
  int item_bytes;
  int room;
};

PlaneShape shape_of(const Packed &weights, plane which) {
  int item_bytes = encoding_plane_bytes(&weights.scheme, which, 1);
  int row_bytes = encoding_plane_bytes(&weights.scheme, which, weights.columns);
  int room = which == PLANE_SUPER_SCALES ? weights.super_groups()
             : which == PLANE_ROW_SCALES ? 1
                                         : weights.groups;
  return {item_bytes ? row_bytes / item_bytes : 0, item_bytes, room};
}

struct RepackArguments {
  RowRange range;
  number_type code;
  bool grouped;
  planes from;
  size_t code_row_bytes;
  PlaneShape shapes[PLANE_COUNT];
};

__device__ void copy_dense(const RepackArguments &in, const uint8_t *from, size_t row) {
  const Packed &to = in.range.to;
  bf16 *values = reinterpret_cast<bf16 *>(to.planes[PLANE_CODES]) + row * to.padded_columns();
  for (int k = threadIdx.x; k < to.columns; k += kThreads) {
    values[k] = in.code == NUMBER_F32   ? reinterpret_cast<const float *>(from)[k]
                : in.code == NUMBER_F16 ? float(reinterpret_cast<const __half *>(from)[k])
                                        : float(reinterpret_cast<const bf16 *>(from)[k]);
  }
}

__device__ uint32_t read_code(const uint8_t *stream, int column, int bits) {
  int at = column * bits;
  uint32_t window = stream[at / 8];
  if (at % 8 + bits > 8) window |= stream[at / 8 + 1] << 8;
  return window >> at % 8 & ((1 << bits) - 1);
}

// A thread takes four columns at a time. Others add to the same words, hence the atomics.
__device__ void pack_codes(const RepackArguments &in, const uint8_t *from, size_t row) {
  const Packed &to = in.range.to;
  int bits = to.scheme.code_bits;
  int half = row % kTileRows / kHalfRows;
  auto tile =
      reinterpret_cast<uint32_t *>(to.planes[PLANE_CODES] + row / kTileRows * to.tile_bytes());
  for (int column = 4 * threadIdx.x; column < to.columns; column += 4 * kThreads) {
    int chunk = column % kUnitColumns / 8;
    int lane = row % kHalfRows * 4 + (in.grouped ? chunk % 4 : chunk / 2);
    int quad = (in.grouped ? chunk / 4 : chunk % 2) * 2 + column % 8 / 4;
    uint32_t *unit = tile + column / kUnitColumns * bits * kWarp;
    auto add = [&](int word, uint32_t value) {
      atomicOr(unit + word_in_unit(bits, lane, word), value);
    };
    uint32_t bytes = 0;
    uint32_t scattered = 0;
    for (int i = 0; i < 4; i++) {
      uint32_t code = read_code(from, column + i, bits);
      bytes |= code << 8 * i;
      E2m1Place at = e2m1_place(quad % 2 * 2 + i / 2);
      scattered |=
          (code >> 3 << at.sign | (code >> 2 & 1) << at.high_exponent | (code & 3) << at.rest)
          << i % 2 * 16;
    }
    if (in.code == NUMBER_E2M1) {
      add(2 * half + quad / 2, scattered);
      continue;
    }
    int low = low_bits(bits);
    uint32_t low_mask = 0x01010101U * ((1 << low) - 1);
    FieldPlace place = field_place(low, half, quad);
    add(place.word, (bytes & low_mask) << place.shift);
    place = field_place(bits - low, half, quad);
    if (bits > low) add(low + place.word, (bytes & ~low_mask) >> low << place.shift);
  }
}

__device__ void copy_plane(const RepackArguments &in, int which, size_t row) {
  auto [items, item_bytes, room] = in.shapes[which];
  const uint8_t *from = in.from.bytes[which] + size_t(blockIdx.x) * items * item_bytes;
  int in_tile = row % kTileRows;
  if (which != PLANE_ROW_SCALES) in_tile = in_tile % kHalfRows * 2 + in_tile / kHalfRows;
  for (int i = threadIdx.x; i < items * item_bytes; i += kThreads) {
    size_t item = (row / kTileRows * room + i / item_bytes) * kTileRows + in_tile;
    in.range.to.planes[which][item * item_bytes + i % item_bytes] = from[i];
  }
}

// A block takes a row.
__global__ __launch_bounds__(kThreads) void repack_kernel(
    const __grid_constant__ RepackArguments in) {
  size_t row = in.range.packed_row(blockIdx.x);
  const uint8_t *codes = in.from.bytes[PLANE_CODES] + blockIdx.x * in.code_row_bytes;
  if (in.range.to.is_dense()) return copy_dense(in, codes, row);
  pack_codes(in, codes, row);
  for (int which = PLANE_CODES + 1; which < PLANE_COUNT; which++) copy_plane(in, which, row);
}

}  // namespace

size_t packed_plane_bytes(const Packed &weights, plane which) {
  if (which == PLANE_CODES) return weights.tile_bytes();
  PlaneShape shape = shape_of(weights, which);
  return kTileRows * shape.room * shape.item_bytes;
}

void repack(const RowRange &range, const encoding &scheme, planes from, cudaStream_t stream) {
  RepackArguments in = {range, scheme.code, has_grouped_codes(scheme), from,
                        encoding_plane_bytes(&scheme, PLANE_CODES, range.to.columns)};
  for (int which = PLANE_CODES + 1; which < PLANE_COUNT; which++) {
    in.shapes[which] = shape_of(range.to, plane(which));
  }
  repack_kernel<<<range.row_count, kThreads, 0, stream>>>(in);
}
