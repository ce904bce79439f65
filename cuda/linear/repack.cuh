// From the planes that formats write to the packed layout. A block takes a row.
#pragma once

#include "cuda/linear/scales.cuh"

constexpr int kRepackThreads = 128;

// Consecutive rows of one part of one matrix of a bank, and where they go.
struct RowRange {
  Packed to;       // zeroed beforehand
  int index;       // in the bank
  int part_start;  // the part's first row in its segment
  int gated_part;  // 0 or 1 where the rows are paired, else -1
  int first_row;   // in the part
  int row_count;

  // The place of the range's row `i`, counted from the start of the bank.
  __host__ __device__ size_t packed_row(int i) const {
    int row = gated_part < 0 ? part_start + first_row + i : 2 * (first_row + i) + gated_part;
    return size_t(index) * to.tiles * kTileRows + row;
  }
};

struct RepackArguments {
  RowRange range;
  encoding scheme;
  planes from;
  uint32_t row_bytes[PLANE_COUNT];
  int deficit;  // of the codec

  __device__ uint8_t *row_in(int which) const {
    return from.bytes[which] + size_t{blockIdx.x} * row_bytes[which];
  }
};

template <class Scales>
__global__ __launch_bounds__(kRepackThreads) void repack_scales_kernel(
    const __grid_constant__ RepackArguments in) {
  const Packed &to = in.range.to;
  size_t row = in.range.packed_row(blockIdx.x);
  StoredRow stored = {in.scheme};
#pragma unroll
  for (int which = 0; which < PLANE_COUNT; which++) stored.own.bytes[which] = in.row_in(which);
  stored.normalize(to.columns);
  for (int subgroup = threadIdx.x; subgroup * Scales::kSubgroup < to.columns;
       subgroup += kRepackThreads) {
    int column = subgroup * Scales::kSubgroup;
    Scales::pack(to, stored, column, to.stage_of(row, column), row % kTileRows);
  }
  if (threadIdx.x > 0) return;
  float scale = *reinterpret_cast<float *>(in.row_in(PLANE_ROW_SCALES));
  to.row_scales[row] = ldexpf(scale, in.deficit + stored.exponent);
}

// Queues the repacking of rows whose planes, in the encoding `scheme`, are in GPU memory.
void repack(const RowRange &range, const encoding &scheme, const struct Kernels &kernels,
            planes from, cudaStream_t stream);
