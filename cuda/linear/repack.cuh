// From the planes that formats write to the packed layout.
#pragma once

#include "cuda/linear/packed.cuh"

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
    int row = gated_part < 0 ? part_start + first_row + i
                             : gated_row(first_row + i, gated_part, kHalfRows);
    return size_t(index) * to.tiles * kTileRows + row;
  }
};

// The bytes that a plane takes for each tile: 0 if it is absent.
size_t packed_plane_bytes(const Packed &weights, plane which);

// Queues the repacking of rows whose planes, in the encoding `scheme`, are in GPU memory.
void repack(const RowRange &range, const encoding &scheme, planes from, cudaStream_t stream);
