// Which kernel multiplies what. Plain arithmetic on shapes: nothing is searched or timed.
#pragma once

#include "cuda/gpu.cuh"

// The inputs that a block of each kernel takes.
constexpr int kFewInputs = 8;
constexpr int kSomeInputs = 32;
constexpr int kTiledInputs = 64;
constexpr int kTiledRows = 128;

constexpr int kStreamWarpLimit = 16;  // of a team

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
