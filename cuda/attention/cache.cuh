// Keys and values on their way into the cache, and from there to the tensor cores.
//
// A chunk is 16 bytes of one key or value. In FP8 it holds columns 0, 8, 1, 9, ... 7, 15, so that
// its even and its odd bytes widen into the two chunks that BF16 would have.
#pragma once

#include "cuda/attention/arguments.cuh"

template <class Item>
constexpr int kChunkItems = sizeof(uint4) / sizeof(Item);

// Stores the four columns of a row that start at `column`.
__device__ inline void store_quad(bf16 *row, unsigned column, const float (&quad)[4]) {
  *reinterpret_cast<uint2 *>(row + column) = {pack_pair(quad[0], quad[1]),
                                              pack_pair(quad[2], quad[3])};
}

__device__ inline void store_quad(fp8 *row, unsigned column, const float (&quad)[4]) {
  fp8 *first = row + column / 16 * 16 + column % 8 * 2 + column / 8 % 2;
#pragma unroll
  for (int i = 0; i < 4; i++) first[2 * i] = fp8(quad[i]);
}

// A word's odd bytes, as a pair of BF16. The product makes up for the exponents' biases.
__device__ inline uint32_t widen_odd_bytes(uint32_t word) {
  constexpr uint32_t kTwoTo120 = 0x7b807b80;
  return pair_product((word & 0x80008000) | (word >> 4 & 0x07f007f0), kTwoTo120);
}

// The keys or the values of kKeys tokens, in shared memory.
template <int kSize, class Item, int kKeys>
struct Slab {
  static constexpr int kChunks = kSize / kChunkItems<Item>;
  uint4 chunks[kKeys][kChunks];

  // Chunks are swizzled so that eight keys' same chunk lie in unlike banks.
  __device__ uint4 *at(unsigned key, unsigned chunk) {
    return &chunks[key][chunk / 8 * 8] + (chunk % 8 ^ (kChunks < 8 ? key / 2 % 4 : key % 8));
  }

  __device__ void store(unsigned key, unsigned column, const float (&quad)[4]) {
    store_quad(reinterpret_cast<Item *>(at(key, column / kChunkItems<Item>)),
               column % kChunkItems<Item>, quad);
  }

  // kThreads threads start to copy kCount keys. Key i is row i of `rows(i)`. Zeros take the place
  // of columns past `head_size`, and of the first `unseen` keys, whose slots may hold NaN.
  template <int kThreads, int kCount, class Rows>
  __device__ void fetch(unsigned first_key, int head_size, int unseen, Rows rows) {
    constexpr int kAcross = MIN(kChunks, 8), kDown = kThreads / kAcross;
    static_assert(kCount % kDown == 0);
    auto copy_key = [&](int round, int row_items, bool seen) {
      int i = round * kDown + threadIdx.x % kThreads / kAcross;
      unsigned chunk = threadIdx.x % kAcross;
      const Item *from = rows(i) + i * row_items + chunk * kChunkItems<Item>;
      uint4 *to = at(first_key + i, chunk);
#pragma unroll
      for (int skip = 0; skip < kChunks; skip += kAcross) {
        bool real = (seen || i >= unseen) && (chunk + skip) * kChunkItems<Item> < row_items;
        copy_async(to + skip, from + skip * kChunkItems<Item>, real);
      }
    };
    if (head_size == kSize && unseen <= 0) {
#pragma unroll
      for (int round = 0; round < kCount / kDown; round++) copy_key(round, kSize, true);
    } else {
#pragma unroll 1
      for (int round = 0; round < kCount / kDown; round++) copy_key(round, head_size, false);
    }
  }

  // Keys 16 * tile on by columns 16 * step on, as 8x8 fragments: down the keys, then across.
  template <bool kTransposed>
  __device__ void load(uint32_t (&to)[4], unsigned tile, unsigned step) {
    unsigned lane = threadIdx.x % kWarp;
    if constexpr (sizeof(Item) == sizeof(bf16)) {
      load_matrices<kTransposed>(to, at(16 * tile + lane % 16, 2 * step + lane / 16));
    } else {
      load_matrices<kTransposed>(to, at(16 * tile + lane % 16, step));
      for (int i : {0, 1}) {
        to[i + 2] = widen_odd_bytes(to[i]);
        to[i] = widen_odd_bytes(to[i] << 8);
      }
    }
  }
};
