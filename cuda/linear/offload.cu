// Experts beyond the GPU's memory. All of them lie in pinned host memory, and the GPU has a cache.
//
// Layers whose experts are alike share a cache: one long bank, whose matrices are its slots. After
// a route operation, `claim_kernel` gives each missing expert the slot of the least used one and
// puts slots in place of experts in the routing, and `fetch_kernel` copies the missing ones in. The
// host takes no part, and products see an ordinary bank.
//
// Neither kernel lets the next one start early, since products read weights ahead of their wait.
#include <algorithm>

#include "cuda/gpu.cuh"
#include "cuda/linear/product_plan.cuh"

namespace {

constexpr int kThreads = kWarp * kWarp;  // at least the experts of a layer
constexpr int kFetchBlocks = 32;
constexpr int kPieceLimit = 2 * MATRIX_PART_LIMIT * 3;
constexpr int kNone = -1;

// Each step multiplies an expert's count of uses by this, so that the cache follows the load.
constexpr float kFade = 1 - 0x1p-9F;

// An expert is a few pieces, each an element of an array. In host memory they lie end to end.
struct Piece {
  uint4 *array;
  uint32_t quads;
};

struct Miss {
  int expert;
  int slot;
};

// In its tables, a layer's experts follow those of the layers before it.
struct Cache {
  Piece pieces[kPieceLimit];
  uint32_t expert_quads;
  int slot_count;
  int *residents;  // [slots], or kNone
  int *slots;      // [experts], or kNone
  float *uses;     // [experts]
};

struct FetchArguments {
  Cache cache;
  int first_expert;  // in the cache's tables
  int experts;
  const uint4 *host;
  Routing routing;
  Miss *misses;  // ended by one of expert kNone
  size_t *fetched_bytes;
};

// The slot whose expert is least used, among those that the step does not need.
__device__ int cheapest_slot(const FetchArguments &in, const bool *wanted) {
  __shared__ unsigned long long cheapest;
  if (threadIdx.x == 0) cheapest = ~0ULL;
  __syncthreads();
  unsigned long long own = ~0ULL;
  for (int slot = threadIdx.x; slot < in.cache.slot_count; slot += kThreads) {
    int resident = in.cache.residents[slot];
    int expert = resident - in.first_expert;
    if (expert >= 0 && expert < in.experts && wanted[expert]) continue;
    uint32_t cost = resident == kNone ? 0 : sort_key(in.cache.uses[resident]);
    own = min(own, 1ULL * cost << 32 | slot);
  }
  if (own < cheapest) atomicMin(&cheapest, own);
  __syncthreads();
  return uint32_t(cheapest);
}

__global__ __launch_bounds__(kThreads) void claim_kernel(
    const __grid_constant__ FetchArguments in) {
  __shared__ bool wanted[kThreads];
  __shared__ int missing[kThreads];
  __shared__ int miss_count;
  const Cache &cache = in.cache;
  RouteTile *tiles = in.routing.tiles;
  int own = in.first_expert + threadIdx.x;
  wanted[threadIdx.x] = false;
  miss_count = 0;
  await_inputs();
  __syncthreads();
  for (int i = threadIdx.x; i < in.routing.tile_count; i += kThreads) {
    if (tiles[i].count) wanted[tiles[i].expert] = true;
  }
  __syncthreads();
  if (threadIdx.x < in.experts) {
    cache.uses[own] = cache.uses[own] * kFade + wanted[threadIdx.x];
    if (wanted[threadIdx.x] && cache.slots[own] == kNone) {
      missing[atomicAdd(&miss_count, 1)] = threadIdx.x;
    }
  }
  __syncthreads();

  for (int i = 0; i < miss_count; i++) {
    int slot = cheapest_slot(in, wanted);
    if (threadIdx.x == 0) {
      if (cache.residents[slot] != kNone) cache.slots[cache.residents[slot]] = kNone;
      cache.residents[slot] = in.first_expert + missing[i];
      cache.slots[in.first_expert + missing[i]] = slot;
      in.misses[i] = {missing[i], slot};
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < in.routing.tile_count; i += kThreads) {
    if (tiles[i].count) tiles[i].expert = cache.slots[in.first_expert + tiles[i].expert];
  }
  if (threadIdx.x > 0) return;
  in.misses[miss_count].expert = kNone;
  *in.fetched_bytes += sizeof(uint4) * miss_count * cache.expert_quads;
}

__global__ __launch_bounds__(kThreads) void fetch_kernel(
    const __grid_constant__ FetchArguments in) {
  const Cache &cache = in.cache;
  await_inputs();
  uint32_t at = blockIdx.x * kThreads + threadIdx.x;
  for (const Miss *miss = in.misses; miss->expert != kNone; miss++, at -= cache.expert_quads) {
    for (; at < cache.expert_quads; at += kFetchBlocks * kThreads) {
      uint4 value = __ldcs(in.host + size_t(miss->expert) * cache.expert_quads + at);
      const Piece *piece = cache.pieces;
      uint32_t within = at;
      for (; within >= piece->quads; piece++) within -= piece->quads;
      piece->array[size_t(miss->slot) * piece->quads + within] = value;
    }
  }
}

// Calls visit(array, an expert's bytes in it) for each piece of a layer's experts.
template <class Visit>
void for_each_piece(const expert_banks &layer, Visit visit) {
  for (const matrix *bank : layer.banks) {
    for (Segment &segment : bank->placed->segments) {
      Packed &weights = segment.weights;
      visit(weights.bytes, size_t{weights.tile_bytes} * weights.tiles);
      if (weights.row_scales) visit(weights.row_scales, weights.tiles * kTileRows * sizeof(float));
      if (weights.bias) visit(weights.bias, weights.tiles * kTileRows * sizeof(float));
    }
  }
}

// Layers whose pieces have these sizes.
struct Kind {
  std::vector<size_t> piece_bytes;
  std::vector<const expert_banks *> layers;
  size_t expert_bytes = 0;
  int experts = 0;      // of all its layers
  int least_slots = 0;  // One step may need all of a layer's experts.
};

}  // namespace

struct Offload {
  std::unordered_map<const routing_spec *, FetchArguments> layers;
  Miss *misses;
  size_t *fetched_bytes;
};

namespace {

// Places a layer's experts as usual, and moves them to the host.
status move_to_host(Gpu &gpu, const expert_banks &layer, std::vector<Kind> &kinds) {
  int experts = layer.banks[0]->bank;
  TRY(backend_load(&gpu, layer.banks, std::size(layer.banks)));
  Kind own;
  for_each_piece(layer, [&](void *, size_t size_bytes) {
    own.piece_bytes.push_back(size_bytes);
    own.expert_bytes += size_bytes;
  });
  uint8_t *host;
  TRY(gpu.allocate_host(&gpu, experts * own.expert_bytes, reinterpret_cast<void **>(&host)));
  gpu.offload->layers[layer.routing] = {.experts = experts,
                                        .host = reinterpret_cast<uint4 *>(host)};
  for_each_piece(layer, [&](void *array, size_t size_bytes) {
    gpu.check(cudaMemcpy2D(host, own.expert_bytes, array, size_bytes, size_bytes, experts,
                           cudaMemcpyDeviceToHost),
              "moving experts to the host");
    host += size_bytes;
    gpu.release(array);
  });

  auto kind = std::ranges::find(kinds, own.piece_bytes, &Kind::piece_bytes);
  if (kind == kinds.end()) kind = kinds.insert(kind, own);
  kind->layers.push_back(&layer);
  kind->experts += experts;
  kind->least_slots = MAX(kind->least_slots, experts);
  return gpu.first_failure;
}

template <class Item>
status allocate_filled(Gpu &gpu, size_t count, int byte, Item **out) {
  TRY(gpu.allocate_array(count, out));
  gpu.fill(&gpu, *out, byte, count * sizeof(Item));
  return ok();
}

status make_cache(Gpu &gpu, const Kind &kind, int slot_count) {
  Cache cache = {.expert_quads = uint32_t(kind.expert_bytes / sizeof(uint4)),
                 .slot_count = slot_count};
  Piece *piece = cache.pieces;
  for (size_t size_bytes : kind.piece_bytes) {
    piece->quads = size_bytes / sizeof(uint4);
    TRY(gpu.allocate_array(size_t(slot_count) * piece->quads, &piece->array));
    piece++;
  }
  TRY(allocate_filled(gpu, slot_count, kNone, &cache.residents));
  TRY(allocate_filled(gpu, kind.experts, kNone, &cache.slots));
  TRY(allocate_filled(gpu, kind.experts, 0, &cache.uses));

  int first_expert = 0;
  for (const expert_banks *layer : kind.layers) {
    piece = cache.pieces;
    for_each_piece(*layer, [&]<class Item>(Item *&array, size_t) {
      array = reinterpret_cast<Item *>(piece++->array);
    });
    FetchArguments &in = gpu.offload->layers[layer->routing];
    in.cache = cache;
    in.first_expert = first_expert;
    first_expert += in.experts;
  }
  return ok();
}

// Each cache gets the least that it needs, and the same share of the rest of its experts.
status make_caches(Gpu &gpu, const std::vector<Kind> &kinds, size_t size_bytes) {
  size_t least_bytes = 0;
  size_t all_bytes = 0;
  for (const Kind &kind : kinds) {
    least_bytes += kind.least_slots * kind.expert_bytes;
    all_bytes += kind.experts * kind.expert_bytes;
  }
  if (size_bytes < least_bytes) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "one step may need %.4g GB of experts, more than the %.4g GB allowed for them",
                   1e-9 * least_bytes, 1e-9 * size_bytes);
  }
  double share =
      size_bytes < all_bytes ? 1.0 * (size_bytes - least_bytes) / (all_bytes - least_bytes) : 1;
  for (const Kind &kind : kinds) {
    size_t slots = kind.least_slots + share * (kind.experts - kind.least_slots);
    TRY(make_cache(gpu, kind, slots));
  }
  return ok();
}

}  // namespace

status place_and_offload(Gpu &gpu, std::span<const expert_banks> layers, size_t size_bytes) {
  gpu.offload = std::make_shared<Offload>();
  TRY(gpu.allocate_array(kThreads + 1, &gpu.offload->misses));
  TRY(allocate_filled(gpu, 1, 0, &gpu.offload->fetched_bytes));
  std::vector<Kind> kinds;
  for (const expert_banks &layer : layers) TRY(move_to_host(gpu, layer, kinds));
  gpu.resources.offload = gpu.offload.get();
  return make_caches(gpu, kinds, size_bytes);
}

void plan_fetch_experts(Planner &planner, const route_op &op) {
  const Offload &offload = *planner.resources.offload;
  auto found = offload.layers.find(op.routing);
  if (found == offload.layers.end()) return;  // A drafter's experts all stay on the GPU.
  FetchArguments in = found->second;
  in.routing = routing_lists(planner, op);
  in.misses = offload.misses;
  in.fetched_bytes = offload.fetched_bytes;
  planner.launch(claim_kernel, {dim3(1), kThreads}, in);
  planner.launch(fetch_kernel, {dim3(kFetchBlocks), kThreads}, in);
}

const int32_t *offloaded_slots(const Planner &planner, const routing_spec &routing) {
  const Offload *offload = planner.resources.offload;
  if (!offload || !offload->layers.contains(&routing)) return nullptr;
  const FetchArguments &layer = offload->layers.at(&routing);
  return layer.cache.slots + layer.first_expert;
}

size_t cuda_fetched_bytes(backend *device) {
  const Gpu &gpu = *static_cast<Gpu *>(device);
  size_t size_bytes = 0;
  if (gpu.offload) {
    cudaMemcpy(&size_bytes, gpu.offload->fetched_bytes, sizeof size_bytes, cudaMemcpyDefault);
  }
  return size_bytes;
}
