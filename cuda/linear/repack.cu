#include "cuda/linear/repack.cuh"

#include "cuda/linear/kernels.cuh"

namespace {

__device__ void copy_dense(const RepackArguments &in, const uint8_t *from, size_t row) {
  const Packed &to = in.range.to;
  bf16 *values = reinterpret_cast<bf16 *>(to.bytes) + row * to.padded_columns();
  for (int k = threadIdx.x; k < to.columns; k += kRepackThreads) {
    values[k] = in.scheme.code == NUMBER_F32   ? reinterpret_cast<const float *>(from)[k]
                : in.scheme.code == NUMBER_F16 ? float(reinterpret_cast<const __half *>(from)[k])
                                               : float(reinterpret_cast<const bf16 *>(from)[k]);
  }
}

__device__ uint32_t read_code(const uint8_t *stream, int column, int bits) {
  int at = column * bits;
  uint32_t window = stream[at / 8];
  if (at % 8 + bits > 8) window |= stream[at / 8 + 1] << 8;
  return window >> at % 8 & ((1 << bits) - 1);
}

// A thread takes a lane's four codes of one step at a time. Threads share words, hence the atomics.
__device__ void pack_codes(const RepackArguments &in, const uint8_t *from, size_t row) {
  const Packed &to = in.range.to;
  int bits = to.scheme.code_bits;
  int half = row % 2;
  int lane = row % kTileRows / 2 * 4 + threadIdx.x % 4;
  for (int first = threadIdx.x / 4 * kStepColumns; first < to.columns;
       first += 4 * kRepackThreads) {
    int step = first % kUnitColumns / kStepColumns;
    auto unit =
        reinterpret_cast<uint32_t *>(to.stage_of(row, first) + to.scale_bytes +
                                     first % kStageColumns / kUnitColumns * unit_bytes(bits));
    auto add = [&](int word, uint32_t value) {
      atomicOr(unit + word_in_unit(bits, lane, word), value);
    };
    uint32_t bytes = 0;
    uint32_t nibbles = 0;
    uint32_t scattered = 0;
    for (int i = 0; i < 4; i++) {
      int column = first + i / 2 * 8 + lane % 4 * 2 + i % 2;
      uint32_t code = column < to.columns ? read_code(from, column, bits) : 0;
      if (in.scheme.scale == NUMBER_E4M3) {
        code = E4m3Scales::adjust_code(code, in.row_in(PLANE_SCALES)[first / in.scheme.group]);
      }
      int byte = i / 2 + i % 2 * 2;
      bytes |= code << 8 * byte;
      nibbles |= code << 4 * byte << step % 2 * 16;
      E2m1Place at = e2m1_place(step % 2 * 2 + i / 2);
      scattered |= (code >> 3 << at.sign | (code & 7) << at.magnitude) << i % 2 * 16;
    }
    if (in.scheme.code == NUMBER_E2M1 || in.scheme.code == NUMBER_IQ4) {
      add(2 * half + step / 2, in.scheme.code == NUMBER_IQ4 ? nibbles : scattered);
      continue;
    }
    int low = low_bits(bits);
    uint32_t low_mask = 0x01010101U * ((1 << low) - 1);
    FieldPlace place = field_place(low, half, step);
    uint32_t fields = (bytes & low_mask) << place.shift;
    if (bits == 3 && place.word == kSpreadWord) {
      for (int word = 0; word < bits; word++) add(word, fields >> (2 + 2 * word) & 0x03030303U);
    } else {
      add(place.word, fields);
    }
    if (bits == low) continue;
    place = field_place(bits - low, half, step);
    add(low + place.word, (bytes & ~low_mask) >> low << place.shift);
  }
}

__global__ __launch_bounds__(kRepackThreads) void repack_codes_kernel(
    const __grid_constant__ RepackArguments in) {
  size_t row = in.range.packed_row(blockIdx.x);
  if (in.range.to.is_dense()) return copy_dense(in, in.row_in(PLANE_CODES), row);
  pack_codes(in, in.row_in(PLANE_CODES), row);
}

}  // namespace

void repack(const RowRange &range, const encoding &scheme, const Kernels &kernels, planes from,
            cudaStream_t stream) {
  RepackArguments in = {range, scheme, from, {}, kernels.deficit};
  for (int which = 0; which < PLANE_COUNT; which++) {
    in.row_bytes[which] = encoding_plane_bytes(&scheme, plane(which), range.to.columns);
  }
  repack_codes_kernel<<<range.row_count, kRepackThreads, 0, stream>>>(in);
  if (kernels.repack_scales)
    kernels.repack_scales<<<range.row_count, kRepackThreads, 0, stream>>>(in);
}
