// What the two product kernels share: which inputs a block takes, and what becomes of its sums.
//
// Weights are the tensor cores' 16-row operand and inputs their 8-column one, so a single token
// wastes only columns.
#pragma once

#include "cuda/linear/codec.cuh"

struct ProductArguments {
  Packed weights;
  const bf16 *input;  // rows of whole units, padded with zeros
  int input_count;    // without routes

  const RouteTile *route_tiles;  // NULL: the matrix is not a bank
  const int32_t *route_list;
  float inputs_per_route;
  bool routes_settled;  // see Routing
  bool input_settled;   // the same of the input: the kernel waits only before it ends
  bool settles;         // later kernels start only after this one's wait

  gating gate;   // unless GATE_NONE, the rows are paired and the output is BF16
  void *output;  // at the segment's first row
  int output_width;
  bool adds;
  RowList list;  // for listed_kernel

  // For the stream kernel.
  int warps;                              // of a team
  uint32_t side_bytes[PLANE_ROW_SCALES];  // of a tile, in each plane but the codes
};

// The inputs of block row blockIdx.y.
struct InputTile : RouteTile {
  const ProductArguments &in;

  __device__ InputTile(const ProductArguments &arguments, int size) : in(arguments) {
    if (in.route_tiles) {
      if (!in.routes_settled) await_inputs();
      int4 tile = __ldcg(reinterpret_cast<const int4 *>(in.route_tiles + blockIdx.y));
      expert = tile.x, first = tile.y, count = tile.z;
    } else {
      expert = 0, first = blockIdx.y * size, count = min(size, in.input_count - first);
    }
  }

  // -1 past the tile's end.
  __device__ int output_row(int i) const {
    if (i >= count) return -1;
    return in.route_tiles ? __ldcg(in.route_list + first + i) : first + i;
  }

  // In chunks of 8 columns. Past the tile's end it is the last input again.
  __device__ const uint4 *input_row(int i) const {
    uint32_t row = (output_row(min(i, count - 1)) + 0.5F) * in.inputs_per_route;
    return reinterpret_cast<const uint4 *>(in.input + size_t{row} * in.weights.padded_columns());
  }
};

__device__ inline void multiply_unit(float (&sums)[4], const uint32_t (&weights)[4][4],
                                     const uint4 (&input)[2]) {
  mma(sums, weights[0], input[0].x, input[0].y);
  mma(sums, weights[1], input[0].z, input[0].w);
  mma(sums, weights[2], input[1].x, input[1].y);
  mma(sums, weights[3], input[1].z, input[1].w);
}

// Scales, biases, gates and stores a lane's sums of one tile. Made early, so that its loads hide.
template <class Codec>
struct TileWriter {
  int row;  // of the first half, within its matrix
  float factors[2];
  float biases[2];

  TileWriter() = default;
  __device__ TileWriter(const Packed &weights, int expert, int tile)
      : row(tile * kTileRows + lane_index() / 4) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      uint32_t at = expert * weights.tiles * kTileRows + row + half * kHalfRows;
      factors[half] = row_factor<Codec>(weights, at);
      biases[half] = weights.bias ? __ldg(weights.bias + at) : 0;
    }
  }

  // `low` and `high` are the two halves' sums for one input.
  __device__ void write(const ProductArguments &in, int output_row, float low, float high) const {
    if (output_row < 0 || row >= in.weights.rows) return;
    low = fmaf(low, factors[0], biases[0]);
    high = fmaf(high, factors[1], biases[1]);
    size_t start = size_t(output_row) * in.output_width;
    if (in.gate.kind != GATE_NONE) {
      int column = row / kTileRows * kHalfRows + row % kHalfRows;
      static_cast<bf16 *>(in.output)[start + column] = apply_gate(in.gate, low, high);
      return;
    }
    float *to = static_cast<float *>(in.output) + start + row;
    to[0] = in.adds ? to[0] + low : low;
    if (row + kHalfRows < in.weights.rows) to[kHalfRows] = in.adds ? to[kHalfRows] + high : high;
  }
};
