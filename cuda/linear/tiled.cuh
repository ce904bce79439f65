// The product for many inputs, where multiplying is the cost.
//
// Blocks are persistent, and take item after item: some rows, a tile of inputs and a split of the
// columns. Four warps gather the inputs into a ring, a unit (packed.cuh) at a time. Each of the
// others dequantizes two tiles of weights in its registers and multiplies them by all the inputs.
// On Hopper it dequantizes one while the tensor cores work on the other.
//
// Shared memory: | ring of inputs | its barriers | rings of weights |
#pragma once

#include "cuda/linear/product.cuh"

constexpr int kGatherWarps = 4;
constexpr int kTiledWarps = 8;  // that multiply
constexpr int kTiledThreads = (kTiledWarps + kGatherWarps) * kWarp;
constexpr int kItemTiles = kTiledWarps * kTilePair;

// The most inputs in a tile.
__host__ __device__ constexpr int tiled_inputs(bool hopper) {
  return hopper ? 128 : 64;
}

constexpr int kTiledInputs = tiled_inputs(kHopper);

// A slot is a unit of each input, swizzled as `wgmma` reads it.
struct InputRing {
  using Slot = uint4[kTiledInputs][8];
  Slot *slots;
  Barrier *filled;
  Barrier *emptied;
  RingPlace place;

  __device__ InputRing(uint8_t *shared, int count)
      : slots(reinterpret_cast<Slot *>(shared)),
        filled(reinterpret_cast<Barrier *>(slots + count)),
        emptied(filled + count) {}

  __device__ uint4 *chunk_at(uint32_t input, uint32_t chunk) const {
    return &slots[place.slot][input][chunk ^ input % 8];
  }

  __device__ void await_filled() {
    filled[place.slot].await(place.parity);
  }

  // Moves on from a slot, which is still to be released.
  __device__ int pass(int count) {
    int own = place.slot;
    place.advance(count);
    return own;
  }

  __device__ void release(int slot) {
    __syncwarp();
    emptied[slot].arrive_if(slot >= 0 && lane_index() == 0);
  }
};

// A block's items. Those of all blocks at one time are neighbours, and so share what they read.
struct Items {
  const ProductArguments &in;
  uint32_t row_blocks = DIVIDE_UP(uint32_t(in.weights.tiles), kItemTiles);
  uint32_t input_tiles = InputTile(in, 0).used_tiles;
  uint32_t next = blockIdx.x;

  struct Item {
    InputTile inputs;
    int first_tile;
    uint32_t split;
    Run run;
  } own;

  // To the next item that has inputs. False if there is none.
  __device__ bool advance() {
    uint32_t inner = in.rows_first ? row_blocks : input_tiles;
    while (next < row_blocks * input_tiles * in.splits) {
      uint32_t first = next % inner;
      uint32_t split = next / inner % in.splits;
      uint32_t last = next / inner / in.splits;
      next += gridDim.x;
      own = {InputTile(in, in.rows_first ? last : first),
             int(in.rows_first ? first : last) * kItemTiles, split, in.split_run(split)};
      if (own.inputs.count > 0) return true;
    }
    return false;
  }
};

// Past a tile's end a slot holds the first input, or what it held before. That spoils only sums
// that go unused.
__device__ inline void gather_inputs(const ProductArguments &in, InputRing ring) {
  constexpr int kAtOnce = kGatherWarps * kWarp / 8;
  constexpr int kCopies = kTiledInputs / kAtOnce;
  uint32_t first = threadIdx.x / 8 % kAtOnce;
  uint32_t chunk = threadIdx.x % 8;
  for (Items items{in}; items.advance();) {
    const Items::Item &item = items.own;
    uint32_t rows[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; i++) {
      rows[i] = input_row_of(in, item.inputs.output_row(in, first + i * kAtOnce));
    }
#pragma unroll 1
    for (int unit = item.run.unit; unit < item.run.end_unit; unit++) {
      int column = unit * kUnitColumns + 8 * chunk;
      ring.emptied[ring.place.slot].await(ring.place.parity ^ 1);
      uint4 *to = ring.chunk_at(first, chunk);
#pragma unroll
      for (int i = 0; i < kCopies; i++) {
        if (i * kAtOnce >= item.inputs.count) break;
        const bf16 *from = in.input + column + size_t{rows[i]} * uint32_t(in.weights.columns);
        copy_async(to + 8 * kAtOnce * i, from, column < in.weights.columns);
      }
      ring.filled[ring.place.slot].arrive_after_copies();
      ring.place.advance(in.input_slots);
    }
  }
  close_copy_group();
  await_copy_groups<0>();
}

using TileSums = float[kTiledInputs / 8][4];

// Multiplies one unit of a tile by the first kInputs inputs of the ring's slot. On Hopper it
// returns once the call before has ended.
template <int kInputs>
__device__ inline void multiply_many(TileSums &sums, UnitWeights &weights, const InputRing &ring) {
  if constexpr (kHopper) {
    uint64_t inputs = describe_swizzled(ring.slots + ring.place.slot);
    pin(weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < kUnitSteps; step++) {
      wgmma<kInputs>(sums, weights[step], inputs + 2 * step);
    }
    close_products();
    await_products<1>();
  } else {
#pragma unroll
    for (int first = 0; first < kInputs; first += 8) {
      UnitInputs columns;
      load_unit_inputs(columns, [&](int c) { return ring.chunk_at(first + lane_index() % 8, c); });
      multiply_unit(sums[first / 8], weights, columns);
    }
  }
}

template <int kInputs, int kUnits, class WeightPipeline>
__device__ inline void multiply_item(TileSums (&sums)[kTilePair], WeightPipeline &pipeline,
                                     InputRing &ring, int units, int slots) {
  // Nothing stops the compiler from reusing registers that the tensor cores still read, so a tile's
  // stay pinned until its product has ended. Dense weights load straight into them.
  UnitWeights widened[kTilePair] = {};
  int earlier_slot = -1;
  for (auto &tile : sums) pin(tile);
#pragma unroll 1
  for (; units > 0; units -= kUnits) {
    pipeline.await();
    decltype(pipeline.open()) codecs[kTilePair] = {pipeline.open(0), pipeline.open(1)};
#pragma unroll 1
    for (int unit = 0; unit < min(kUnits, units); unit++) {
      if (!kIsDense<decltype(pipeline.open())>) {
        for (auto &codec : codecs) codec.load(unit);
      }
#pragma unroll
      for (int tile = 0; tile < kTilePair; tile++) {
        if (kIsDense<decltype(pipeline.open())>) codecs[tile].load(unit);
        widen_unit(codecs[tile], widened[tile]);
        if (tile == 0) ring.await_filled();
        multiply_many<kInputs>(sums[tile], widened[tile], ring);
        pin(widened[1 - tile]);
        if (tile == 0) ring.release(earlier_slot);
      }
      earlier_slot = ring.pass(slots);
    }
    pipeline.refill();
  }
  if constexpr (kHopper) await_products<0>();
  pin(widened[1]);
  ring.release(earlier_slot);
  for (auto &tile : sums) pin(tile);
}

// A lane's rows of a pair of tiles, for each of an item's inputs. It is made before the product,
// which hides the latency of its loads.
struct ItemWriter {
  RowWriter tiles[kTilePair];
  int rows[kTiledInputs / kWarp];  // of the output, spread over the warp

  // Each split has its own rows of the output.
  __device__ ItemWriter(const ProductArguments &in, const Items::Item &item, int first_tile) {
#pragma unroll
    for (int tile = 0; tile < kTilePair; tile++) {
      int row = (first_tile + tile) * kTileRows + lane_index() / 4 * 2;
      tiles[tile] = {{row, row + 1}};
      if (first_tile < in.weights.tiles)
        tiles[tile].load(in.weights, item.inputs.expert, item.split == 0);
    }
    InputTile own = item.inputs;
    own.first += item.split * in.input_count;
#pragma unroll
    for (int i = 0; i < kTiledInputs / kWarp; i++)
      rows[i] = own.output_row(in, i * kWarp + lane_index());
  }

  template <class Scale = Unscaled>
  __device__ void write(const ProductArguments &in, int count, const TileSums (&sums)[kTilePair],
                        Scale scale = {}) const {
    let_next_kernel_start();
    write_tiles<kTilePair>(in, tiles, sums, count, rows, scale);
  }
};

template <class Codec>
__device__ inline void multiply_items(const ProductArguments &in, InputRing ring, uint8_t *shared) {
  constexpr int kUnits = kSlotUnits<Codec>;
  const Packed &weights = in.weights;
  int own_tile = warp_index() * kTilePair;

  // A warp group multiplies together, so if it has any tiles, its spare warps repeat the last.
  auto has_rows = [&](const Items::Item &item) {
    return item.first_tile + own_tile / (4 * kTilePair) * (4 * kTilePair) < weights.tiles;
  };
  auto next_run = [&, items = Items{in}]() mutable {
    while (items.advance()) {
      Items::Item item = items.own;
      int tile = min(item.first_tile + own_tile, weights.tiles - kTilePair);
      item.run.row = (item.inputs.expert * weights.tiles + tile) * kTileRows;
      if (has_rows(item)) return item.run;
    }
    return Run{};
  };
  WeightPipeline<Codec, kTilePair, decltype(next_run)> pipeline(in, in.rings, shared, next_run);
  pipeline.trickle(0);
  pipeline.fill();

  for (Items items{in}; items.advance();) {
    const Items::Item &item = items.own;
    int count = item.inputs.count;
    int units = item.run.end_unit - item.run.unit;
    if (!has_rows(item)) {
      for (; units > 0; units--) {
        ring.await_filled();
        ring.release(ring.pass(in.input_slots));
      }
      continue;
    }
    ItemWriter writer(in, item, item.first_tile + own_tile);
    TileSums sums[kTilePair] = {};
    if (count > kTiledInputs / 2) {
      multiply_item<kTiledInputs, kUnits>(sums, pipeline, ring, units, in.input_slots);
    } else if (count > kTiledInputs / 8) {
      multiply_item<kTiledInputs / 2, kUnits>(sums, pipeline, ring, units, in.input_slots);
    } else {
      multiply_item<kTiledInputs / 8, kUnits>(sums, pipeline, ring, units, in.input_slots);
    }
    writer.write(in, count, sums);
  }
}

template <class Codec>
__global__ __launch_bounds__(kTiledThreads,
                             1) void tiled_kernel(const __grid_constant__ ProductArguments in) {
  uint8_t *shared = dynamic_shared();
  InputRing ring(shared, in.input_slots);
  if (threadIdx.x < in.input_slots) {
    ring.filled[threadIdx.x].init(kGatherWarps * kWarp);
    ring.emptied[threadIdx.x].init(kTiledWarps);
  }
  __syncthreads();
  if (in.routes_late) await_inputs();
  if (warp_index() >= kTiledWarps) {
    shrink_registers<40>();
    await_inputs();
    let_next_kernel_start();
    gather_inputs(in, ring);
  } else {
    grow_registers<232>();
    multiply_items<Codec>(in, ring, shared);
  }
}
