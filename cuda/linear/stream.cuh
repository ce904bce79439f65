// The stream kernel: the product for few inputs, where reading the weights is all the cost. Inputs
// stay in shared memory while the weights stream past. packed.cuh defines tiles, units and stages.
//
// A block takes up to 8 inputs, whole, into shared memory, and a range of tiles. Its warps form
// teams. A team takes a tile at a time, each warp a split of its columns, and adds up their sums in
// a fixed order. The first weights, often all of them, arrive while earlier kernels still run.
//
// Shared memory: | inputs | partial sums | rings |
#pragma once

#include "cuda/linear/stream_inputs.cuh"

// The float4s of a warp's partial sums.
__host__ __device__ inline int stream_partials(int tile_size) {
  return DIVIDE_UP(tile_size, 2) * kRowPairs;
}

// Leaves the first warp of a team with the total. `partials` is the team's, warp by warp.
__device__ inline void add_splits(float (&sums)[4], const ProductArguments &in, float4 *partials,
                                  int team, int split) {
  int stride = stream_partials(in.tile_size);
  int own = lane_index() % 4 * kRowPairs + lane_index() / 4;
  if (own < stride) partials[split * stride + own] = {sums[0], sums[1], sums[2], sums[3]};
  sync_threads(1 + team, in.splits * kWarp);
  if (split > 0 || own >= stride) return;
#pragma unroll 4
  for (int other = 1; other < in.splits; other++) {
    float4 part = partials[other * stride + own];
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
}

// A warp's sums for its run of the pipeline's next tile.
template <class Codec, class WeightPipeline>
__device__ inline void multiply_run(float (&sums)[4], WeightPipeline &pipeline,
                                    const StreamInputs<Codec> &inputs, Run run) {
  auto for_each_stage = [&](bool paired, auto multiply) {
    uint32_t at = run.unit / kStageUnits * inputs.kStageBytes;
#pragma unroll 1
    for (int units = run.end_unit - run.unit; units > 0;) {
      pipeline.await();
#pragma unroll
      for (int i = 0; i == 0 || (i == 1 && paired && units > 0); i++) {
        Codec codec = pipeline.open(0, i);
        multiply(codec, units, at);
        at += inputs.kStageBytes * kSlotUnits<Codec> / kStageUnits;
        units -= kSlotUnits<Codec>;
      }
      pipeline.refill();
    }
  };
  if constexpr (!kIsDense<Codec>) {
    if (inputs.count == 1) {
      bool paired = Codec::kUnitBytes < unit_bytes(4) && inputs.in.pairs_stages;
      for_each_stage(paired, [&](Codec &codec, int units, uint32_t at) {
        codec.multiply_one(sums, units, inputs.shared + at, inputs.zeros());
      });
      for (int i = 0; i < 4; i += 2) sums[i] = lane_sum<1, 4>(sums[i]) * Codec::kLiftedFactor;
      return;
    }
  }
  const uint8_t *lane_input = inputs[lane_index() % kStreamInputs];
  const uint8_t *lane_totals = inputs[lane_index() / 4] + kStageInputBytes;
  for_each_stage(false, [&](Codec &codec, int units, uint32_t at) {
    if constexpr (Codec::kLiftsFew) codec.add_offsets(sums, lane_totals + at);
#pragma unroll
    for (int unit = 0; unit < kSlotUnits<Codec>; unit++) {
      if (!Codec::takes(unit, units)) break;
      UnitInputs columns;
      codec.load(unit);
      load_unit_inputs(columns,
                       [&](int chunk) { return lane_input + at + 16 * (8 * unit + chunk); });
      multiply_few(sums, codec, columns);
    }
    if constexpr (requires { codec.finish(sums); }) codec.finish(sums);
  });
  if constexpr (Codec::kLiftsFew) {
    for (float &sum : sums) sum *= Codec::kLiftedFactor;
  }
}

// `output_row` is that of input lane % 8.
__device__ inline void write_few(const ProductArguments &in, const RowWriter &writer, int count,
                                 int output_row, const float (&sums)[4]) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (i == count) break;
    int row = __shfl_sync(kAllLanes, output_row, lane_index() % 4 * 2 + i);
    if (in.store == Store::kGated) {
      writer.write<Store::kGated>(in, row, sums[i], sums[2 + i]);
    } else if (in.store == Store::kRounded) {
      writer.write<Store::kRounded>(in, row, sums[i], sums[2 + i]);
    } else {
      writer.write<Store::kApart>(in, row, sums[i], sums[2 + i]);
    }
  }
}

template <class Codec>
__device__ inline void stream_block(const ProductArguments &in, uint32_t index) {
  uint8_t *shared = dynamic_shared();
  const Packed &weights = in.weights;
  if (!in.triggers_late) let_next_kernel_start();
  RowList list = kIsDense<Codec> ? in.list : RowList{};
  if (list.rows) await_inputs();
  uint32_t team = warp_index() * in.warp_to_team >> 16;
  uint32_t split = warp_index() - team * in.splits;
  Run own = in.split_run(split);

  // The tiles of inputs take blocks in turn, and each one's blocks take tiles of weights in turn.
  uint32_t block, input_tile, blocks;
  auto deal = [&](const BlockShares &shares) {
    block = index / shares.input_tiles;
    input_tile = index - block * shares.input_tiles;
    blocks = shares.least_blocks + (input_tile < shares.fuller_tiles);
  };
  auto await = [&] {
    await_inputs();
    let_next_kernel_start();
  };
  deal(in.shares);
  if (in.spreads) [[unlikely]] {
    if (in.routes_late) await();
    deal(share_blocks(in.shares.blocks(), max(InputTile(in, 0).used_tiles, 1)));
  }
  int first_tile = block + team * blocks;
  int tile_step = in.teams * blocks;
  int end_tile = DIVIDE_UP(uint32_t(list.rows ? __ldcg(list.count) : weights.rows), kTileRows);

  int expert = 0, output_row = 0;
  auto next_run = [&, tile = first_tile - tile_step]() mutable {
    tile += tile_step;
    Run run = {uint32_t(expert * weights.tiles + tile) * kTileRows, own.unit, own.end_unit};
    return tile < end_tile ? run : Run{};
  };
  WeightPipeline<Codec, 1, decltype(next_run)> pipeline(in, in.rings, shared, next_run);
  StreamInputs<Codec> inputs{in, shared};

  // The waits are inside the loop, so that all that the compiler hoists comes before them.
#pragma unroll 1
  for (int tile = first_tile, turn = 0;; tile += tile_step, turn ^= 1) {
    bool starts = opaque(tile) == first_tile;
    if (starts) {
      if (in.routes_late) await();
      InputTile chosen(in, input_tile);
      if (chosen.count == 0) break;
      expert = chosen.expert, inputs.count = chosen.count;
      pipeline.trickle(in.early_bytes);
      output_row = chosen.output_row(in, lane_index() % kStreamInputs);
    }
    RowWriter writer;
    if (split == 0 && tile < end_tile) {
      for (int half = 0; half < 2; half++) {
        writer.rows[half] = list.row_at(tile * kTileRows + lane_index() / 4 * 2 + half);
      }
      writer.load(weights, expert, true);
    }
    if (starts) {
      if (!in.routes_late && !in.skips_wait) await();
      inputs.fetch(output_row);
      pipeline.fill();
      inputs.await(Codec::kLiftsFew || inputs.count == 1);
    }
    if (tile >= end_tile) break;
    float sums[4] = {};
    multiply_run(sums, pipeline, inputs, own);
    if (in.splits > 1) {
      int first_warp = (turn * in.teams + team) * in.splits;
      auto partials = reinterpret_cast<float4 *>(shared + in.tile_size * in.input_bytes);
      add_splits(sums, in, partials + first_warp * stream_partials(in.tile_size), team, split);
    }
    if (split == 0) write_few(in, writer, inputs.count, output_row, sums);
  }
  if (blockIdx.x == 0) await_inputs();  // Perhaps no other block has.
}

// Two blocks leave a multiprocessor enough registers for a small third one.
constexpr int kStreamRegisters = 56;

template <class Codec>
__global__ __maxnreg__(kStreamRegisters) void stream_kernel(
    const __grid_constant__ ProductArguments in) {
  stream_block<Codec>(in, blockIdx.x);
}

// Two products in one launch, so that neither waits for the other: a matrix's two segments, or two
// operations. The second is the smaller, and its blocks start first.
struct PairArguments {
  ProductArguments first, second;
  uint32_t second_blocks;
};

template <class First, class Second>
__global__ __maxnreg__(kStreamRegisters) void pair_kernel(
    const __grid_constant__ PairArguments in) {
  if (blockIdx.x >= in.second_blocks) {
    if (warp_index() < in.first.warps) stream_block<First>(in.first, blockIdx.x - in.second_blocks);
  } else if (warp_index() < in.second.warps) {
    stream_block<Second>(in.second, blockIdx.x);
  }
}
