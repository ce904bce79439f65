// Keys and values on their way into the cache, and from there to the tensor cores.
//
// A chunk is 16 bytes of one key or value. In FP8 it holds columns 0, 8, 1, 9, ... 7, 15, so that
// its even and its odd bytes widen into the two chunks that BF16 would have.
//
// In shared memory, chunks are swizzled so that the same chunk of eight keys lies in different
// banks. Where the head size needs no padding, the cache is swizzled alike, and a plain copy will
// do.
#pragma once

#include "cuda/attention/arguments.cuh"

template <class Item>
constexpr int kChunkItems = sizeof(uint4) / sizeof(Item);

// What the number of a chunk is XORed with, for the key at `position`.
template <int kSize, class Item>
__device__ unsigned swizzle_at(unsigned position) {
  return kSize / kChunkItems<Item> < 8 ? position / 2 % 4 : position % 8;
}

template <int kSize, class Item>
__device__ unsigned cache_swizzle_at(const AttentionArguments &in, unsigned position) {
  return in.head_size == kSize ? swizzle_at<kSize, Item>(position) : 0;
}

// Stores the four columns of a row that start at `column`.
__device__ inline void store_quad(bf16 *row, unsigned swizzle, unsigned column,
                                  const float (&quad)[4]) {
  *reinterpret_cast<uint2 *>(row + (column ^ 8 * swizzle)) = {pack_pair(quad[0], quad[1]),
                                                              pack_pair(quad[2], quad[3])};
}

__device__ inline void store_quad(fp8 *row, unsigned swizzle, unsigned column,
                                  const float (&quad)[4]) {
  fp8 *first = row + (column / 16 ^ swizzle) * 16 + column % 8 * 2 + column / 8 % 2;
#pragma unroll
  for (int i = 0; i < 4; i++) first[2 * i] = fp8(quad[i]);
}

// A word's odd bytes, as a pair of BF16. The product makes up for the exponents' biases.
__device__ inline uint32_t widen_odd_bytes(uint32_t word) {
  constexpr uint32_t kTwoTo120 = 0x7b807b80;
  return pair_product((word & 0x80008000) | (word >> 4 & 0x07f007f0), kTwoTo120);
}

// The keys or the values of kKeys tokens, in shared memory. A `phase` is the position of the first,
// modulo 8.
template <int kSize, class Item, int kKeys>
struct Slab {
  static constexpr int kChunks = kSize / kChunkItems<Item>;
  static constexpr int kStepChunks = 16 / kChunkItems<Item>;
  uint4 chunks[kKeys * kChunks];

  __device__ static unsigned place_of(unsigned key, unsigned chunk, unsigned phase) {
    return key * kChunks + (chunk ^ swizzle_at<kSize, Item>(key + phase));
  }

  __device__ uint4 *row(unsigned key) {
    return chunks + key * kChunks;
  }

  __device__ uint4 *at(unsigned key, unsigned chunk, unsigned phase = 0) {
    return chunks + place_of(key, chunk, phase);
  }

  // kThreads threads start to copy kCount keys: key i is row i from `rows(i)`. Zeros take the
  // place of columns past `head_size`, and of keys after the first `seen`, whose slots may hold
  // NaN.
  template <int kThreads, int kCount, class Rows>
  __device__ void fetch(unsigned first_key, int head_size, int seen, unsigned phase, Rows rows) {
    constexpr int kAcross = MIN(kChunks, 8);
    unsigned chunk = threadIdx.x % kAcross;
#pragma unroll 1
    for (int i = threadIdx.x % kThreads / kAcross; i < kCount; i += kThreads / kAcross) {
      const Item *from = rows(i) + i * head_size + chunk * kChunkItems<Item>;
      uint4 *to = head_size == kSize ? row(first_key + i) + chunk : at(first_key + i, chunk, phase);
#pragma unroll
      for (int skip = 0; skip < kChunks; skip += kAcross) {
        bool real = i < seen && (chunk + skip) * kChunkItems<Item> < head_size;
        copy_async(to + skip, from + skip * kChunkItems<Item>, real);
      }
    }
  }

  // A lane's offset in bytes, from which `load` counts tiles of 16 keys and steps of 16 columns.
  // `first_step` must be a multiple of the number of steps to load, which is a power of two.
  __device__ static unsigned origin(unsigned first_tile, unsigned first_step, unsigned phase = 0) {
    unsigned lane = lane_index();
    unsigned chunk = first_step * kStepChunks + lane / 16 % kStepChunks;
    return place_of(16 * first_tile + lane % 16, chunk, phase) * sizeof(uint4);
  }

  // Loads 16 keys by 16 columns as 8x8 fragments: down the keys, then across.
  template <bool kTransposed>
  __device__ void load(uint32_t (&to)[4], unsigned origin, int tile, int step) {
    int across = step * kStepChunks * sizeof(uint4);
    auto *line = reinterpret_cast<char *>(chunks) + (origin ^ across % 128);
    load_matrices<kTransposed>(to, line + across / 128 * 128 + tile * 16 * kSize * sizeof(Item));
    if constexpr (sizeof(Item) < sizeof(bf16)) {
      for (int i : {0, 1}) {
        to[i + 2] = widen_odd_bytes(to[i]);
        to[i] = widen_odd_bytes(to[i] << 8);
      }
    }
  }
};
