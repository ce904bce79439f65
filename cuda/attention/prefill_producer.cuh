// How the queries, keys and values of `prefill_wgmma.cu` reach shared memory.
//
// Each lies there in panels of 64 columns, swizzled as `describe_swizzled` has it. A work tile's
// keys and values come in turn through one ring, in tiles of whole pages. Columns past the head
// size and pages past the work tile's last are zeros.
//
// The kBlocks blocks of a cluster take the same work tiles, and kSize columns each.
#pragma once

#include "cuda/attention/cache.cuh"
#include "cuda/attention/prefill.cuh"
#include "cuda/hopper.cuh"

constexpr int kPanelColumns = 64;

struct ProducerArguments : PrefillArguments {
  int work_tile_count;
  CUtensorMap query_map;  // [kv_heads][rows][head_size]
  CUtensorMap cache_map;  // [halves][PAGE_TOKENS][head_size]
};

template <int kSize, class Item, int kRows, int kKeys, int kBlocks, int kRoomBytes>
struct Producer {
  static constexpr int kPanels = kSize / kPanelColumns;
  static constexpr int kPages = kKeys / PAGE_TOKENS;
  static constexpr bool kWidens = sizeof(Item) < sizeof(bf16);

  using Queries = Slab<kPanelColumns, bf16, kRows>[kPanels];
  using Tile = Slab<kPanelColumns, bf16, kKeys>[kPanels];
  static constexpr int kSlots = MIN(8, (kRoomBytes - sizeof(Queries)) / sizeof(Tile));

  Queries queries;
  Tile ring[kSlots];
  WorkTile latest;  // comes with its queries. One with no rows is the end.
  Barrier queries_landed, queries_read;
  Barrier landed[kSlots], read[kSlots];

  __device__ void init(int readers) {
    queries_landed.init(1);
    queries_read.init(readers);
    for (int slot = 0; slot < kSlots; slot++) {
      landed[slot].init(kWidens ? kWarpGroup : 1);
      read[slot].init(readers);
    }
  }

  __device__ static int first_column() {
    return blockIdx.x % kBlocks * kSize;
  }

  __device__ static int start_of(const WorkTile &work) {
    return work.first_key / PAGE_TOKENS * PAGE_TOKENS;
  }

  // The first half of the page that holds `key`, or one that lies outside the cache.
  __device__ static int keys_at(const ProducerArguments &in, const WorkTile &work, int key) {
    if (key / PAGE_TOKENS > work.last_position / PAGE_TOKENS) return -2;
    return in.half_of(in.page_at(*work.token, key), work.kv_head, false);
  }

  __device__ void copy_tile(const ProducerArguments &in, const int (&halves)[kPages], bool values,
                            RingPlace place) {
    read[place.slot].await(place.parity ^ 1);
    landed[place.slot].arrive_expecting(sizeof(Tile));
#pragma unroll
    for (int i = 0; i < kPages * kPanels; i++) {
      int page = i / kPanels, panel = i % kPanels;
      copy_box(ring[place.slot][panel].row(page * PAGE_TOKENS), in.cache_map,
               {first_column() + panel * kPanelColumns, 0, halves[page] + values},
               landed[place.slot]);
    }
  }

  // Converts a tile of an FP8 cache to BF16, with the whole warp group. Eight neighbouring lanes
  // take eight keys, which avoids bank conflicts.
  __device__ void widen_tile(const ProducerArguments &in, const int (&halves)[kPages], bool values,
                             RingPlace place) {
    constexpr int kPageRounds = kSize / 64;
    int key = threadIdx.x / kWarp * 8 + threadIdx.x % 8;
    int chunk = lane_index() / 8;
    unsigned swizzle = cache_swizzle_at<kBlocks * kSize, Item>(in, key);
    uint4 bytes[kPages * kPageRounds];
#pragma unroll
    for (int i = 0; i < kPages * kPageRounds; i++) {
      int half = halves[i / kPageRounds] + values;
      int column = first_column() + 16 * ((i % kPageRounds * 4 + chunk) ^ swizzle);
      auto *from = reinterpret_cast<const uint4 *>(in.cached<Item>(half, key) + column);
      bytes[i] = half >= 0 && column < in.head_size ? __ldcg(from) : uint4{};
    }
    read[place.slot].await(place.parity ^ 1);
#pragma unroll
    for (int i = 0; i < 2 * kPages * kPageRounds; i++) {
      uint4 from = bytes[i / 2];
      int shift = i % 2 ? 0 : 8;
      auto &panel = ring[place.slot][i / 2 % kPageRounds];
      *panel.at(i / 2 / kPageRounds * PAGE_TOKENS + key, 2 * chunk + i % 2) = {
          widen_odd_bytes(from.x << shift), widen_odd_bytes(from.y << shift),
          widen_odd_bytes(from.z << shift), widen_odd_bytes(from.w << shift)};
    }
    publish_shared();
    landed[place.slot].arrive();
  }

  __device__ void copy_queries(const ProducerArguments &in, const WorkTile &work, uint32_t parity) {
    queries_read.await(parity ^ 1);
    latest = work;
    queries_landed.arrive_expecting(sizeof(Queries));
#pragma unroll
    for (int panel = 0; panel < kPanels; panel++) {
      copy_box(&queries[panel], in.query_map,
               {first_column() + panel * kPanelColumns, work.query_row, work.kv_head},
               queries_landed);
    }
  }

  // A work tile's first keys go out before its queries, whose buffer may still be in use.
  __device__ void load_work_tile(const ProducerArguments &in, const WorkTile &work, bool leads,
                                 uint32_t parity, RingPlace &place) {
    for (int first = start_of(work); first <= work.last_position; first += kKeys) {
      int halves[kPages];
#pragma unroll
      for (int i = 0; i < kPages; i++) halves[i] = keys_at(in, work, first + i * PAGE_TOKENS);
#pragma unroll 1
      for (int values = 0; values < 2; values++, place.advance(kSlots)) {
        if constexpr (kWidens) {
          widen_tile(in, halves, values, place);
        } else {
          copy_tile(in, halves, values, place);
        }
        if (leads && !values && first == start_of(work)) copy_queries(in, work, parity);
      }
    }
  }

  // For the block's first warp group. Clusters deal the work tiles out back and forth, which evens
  // out their falling lengths.
  __device__ void run(const ProducerArguments &in) {
    bool leads = threadIdx.x < kWarp && is_elected();
    if (!kWidens && !leads) return;
    RingPlace place;
    uint32_t parity = 0;
    int clusters = gridDim.x / kBlocks, cluster = blockIdx.x / kBlocks;
    for (int round = 0;; round++) {
      int index = round * clusters + (round % 2 ? clusters - 1 - cluster : cluster);
      if (index >= in.work_tile_count) break;
      WorkTile work(in, index, kRows);
      if (work.rows <= 0) continue;
      load_work_tile(in, work, leads, parity, place);
      parity ^= 1;
    }
    if (!leads) return;
    queries_read.await(parity ^ 1);
    latest.rows = 0;
    queries_landed.arrive();
  }
};
