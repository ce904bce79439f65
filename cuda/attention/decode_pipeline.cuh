// How a decode token's keys and values reach shared memory.
//
// A block cuts its positions into stages of kKeys and takes the last first, so only its first stage
// may be short. Each stage's keys, and then its values, pass through a ring. A block has one warp
// for each scheduler, so every instruction counts, and TMA does what it can.
#pragma once

#include "cuda/attention/cache.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/hopper.cuh"

template <int kSize, class Item, int kWarps>
struct DecodePipeline {
  static constexpr int kKeys = kSize == 64 ? 128 : kSize == 512 ? 32 : 64;
  static constexpr int kWarpKeys = kKeys / kWarps;  // that a warp fetches, from at most two pages
  static constexpr int kSlotLimit = 8;
  static_assert(kWarpKeys <= PAGE_TOKENS && kKeys % PAGE_TOKENS == 0);

  using Half = Slab<kSize, Item, kKeys>;

  const DecodeArguments &in;
  Barrier *landed;       // [in.slots]
  Half *halves;          // [in.slots]
  const int32_t *table;  // of the token's pages
  int kv_head;
  int begin, end;  // of the block's positions

  int stages = DIVIDE_UP(unsigned(end - begin), kKeys);
  int last_key = unsigned(end - 1 - begin) % kKeys;  // in the first stage
  unsigned phase = begin & 7;                        // of the slabs
  RingPlace oldest;

  // The warp's part of the next half. Its keys lie alike in the pages of every stage.
  int first_key;
  int start = begin + (stages - 1) * kKeys + first_key;
  int first_slot = start & (PAGE_TOKENS - 1);
  int low_keys = min(kWarpKeys, PAGE_TOKENS - first_slot);  // in the first page
  int of_values = 0;
  unsigned stage = 0;
  int lane_pages[2] = {};  // for the next stage whose number is the lane's, modulo 32

  __device__ void look_up_pages() {
    int first = start - lane_index() * kKeys;
    if (first < begin) return;
    lane_pages[0] = __ldg(table + unsigned(min(end - 1, first)) / PAGE_TOKENS);
    lane_pages[1] = __ldg(table + unsigned(min(end - 1, first + kWarpKeys - 1)) / PAGE_TOKENS);
  }

  __device__ void fetch_in_bulk(Half &half, Barrier &barrier, const int (&pages)[2]) const {
    constexpr int kKeyBytes = kSize * sizeof(Item);
    if (!is_elected()) return;
    auto keys_in = [&](int page) {
      return static_cast<const char *>(in.cache) +
             ptrdiff_t{in.half_of(page, kv_head, 0) + of_values} * (PAGE_TOKENS * kKeyBytes);
    };
    uint64_t policy = cache_policy(in.teams == in.kv_heads);
    barrier.arrive_expecting(kWarpKeys * kKeyBytes);
    copy_bulk(half.row(first_key), keys_in(pages[0]) + first_slot * kKeyBytes, low_keys * kKeyBytes,
              barrier, policy);
    if (low_keys == kWarpKeys) return;
    copy_bulk(half.row(first_key + low_keys), keys_in(pages[1]), (kWarpKeys - low_keys) * kKeyBytes,
              barrier, policy);
  }

  __device__ void fetch_in_chunks(Half &half, Barrier &barrier, const int (&pages)[2]) const {
    const Item *low = in.cached<Item>(in.half_of(pages[0], kv_head, of_values), first_slot);
    const Item *high = in.cached<Item>(in.half_of(pages[1], kv_head, of_values), -low_keys);
    half.template fetch<kWarp, kWarpKeys>(first_key, in.head_size, end - start, phase,
                                          [&](int i) { return i < low_keys ? low : high; });
    barrier.hold_for_copies();
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }

  __device__ void fetch(int slot) {
    if (start < begin) return;
    int pages[2];
    for (int i : {0, 1}) pages[i] = __shfl_sync(kAllLanes, lane_pages[i], stage);
    if (!kHopper || in.head_size < kSize || start + kWarpKeys > end) {
      fetch_in_chunks(halves[slot], landed[slot], pages);
    } else if constexpr (kHopper) {
      fetch_in_bulk(halves[slot], landed[slot], pages);
    }
    of_values ^= 1;
    if (of_values) return;
    start -= kKeys;
    if (++stage % kWarp == 0) look_up_pages();
  }

  __device__ void prepare() {
    look_up_pages();
    if (threadIdx.x < in.slots) landed[threadIdx.x].init(kWarps);
  }

  // Also a barrier for the block.
  __device__ void fill() {
    __syncthreads();
#pragma unroll 1
    for (int slot = 0; slot < in.slots; slot++) fetch(slot);
  }

  // Its keys and values are in slots 0 and 1.
  __device__ void await_first_stage() const {
    landed[0].await(0);
    landed[1].await(0);
  }

  __device__ Half &await_oldest() const {
    landed[oldest.slot].await(oldest.parity);
    return halves[oldest.slot];
  }

  // Also a barrier for the block.
  __device__ void replace_oldest() {
    __syncthreads();
    fetch(oldest.slot);
    oldest.advance(in.slots);
  }
};
