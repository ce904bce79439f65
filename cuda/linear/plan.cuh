// Which kernel multiplies what. Plain arithmetic on shapes: nothing is searched or timed.
#pragma once

#include "cuda/linear/packed.cuh"

// The inputs that a block of each kernel takes.
constexpr int kFewInputs = 8;
constexpr int kSomeInputs = 32;
constexpr int kTiledInputs = 64;
constexpr int kTiledRows = 128;

constexpr int kStreamWarpLimit = 8;

// An expert with more routes than a tile holds is read again for each further tile, from L2.
inline int routed_tile_size(int tokens, int top_k, int experts) {
  constexpr int kFewMeanRoutes = 6;
  bool few = tokens <= kFewInputs || tokens * top_k / experts <= kFewMeanRoutes;
  return few ? kFewInputs : kTiledInputs;
}

// The tiled kernel never splits the columns, so it needs enough blocks to fill the GPU.
inline int plain_tile_size(int inputs, int rows, int multiprocessors) {
  if (inputs <= kFewInputs) return kFewInputs;
  int tiled_blocks = DIVIDE_UP(inputs, kTiledInputs) * DIVIDE_UP(rows, kTiledRows);
  return tiled_blocks < multiprocessors ? kSomeInputs : kTiledInputs;
}

struct StreamPlan {
  int block_tiles;
  int warps;
  uint32_t prefetch_bytes;  // for each block
};

// `members` is how many matrices of the bank a token reads. The split of the columns among warps
// depends on the weights and the kernel alone, so a sum's order ignores the rest of the batch.
inline StreamPlan plan_stream(const Packed &weights, int members, int tile_size, int input_tiles,
                              int multiprocessors) {
  constexpr int kManyTiles = 4096;          // enough that pairs of them still fill the GPU
  constexpr int kWantedWarps = 2048;        // about 16 on each multiprocessor
  constexpr int kResidentWarps = 24;        // on one
  constexpr size_t kRunBytes = 32 << 10;    // Longer runs would leave a long tail.
  constexpr size_t kAheadBytes = 12 << 20;  // More would push out of L2 what came first.

  // Two tiles share each load of the input, which matters where a tile has few bytes.
  int tiles = weights.tiles * members;
  bool paired = tile_size > kFewInputs || (!weights.is_dense() && tiles >= kManyTiles);
  StreamPlan plan = {paired ? kTileMultiple : 1, 2};
  size_t block_bytes = plan.block_tiles * weights.tile_bytes();
  while (plan.warps < kStreamWarpLimit && weights.units >= 4 * plan.warps &&
         (tiles / plan.block_tiles * plan.warps < kWantedWarps ||
          block_bytes / plan.warps > kRunBytes)) {
    plan.warps *= 2;
  }
  int blocks = weights.tiles / plan.block_tiles * input_tiles;
  int resident = MIN(blocks, multiprocessors * kResidentWarps / plan.warps);
  plan.prefetch_bytes = MIN(block_bytes, kAheadBytes / resident / 16 * 16);
  return plan;
}
