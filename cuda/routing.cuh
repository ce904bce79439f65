// The lists by which products find their inputs and their rows.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

// Up to a tile's worth of the routes that go to one expert: route_list[first, first + count).
struct alignas(16) RouteTile {
  int32_t expert;
  int32_t first;
  int32_t count;
  int32_t used_tiles;  // how many tiles are not empty; it is read from the first
};

// The most routes in a step that linear/expert_block.cuh takes.
constexpr int kExpertBlockRoutes = 256;

// That kernel's counters, which a route operation sets to 0.
struct alignas(8) RouteArrivals {
  uint32_t routed;
  uint32_t shared;
};

// The latest route operation, sorted by expert. A route is a token's index * top_k + its rank.
struct Routing {
  int32_t *route_list;
  RouteTile *tiles;
  int tile_count;
  int tile_size;
  RouteArrivals *arrivals;  // as many as routes, up to kExpertBlockRoutes
};

// Some rows of a matrix, in any order, whose number is known only on the GPU.
struct RowList {
  const int32_t *rows;
  const int32_t *count;

  // Entry `i`, clamped to the last. Without a list, it is `i` itself.
  __device__ int row_at(int i) const {
    return rows ? __ldcg(rows + min(i, __ldcg(count) - 1)) : i;
  }
};
