// How a matrix lies in GPU memory. The product kernels use these terms:
//
//     tile    16 rows of weights
//     step    16 columns of a tile, which one tensor-core instruction takes
//     unit    64 columns of a tile
//     stage   four units and their scales, which one copy brings to shared memory
//
// A bank is a run of tiles, and a tile is a run of units, padded with zeros. A warp multiplies a
// unit at a time. Lane 4g + t holds rows 2g and 2g + 1, called its two *halves*, and eight pairs of
// each: pair i is columns 8i + 2t and 8i + 2t + 1. That is what the tensor cores take from that
// lane, for `mma` and `wgmma` alike.
//
// Dense BF16 stays row-major, so cuBLASLt can read it too.
//
// Codes are repacked in stages, of which a tile's last may have fewer units:
//
//     | scales of 256 columns | unit | unit | unit | unit |
//
// A lane's 32 codes of b bits fill b words (codes.cuh). Zeros and offsets lie with the scales
// (scales.cuh).
//
// A gated matrix alternates gate rows and up rows, so that both sums of a pair end in one lane.
#pragma once

#include "cuda/interface.cuh"
#include "cuda/ptx.cuh"

constexpr int kTileRows = 16;
constexpr int kRowPairs = kTileRows / 2;
constexpr int kTilePair = 2;      // a matrix has whole pairs of tiles
constexpr int kStepColumns = 16;  // of one instruction
constexpr int kUnitColumns = 64;
constexpr int kUnitSteps = kUnitColumns / kStepColumns;
constexpr int kStageUnits = 4;
constexpr int kStageColumns = kStageUnits * kUnitColumns;

__host__ __device__ constexpr int unit_bytes(int code_bits) {
  return kTileRows * kUnitColumns / 8 * code_bits;
}

struct Packed {
  uint8_t *bytes;     // [matrix][tile]
  float *row_scales;  // NULL where dense, or [matrix][tile][16]
  float *bias;        // NULL, or the same
  int32_t *order;     // NULL, or as in matrix_part
  encoding scheme;
  int rows;
  int columns;
  int tiles;  // in each matrix of the bank
  int units;
  int group_shift;       // scales are stored for each 2^group_shift columns
  uint32_t scale_bytes;  // of a stage
  uint32_t tile_bytes;

  __host__ __device__ bool is_dense() const {
    return scheme.code == NUMBER_BF16;
  }
  __host__ __device__ int padded_columns() const {
    return units * kUnitColumns;
  }
  __host__ __device__ int stages() const {
    return DIVIDE_UP(uint32_t(units), kStageUnits);
  }
  __host__ __device__ uint32_t stage_bytes() const {
    return scale_bytes + kStageUnits * unit_bytes(scheme.code_bits);
  }

  // Of packed codes. `row` counts from the start of the bank.
  __device__ uint8_t *stage_of(size_t row, uint32_t column) const {
    return bytes + row / kTileRows * tile_bytes + column / kStageColumns * stage_bytes();
  }
};
