// The product on Hopper's FP8 tensor cores for many inputs to each matrix, which quantize.cuh has
// made and, for a bank, sorted by expert.
//
// Blocks are persistent, and take item after item: 128 rows and a tile of up to 256 inputs. Each of
// a block's eight multiplying warps turns a tile of weights into the tensor cores' operand, in
// registers. At their rate L2 could not bring each block its own inputs, so the two blocks of a
// cluster take the same inputs and neighbouring rows, and TMA multicasts the inputs to both.
//
// Shared memory: | slots of inputs | their barriers | rings of weights | tables, or slots' scales |
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/linear/fp8_wgmma.cuh"

constexpr int kFp8Cluster = 2;     // blocks, which gain Mixtral 6% of a prompt's time on an H200
constexpr int kFp8Inputs = 256;    // the most in a tile
constexpr int kFp8BoxInputs = 32;  // that TMA copies at once

struct Fp8ClusterArguments : Fp8Arguments {
  CUtensorMap codes_map;
  const int32_t *slots;  // NULL, or each expert's place in a bank that is a cache
};

// A slot is empty once the warps of all the cluster's blocks have released it.
struct Fp8Ring {
  using Slot = uint8_t[kFp8Inputs][kFp8SlotColumns];
  const Fp8ClusterArguments &in;
  Slot *slots;
  Barrier *filled = reinterpret_cast<Barrier *>(slots + in.input_slots);
  Barrier *emptied = filled + in.input_slots;
  RingPlace place;

  __device__ void await_filled() {
    filled[place.slot].await(place.parity);
  }

  // Moves on from a slot, which is still to be released.
  __device__ int pass() {
    int own = place.slot;
    place.advance(in.input_slots);
    return own;
  }

  __device__ void release(int slot) {
    __syncwarp();
    arrive_in_block_if(slot >= 0 && lane_index() < kFp8Cluster, lane_index() & (kFp8Cluster - 1),
                       emptied[slot]);
  }
};

// A block's items.
struct Fp8Items {
  const Fp8ClusterArguments &in;
  uint32_t row_blocks = DIVIDE_UP(uint32_t(in.weights.tiles), kTiledWarps *kFp8Cluster);
  uint32_t input_tiles = InputTile(in, 0).used_tiles;
  uint32_t next = blockIdx.x / kFp8Cluster;

  // The current item.
  InputTile inputs;
  int first_tile;

  // False if there is none left.
  __device__ bool advance() {
    if (next >= row_blocks * input_tiles) return false;
    BandedItem item(next, row_blocks, input_tiles);
    next += gridDim.x / kFp8Cluster;
    inputs = InputTile(in, item.input_tile);
    if (in.slots) inputs.expert = __shfl_sync(kAllLanes, __ldcg(in.slots + inputs.expert), 0);
    first_tile = (item.row_block * kFp8Cluster + blockIdx.x % kFp8Cluster) * kTiledWarps;
    return true;
  }

  // A warp past the last tile repeats that if its warp group has any, since they multiply together.
  __device__ bool has_rows() const {
    return first_tile + int(warp_index()) / 4 * 4 < in.weights.tiles;
  }
};

using Fp8SlotScales = SlotScales<kFp8Inputs>;

// One warp copies this block's share of the codes. With kByGroup all four copy the scales.
template <bool kByGroup>
__device__ inline void fetch_fp8_inputs(const Fp8ClusterArguments &in, Fp8Ring ring,
                                        Fp8SlotScales *scales) {
  constexpr int kThreads = kGatherWarps * kWarp, kCopies = kFp8Inputs / kThreads;
  const QuantizedInputs &from = in.quantized;
  uint32_t own = threadIdx.x % kThreads;
  for (Fp8Items items{in}; items.advance();) {
    const InputTile &tile = items.inputs;
    uint32_t starts[kCopies], boxes = DIVIDE_UP(tile.count, kFp8BoxInputs);
#pragma unroll
    for (int i = 0; kByGroup && i < kCopies; i++)
      starts[i] = input_row_of(in, tile.output_row(in, own + i * kThreads)) * from.groups;
#pragma unroll 1
    for (uint32_t group = 0; group < from.groups; group++) {
      ring.emptied[ring.place.slot].await(ring.place.parity ^ 1);
      int slot = ring.pass();
      if (warp_index() == kTiledWarps && is_elected()) {
        ring.filled[slot].arrive_expecting(boxes * kFp8BoxInputs * kFp8SlotColumns);
#pragma unroll 1
        for (uint32_t box = blockIdx.x % kFp8Cluster; box < boxes; box += kFp8Cluster) {
          int first = box * kFp8BoxInputs;
          multicast_box(ring.slots[slot][first], in.codes_map,
                        {int(group) * kUnitColumns, tile.first + first, 0}, ring.filled[slot],
                        kFp8Cluster);
        }
      }
      __syncwarp();
      if constexpr (kByGroup) {
#pragma unroll
        for (int i = 0; i < kCopies; i++)
          scales[slot].fetch(own + i * kThreads, from.scales + starts[i] + group);
        ring.filled[slot].arrive_after_copies();
      }
    }
  }
  close_copy_group();
  await_copy_groups<0>();
}

// One warp's products.
template <class Weights, class Pipeline>
struct Fp8Warp {
  static_assert(kStageUnits == 2 * kFp8SlotUnits);
  const Fp8ClusterArguments &in;
  Weights weights;
  const Fp8SlotScales *scales;
  Pipeline &pipeline;
  Fp8Ring &ring;

  // It loads a slot's weights while the tensor cores work on the slot before.
  // It calls ending() near the last.
  template <int kInputs, class Ending>
  __device__ void multiply_whole(float (&sums)[kInputs / 8][4], Ending ending) {
    UnitWeights operands[2] = {};
    int earlier_slot = -1, units = in.weights.units;
    auto multiply_slot = [&](typename Weights::Codec &codec, int i, bool ends_stage) {
      weights.load(codec, i * kFp8SlotUnits, units, operands[i]);
      ring.await_filled();
      start_fp8_product<kInputs>(sums, operands[i], ring.slots[ring.place.slot], false);
      await_products<1>();
      pin(operands[1 - i]);
      ring.release(earlier_slot);
      if (ends_stage) pipeline.refill();
      earlier_slot = ring.pass();
    };
    pin(sums);
#pragma unroll 1
    for (; units > kFp8SlotUnits; units -= kStageUnits) {
      pipeline.await();
      auto codec = pipeline.open();
      multiply_slot(codec, 0, false);
      multiply_slot(codec, 1, true);
    }
    ending();
    await_products<0>();
    pin(operands[1]);
    pin(sums);
    if (units > 0) {
      pipeline.await();
      auto codec = pipeline.open();
      multiply_slot(codec, 0, true);
      await_products<0>();
      pin(operands[0]);
      pin(sums);
    }
    ring.release(earlier_slot);
  }

  // The other warp group has the tensor cores while this one scales its sums. The registers hold
  // the products of only half a tile beside those.
  template <int kInputs>
  __device__ void multiply_by_group(float (&sums)[kInputs / 8][4]) {
    constexpr int kAtOnce = MIN(kInputs, kFp8Inputs / 2);
    float products[kAtOnce / 8][4] = {};
#pragma unroll 1
    for (int units = in.weights.units; units > 0; units -= kStageUnits) {
      pipeline.await();
      auto codec = pipeline.open();
#pragma unroll 1
      for (int unit = 0; unit < min(kStageUnits, units); unit += kFp8SlotUnits) {
        UnitWeights operand;
        weights.load(codec, unit, units, operand);
        float2 row_scales = Weights::scales(codec, unit);
        ring.await_filled();
        int slot = ring.pass();
#pragma unroll
        for (int start = 0; start < kInputs; start += kAtOnce) {
          pin(products);
          start_fp8_product<kAtOnce>(products, operand, ring.slots[slot][start], true);
          await_products<0>();
          pin(operand);
          pin(products);
          scales[slot].add_scaled(sums, start, products, row_scales);
        }
        ring.release(slot);
      }
      pipeline.refill();
    }
  }
};

// A lane's two rows, for each of an item's inputs.
template <int kInputs>
struct Fp8Writer {
  static constexpr int kRows = kInputs / kWarp;
  RowWriter tile;
  int rows[kRows];      // of the output, spread over the warp
  float scales[kRows];  // likewise

  __device__ Fp8Writer(const ProductArguments &in, const Fp8Items &item) {
    int own_tile = item.first_tile + warp_index();
    int row = own_tile * kTileRows + lane_index() / 4 * 2;
    tile = {{row, row + 1}};
    if (own_tile < in.weights.tiles) tile.load(in.weights, item.inputs.expert, true);
#pragma unroll
    for (int i = 0; i < kRows; i++) rows[i] = item.inputs.output_row(in, i * kWarp + lane_index());
  }

  __device__ void load_scales(const Fp8ClusterArguments &in) {
#pragma unroll
    for (int i = 0; i < kRows; i++)
      scales[i] = __ldcg(in.quantized.scales + input_row_of(in, rows[i]));
  }

  template <class Scale>
  __device__ void write(const ProductArguments &in, int count, const float (&sums)[kInputs / 8][4],
                        Scale scale) const {
    let_next_kernel_start();
    write_tiles<1>(in, &tile, &sums, count, rows, scale);
  }
};

template <class Weights, bool kByGroup>
__device__ inline void multiply_cluster_items(const Fp8ClusterArguments &in, Fp8Ring ring,
                                              uint8_t *shared) {
  auto next_run = [&in, items = Fp8Items{in}]() mutable {
    while (items.advance()) {
      int tile = min(items.first_tile + int(warp_index()), in.weights.tiles - 1);
      uint32_t row = (items.inputs.expert * in.weights.tiles + tile) * kTileRows;
      if (items.has_rows()) return Run{row, 0, in.weights.units};
    }
    return Run{};
  };
  using Pipeline = WeightPipeline<typename Weights::Codec, 1, decltype(next_run), kShortHeadBytes>;
  Pipeline pipeline(in, in.rings, shared, next_run);
  pipeline.trickle(0);
  pipeline.fill();
  await_inputs();
  uint8_t *extra = shared + in.extra_start;
  Fp8Warp<Weights, Pipeline> warp = {in, Weights(extra), reinterpret_cast<Fp8SlotScales *>(extra),
                                     pipeline, ring};

  bool lags = !kByGroup && warp_index() >= kTiledWarps / 2;
  for (Fp8Items items{in}; items.advance();) {
    if (lags) {
      ring.await_filled();
      __nanosleep(kLagNanoseconds);
      lags = false;
    }
    int count = items.inputs.count;
    if (!items.has_rows()) {
      for (uint32_t group = 0; group < in.quantized.groups; group++) {
        ring.await_filled();
        ring.release(ring.pass());
      }
      continue;
    }
    with_width<kFp8Inputs>(count, [&]<int kInputs> {
      float sums[kInputs / 8][4] = {};
      if constexpr (kByGroup) {  // which leaves no registers for a writer meanwhile
        warp.template multiply_by_group<kInputs>(sums);
        Fp8Writer<kInputs>(in, items).write(in, count, sums, Unscaled());
      } else {
        Fp8Writer<kInputs> writer(in, items);
        warp.template multiply_whole<kInputs>(sums, [&] { writer.load_scales(in); });
        for (float &factor : writer.tile.factors) factor *= Weights::kFactor;
        writer.write(in, count, sums, [&](int i, int lane) {
          return __shfl_sync(kAllLanes, writer.scales[i], lane);
        });
      }
    });
  }
}

template <class Weights, bool kByGroup>
__global__ __launch_bounds__(kTiledThreads, 1) void fp8_cluster_kernel(
    const __grid_constant__ Fp8ClusterArguments in) {
  if constexpr (kHopper) {
    uint8_t *shared = dynamic_shared();
    Fp8Ring ring = {in, reinterpret_cast<Fp8Ring::Slot *>(shared)};
    if (threadIdx.x < in.input_slots) {
      ring.filled[threadIdx.x].init(1 + kByGroup * kGatherWarps * kWarp);
      ring.emptied[threadIdx.x].init(kTiledWarps * kFp8Cluster);
    }
    if constexpr (Weights::kTableBytes > 0) Weights(shared + in.extra_start).fill_tables();
    __syncwarp();
    sync_cluster();
    if (in.routes_late) await_inputs();
    if (warp_index() >= kTiledWarps) {
      shrink_registers<kByGroup ? 40 : 24>();
      await_inputs();
      let_next_kernel_start();
      if (kByGroup || warp_index() == kTiledWarps) {
        fetch_fp8_inputs<kByGroup>(in, ring,
                                   reinterpret_cast<Fp8SlotScales *>(shared + in.extra_start));
      }
    } else {
      grow_registers<kByGroup ? 232 : 240>();
      multiply_cluster_items<Weights, kByGroup>(in, ring, shared);
    }
    sync_cluster();  // Another block may still release a slot here.
  }
}
