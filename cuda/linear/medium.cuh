// Hopper's product for tiles of up to 64 inputs, where reading the weights is most of the cost.
//
// An item is a tile of inputs and 64 rows for each warp group that multiplies. A slot of the ring
// holds a stage of its weights and of its inputs. One warp fetches the weights, and starts before
// the inputs are ready; the rest gather the inputs.
//
// The schedule is stream-K: all items' stages form one list, which the blocks share evenly. Where
// that cuts an item, the block with its first stage adds up the others' sums, in a fixed order.
//
// Shared memory: | slots, each inputs and then weights | barriers |
#pragma once

#include "cuda/linear/product.cuh"
#include "cuda/partials.cuh"

constexpr int kMediumInputs = 64;
constexpr int kGroupWarps = kWarpGroup / kWarp;
constexpr int kMediumWarpLimit = 5 * kGroupWarps;

using MediumSums = float[kMediumInputs / 8][4];

// The bytes of a slot's inputs: for each unit, rows of 64 numbers, swizzled as `wgmma` reads them.
__host__ __device__ inline uint32_t medium_input_bytes(int tile_size, int units) {
  return units * tile_size * kUnitColumns * sizeof(bf16);
}

struct MediumRing {
  const ProductArguments &in;
  uint8_t *shared;
  Barrier *filled = reinterpret_cast<Barrier *>(shared + in.rings.ring_bytes);
  Barrier *emptied = filled + in.input_slots;
  RingPlace place;

  __device__ uint8_t *inputs() const {
    return shared + place.slot * in.rings.slot_bytes;
  }
  // A stage lies as far into a line as its `source` does, as `copy_bulk` wants.
  template <class Codec>
  __device__ uint8_t *weights(int tile, uint32_t source) const {
    uint32_t shift = kFillsLines<Codec> ? 0 : source % kLineBytes;
    return inputs() + in.rings.start + tile * in.tile_stride_bytes + shift;
  }
  __device__ Barrier &await_emptied() const {
    emptied[place.slot].await(place.parity ^ 1);
    return filled[place.slot];
  }
  __device__ void advance() {
    place.advance(in.input_slots);
  }
};

// A block's share of the stages, as fragments of items. Shares count from the last block, so that a
// block waits only for those that started before it.
template <int kUnits>
struct Fragments {
  const ProductArguments &in;
  uint32_t item_stages = DIVIDE_UP(uint32_t(in.weights.units), kUnits);
  uint32_t row_blocks = DIVIDE_UP(uint32_t(in.weights.tiles), uint32_t(in.warps));
  uint32_t stages = InputTile(in, 0).used_tiles * row_blocks * item_stages;
  uint32_t shares = max(1, min(gridDim.x, stages));
  uint32_t share = gridDim.x - 1 - blockIdx.x;
  uint32_t next = start_of(share), end = start_of(share + 1);

  // The current fragment.
  InputTile inputs;
  uint32_t input_tile = ~0U;
  int rows[kMediumInputs / kWarp];  // of the output, spread over the warp
  int first_tile;
  int unit, end_unit;

  __device__ uint32_t start_of(uint32_t index) const {
    return stages / shares * min(index, shares) + stages % shares * min(index, shares) / shares;
  }

  // False if there is none left.
  __device__ bool advance() {
    while (next < end) {
      uint32_t item = next / item_stages, first = item * item_stages;
      if (item / row_blocks != input_tile) {
        inputs = InputTile(in, input_tile = item / row_blocks);
#pragma unroll
        for (int i = 0; i < kMediumInputs / kWarp; i++)
          rows[i] = inputs.output_row(in, i * kWarp + lane_index());
      }
      first_tile = (item - input_tile * row_blocks) * in.warps;
      unit = (next - first) * kUnits;
      end_unit = min(int(end - first) * kUnits, in.weights.units);
      next = first + item_stages;
      if (inputs.count > 0) return true;
    }
    return false;
  }
};

// Each lane fetches a tile.
template <class Codec>
__device__ inline void fetch_medium_weights(const ProductArguments &in, MediumRing ring) {
  constexpr int kUnits = kSlotUnits<Codec>;
  const Packed &weights = in.weights;
  uint64_t policy = cache_policy(in.rings.read_once);
  for (Fragments<kUnits> own{in}; own.advance();) {
    int tiles = min(in.warps, weights.tiles - own.first_tile);
    uint32_t row = (own.inputs.expert * weights.tiles + own.first_tile + lane_index()) * kTileRows;
#pragma unroll 1
    for (int unit = own.unit; unit < own.end_unit; unit += kUnits, ring.advance()) {
      int units = min(kUnits, own.end_unit - unit);
      uint32_t size_bytes = (kIsDense<Codec> ? 0 : weights.scale_bytes) + units * Codec::kUnitBytes;
      Barrier &filled = ring.await_emptied();
      if (ring.place.parity) let_next_kernel_start();  // Only after the wait is a slot emptied.
      if (lane_index() == 0) filled.arrive_expecting(tiles * size_bytes);
      __syncwarp();
      const uint8_t *from = weights.stage_of(row, unit * kUnitColumns);
      uint8_t *to = ring.weights<Codec>(lane_index(), uintptr_t(from));
      if (lane_index() >= tiles) continue;
      if constexpr (kIsDense<Codec>) {
        for (int i = 0; i < units; i++) {
          copy_box(to + i * Codec::kUnitBytes, in.dense_map,
                   {(unit + i) * kUnitColumns, int(row / 2), 0}, filled, policy);
        }
      } else {
        copy_bulk(to, from, size_bytes, filled, policy);
      }
    }
    __syncwarp();
  }
}

// Eight lanes take an input. Past a tile's end a slot holds what it held before, which spoils only
// sums that go unused.
template <int kUnits>
__device__ inline void gather_medium_inputs(const ProductArguments &in, MediumRing ring, int warp,
                                            int warps) {
  uint32_t chunk = lane_index() % 8, unit_bytes = medium_input_bytes(in.tile_size, 1);
  for (Fragments<kUnits> own{in}; own.advance();) {
    await_inputs();
    let_next_kernel_start();
    uint32_t rows[] = {input_row_of(in, own.rows[0]), input_row_of(in, own.rows[1])};
#pragma unroll 1
    for (int unit = own.unit; unit < own.end_unit; unit += kUnits, ring.advance()) {
      int column = unit * kUnitColumns + 8 * chunk;
      Barrier &filled = ring.await_emptied();
#pragma unroll 2
      for (int first = 4 * warp; first < own.inputs.count; first += 4 * warps) {
        uint32_t input = first + lane_index() / 8;
        uint32_t row = __shfl_sync(kAllLanes, first < kWarp ? rows[0] : rows[1], input);
        const bf16 *from = in.input + size_t{row} * uint32_t(in.weights.columns) + column;
        uint8_t *to = ring.inputs() + 16 * (8 * input + (chunk ^ input % 8));
#pragma unroll
        for (int i = 0; i < kUnits; i++) {
          copy_async(to + i * unit_bytes, from + i * kUnitColumns,
                     input < own.inputs.count && column + i * kUnitColumns < in.weights.columns);
        }
      }
      filled.arrive_after_copies();
    }
  }
  await_inputs();
  close_copy_group();
  await_copy_groups<0>();
}

// With no inputs it only releases the slots. `source` is the low word of the first stage's address.
template <class Codec, int kInputs>
__device__ inline void multiply_fragment(MediumSums &sums, MediumRing &ring, int warp, int units,
                                         uint32_t source) {
  constexpr int kUnits = kSlotUnits<Codec>;
  uint32_t unit_step = medium_input_bytes(ring.in.tile_size, 1) / 16;
#pragma unroll 1
  for (; units > 0; units -= kUnits, ring.advance()) {
    ring.filled[ring.place.slot].await(ring.place.parity);
    if constexpr (kInputs > 0) {
      Codec codec(ring.in.weights, ring.weights<Codec>(warp, source));
      source += ring.in.weights.scale_bytes;  // Units fill whole lines.
      uint64_t inputs = describe_swizzled(ring.inputs());
      codec.load(0);
#pragma unroll
      for (int unit = 0; unit < kUnits; unit++, inputs += unit_step) {
        if (unit > 0 && unit >= units) break;
        UnitWeights widened;
        widen_unit(codec, widened);
        pin(widened), pin(sums);
        begin_products();
#pragma unroll
        for (int step = 0; step < kUnitSteps; step++)
          wgmma<kInputs>(sums, widened[step], inputs + 2 * step);
        close_products();
        if (!kIsDense<Codec> && unit + 1 < kUnits) codec.load(unit + 1);
        await_products<0>();
        pin(widened), pin(sums);
        if (kIsDense<Codec> && unit + 1 < kUnits) codec.load(unit + 1);
      }
    }
    __syncwarp();
    ring.emptied[ring.place.slot].arrive_if(lane_index() == 0);
  }
}

// Passes on the sums of a fragment that is not its item's first, or else adds those of the others.
// True if the sums are then whole.
template <int kUnits>
__device__ inline bool join_fragments(MediumSums &sums, const Fragments<kUnits> &own, int warp) {
  constexpr int kQuads = kMediumInputs / 8;
  int quads = DIVIDE_UP(own.inputs.count, 8);
  auto places = [&](uint32_t share) {
    return own.in.partials + (share * own.in.warps + warp) * kQuads * kWarp + lane_index();
  };
  if (own.unit > 0) {
    auto word = [](float sum) { return min(__float_as_uint(sum), kEmptyWord - 1); };
#pragma unroll
    for (int i = 0; i < kQuads && i < quads; i++) {
      publish(places(own.share) + i * kWarp,
              {word(sums[i][0]), word(sums[i][1]), word(sums[i][2]), word(sums[i][3])});
    }
    return false;
  }
  if (own.end >= own.next) return true;
#pragma unroll 1
  for (uint32_t share = own.share + 1; own.start_of(share) < own.next; share++) {
    uint4 parts[kQuads] = {};
    take_partials(parts, places(share), kWarp, quads);
#pragma unroll
    for (int i = 0; i < kQuads; i++) {
      sums[i][0] += __uint_as_float(parts[i].x), sums[i][1] += __uint_as_float(parts[i].y);
      sums[i][2] += __uint_as_float(parts[i].z), sums[i][3] += __uint_as_float(parts[i].w);
    }
  }
  return true;
}

// A warp past the last tile multiplies whatever its slot holds, if its warp group has any rows.
template <class Codec>
__device__ inline void multiply_fragments(const ProductArguments &in, MediumRing ring, int warp) {
  for (Fragments<kSlotUnits<Codec>> own{in}; own.advance();) {
    int tile = own.first_tile + warp, units = own.end_unit - own.unit;
    int row = tile * kTileRows + lane_index() / 4 * 2;
    RowWriter writer = {{row, row + 1}};
    if (tile < in.weights.tiles) writer.load(in.weights, own.inputs.expert, true);
    await_inputs();
    let_next_kernel_start();
    MediumSums sums = {};
    uint32_t bank_row = (own.inputs.expert * in.weights.tiles + tile) * kTileRows;
    uint32_t source = uintptr_t(in.weights.stage_of(bank_row, own.unit * kUnitColumns));
    if (tile - warp % kGroupWarps >= in.weights.tiles) {
      multiply_fragment<Codec, 0>(sums, ring, warp, units, source);
    } else if (own.inputs.count > kMediumInputs / 2) {
      multiply_fragment<Codec, kMediumInputs>(sums, ring, warp, units, source);
    } else if (own.inputs.count > kMediumInputs / 4) {
      multiply_fragment<Codec, kMediumInputs / 2>(sums, ring, warp, units, source);
    } else {
      multiply_fragment<Codec, kMediumInputs / 4>(sums, ring, warp, units, source);
    }
    if (tile >= in.weights.tiles || !join_fragments(sums, own, warp)) continue;
    write_tiles<1>(in, &writer, &sums, own.inputs.count, own.rows, Unscaled());
  }
}

template <class Codec>
__global__ __launch_bounds__(kMediumWarpLimit *kWarp,
                             1) void medium_kernel(const __grid_constant__ ProductArguments in) {
  if constexpr (kHopper) {
    MediumRing ring = {in, dynamic_shared()};
    int warp = warp_index(), gather_warps = blockDim.x / kWarp - in.warps - 1;
    if (threadIdx.x < in.input_slots) {
      ring.filled[threadIdx.x].init(1 + gather_warps * kWarp);
      ring.emptied[threadIdx.x].init(in.warps);
    }
    __syncthreads();
    if (in.routes_late) await_inputs();
    if (warp < in.warps) {
      multiply_fragments<Codec>(in, ring, warp);
    } else if (warp == in.warps) {
      fetch_medium_weights<Codec>(in, ring);
    } else {
      gather_medium_inputs<kSlotUnits<Codec>>(in, ring, warp - in.warps - 1, gather_warps);
    }
  }
}
