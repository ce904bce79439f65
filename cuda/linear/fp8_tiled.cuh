// The tiled product (tiled.cuh) on Hopper's FP8 tensor cores, for inputs from quantize.cuh.
//
// Shared memory: | as in tiled.cuh | the weights' tables, or each slot's scales |
#pragma once

#include "cuda/linear/fp8_wgmma.cuh"

struct BandedItems : Items {
  __device__ bool advance() {
    while (next < row_blocks * input_tiles) {
      BandedItem item(next, row_blocks, input_tiles);
      next += gridDim.x;
      own = {InputTile(in, item.input_tile),
             int(item.row_block) * kItemTiles,
             0,
             {0, 0, in.weights.units}};
      if (own.inputs.count > 0) return true;
    }
    return false;
  }
};

using TiledScales = SlotScales<kTiledInputs>;

template <bool kByGroup>
__device__ inline void gather_fp8_inputs(const Fp8Arguments &in, InputRing ring,
                                         TiledScales *scales) {
  constexpr int kAtOnce = kGatherWarps * kWarp / 8;
  constexpr int kCopies = kTiledInputs / kAtOnce;
  const QuantizedInputs &from = in.quantized;
  uint32_t own = threadIdx.x % (kGatherWarps * kWarp), first = own / 8, chunk = own % 8;
  for (BandedItems items{{in}}; items.advance();) {
    const InputTile &tile = items.own.inputs;
    auto start_of = [&](int i) { return input_row_of(in, tile.output_row(in, i)) * from.groups; };
    uint32_t starts[kCopies], own_start = kByGroup ? start_of(own) : 0;
#pragma unroll
    for (int i = 0; i < kCopies; i++) starts[i] = start_of(first + i * kAtOnce);
#pragma unroll 1
    for (uint32_t group = 0; group < from.groups; group++) {
      ring.emptied[ring.place.slot].await(ring.place.parity ^ 1);
      uint4 *to = ring.chunk_at(first, chunk);
      const uint8_t *codes = from.codes + group * kFp8SlotColumns + 16 * chunk;
#pragma unroll
      for (int i = 0; i < kCopies; i++) {
        if (i * kAtOnce >= tile.count) break;
        copy_async(to + 8 * kAtOnce * i, codes + size_t{starts[i]} * kFp8SlotColumns, true);
      }
      if (kByGroup) scales[ring.place.slot].fetch(own, from.scales + own_start + group);
      ring.filled[ring.place.slot].arrive_after_copies();
      ring.place.advance(in.input_slots);
    }
  }
  close_copy_group();
  await_copy_groups<0>();
}

// One warp's products.
template <class Weights, class Pipeline>
struct Fp8Multiplier {
  const Fp8Arguments &in;
  Weights weights;
  const TiledScales *scales;
  Pipeline &pipeline;
  InputRing &ring;

  // For each slot of an item: calls multiply(tile, codec, unit, units) on each tile, then next().
  template <class Multiply, class Next>
  __device__ void for_each_slot(Multiply multiply, Next next) {
#pragma unroll 1
    for (int units = in.weights.units; units > 0; units -= kStageUnits) {
      pipeline.await();
      typename Weights::Codec codecs[kTilePair] = {pipeline.open(0), pipeline.open(1)};
#pragma unroll 1
      for (int unit = 0; unit < min(kStageUnits, units); unit += kFp8SlotUnits) {
#pragma unroll
        for (int tile = 0; tile < kTilePair; tile++) multiply(tile, codecs[tile], unit, units);
        next();
      }
      pipeline.refill();
    }
  }

  // It loads one tile's weights while the tensor cores work on the other's.
  // `started` follows the first slot.
  template <int kInputs, class Started>
  __device__ void multiply_whole(TileSums (&sums)[kTilePair], Started started) {
    UnitWeights operands[kTilePair] = {};
    int earlier_slot = -1;
    for (auto &tile : sums) pin(tile);
    for_each_slot(
        [&](int tile, auto &codec, int unit, int units) {
          weights.load(codec, unit, units, operands[tile]);
          if (tile == 0) ring.await_filled();
          start_fp8_product<kInputs>(sums[tile], operands[tile], ring.slots + ring.place.slot,
                                     false);
          await_products<1>();
          pin(operands[1 - tile]);
          if (tile == 0) ring.release(earlier_slot);
        },
        [&] {
          if (earlier_slot < 0) started();
          earlier_slot = ring.pass(in.input_slots);
        });
    await_products<0>();
    pin(operands[1]);
    ring.release(earlier_slot);
    for (auto &tile : sums) pin(tile);
  }

  // The other warp group has the tensor cores while this one scales its sums.
  template <int kInputs>
  __device__ void multiply_by_group(TileSums (&sums)[kTilePair]) {
    float products[kInputs / 8][4] = {};
    for_each_slot(
        [&](int tile, auto &codec, int unit, int units) {
          UnitWeights operand;
          weights.load(codec, unit, units, operand);
          if (tile == 0) ring.await_filled();
          pin(products);
          start_fp8_product<kInputs>(products, operand, ring.slots + ring.place.slot, true);
          float2 row_scales = Weights::scales(codec, unit);
          await_products<0>();
          pin(operand);
          pin(products);
          scales[ring.place.slot].add_scaled(sums[tile], 0, products, row_scales);
        },
        [&] { ring.release(ring.pass(in.input_slots)); });
  }
};

// Scales each input's sums as it writes them. Scaled all at once they would need new registers.
struct ScalingWriter : ItemWriter {
  float scales[kTiledInputs / kWarp];  // spread over the warp as the rows are

  using ItemWriter::ItemWriter;

  // It waits for the rows, so it comes once the tensor cores have work.
  __device__ void load_scales(const Fp8Arguments &in) {
#pragma unroll
    for (int i = 0; i < kTiledInputs / kWarp; i++) {
      scales[i] = __ldcg(in.quantized.scales + input_row_of(in, rows[i]));
    }
  }

  __device__ void write(const ProductArguments &in, int count,
                        const TileSums (&sums)[kTilePair]) const {
    ItemWriter::write(in, count, sums,
                      [&](int i, int lane) { return __shfl_sync(kAllLanes, scales[i], lane); });
  }
};

template <class Weights, bool kByGroup>
__device__ inline void multiply_fp8_items(const Fp8Arguments &in, InputRing ring, uint8_t *shared) {
  int own_tile = warp_index() * kTilePair, tiles = in.weights.tiles;

  // A warp past the last tiles repeats them if its warp group has any.
  auto has_rows = [&](const Items::Item &item) {
    return item.first_tile + own_tile / (4 * kTilePair) * (4 * kTilePair) < tiles;
  };
  auto next_run = [&, items = BandedItems{{in}}]() mutable {
    while (items.advance()) {
      Items::Item item = items.own;
      int tile = min(item.first_tile + own_tile, tiles - kTilePair);
      item.run.row = (item.inputs.expert * tiles + tile) * kTileRows;
      if (has_rows(item)) return item.run;
    }
    return Run{};
  };
  using Pipeline = WeightPipeline<typename Weights::Codec, kTilePair, decltype(next_run)>;
  Pipeline pipeline(in, in.rings, shared, next_run);
  pipeline.trickle(0);
  pipeline.fill();
  await_inputs();
  uint8_t *extra = shared + in.extra_start;
  Fp8Multiplier<Weights, Pipeline> multiplier = {
      in, Weights(extra), reinterpret_cast<TiledScales *>(extra), pipeline, ring};

  bool lags = !kByGroup && warp_index() >= kTiledWarps / 2;
  for (BandedItems items{{in}}; items.advance();) {
    if (lags) {
      ring.await_filled();
      __nanosleep(kLagNanoseconds);
      lags = false;
    }
    const Items::Item &item = items.own;
    int count = item.inputs.count;
    if (!has_rows(item)) {
      for (uint32_t group = 0; group < in.quantized.groups; group++) {
        ring.await_filled();
        ring.release(ring.pass(in.input_slots));
      }
      continue;
    }
    TileSums sums[kTilePair] = {};
    if constexpr (kByGroup) {  // which leaves no registers for a writer meanwhile
      with_width<kTiledInputs>(
          count, [&]<int kInputs> { multiplier.template multiply_by_group<kInputs>(sums); });
      ItemWriter(in, item, item.first_tile + own_tile).write(in, count, sums);
    } else {
      ScalingWriter writer(in, item, item.first_tile + own_tile);
      with_width<kTiledInputs>(count, [&]<int kInputs> {
        multiplier.template multiply_whole<kInputs>(sums, [&] { writer.load_scales(in); });
      });
      for (RowWriter &tile : writer.tiles) {
        for (float &factor : tile.factors) factor *= Weights::kFactor;
      }
      writer.write(in, count, sums);
    }
  }
}

template <class Weights, bool kByGroup>
__global__ __launch_bounds__(kTiledThreads,
                             1) void fp8_tiled_kernel(const __grid_constant__ Fp8Arguments in) {
  if constexpr (kHopper) {
    uint8_t *shared = dynamic_shared();
    InputRing ring(shared, in.input_slots);
    if (threadIdx.x < in.input_slots) {
      ring.filled[threadIdx.x].init(kGatherWarps * kWarp);
      ring.emptied[threadIdx.x].init(kTiledWarps);
    }
    if constexpr (Weights::kTableBytes > 0) Weights(shared + in.extra_start).fill_tables();
    __syncthreads();
    if (in.routes_late) await_inputs();
    if (warp_index() >= kTiledWarps) {
      shrink_registers<40>();
      await_inputs();
      let_next_kernel_start();
      gather_fp8_inputs<kByGroup>(in, ring,
                                  reinterpret_cast<TiledScales *>(shared + in.extra_start));
    } else {
      grow_registers<232>();
      multiply_fp8_items<Weights, kByGroup>(in, ring, shared);
    }
  }
}
