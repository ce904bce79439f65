// Which kernel multiplies what. Plain arithmetic on shapes: nothing is searched or timed.
#pragma once

#include "cuda/gpu.cuh"

// The inputs that a block of each kernel takes.
constexpr int kFewInputs = 8;
constexpr int kSomeInputs = 32;
constexpr int kTiledInputs = 64;
constexpr int kTiledRows = 128;

// An expert with more routes than a tile holds is read again for each further tile, from L2.
inline int routed_tile_size(int tokens, int top_k, int experts) {
  int mean_routes = tokens * top_k / experts;
  if (tokens <= kFewInputs || mean_routes <= tune("T_FEW", 6)) return kFewInputs;
  return mean_routes <= tune("T_SOME", 0) ? kSomeInputs : kTiledInputs;
}

// The tiled kernel never splits the columns, so it needs enough blocks to fill the GPU.
inline int plain_tile_size(int inputs, int rows, int multiprocessors) {
  if (inputs <= kFewInputs) return kFewInputs;
  int tiled_blocks = DIVIDE_UP(inputs, kTiledInputs) * DIVIDE_UP(rows, kTiledRows);
  return tiled_blocks < multiprocessors ? kSomeInputs : kTiledInputs;
}

// The warps that share a block's units in the stream kernel: enough to fill the GPU, and to keep
// each warp's run short. It depends on the weights' shape alone, so a sum's order is the same for
// any number of inputs that the kernel takes.
inline int stream_warps(int blocks, int units, size_t block_bytes, int limit) {
  int warps = 2;
  while (warps < limit && units >= 4 * warps &&
         (blocks * warps < tune("T_WARPS", 2048) || block_bytes / warps > size_t(tune("T_RUN", 32))
                                                                              << 10)) {
    warps *= 2;
  }
  return warps;
}
