// How the stream kernel's work is dealt out.
//
// The split of the columns among warps depends on the weights and the kernel alone, so a sum's
// order ignores the rest of the batch.
#pragma once

#include "cuda/linear/packed.cuh"
#include "cuda/linear/plan.cuh"

struct StreamPlan {
  int team_tiles;
  int warps;  // of a team
  int teams;  // in a block
};

// `members` is how many matrices of the bank a token reads.
inline StreamPlan plan_stream(const Packed &weights, int members, int tile_size,
                              int multiprocessors) {
  constexpr int kBlockWarpLimit = 24;     // all that a multiprocessor's registers hold
  constexpr int kManyTiles = 4096;        // enough that pairs of them still fill the GPU
  constexpr int kWantedWarps = 2048;      // about 16 on each multiprocessor
  constexpr int kLoneTeamWarpLimit = 8;   // so that several blocks share a multiprocessor
  constexpr size_t kRunBytes = 32 << 10;  // Longer runs would leave a long tail.

  // A small matrix is spread evenly, as a block on each multiprocessor. Left to the hardware, small
  // blocks crowd onto those that earlier kernels leave first. Experts do better as small blocks.
  int teams = DIVIDE_UP(weights.tiles, multiprocessors);
  if (tile_size == kFewInputs && members == 1 && teams <= kBlockWarpLimit) {
    int warps = MIN(MIN(kBlockWarpLimit / teams, kStreamWarpLimit), weights.units / 2);
    return {1, MAX(warps, 1), teams};
  }

  // Two tiles share each load of the input, which matters where a tile has few bytes.
  int tiles = weights.tiles * members;
  bool paired = tile_size > kFewInputs || (weights.scheme.code_bits < 8 && tiles >= kManyTiles);
  StreamPlan plan = {paired ? kTileMultiple : 1, 2, 1};
  size_t team_bytes = plan.team_tiles * weights.tile_bytes();
  while (plan.warps < kLoneTeamWarpLimit && weights.units >= 4 * plan.warps &&
         (tiles / plan.team_tiles * plan.warps < kWantedWarps ||
          team_bytes / plan.warps > kRunBytes)) {
    plan.warps *= 2;
  }
  return plan;
}
