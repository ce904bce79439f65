// How a matrix lies in GPU memory.
//
// A bank is a run of tiles of 16 rows, and a tile is a run of units of 64 columns, padded with
// zeros. A warp reads a unit at a time, and lane 4g + t needs rows g and g + 8 (its two halves) of
// 16 of the columns, which is what the tensor cores take from that lane.
//
//   Dense BF16 stays row-major, so cuBLASLt can read it too. The lane's columns are 8t to 8t + 7,
//   and the same 32 further on.
//
//   Codes of b bits are repacked. The lane's columns are mostly 16t to 16t + 15, so they share a
//   scale, and its 32 codes fill b words (see codes.cuh). Scales, zeros and offsets are
//   [tile][group][g][half], so one load brings both halves'.
//
// A product may take columns in any order, as long as it reads its input in the same one.
//
// A gated matrix holds 8 gate rows and the matching 8 up rows in each tile, so that both sums of a
// pair end in one lane.
#pragma once

#include <vector>

#include "cuda/gpu.cuh"

constexpr int kTileRows = 16;
constexpr int kHalfRows = 8;
constexpr int kUnitColumns = 64;
constexpr int kLaneColumns = 16;
constexpr int kTileMultiple = 2;  // a warp takes up to this many tiles at once

struct Packed {
  uint8_t *planes[PLANE_COUNT];  // NULL where absent; row scales are [tile][16]
  float *bias;                   // NULL, or [tile][16]
  int32_t *order;                // NULL, or as in matrix_part
  encoding scheme;
  int rows;
  int columns;
  int tiles;  // in each matrix of the bank
  int units;
  int groups;                 // that cover the padded columns
  uint32_t group_reciprocal;  // 2^31 / (group / 16), rounded up

  __host__ __device__ bool is_dense() const {
    return scheme.code == NUMBER_BF16;
  }
  __host__ __device__ int padded_columns() const {
    return units * kUnitColumns;
  }
  __host__ __device__ size_t tile_bytes() const {
    return uint32_t(units * scheme.code_bits * (kTileRows * kUnitColumns / 8));
  }
  __host__ __device__ int super_groups() const {
    return DIVIDE_UP(uint32_t(units), SUPER_GROUP / kUnitColumns);
  }
};

// Whether repacked codes give each lane the columns that dense rows do (see GroupedCodec).
inline bool has_grouped_codes(const encoding &scheme) {
  return scheme.code == NUMBER_UNSIGNED && (scheme.code_bits == 4 || scheme.code_bits == 5) &&
         scheme.scale != NUMBER_F32 && scheme.group && scheme.group % 32 == 0;
}

// Where row `row` of part `part` (0: gate, 1: up) lies when the parts alternate in runs of `run`.
__host__ __device__ inline int gated_row(int row, int part, int run) {
  return (row / run * 2 + part) * run + row % run;
}

// Rows that one kernel multiplies: consecutive parts with one encoding and one column order.
struct Segment {
  Packed weights;
  const struct Kernels *kernels;
  int first_row;
};

// Only a gated matrix of one segment has its rows paired. With two, a kernel of its own gates.
struct placed_matrix {
  std::vector<Segment> segments;
};
