// From projections to queries, keys and values: norms, RoPE and the store into the cache.
//
// A warp takes one head of one token. A lane holds both halves of each of its pairs, so the
// rotation needs no exchange. The angles are ready before the projections are.
#include "cuda/attention/arguments.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kLanePairs = kHeadSizeLimit / 2 / kWarp;

struct RotateArguments : AttentionArguments {
  const float *qkv;
  int qkv_width;
  const float *query_norm;
  const float *key_norm;
  const float *frequencies;
  float rope_scale;
  float epsilon;
  bool value_from_key;
  bool value_norm;
};

__global__ __launch_bounds__(kWarps *kWarp) void rotate_kernel(
    const __grid_constant__ RotateArguments in) {
  let_next_kernel_start();
  int head = blockIdx.y * kWarps + threadIdx.x / kWarp;  // among queries, keys, then values
  if (head >= in.heads + 2 * in.kv_heads) return;
  size_t row = blockIdx.x;
  const batch_token &token = in.tokens[row];
  bool is_query = head < in.heads;
  bool is_value = head >= in.heads + in.kv_heads;
  const float *norm = is_query ? in.query_norm : is_value ? nullptr : in.key_norm;
  const float *from = in.qkv + row * in.qkv_width +
                      (is_value && in.value_from_key ? head - in.kv_heads : head) * in.head_size;
  bf16 *to = is_query ? in.queries + (row * in.heads + head) * in.head_size
                      : in.page_keys(token, token.position, (head - in.heads) % in.kv_heads) +
                            (is_value * PAGE_TOKENS + token.position % PAGE_TOKENS) * in.head_size;

  int half = in.head_size / 2;
  int lane = threadIdx.x % kWarp;
  float2 weights[kLanePairs];
  float2 turns[kLanePairs];  // cosine and sine
#pragma unroll
  for (int j = 0; j < kLanePairs; j++) {
    int i = lane + j * kWarp;
    weights[j] = norm && i < half ? float2{norm[i], norm[i + half]} : float2{1, 1};
    turns[j] = {1, 0};
    if (is_value || i >= half) continue;
    sincosf(token.position * in.frequencies[i], &turns[j].y, &turns[j].x);
    turns[j] = {turns[j].x * in.rope_scale, turns[j].y * in.rope_scale};
  }
  await_inputs();

  float2 pairs[kLanePairs];
  float squares = 0;
#pragma unroll
  for (int j = 0; j < kLanePairs; j++) {
    int i = lane + j * kWarp;
    pairs[j] = i < half ? float2{from[i], from[i + half]} : float2{};
  }
#pragma unroll
  for (float2 pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
  bool normalized = is_value ? in.value_norm : norm != nullptr;
  float factor = normalized ? rsqrtf(lane_sum(squares) / in.head_size + in.epsilon) : 1;
#pragma unroll
  for (int j = 0; j < kLanePairs; j++) {
    int i = lane + j * kWarp;
    if (i >= half) continue;
    float first = pairs[j].x * factor * weights[j].x;
    float second = pairs[j].y * factor * weights[j].y;
    to[i] = first * turns[j].x - second * turns[j].y;
    to[i + half] = second * turns[j].x + first * turns[j].y;
  }
}

}  // namespace

void rotate_and_store(Gpu &gpu, const attend_op &op, const AttentionArguments &shared) {
  const attention_block &block = *op.block;
  RotateArguments in = {shared,
                        op.qkv,
                        block.qkv->rows,
                        placed_or_null(block.query_norm),
                        placed_or_null(block.key_norm),
                        block.frequencies->placed,
                        block.rope_scale,
                        op.epsilon,
                        block.value_from_key,
                        block.value_norm};
  dim3 grid(op.batch->token_count, DIVIDE_UP(block.heads + 2 * block.kv_heads, kWarps));
  gpu.launch(rotate_kernel, {grid, kWarps * kWarp}, in);
}
