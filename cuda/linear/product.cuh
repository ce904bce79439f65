// What the product kernels share: their arguments, which inputs a block takes, and what becomes
// of its sums.
//
// A *product* is a GEMM of a matrix's weights and its *inputs*, the activations of one token or
// route each. Weights are the tensor cores' A operand (M) and inputs their B (N), so a single token
// wastes only columns.
#pragma once

#include "cuda/linear/weight_pipeline.cuh"

// How many of the stream kernel's blocks go to each tile of inputs.
struct BlockShares {
  uint32_t input_tiles;
  uint32_t least_blocks;
  uint32_t fuller_tiles;  // which get one more

  __device__ uint32_t blocks() const {
    return input_tiles * least_blocks + fuller_tiles;
  }
};

__host__ __device__ inline BlockShares share_blocks(uint32_t blocks, uint32_t input_tiles) {
  return {input_tiles, blocks / input_tiles, blocks % input_tiles};
}

// How a product's work and a block's shared memory are dealt out.
struct ProductLayout {
  Rings rings;
  int tile_size;        // the most inputs in a tile
  int input_tiles;      // with routes, some may be empty
  int splits;           // of the columns: among a team's warps, or the tiled kernel's blocks
  uint32_t split_step;  // stages / splits, in 65,536ths

  // For the stream kernel.
  int teams;
  int warps;              // teams * splits
  uint32_t warp_to_team;  // 1 / splits, likewise
  uint32_t input_bytes;
  uint32_t early_bytes;  // of each ring, which fill before the wait
  BlockShares shares;
  bool pairs_stages;  // a slot holds two, for one input and codes of under 4 bits
  bool spreads;       // the kernel shares its blocks anew, among the tiles that routes have filled

  // For the tiled kernel.
  int input_slots;
  bool rows_first;  // blocks side by side share inputs, not weights

  // For the medium kernel, with `warps` that multiply and one ring of `input_slots`. A slot's
  // weights begin at `rings.start`.
  uint32_t tile_stride_bytes;
};

// How a lane stores its two sums:
//     kGated     as gate and up, which make one BF16
//     kRounded   as two BF16, in one store
//     kPaired    as two FP32, in one store
//     kApart     as two FP32, in a store each, or added to the output
enum class Store { kGated, kRounded, kPaired, kApart };

struct ProductArguments : WeightSource, ProductLayout {
  const bf16 *input;
  int input_count;  // without routes

  const RouteTile *route_tiles;  // NULL: the matrix is not a bank
  const int32_t *route_list;     // NULL: output rows are in order
  float inputs_per_route;

  // As in `Overlap` (plan/schedule.cuh has the rules).
  bool routes_late;  // it must wait before it reads them
  bool skips_wait;   // it waits only before it ends
  bool triggers_late;

  Store store;
  gating gate;
  bool squares;  // as in `linear_op`, with Store::kRounded
  void *output;  // at the segment's first row
  int output_width;
  bool adds;
  uint4 *partials;  // for the medium kernel

  // The units of one split, in whole stages.
  __device__ Run split_run(uint32_t split) const {
    auto start = [&](uint32_t i) { return int(i * split_step >> 16) * kStageUnits; };
    return {0, start(split), min(start(split + 1), weights.units)};
  }
};

struct InputTile : RouteTile {
  InputTile() = default;
  __device__ InputTile(const ProductArguments &in, int index) {
    if (in.route_tiles) {
      int4 tile = __ldcg(reinterpret_cast<const int4 *>(in.route_tiles + index));
      auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
      expert = uniform(tile.x), first = uniform(tile.y), count = uniform(tile.z);
      used_tiles = uniform(tile.w);
    } else {
      expert = 0, first = index * in.tile_size, used_tiles = in.input_tiles;
      count = min(in.tile_size, in.input_count - first);
    }
  }

  // -1 past the tile's end.
  __device__ int output_row(const ProductArguments &in, int i) const {
    int row = first + i;
    if (in.route_list && i < count) row = __ldcg(in.route_list + row);
    return i < count ? row : -1;
  }
};

__device__ inline uint32_t input_row_of(const ProductArguments &in, int output_row) {
  return (output_row + 0.5F) * in.inputs_per_route;
}

__device__ inline const bf16 *input_of(const ProductArguments &in, int output_row) {
  return in.input + size_t{input_row_of(in, output_row)} * in.weights.columns;
}

// The epilogue: scales, biases, activates and stores the sums of a lane's two rows.
struct RowWriter {
  int rows[2];  // within their matrix
  float factors[2] = {1, 1};
  float biases[2] = {};

  __device__ void load(const Packed &weights, int expert, bool biased) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      uint32_t at = expert * weights.tiles * kTileRows + rows[half];
      if (weights.row_scales) factors[half] = __ldg(weights.row_scales + at);
      if (weights.bias && biased) biases[half] = __ldg(weights.bias + at);
    }
  }

  // A negative output row gets nothing.
  template <Store kStore>
  __device__ void write(const ProductArguments &in, int output_row, float first,
                        float second) const {
    using Output = std::conditional_t<kStore <= Store::kRounded, bf16, float>;
    auto at = [&](uint32_t column) {
      return reinterpret_cast<Output *>(
          reinterpret_cast<uint8_t *>(static_cast<Output *>(in.output) + column) +
          uint64_t{uint32_t(output_row)} * uint32_t(in.output_width * sizeof(Output)));
    };
    bool real = output_row >= 0 && rows[0] < in.weights.rows;
    first = fmaf(first, factors[0], biases[0]);
    second = fmaf(second, factors[1], biases[1]);
    if (kStore == Store::kRounded && in.squares)
      first = squared_relu(first), second = squared_relu(second);
    if constexpr (kStore == Store::kGated) {
      store_if(real, at(uint32_t(rows[0]) / 2), apply_gate(in.gate, first, second));
    } else if constexpr (kStore != Store::kApart) {
      store_if(real, at(rows[0]), first, second);
    } else if (real) {
      *at(rows[0]) = in.adds ? *at(rows[0]) + first : first;
      if (rows[1] < in.weights.rows) *at(rows[1]) = in.adds ? *at(rows[1]) + second : second;
    }
  }
};

// Writes a warp's sums of kTiles tiles for `count` inputs, whose output rows are spread over the
// warp. scale(i, lane) is a further factor for the input that this lane holds in `rows[i]`.
template <int kTiles, int kOctets, class Scale>
__device__ inline void write_tiles(const ProductArguments &in, const RowWriter *writers,
                                   const float (*sums)[kOctets][4], int count, const int *rows,
                                   Scale scale) {
  auto write = [&]<Store kStore> {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; i++) {
      if (i % (2 * kTiles) == 0 && 4 * i >= count) break;
      int input = i / 2 * 8 + i % 2, lane = input % kWarp + lane_index() % 4 * 2;
      int row = __shfl_sync(kAllLanes, rows[input / kWarp], lane);
      float factor = scale(input / kWarp, lane);
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++) {
        const float (&own)[4] = sums[tile][i / 2];
        writers[tile].template write<kStore>(in, row, own[i % 2] * factor, own[2 + i % 2] * factor);
      }
    }
  };
  if (in.store == Store::kGated) {
    write.template operator()<Store::kGated>();
  } else if (in.store == Store::kRounded) {
    write.template operator()<Store::kRounded>();
  } else if (in.store == Store::kPaired) {
    write.template operator()<Store::kPaired>();
  } else {
    write.template operator()<Store::kApart>();
  }
  __syncwarp();
}

struct Unscaled {
  __device__ float operator()(int, int) const {
    return 1;
  }
};
