// From one token's projections to its queries, keys and values: the norms and RoPE.
//
// A team of lanes takes a head. A lane holds both halves of each of its pairs, so the rotation
// needs no exchange. All that comes before `load` may come before the projections are ready.
#pragma once

#include "cuda/attention/arguments.cuh"

// Reduces an angle to [-pi, pi], where the hardware's sine is within 2^-20. For precision, 2 pi is
// held as the sum of two floats.
__device__ inline float within_half_turn(float angle) {
  constexpr float kTurn = 2 * M_PI, kRest = 2 * M_PI - kTurn;
  float turns = rintf(angle * (1 / kTurn));
  return fmaf(turns, -kRest, fmaf(turns, -kTurn, angle));
}

template <int kSize>
struct Rope {
  static constexpr int kTeam = MIN(kSize / 8, kWarp);
  static constexpr int kQuads = kSize / 8 / kTeam;  // that a lane holds of each half

  using Numbers = float[kQuads][2][4];

  // Heads are numbered through the queries, the keys and then the values. Later ones are idle.
  struct Head {
    int index;
    const float *source;
    int pairs;  // that rotate. A value head counts as rotating whole, by an angle of 0.
    Numbers weights;
    Numbers numbers;
    float share, epsilon;  // The norm divides by the root of share * squares + epsilon.
  };

  const AttentionArguments &in;
  const float *projections;
  float query_scale;
  Numbers turns;  // cosines, and sines

  __device__ Rope(const AttentionArguments &in, int token, int position)
      : in(in),
        projections(in.qkv + size_t(token) * in.qkv_width),
        query_scale(in.query_scale * query_growth(in.growth, in.growth_period, position)) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i++) {
      bool turning = column_of(i / 4, 0) < in.rope_pairs;
      float scale = turning ? in.rope_scale : 1;
      float frequency = turning ? in.frequencies[column_of(i / 4, 0) + i % 4] : 0;
      int place = rope_position(in.axes, in.tokens + token, position, column_of(i / 4, 0) + i % 4);
      float angle = within_half_turn(__fmul_rn(place, frequency));
      turns[i / 4][0][i % 4] = __cosf(angle) * scale;
      turns[i / 4][1][i % 4] = __sinf(angle) * scale;
    }
  }

  __device__ unsigned column_of(int quad, int half) const {
    return 4 * (quad * kTeam + threadIdx.x % kTeam) + half * (in.head_size / 2);
  }
  __device__ bool holds(int quad) const {
    return column_of(quad, 0) < in.head_size / 2;
  }
  __device__ bool is_query(const Head &head) const {
    return head.index < in.heads;
  }
  __device__ bool is_value(const Head &head) const {
    return head.index >= in.heads + in.kv_heads;
  }
  __device__ bool is_idle(const Head &head) const {
    return head.index >= in.heads + 2 * in.stored_heads;
  }

  // With partial RoPE, the columns that don't rotate pair up among themselves. That permutes the
  // columns of queries and keys alike, so their products don't change.
  __device__ unsigned source_column(int quad, int half, int pairs) const {
    unsigned low = column_of(quad, 0);
    return low + (low < pairs ? half * pairs : half ? in.head_size / 2 : pairs);
  }

  __device__ void read(Numbers &to, const float *from, int pairs, bool real,
                       float otherwise) const {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; i++) {
      float4 quad = {otherwise, otherwise, otherwise, otherwise};
      auto *source = reinterpret_cast<const float4 *>(from + source_column(i / 2, i % 2, pairs));
      if (real && holds(i / 2)) quad = *source;
      memcpy(to[i / 2][i % 2], &quad, sizeof quad);
    }
  }

  __device__ void choose(Head &head, int index) const {
    head.index = min(index, in.heads + 2 * in.stored_heads);
    int source = head.index - (is_value(head) && in.value_from_key ? in.kv_heads : 0);
    head.source = projections + source * in.head_size;
    const float *norm = is_query(head) ? in.query_norm : is_value(head) ? nullptr : in.key_norm;
    head.pairs = is_value(head) ? in.head_size / 2 : in.rope_pairs;
    read(head.weights, norm, head.pairs, norm, 1);
    float scale = is_query(head) ? query_scale : 1;
#pragma unroll
    for (int i = 0; i < 8 * kQuads; i++) head.weights[i / 8][i / 4 % 2][i % 4] *= scale;
    bool normalized = is_value(head) ? in.value_norm : norm != nullptr;
    head.share = normalized ? in.column_share : 0;
    head.epsilon = normalized ? in.epsilon : 1;
  }

  __device__ void load(Head &head) const {
    read(head.numbers, head.source, head.pairs, !is_idle(head), 0);
  }

  // What the head's norm multiplies by. A whole warp must call it.
  __device__ float factor_of(const Head &head) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kQuads; i++) {
      const float *quad = head.numbers[i / 2][i % 2];
      squares += (quad[0] * quad[0] + quad[1] * quad[1]) + (quad[2] * quad[2] + quad[3] * quad[3]);
    }
    return rsqrtf(head.share * lane_sum<1, kTeam>(squares) + head.epsilon);
  }

  // Hands the results to `store(column, quad)`.
  template <class Store>
  __device__ void finish(const Head &head, float factor, Store store) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; quad++) {
      if (is_idle(head) || !holds(quad)) return;
      float low[4], high[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float first = head.numbers[quad][0][i] * head.weights[quad][0][i];
        float second = head.numbers[quad][1][i] * head.weights[quad][1][i];
        float cosine = is_value(head) ? 1 : turns[quad][0][i];
        float sine = is_value(head) ? 0 : turns[quad][1][i];
        low[i] = (first * cosine - second * sine) * factor;
        high[i] = (second * cosine + first * sine) * factor;
      }
      store(column_of(quad, 0), low);
      store(column_of(quad, 1), high);
    }
  }
};
