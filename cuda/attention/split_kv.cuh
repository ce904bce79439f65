// How decoding sequences' contexts are split among blocks.
//
// A CUDA graph's grid can't depend on the contexts' lengths, so there is no plan on the host: each
// block works out its own split. `shares` splits are dealt to the sequences in proportion to their
// keys, and every sequence gets at least one.
#pragma once

#include "cuda/attention/split_kv_merge.cuh"

struct DecodeArguments : AttentionArguments {
  int count;      // of sequences
  int rows;       // of each
  int first_row;  // in the batch
  PartialResult *split_kv_partials;
  const bf16 *queries;  // with several rows, as in PrefillArguments

  int span;         // the most keys that a sequence's rows see together
  int teams;        // for each sequence: the KV heads, times the blocks of queries that one has
  int shares;       // The grid has count + shares - 1 blocks for each team.
  int most_splits;  // They wait for each other, so they must fit on the card together.
  int slots;        // in the ring

  __device__ const batch_token &last_row(int sequence) const {
    return tokens[first_row + (sequence + 1) * rows - 1];
  }

  __device__ int keys_seen(int sequence) const {
    return sequence < count ? min(last_row(sequence).position + 1, span) : 0;
  }
};

struct Split {
  int sequence;  // `count` or more in a block that is not needed
  int team;
  int index;
  int count;
  int first_partial;  // of the team. There are fewer than 2 * shares * teams.
};

// No context has more splits than it has runs of kKeys. The arguments need `count`, `teams`,
// `shares`, `most_splits` and `keys_seen`, as above.
template <int kKeys, class Arguments>
__device__ Split find_split(const Arguments &in) {
  int place = blockIdx.x / in.teams;
  if (in.shares == 1) return {place, int(blockIdx.x % in.teams), 0, 1};
  int lane = lane_index();
  float all_keys = 0;
  for (int i = lane; i < in.count; i += kWarp) all_keys += in.keys_seen(i);
  float shares_for_key = in.shares / lane_sum(all_keys);

  for (int first = 0, passed = 0; first < in.count; first += kWarp) {
    int keys = in.keys_seen(first + lane);
    int most = min(in.most_splits, DIVIDE_UP(keys, kKeys));
    int splits = min(most, max(1, __float2int_rn(keys * shares_for_key)));
    int sum = __reduce_add_sync(kAllLanes, splits);
    if (passed + sum <= place) {
      passed += sum;
      continue;
    }
    int end = lanes_through(splits);
    int owner = __popc(__ballot_sync(kAllLanes, passed + end <= place));
    int start = passed + __shfl_sync(kAllLanes, end - splits, owner);
    int count = __shfl_sync(kAllLanes, splits, owner);
    int block = blockIdx.x - start * in.teams;
    int sequence = first + owner;
    return {sequence, block / count, block % count, count,
            2 * (start - sequence) * in.teams + block / count * count};
  }
  return {in.count};
}
