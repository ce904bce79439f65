// How the blocks that split a context merge their parts, with no barrier among them.
//
// Each block posts a parcel for every pair of output columns, and then collects a share of the
// pairs from all blocks. A parcel is its own signal: every word of an empty box has a pattern of
// NaN that arithmetic never gives, and the box's one reader empties it again. So a merge costs one
// trip to L2 and back, and its sums have a fixed order.
//
// Blocks wait for each other, so they must be neighbours in the grid, whose blocks start in order.
#pragma once

#include "cuda/attention/softmax.cuh"

constexpr int kSplitLimit = 64;
constexpr int kEmptyByte = 0xff;

struct alignas(16) Parcel {
  float first, second;  // weighted sums of values
  float highest, weight;
};

__device__ inline void post(Parcel *box, Parcel parcel) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(box), "f"(parcel.first),
               "f"(parcel.second), "f"(parcel.highest), "f"(parcel.weight)
               : "memory");
}

__device__ inline Parcel peek(const Parcel *box) {
  Parcel parcel;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(parcel.first), "=f"(parcel.second), "=f"(parcel.highest), "=f"(parcel.weight)
               : "l"(box)
               : "memory");
  return parcel;
}

// A lane collects from up to kLaneSplits blocks, and a team of lanes from all.
template <int kPairs, int kLaneSplits>
struct Mail {
  static constexpr uint32_t kEmpty = 0x01010101U * kEmptyByte;
  static constexpr int kPollLimit = 1 << 26;  // about half a minute
  static_assert(kSplitLimit <= kWarp * kLaneSplits);

  unsigned team_bits;
  unsigned pair, end;  // This lane's first, and the end of the block's share.
  int senders;         // to this lane, or more
  Parcel *outbox;      // [kPairs]
  Parcel *inbox;       // [senders][kPairs]

  // `boxes` is [splits][kPairs].
  __device__ Mail(Parcel *boxes, int split, int splits, int pairs) {
    team_bits = 32 - __clz((splits - 1) / kLaneSplits);
    int share = DIVIDE_UP(pairs, splits);
    pair = split * share + (threadIdx.x >> team_bits);
    end = min(pairs, (split + 1) * share);
    int first_sender = (threadIdx.x & ((1 << team_bits) - 1)) * kLaneSplits;
    senders = splits - first_sender;
    outbox = boxes + split * kPairs;
    inbox = boxes + first_sender * kPairs;
  }

  __device__ static void await(Parcel (&parcels)[kLaneSplits], const Parcel *boxes, int count) {
#pragma unroll
    for (Parcel &parcel : parcels) parcel = {0, 0, kNoScore, 0};
    for (int poll = 0;; poll++) {
#pragma unroll
      for (int i = 0; i < kLaneSplits; i++) {
        if (i < count) parcels[i] = peek(boxes + i * kPairs);
      }
      uint32_t largest = 0;
#pragma unroll
      for (Parcel parcel : parcels) {
        uint32_t sums = max(__float_as_uint(parcel.first), __float_as_uint(parcel.second));
        uint32_t softmax = max(__float_as_uint(parcel.highest), __float_as_uint(parcel.weight));
        largest = max(largest, max(sums, softmax));
      }
      if (__all_sync(kAllLanes, largest != kEmpty)) return;
      if (poll == kPollLimit) __trap();
    }
  }

  __device__ Parcel merge(const Parcel (&parcels)[kLaneSplits]) const {
    Parcel sum = {0, 0, kNoScore, 0};
#pragma unroll
    for (Parcel parcel : parcels) sum.highest = fmaxf(sum.highest, parcel.highest);
    for (int bit = 1; bit < 1 << team_bits; bit *= 2) {
      sum.highest = fmaxf(sum.highest, __shfl_xor_sync(kAllLanes, sum.highest, bit));
    }
#pragma unroll
    for (Parcel parcel : parcels) {
      float decay = power_of_two(parcel.highest - sum.highest);
      sum.first += decay * parcel.first;
      sum.second += decay * parcel.second;
      sum.weight += decay * parcel.weight;
    }
    for (int bit = 1; bit < 1 << team_bits; bit *= 2) {
      sum.first += __shfl_xor_sync(kAllLanes, sum.first, bit);
      sum.second += __shfl_xor_sync(kAllLanes, sum.second, bit);
      sum.weight += __shfl_xor_sync(kAllLanes, sum.weight, bit);
    }
    return sum;
  }

  // Hands each pair of the block's share to `deliver(pair, merged parcel)`.
  template <class Deliver>
  __device__ void collect(Deliver deliver) {
    float empty = __uint_as_float(kEmpty);
    for (; __any_sync(kAllLanes, pair < end); pair += blockDim.x >> team_bits) {
      int count = pair < end ? senders : 0;
      Parcel parcels[kLaneSplits];
      await(parcels, inbox + pair, count);
      Parcel merged = merge(parcels);
      if (count > 0 && threadIdx.x >> team_bits << team_bits == threadIdx.x) deliver(pair, merged);
#pragma unroll
      for (int i = 0; i < kLaneSplits; i++) {
        if (i < count) post(inbox + pair + i * kPairs, {empty, empty, empty, empty});
      }
    }
  }
};
