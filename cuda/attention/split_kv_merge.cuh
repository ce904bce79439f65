// How the blocks that split a context merge their parts.
//
// Each block publishes a partial result (partials.cuh) for every quad of output columns, and then
// collects a share of the quads from all blocks, in a fixed order.
//
// Blocks wait for each other, so they must be neighbours in the grid, whose blocks start in order.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/partials.cuh"

constexpr int kSplitLimit = 64;

// x and y hold four weighted sums of values, as pairs of BF16. z is their softmax's highest score,
// and w its total weight.
using PartialResult = uint4;

struct QuadSums {
  float sums[4];
  float weight;
};

// A lane collects from up to kLaneSplits blocks, and a team of lanes from all.
template <int kQuads, int kLaneSplits>
struct SplitKvMerge {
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

  __device__ QuadSums merge(const PartialResult (&partials)[kLaneSplits]) const {
    float highest = kNoScore;
#pragma unroll
    for (PartialResult partial : partials) highest = fmaxf(highest, __uint_as_float(partial.z));
    for (int bit = 1; bit < 1 << team_bits; bit *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, bit));
    }
    QuadSums all = {};
#pragma unroll
    for (PartialResult partial : partials) {
      float decay = power_of_two(__uint_as_float(partial.z) - highest);
      for (int i : {0, 1}) {
        all.sums[2 * i] += decay * first_of(i ? partial.y : partial.x);
        all.sums[2 * i + 1] += decay * second_of(i ? partial.y : partial.x);
      }
      all.weight += decay * __uint_as_float(partial.w);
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
            {pack_pair(part.sums[0], part.sums[1]), pack_pair(part.sums[2], part.sums[3]),
             __float_as_uint(highest), __float_as_uint(part.weight)});
  }

  // Hands each quad of the block's share to `deliver(quad, sums)`.
  template <class Deliver>
  __device__ void collect(Deliver deliver) {
    for (; __any_sync(kAllLanes, quad < end); quad += blockDim.x >> team_bits) {
      int count = quad < end ? senders : 0;
      PartialResult partials[kLaneSplits];
#pragma unroll
      for (PartialResult &partial : partials) partial = {0, 0, __float_as_uint(kNoScore), 0};
      take_partials(partials, incoming + quad, kQuads, count);
      QuadSums all = merge(partials);
      if (count > 0 && threadIdx.x >> team_bits << team_bits == threadIdx.x) deliver(quad, all);
    }
  }
};
