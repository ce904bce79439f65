// Latent attention for tiles of 64 queries, with `wgmma`: for prompts, drafts, and many heads.
//
// A warp group has registers for half of the 512 columns of the results. The first scores a stage
// of 64 keys and weighs them, while the second fetches the next stage. It passes the weights on
// through shared memory, and then each adds up its half of the values.
#include "cuda/attention/prefill.cuh"
#include "cuda/latent/attend.cuh"

namespace {

constexpr int kSize = kWgmmaTileSize;
constexpr int kSteps = kSize / 16;
constexpr int kOwnColumns = kLatentLimit / 2;

using Tile = LatentTile<kSize>;
constexpr int kPanelBytes = sizeof(Tile::Panel);

struct Shared {
  Tile queries;
  Tile stages[2];
  uint4 weights[kSteps][kWarpGroup];
  float2 factors[kWarpGroup];
};

struct WgmmaBlock {
  const QueryTile<kSize> &queries;
  Shared &shared;
  KeySplit<kSize> keys{queries};
  unsigned thread = threadIdx.x % kWarpGroup;
  int first_query = thread / kWarp * 16;
  uint32_t weights[kSteps][4];
  float values[kOwnColumns / 8][4] = {};

  __device__ static void meet() {
    sync_threads(1, kAttendThreads);
  }

  __device__ void score(float (&scores)[kSize / 8][4], Tile &stage) const {
    uint64_t own = describe_swizzled(&shared.queries), cached = describe_swizzled(&stage);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4 * Tile::kPanels; step++) {
      int offset = step / 4 * kPanelBytes / 16 + step % 4 * 2;
      wgmma_shared<kSize>(scores, own + offset, cached + offset, step > 0);
    }
    close_products();
    await_products<0>();
    pin(scores);
  }

  __device__ void add_values(Tile &stage, int group, float2 decays) {
    constexpr int kWidth = 128;
    uint64_t cached =
        describe_swizzled(&stage.panels[group * kOwnColumns / Tile::kColumns], kPanelBytes);
    scale_rows(values, decays);
    pin(values), pin(weights);
    begin_products();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; i++) {
      int step = i / 2, column = i % 2 * kWidth;
      int offset_bytes = column / Tile::kColumns * kPanelBytes + step * 16 * 128;
      wgmma<kWidth, 1>(reinterpret_cast<float (&)[kWidth / 8][4]>(values[column / 8]),
                       weights[step], cached + offset_bytes / 16);
    }
    close_products();
    await_products<0>();
    pin(values);
  }

  __device__ void finish(int group) {
    meet();
    scale_rows(values, shared.factors[thread]);
    store_results(queries, first_query, group * kOwnColumns, values);
  }

  __device__ void run_scoring_group() {
    int query = first_query + lane_index() / 4;
    int ends[2] = {keys.end_for(query), keys.end_for(query + 8)};
    Softmax softmax[2];
    float factors[2];
    await_inputs();
    meet();
    for (int key = keys.begin, slot = 0; key < keys.end; key += kSize, slot ^= 1) {
      float scores[kSize / 8][4];
      score(scores, shared.stages[slot]);
#pragma unroll
      for (int r = 0; r < 2; r++) {
        factors[r] = weigh_scores<kSize / 4>(softmax[r], ends[r] - key, [&](int i) -> float & {
          return scores[i / 2][2 * r + i % 2];
        });
      }
      pack_weights(weights, scores);
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        const uint32_t *own = weights[step];
        shared.weights[step][thread] = {own[0], own[1], own[2], own[3]};
      }
      shared.factors[thread] = {factors[0], factors[1]};
      meet();
      add_values(shared.stages[slot], 0, {factors[0], factors[1]});
      meet();
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
      factors[r] =
          finish_softmax(softmax[r], queries.result(query + 8 * r), queries.in.latent_size);
    }
    shared.factors[thread] = {factors[0], factors[1]};
    finish(0);
  }

  __device__ static void hand_over_copies() {
    close_copy_group();
    await_copy_groups<0>();
    publish_shared();
    meet();
  }

  __device__ void run_fetching_group() {
    keys.fetch_stage(shared.stages[0]);
    await_inputs();
    shared.queries.fetch_queries(queries);
    hand_over_copies();
    for (int key = keys.begin, slot = 0; key < keys.end; key += kSize, slot ^= 1) {
      keys.fetch_stage(shared.stages[slot ^ 1]);
      meet();
#pragma unroll
      for (int step = 0; step < kSteps; step++)
        load_words<4>(weights[step], &shared.weights[step][thread]);
      add_values(shared.stages[slot], 1, shared.factors[thread]);
      hand_over_copies();
    }
    finish(1);
  }
};

__global__ __launch_bounds__(kAttendThreads, 1) void attend_wgmma_kernel(
    const __grid_constant__ AttendArguments in) {
  if constexpr (kHopper) {
    let_next_kernel_start();
    QueryTile<kSize> queries{in};
    if (queries.count <= 0) return stay_idle();
    WgmmaBlock block{queries, *reinterpret_cast<Shared *>(dynamic_shared())};
    warp_index() < kWarpGroup / kWarp ? block.run_scoring_group() : block.run_fetching_group();
  }
}

}  // namespace

void attend_with_wgmma(Planner &planner, const AttendArguments &in, int blocks) {
  planner.launch(attend_wgmma_kernel, {blocks, kAttendThreads, sizeof(Shared)}, in);
}
