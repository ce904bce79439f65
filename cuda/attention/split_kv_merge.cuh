// How the blocks that split a context merge their parts, with no barrier among them.
//
// Each block publishes a partial result for every quad of output columns, and then collects a share
// of the quads from all blocks. A partial result is its own signal: every word of an empty place
// has a pattern of NaN that arithmetic never gives, and the place's one reader empties it again. So
// a merge costs one trip to L2 and back, and its sums have a fixed order.
//
// Blocks wait for each other, so they must be neighbours in the grid, whose blocks start in order.
#pragma once

#include "cuda/attention/softmax.cuh"

constexpr int kSplitLimit = 64;
constexpr int kEmptyByte = 0xff;

// Four weighted sums of values, in pairs of BF16, and the bits of their softmax's state.
struct alignas(16) PartialResult {
  uint32_t pairs[2];
  uint32_t highest, weight;
};

__device__ inline void publish(PartialResult *place, PartialResult partial) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place),
               "r"(partial.pairs[0]), "r"(partial.pairs[1]), "r"(partial.highest),
               "r"(partial.weight)
               : "memory");
}

// A predicate, unlike a branch, lets a run of these go out together.
__device__ inline void peek(PartialResult &partial, const PartialResult *place, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(partial.pairs[0]), "+r"(partial.pairs[1]), "+r"(partial.highest), "+r"(partial.weight)
      : "l"(place), "r"(uint32_t{wanted})
      : "memory");
}

struct QuadSums {
  float sums[4];
  float weight;
};

// A lane collects from up to kLaneSplits blocks, and a team of lanes from all.
template <int kQuads, int kLaneSplits>
struct SplitKvMerge {
  static constexpr uint32_t kEmpty = 0x01010101U * kEmptyByte;
  static constexpr int kPollLimit = 1 << 26;  // about half a minute
  static_assert(kSplitLimit <= kWarp * kLaneSplits);

  unsigned team_bits;
  unsigned quad, end;       // This lane's first, and the end of the block's share.
  int senders;              // to this lane, or more
  PartialResult *outgoing;  // [kQuads]
  PartialResult *incoming;  // [senders][kQuads]

  // `split_kv_partials` is [splits][kQuads].
  __device__ SplitKvMerge(PartialResult *split_kv_partials, int split, int splits, int quads) {
    team_bits = 32 - __clz((splits - 1) / kLaneSplits);
    int share = DIVIDE_UP(quads, splits);
    quad = split * share + (threadIdx.x >> team_bits);
    end = min(quads, (split + 1) * share);
    int first_sender = (threadIdx.x & ((1 << team_bits) - 1)) * kLaneSplits;
    senders = splits - first_sender;
    outgoing = split_kv_partials + split * kQuads;
    incoming = split_kv_partials + first_sender * kQuads;
  }

  __device__ static void await(PartialResult (&partials)[kLaneSplits],
                               const PartialResult *split_kv_partials, int count) {
#pragma unroll
    for (PartialResult &partial : partials) partial = {{}, __float_as_uint(kNoScore)};
    for (int poll = 0;; poll++) {
#pragma unroll
      for (int i = 0; i < kLaneSplits; i++)
        peek(partials[i], split_kv_partials + i * kQuads, i < count);
      uint32_t largest = 0;
#pragma unroll
      for (PartialResult partial : partials) {
        largest = max(max(largest, partial.pairs[0]), partial.pairs[1]);
        largest = max(max(largest, partial.highest), partial.weight);
      }
      if (__all_sync(kAllLanes, largest != kEmpty)) return;
      if (poll == kPollLimit) __trap();
    }
  }

  __device__ QuadSums merge(const PartialResult (&partials)[kLaneSplits]) const {
    float highest = kNoScore;
#pragma unroll
    for (PartialResult partial : partials)
      highest = fmaxf(highest, __uint_as_float(partial.highest));
    for (int bit = 1; bit < 1 << team_bits; bit *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, bit));
    }
    QuadSums all = {};
#pragma unroll
    for (PartialResult partial : partials) {
      float decay = power_of_two(__uint_as_float(partial.highest) - highest);
      for (int i : {0, 1}) {
        all.sums[2 * i] += decay * first_of(partial.pairs[i]);
        all.sums[2 * i + 1] += decay * second_of(partial.pairs[i]);
      }
      all.weight += decay * __uint_as_float(partial.weight);
    }
    for (int bit = 1; bit < 1 << team_bits; bit *= 2) {
#pragma unroll
      for (float &sum : all.sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
      all.weight += __shfl_xor_sync(kAllLanes, all.weight, bit);
    }
    return all;
  }

  __device__ void send(unsigned index, QuadSums part, float highest) const {
    publish(outgoing + index,
            {{pack_pair(part.sums[0], part.sums[1]), pack_pair(part.sums[2], part.sums[3])},
             __float_as_uint(highest),
             __float_as_uint(part.weight)});
  }

  // Hands each quad of the block's share to `deliver(quad, sums)`.
  template <class Deliver>
  __device__ void collect(Deliver deliver) {
    for (; __any_sync(kAllLanes, quad < end); quad += blockDim.x >> team_bits) {
      int count = quad < end ? senders : 0;
      PartialResult partials[kLaneSplits];
      await(partials, incoming + quad, count);
#pragma unroll
      for (int i = 0; i < kLaneSplits; i++) {
        if (i < count) publish(incoming + quad + i * kQuads, {{kEmpty, kEmpty}, kEmpty, kEmpty});
      }
      QuadSums all = merge(partials);
      if (count > 0 && threadIdx.x >> team_bits << team_bits == threadIdx.x) deliver(quad, all);
    }
  }
};
