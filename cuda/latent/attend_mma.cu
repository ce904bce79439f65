// Latent attention for tiles of 32 queries, on any card. It reads the cache as fast as memory
// brings it, and starts sooner than the kernel with `wgmma`.
//
// For each stage of 32 keys, eight warps share out the queries and the columns to score them. Four
// add up those parts and weigh them, while the other four refill the ring. Then each warp adds up
// 64 columns of the values. The queries come through the ring too, and stay in registers.
#include "cuda/latent/attend.cuh"

namespace {

constexpr int kSize = kMmaTileSize;
constexpr int kSlotLimit = 4;
constexpr int kParts = 4;  // of the columns
constexpr int kSteps = (kLatentLimit + kRopeLimit) / 16 / kParts;

using Tile = LatentTile<kSize>;

// Fragments lie by lane, and queries in groups of 8. The ring follows.
struct alignas(128) Shared {
  float2 scores[kParts][kSize / 8][kSize / 8][kWarp];  // by group of queries, then of keys
  uint32_t weights[2][2][kWarp][4];                    // by half of the queries, then of the keys
  float factors[kSize];
  Barrier landed[kSlotLimit];
};

struct MmaBlock {
  const QueryTile<kSize> &queries;
  Shared &shared;
  Tile *ring = reinterpret_cast<Tile *>(&shared + 1);
  unsigned warp = warp_index(), lane = lane_index();
  unsigned origin = Tile::Panel::origin(0, 0);
  uint32_t own_queries[kSteps][4];
  float values[2][8][4] = {};

  // The columns that this warp scores, of 16 rows.
  __device__ void load_step(uint32_t (&to)[4], Tile &tile, int half, int step) const {
    step += warp / 2 * kSteps;
    tile.panels[step / 4].load<false>(to, origin, half, step % 4);
  }

  __device__ void score(Tile &tile) {
    float sums[4][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; i++) {
      uint32_t keys[4];
      load_step(keys, tile, i % 2, i / 2);
      mma(sums[i % 2 * 2], own_queries[i / 2], keys[0], keys[2]);
      mma(sums[i % 2 * 2 + 1], own_queries[i / 2], keys[1], keys[3]);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float *pair = &sums[i / 2][i % 2 * 2];
      shared.scores[warp / 2][warp % 2 * 2 + i % 2][i / 2][lane] = {pair[0], pair[1]};
    }
  }

  __device__ void weigh(Softmax &softmax, int seen) {
    float scores[4][2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kParts; i++) {
      float2 part = shared.scores[i / 4][warp][i % 4][lane];
      scores[i % 4][0] += part.x, scores[i % 4][1] += part.y;
    }
    shared.factors[8 * warp + lane / 4] =
        weigh_scores<8>(softmax, seen, [&](int i) -> float & { return scores[i / 2][i % 2]; });
#pragma unroll
    for (int i = 0; i < 4; i++) {
      shared.weights[warp / 2][i / 2][lane][i % 2 * 2 + warp % 2] =
          pack_pair(scores[i][0], scores[i][1]);
    }
  }

  __device__ void scale_values() {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float *factors = shared.factors + 16 * half + lane / 4;
      scale_rows(values[half], {factors[0], factors[8]});
    }
  }

  __device__ void add_values(Tile &tile) {
#pragma unroll
    for (int keys = 0; keys < 2; keys++) {
      uint32_t weights[2][4];
      for (int half : {0, 1}) load_words<4>(weights[half], shared.weights[half][keys][lane]);
#pragma unroll
      for (int step = 0; step < 4; step++) {
        uint32_t cached[4];
        tile.panels[warp].load<true>(cached, origin, keys, step);
        for (int half : {0, 1}) {
          mma(values[half][2 * step], weights[half], cached[0], cached[1]);
          mma(values[half][2 * step + 1], weights[half], cached[2], cached[3]);
        }
      }
    }
  }

  __device__ void run() {
    const AttendArguments &in = queries.in;
    if (threadIdx.x < kSlotLimit) shared.landed[threadIdx.x].init(kWarpGroup);
    __syncthreads();
    bool fetches = warp >= 4;
    KeySplit<kSize> keys(queries);
    auto refill = [&](int slot) {
      if (keys.fetch_stage(ring[slot])) shared.landed[slot].arrive_after_copies();
    };
#pragma unroll 1
    for (int slot = 1; fetches && slot < in.slots; slot++) refill(slot);
    int query = 8 * warp + lane / 4, end = keys.end_for(query);
    await_inputs();
    if (fetches) {
      ring[0].fetch_queries(queries);
      shared.landed[0].arrive_after_copies();
    }
    shared.landed[0].await(0);
#pragma unroll
    for (int step = 0; step < kSteps; step++) load_step(own_queries[step], ring[0], warp % 2, step);

    Softmax softmax;
    RingPlace place;
    for (int key = keys.begin; key < keys.end; key += kSize) {
      int free_slot = place.slot;
      place.advance(in.slots);
      shared.landed[place.slot].await(place.parity);
      score(ring[place.slot]);
      __syncthreads();
      fetches ? refill(free_slot) : weigh(softmax, end - key);
      __syncthreads();
      scale_values();
      add_values(ring[place.slot]);
    }
    __syncthreads();
    if (!fetches)
      shared.factors[query] = finish_softmax(softmax, queries.result(query), in.latent_size);
    __syncthreads();
    scale_values();
#pragma unroll
    for (int half = 0; half < 2; half++)
      store_results(queries, 16 * half, Tile::kColumns * warp, values[half]);
  }
};

// The cap leaves registers for a small block of the kernel before or after.
__global__ __maxnreg__(168) void attend_mma_kernel(const __grid_constant__ AttendArguments in) {
  let_next_kernel_start();
  QueryTile<kSize> queries{in};
  if (queries.count <= 0) return stay_idle();
  MmaBlock{queries, *reinterpret_cast<Shared *>(dynamic_shared())}.run();
}

}  // namespace

void attend_with_mma(Planner &planner, AttendArguments in, int blocks) {
  in.slots = MIN(kSlotLimit, int((planner.shared_bytes - sizeof(Shared)) / sizeof(Tile)));
  planner.launch(attend_mma_kernel,
                 {blocks, kAttendThreads, int(sizeof(Shared) + in.slots * sizeof(Tile))}, in);
}
