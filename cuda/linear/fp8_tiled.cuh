// The tiled product (tiled.cuh) on Hopper's FP8 tensor cores, for inputs that quantize.cuh has
// made.
//
// A slot of the inputs' ring holds 128 columns, and no block splits the columns. Scales for whole
// rows and tokens apply to the finished sums. With kByGroup the tensor cores start anew at each
// slot, and its sums are scaled and added in FP32.
//
// Shared memory: | as in tiled.cuh | the weights' tables, or each slot's scales |
#pragma once

#include "cuda/linear/quantize.cuh"
#include "cuda/linear/tiled.cuh"

struct Fp8Arguments : ProductArguments {
  QuantizedInputs quantized;
  uint32_t extra_start;  // in shared memory
};

// clang-format off
#define WGMMA_FP8(n)                                                                             \
  if constexpr (kInputs == n)                                                                    \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"                                          \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" NAMES_##n "}, "    \
                 "{%0,%1,%2,%3}, %4, p, 1, 1;}"                                                  \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b),                      \
                   "+r"(adds), SUMS_##n(0))
// clang-format on

// Starts the product of a tile with the first kInputs inputs of the ring's slot.
template <int kInputs, int kTiles>
__device__ inline void start_fp8_product(float (&sums)[kTiles][4], UnitWeights &weights,
                                         const InputRing &ring, bool anew) {
  uint64_t inputs = describe_swizzled(ring.slots + ring.place.slot);
  pin(weights);
  begin_products();
#pragma unroll
  for (int step = 0; step < kFp8SlotColumns / kFp8StepColumns; step++) {
    uint32_t (&a)[4] = weights[step];
    uint64_t b = inputs + 2 * step;
    uint32_t adds = step > 0 || !anew;
    WGMMA_FP8(32);
    WGMMA_FP8(64);
    WGMMA_FP8(128);
  }
  close_products();
}

// Items in bands of a few tiles of inputs. Blocks side by side then share both inputs and weights
// in L2: at this rate memory could not bring an expert once for each tile.
struct BandedItems : Items {
  static constexpr uint32_t kBandTiles = 8;

  __device__ bool advance() {
    while (next < row_blocks * input_tiles) {
      uint32_t first_tile = next / (row_blocks * kBandTiles) * kBandTiles;
      uint32_t within = next - first_tile * row_blocks;
      uint32_t width = min(kBandTiles, input_tiles - first_tile);
      next += gridDim.x;
      own = {InputTile(in, first_tile + within % width),
             int(within / width) * kItemTiles,
             0,
             {0, 0, in.weights.units}};
      if (own.inputs.count > 0) return true;
    }
    return false;
  }
};

// A slot's scales lie so that each lane reads those of 16 inputs' sums in one load.
using SlotScales = float[kTiledInputs / 16][4][4];

template <bool kByGroup>
__device__ inline void gather_fp8_inputs(const Fp8Arguments &in, InputRing ring,
                                         SlotScales *scales) {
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
      if (kByGroup) {
        float *scale = &scales[ring.place.slot][own / 16][own % 8 / 2][own % 16 / 8 * 2 + own % 2];
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(scale)),
                     "l"(from.scales + own_start + group)
                     : "memory");
      }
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
  const SlotScales *scales;
  Pipeline &pipeline;
  InputRing &ring;

  // Calls multiply(tile, codec, unit, units) for each tile and each slot of an item, and then
  // next().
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
          start_fp8_product<kInputs>(sums[tile], operands[tile], ring, false);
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
          start_fp8_product<kInputs>(products, operand, ring, true);
          float2 row_scales = Weights::scales(codec, unit);
          await_products<0>();
          pin(operand);
          pin(products);
#pragma unroll
          for (int first = 0; first < kInputs / 8; first += 2) {
            float own[4];
            load_words<4>(own, scales[ring.place.slot][first / 2][lane_index() % 4]);
#pragma unroll
            for (int i = 0; i < 8; i++) {
              float scale = own[i / 4 * 2 + i % 2] * (i % 4 < 2 ? row_scales.x : row_scales.y);
              sums[tile][first + i / 4][i % 4] += products[first + i / 4][i % 4] * scale;
            }
          }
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

// Calls visit.operator()<kInputs>() for the narrowest product that holds `count` inputs. Each width
// costs registers: with a fourth, ptxas would make each product wait for the last (its note C7512).
template <class Visit>
__device__ inline void with_width(int count, Visit visit) {
  if (count > 64) {
    visit.template operator()<128>();
  } else if (count > 32) {
    visit.template operator()<64>();
  } else {
    visit.template operator()<32>();
  }
}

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
      in, Weights(extra), reinterpret_cast<SlotScales *>(extra), pipeline, ring};

  // The second warp group starts late and stays behind, so each multiplies while the other writes.
  constexpr int kLagNanoseconds = 1000;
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
      with_width(count, [&]<int kInputs> { multiplier.template multiply_by_group<kInputs>(sums); });
      ItemWriter(in, item, item.first_tile + own_tile).write(in, count, sums);
    } else {
      ScalingWriter writer(in, item, item.first_tile + own_tile);
      with_width(count, [&]<int kInputs> {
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
                                  reinterpret_cast<SlotScales *>(shared + in.extra_start));
    } else {
      grow_registers<232>();
      multiply_fp8_items<Weights, kByGroup>(in, ring, shared);
    }
  }
}
