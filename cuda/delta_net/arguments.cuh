// What the gated delta net's kernels share (delta_net_op). Keys are kSize wide, and so are
// values, but for Mamba-2's, which may be a smaller multiple of 16.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/plan/planner.cuh"
#include "cuda/quads.cuh"

constexpr int kSize = 128;
constexpr int kQuads = kSize / 4;  // A warp takes a query, a key or a value, four numbers a lane.

// `delta_record_of`, as constants.
constexpr int kChannels = 3 * kSize;
constexpr int kTokenFloats = kChannels + 4;
constexpr int kPositionAt = DELTA_RECORD_TOKENS * kTokenFloats;
constexpr int kStateAt = ROUND_UP(kPositionAt + 1, PIECE_FLOATS);
constexpr int kPieceLimit = (kStateAt + kSize * kSize) / PIECE_FLOATS;

// Where one of a record's channels is among a token's projections.
__device__ inline int column_of(const delta_columns &at, int channel) {
  return channel < 2 * kSize ? at.query + channel : at.value + channel - 2 * kSize;
}

struct DeltaArguments {
  batch work;
  delta_net_spec spec;  // Its vectors are the host's.
  const float4 *convolution;
  const float *decay_rate;
  const float *decay_bias;
  const float4 *norm;
  const float *skip;
  float epsilon;
  const float *projections;
  int input_width;
  const float *gates;
  piece_memory states;
  int first_piece;
  int record_pieces;
  bf16 *output;

  __device__ int position_of(int row) const {
    return __ldcg(&work.tokens[row].position);
  }

  __device__ float *piece(int table, int head, int index) const {
    return piece_at(&states, work.pages + table, first_piece + head * record_pieces + index);
  }

  // A float of a head's record. Four from a multiple of four lie together.
  __device__ float *stored(int table, int head, int at) const {
    return piece(table, head, at / PIECE_FLOATS) + at % PIECE_FLOATS;
  }

  __device__ float4 projected(size_t row, int column) const {
    return *reinterpret_cast<const float4 *>(projections + row * input_width + column);
  }

  // Four of a record's channels, from a token's projections.
  __device__ float4 channels(size_t row, const delta_columns &at, int first) const {
    return first < 2 * kSize + spec.value_size ? projected(row, column_of(at, first)) : float4{};
  }

  // The projections b and a, which give beta and the decay.
  __device__ float2 gates_of(size_t row, int head) const {
    const float *own = gates + 2 * row * spec.value_heads + head;
    return {own[0], own[spec.value_heads]};
  }

  // The last is the bias.
  __device__ const float4 &tap(int head, int index, int channel) const {
    return convolution[((head * (CONVOLUTION_TAPS + 1) + index) * kChannels + channel) / 4];
  }

  __device__ bf16 *result(size_t row, const delta_columns &at) const {
    return output + row * spec.value_heads * spec.value_size + at.output;
  }
};

// Asks L2 for a multiple of 16 bytes, where the card can.
__device__ inline void prefetch_bytes(const void *first, uint32_t size_bytes) {
  if constexpr (kHopper) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(size_bytes));
  }
}

__device__ inline float4 &quad_at(float *first) {
  return *reinterpret_cast<float4 *>(first);
}

__device__ inline float warp_dot(float4 a, float4 b) {
  return lane_sum(dot(a, b));
}

__device__ inline float fast_sigmoid(float x) {
  return __fdividef(1, 1 + __expf(-x));
}

__device__ inline float4 silu(float4 x) {
  return x * float4{fast_sigmoid(x.x), fast_sigmoid(x.y), fast_sigmoid(x.z), fast_sigmoid(x.w)};
}

// Step 2 of delta_net.h, where parts 0, 1 and 2 are q, k and v.
template <bool kMamba>
__device__ float4 set_length(float4 x, int part) {
  if (kMamba || part == 2) return x;
  constexpr float kQueryLength = 0.08838834764831845F;
  static_assert(kSize == 128);
  return x * (rsqrtf(warp_dot(x, x) + DELTA_LENGTH_EPSILON) * (part == 0 ? kQueryLength : 1));
}

// The delta net's step 4, by a warp.
__device__ inline void store_result(const DeltaArguments &in, float4 o, float4 norm, float4 z,
                                    bf16 *to) {
  float factor = rsqrtf(warp_dot(o, o) * (1.0F / kSize) + in.epsilon);
  reinterpret_cast<uint2 *>(to)[lane_index()] = pack_quad(o * factor * norm * silu(z));
}

// Brings each sequence's states to its first row, and runs those of up to DECODE_ROW_LIMIT rows.
void delta_net_decode(Planner &planner, const DeltaArguments &in);

// Then runs the longer ones. Both leave Mamba-2's o in place of its result.
void delta_net_prefill(Planner &planner, const DeltaArguments &in);
