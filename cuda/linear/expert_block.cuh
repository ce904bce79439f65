// A layer's experts in one launch, for few tokens on Hopper: gate and up, then down, and the same
// for a shared expert or a dense MLP beside them.
//
// Blocks are persistent through both products, and work as in stream.cuh. A *tile of inputs* is up
// to 8 tokens of one expert. The tiles of weights that those need form one list, which the blocks
// share evenly, and a block's warps share its stages evenly. Down waits only for the gate and up of
// its own inputs, on a counter, and fetches its weights meanwhile. Blocks find their routes
// themselves, so nothing has to sort those.
//
// Shared memory: | inputs | rings |, laid out anew for each piece of work
#pragma once

#include "cuda/linear/stream.cuh"
#include "cuda/partials.cuh"
#include "cuda/quads.cuh"

constexpr int kExpertBlockWarps = 8;
constexpr int kExpertBlockExperts = 16 * kWarp;  // the most in a bank

// What a tile of several inputs costs on an H200, as a multiple of a tile of one.
constexpr float kSeveralCost = 1.3F;

// The most for a block's rings. On an H200, 24 kB would slow a step of 8 tokens by 4 to 10%, and 72
// kB by up to 4%.
constexpr uint32_t kRingByteLimit = 40 << 10;

enum Projection { kGateUp, kDown, kProjections };

struct ExpertBlockArguments {
  ProductArguments banks[kProjections];
  ProductArguments shared[kProjections];
  uint32_t shared_blocks;  // the first so many, perhaps none
  const int32_t *chosen;   // each route's expert
  int routes;
  int experts;
  const int32_t *slots;       // NULL, or each expert's place in a bank that is a cache
  RouteArrivals *arrivals;    // for each tile of inputs
  const float *gate_weights;  // NULL, or the shared result is scaled by sigmoid(these . input)
  uint32_t room_bytes;
};

// A block's work on one tile of inputs.
struct ExpertPiece {
  static constexpr int kLimit = 3;  // for a block, as there are at most two tiles for each
  int expert;
  int count;
  int output_rows[kStreamInputs];
  int2 tiles[kProjections];    // of weights: the first and the end
  float gates[kStreamInputs];  // which scale the result
  uint32_t *arrived;           // the tiles of gate and up that are written
};

struct ExpertBlockMemory {
  float gate_parts[kStreamInputs][kExpertBlockWarps];
  int stages[kExpertBlockWarps];  // in each one's share
  ExpertPiece pieces[ExpertPiece::kLimit];
  float4 partials[kExpertBlockWarps][kWarp];
};

// Sets the tiles of weights for the block's piece number `warp_index()`, and returns its tile of
// inputs. With several blocks for each tile of inputs, none straddles two.
__device__ inline uint32_t deal_piece(const ProductArguments *products, uint32_t input_tiles,
                                      uint32_t block, uint32_t blocks, ExpertPiece &piece) {
  constexpr uint32_t kSeveral = 6;
  if (input_tiles > 0 && blocks >= kSeveral * input_tiles) blocks -= blocks % input_tiles;
  uint32_t input_tile = block * input_tiles / blocks + warp_index();
  if (lane_index() < kProjections) {
    int tiles = products[lane_index()].weights.tiles;
    auto start_of = [&](uint32_t index) {
      int start = min(index, blocks) * input_tiles * tiles / blocks - input_tile * tiles;
      return min(max(start, 0), tiles);
    };
    piece.tiles[lane_index()] = {start_of(block), start_of(block + 1)};
  }
  return input_tile;
}

__device__ inline void find_shared_piece(const ExpertBlockArguments &in, ExpertPiece &piece) {
  int tokens = in.shared[kGateUp].input_count;
  int tile =
      deal_piece(in.shared, DIVIDE_UP(tokens, kStreamInputs), blockIdx.x, in.shared_blocks, piece);
  int first = tile * kStreamInputs;
  piece.expert = 0;
  piece.count = min(kStreamInputs, tokens - first);
  piece.arrived = &in.arrivals[tile].shared;
  if (lane_index() < kStreamInputs) piece.output_rows[lane_index()] = first + lane_index();
}

// Tiles of inputs are in the order of their experts. `counts` is this warp's own, and holds zeros.
__device__ inline void find_routed_piece(const ExpertBlockArguments &in, int *counts,
                                         ExpertPiece &piece) {
  int chosen[kExpertBlockRoutes / kWarp];
#pragma unroll
  for (int i = 0; i < kExpertBlockRoutes / kWarp; i++) {
    int route = i * kWarp + lane_index();
    chosen[i] = route < in.routes ? __ldcg(in.chosen + route) : -1;
  }
#pragma unroll
  for (int expert : chosen) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncwarp();

  // Tiles of one input are quicker to multiply, so they are dealt out apart. Each lane counts the
  // tiles of a run of experts: those of one input in the low half of a word, the rest above.
  auto both_of = [&](int expert) {
    uint32_t count = counts[expert];
    return count == 1 ? 1 : DIVIDE_UP(count, kStreamInputs) << 16;
  };
  uint32_t run = DIVIDE_UP(uint32_t(in.experts), kWarp), own = 0;
  for (uint32_t i = 0; i < run; i++) own += both_of(lane_index() * run + i);
  uint32_t through = lanes_through(own), all = __shfl_sync(kAllLanes, through, kWarp - 1);
  uint32_t lone_tiles = all & 0xffff, other_tiles = all >> 16;
  uint32_t block = blockIdx.x - in.shared_blocks, blocks = gridDim.x - in.shared_blocks;
  uint32_t lone_blocks =
      __float2uint_rn(__fdividef(blocks * lone_tiles, lone_tiles + other_tiles * kSeveralCost));
  lone_blocks = min(max(lone_blocks, DIVIDE_UP(lone_tiles, 2)), blocks - DIVIDE_UP(other_tiles, 2));
  bool is_lone = block < lone_blocks;
  auto half = [&](uint32_t both) { return is_lone ? both & 0xffff : both >> 16; };
  uint32_t tile = deal_piece(in.banks, half(all), is_lone ? block : block - lone_blocks,
                             is_lone ? lone_blocks : blocks - lone_blocks, piece);
  int owner = __ffs(__ballot_sync(kAllLanes, half(through) > tile)) - 1;
  if (owner < 0) return;
  uint32_t expert = owner * run, within = tile - half(__shfl_sync(kAllLanes, through - own, owner));
  for (; within >= half(both_of(expert)); expert++) within -= half(both_of(expert));

  int place = -within * kStreamInputs;
  piece.expert = in.slots ? __ldcg(in.slots + expert) : expert;
  piece.count = min(kStreamInputs, counts[expert] + place);
  piece.arrived = &in.arrivals[is_lone ? tile : lone_tiles + tile].routed;
#pragma unroll
  for (int i = 0; i < kExpertBlockRoutes / kWarp && i * kWarp < in.routes; i++) {
    uint32_t peers = __ballot_sync(kAllLanes, chosen[i] == expert);
    uint32_t at = place + __popc(peers & ((1U << lane_index()) - 1));
    if (chosen[i] == expert && at < kStreamInputs) piece.output_rows[at] = i * kWarp + lane_index();
    place += __popc(peers);
  }
}

// The shared expert's gate for each input. A barrier must follow.
__device__ inline void find_gates(const ExpertBlockArguments &in, ExpertPiece &piece,
                                  ExpertBlockMemory &memory) {
  const ProductArguments &gate_up = in.shared[kGateUp];
#pragma unroll 4
  for (int i = 0; i < piece.count; i++) {
    const bf16 *input = input_of(gate_up, piece.output_rows[i]);
    float sum = 0;
    for (int at = 4 * threadIdx.x; at < gate_up.weights.columns; at += 4 * blockDim.x) {
      float4 weights = __ldg(reinterpret_cast<const float4 *>(in.gate_weights + at));
      float4 values = widen_quad(__ldcg(reinterpret_cast<const uint2 *>(input + at)));
      sum += dot(weights, values);
    }
    memory.gate_parts[i][warp_index()] = lane_sum(sum);
  }
  __syncthreads();
  if (threadIdx.x >= piece.count) return;
  float sum = 0;
  for (int i = 0; i < blockDim.x / kWarp; i++) sum += memory.gate_parts[threadIdx.x][i];
  piece.gates[threadIdx.x] = sigmoid_of(sum);
}

// The warps that multiply a piece share its stages evenly.
struct StageShares {
  uint32_t stages;
  uint32_t warps;

  __device__ uint32_t start_of(uint32_t warp) const {
    return min(warp, warps) * stages / warps;
  }
};

// What is left of a warp's share, as runs within tiles.
struct StageRuns {
  uint32_t row;  // of the next run's tile, in the bank
  int stage, left;

  __device__ Run take(const Packed &weights) {
    int count = min(weights.stages() - stage, left);
    Run run = {row, stage * kStageUnits, min((stage + count) * kStageUnits, weights.units)};
    row += kTileRows, stage = 0, left -= count;
    return count > 0 ? run : Run{};
  }
};

// Writes the sums of the tile at `row` of the bank, with what `writer` has loaded for it.
template <Projection kWhich>
__device__ inline void write_piece_tile(const ProductArguments &in, const ExpertPiece &piece,
                                        RowWriter writer, uint32_t row, const float (&sums)[4]) {
  writer.rows[0] = row - piece.expert * in.weights.tiles * kTileRows + lane_index() / 4 * 2;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    int input = lane_index() % 4 * 2 + i;
    int output_row = input < piece.count ? piece.output_rows[input] : -1;
    if constexpr (kWhich == kGateUp) {
      in.squares ? writer.write<Store::kRounded>(in, output_row, sums[i], sums[2 + i])
                 : writer.write<Store::kGated>(in, output_row, sums[i], sums[2 + i]);
    } else {
      float gate = piece.gates[input];
      writer.write<Store::kPaired>(in, output_row, sums[i] * gate, sums[2 + i] * gate);
    }
  }
}

// One product of a piece. All threads call await() once the first weights are on their way, and it
// returns when the inputs may be read.
template <class Codec, Projection kWhich, class Await>
__device__ inline void multiply_piece(const ProductArguments &in, const ExpertPiece &piece,
                                      const ExpertBlockArguments &block, ExpertBlockMemory &memory,
                                      Await await) {
  const Packed &weights = in.weights;
  uint8_t *shared = dynamic_shared();
  auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
  int count = uniform(piece.count), warp = warp_index();
  int2 tiles = {uniform(piece.tiles[kWhich].x), uniform(piece.tiles[kWhich].y)};

  // Where many inputs leave too few slots, some warps rest.
  Rings rings = in.rings;
  rings.start = ROUND_UP(count * in.input_bytes, kLineBytes);
  uint32_t slots = min(block.room_bytes - rings.start, kRingByteLimit) / rings.slot_bytes;
  StageShares shares = {uint32_t(tiles.y - tiles.x) * weights.stages()};
  shares.warps = min(min(slots, shares.stages), in.warps);
  rings.ring_bytes = warp < shares.warps ? min(slots / shares.warps, kWarp) * rings.slot_bytes : 0;
  uint32_t start = shares.start_of(warp), passed = start / weights.stages();
  StageRuns runs = {(uniform(piece.expert) * weights.tiles + tiles.x + passed) * kTileRows,
                    int(start - passed * weights.stages()), int(shares.start_of(warp + 1) - start)};
  if (lane_index() == 0) memory.stages[warp] = runs.left;
  auto next_run = [&weights, ahead = runs]() mutable { return ahead.take(weights); };
  WeightPipeline<Codec, 1, decltype(next_run)> pipeline(in, rings, shared, next_run);
  StreamInputs<Codec> inputs{in, shared, warp, count};
  pipeline.trickle(min(in.early_bytes, rings.ring_bytes));
  await();
  inputs.fetch(piece.output_rows[lane_index() % kStreamInputs]);
  pipeline.fill();
  inputs.await(Codec::kLiftsFew || count == 1);

  // The warp with a tile's first stage writes it. Later ones leave their sums for that one.
  RowWriter writer;
  float sums[4];
  int missing_stages = 0;
#pragma unroll 1
  while (runs.left > 0) {
    Run run = runs.take(weights);
    int row = run.row + lane_index() / 4 * 2;
    writer = {{row, row + 1}};
    writer.load(weights, 0, true);
    for (float &sum : sums) sum = 0;
    multiply_run(sums, pipeline, inputs, run);
    if (run.unit > 0) {
      memory.partials[warp][lane_index()] = {sums[0], sums[1], sums[2], sums[3]};
    } else if (run.end_unit == weights.units) {
      write_piece_tile<kWhich>(in, piece, writer, runs.row - kTileRows, sums);
    } else {
      missing_stages = weights.stages() - run.end_unit / kStageUnits;
    }
  }
  pipeline.close();
  __syncthreads();
  if (missing_stages > 0) {
#pragma unroll 1
    for (int other = warp + 1; missing_stages > 0; missing_stages -= memory.stages[other++]) {
      float4 part = memory.partials[other][lane_index()];
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
    write_piece_tile<kWhich>(in, piece, writer, runs.row - kTileRows, sums);
  }
  __syncthreads();
}

// One product of each of the block's pieces. await(piece) is as in `multiply_piece`.
template <class Codec, Projection kWhich, class Await>
__device__ inline void multiply_pieces(const ExpertBlockArguments &in, ExpertBlockMemory &memory,
                                       Await await) {
  const ProductArguments &product =
      blockIdx.x < in.shared_blocks ? in.shared[kWhich] : in.banks[kWhich];
#pragma unroll 1
  for (int i = 0; i < ExpertPiece::kLimit; i++) {
    ExpertPiece &piece = memory.pieces[i];
    int tiles = __shfl_sync(kAllLanes, piece.tiles[kWhich].y - piece.tiles[kWhich].x, 0);
    if (tiles == 0) continue;
    auto await_piece = [&] { await(piece); };
    if (!kIsDense<Codec> && product.weights.is_dense()) {
      multiply_piece<DenseCodec, kWhich>(in.shared[kWhich], piece, in, memory, await_piece);
    } else {
      multiply_piece<Codec, kWhich>(product, piece, in, memory, await_piece);
    }
    if (kWhich == kGateUp && threadIdx.x == blockDim.x - 1)
      count_up(piece.arrived, piece.tiles[kWhich].y - piece.tiles[kWhich].x);
  }
}

// Its registers leave room for the kernels before and after it.
template <class GateUp, class Down>
__global__ __maxnreg__(64) void expert_block_kernel(
    const __grid_constant__ ExpertBlockArguments in) {
  if constexpr (kHopper) {
    auto &memory = *reinterpret_cast<ExpertBlockMemory *>(dynamic_shared() + in.room_bytes);
    bool is_shared = blockIdx.x < in.shared_blocks;
    auto await = [] {
      await_inputs();
      let_next_kernel_start();
    };
    if (int warp = warp_index(); warp < ExpertPiece::kLimit) {
      ExpertPiece &piece = memory.pieces[warp];
      int *counts = reinterpret_cast<int *>(dynamic_shared()) + warp * kExpertBlockExperts;
      for (int i = lane_index(); i < kExpertBlockExperts; i += kWarp) counts[i] = 0;
      piece.gates[lane_index() % kStreamInputs] = 1;
      __syncwarp();
      if (is_shared) {
        find_shared_piece(in, piece);
      } else {
        await();
        find_routed_piece(in, counts, piece);
      }
    }
    __syncthreads();
    multiply_pieces<GateUp, kGateUp>(in, memory, [&](ExpertPiece &) { await(); });
    multiply_pieces<Down, kDown>(in, memory, [&](ExpertPiece &piece) {
      await();
      if (is_shared && in.gate_weights) find_gates(in, piece, memory);
      if (threadIdx.x == 0)
        await_count(piece.arrived, (is_shared ? in.shared : in.banks)[kGateUp].weights.tiles);
      __syncthreads();
    });
  }
}
