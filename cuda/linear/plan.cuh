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

// The warps that share a tile's units in the stream kernel. It depends on the weights' shape alone,
// so a sum's order is the same for any number of inputs that the kernel takes.
inline int stream_warps(int tiles, int units, int limit) {
  int wanted = tiles < tune("T_SMALL", 264) ? tune("T_WS", 16) : tune("T_WL", 8);
  int warps = 2;
  while (warps < MIN(wanted, limit) && units >= tune("T_UPW", 2) * 2 * warps) warps *= 2;
  return warps;
}
