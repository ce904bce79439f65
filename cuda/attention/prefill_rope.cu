// The norms, RoPE and KV store that come before prefill attention. A block takes a token, or some
// of its heads if tokens are few.
#include "cuda/attention/cache.cuh"
#include "cuda/attention/prefill.cuh"
#include "cuda/attention/rope.cuh"

namespace {

constexpr int kThreads = 128;

// Whole pages of values get multiplied, so the slots past a sequence's end must not hold NaN.
template <class Item>
__device__ void clear_later_values(const PrefillArguments &in, int page, int slot) {
  int chunks = (PAGE_TOKENS - 1 - slot) * in.head_size / kChunkItems<Item>;
  for (int kv_head = 0; kv_head < in.kv_heads; kv_head++) {
    auto *to =
        reinterpret_cast<uint4 *>(in.cached<Item>(in.half_of(page, kv_head, true), slot + 1));
    for (int i = threadIdx.x; i < chunks; i += kThreads) to[i] = {};
  }
}

// The heads whose loads a block has in flight at once.
template <int kSize>
constexpr int kRoundHeads = kThreads / Rope<kSize>::kTeam * 2 / Rope<kSize>::kQuads;

template <int kSize, class Item>
__global__ __launch_bounds__(kThreads) void rotate_kernel(
    const __grid_constant__ PrefillArguments in) {
  using HeadRope = Rope<kSize>;
  constexpr int kTeams = kThreads / HeadRope::kTeam;
  constexpr int kAtOnce = kRoundHeads<kSize> / kTeams;
  let_next_kernel_start();
  const batch_token *token = in.tokens + in.first_token + blockIdx.x;
  int page = in.page_at(*token, token->position);
  int slot = token->position % PAGE_TOKENS;
  unsigned swizzle = cache_swizzle_at<kSize, Item>(in, slot);
  bool is_last = blockIdx.x + 1 == gridDim.x || token[1].slot != token->slot;
  HeadRope rotation(in, in.first_token + blockIdx.x, token->position);
  await_inputs();

  for (int first = blockIdx.y * kRoundHeads<kSize>; first < in.heads + 2 * in.stored_heads;
       first += gridDim.y * kRoundHeads<kSize>) {
    typename HeadRope::Head work[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      rotation.choose(work[i], first + i * kTeams + threadIdx.x / HeadRope::kTeam);
      rotation.load(work[i]);
    }
#pragma unroll
    for (const auto &head : work) {
      bool is_value = rotation.is_value(head);
      int kv_head = head.index - in.heads - is_value * in.kv_heads;
      bf16 *query = in.query(head.index / in.group, blockIdx.x * in.group + head.index % in.group);
      Item *cached = in.cached<Item>(in.half_of(page, kv_head, is_value), slot);
      rotation.finish(head, rotation.factor_of(head), [&](unsigned column, const float (&quad)[4]) {
        rotation.is_query(head) ? store_quad(query, 0, column, quad)
                                : store_quad(cached, swizzle, column, quad);
      });
    }
  }
  if (is_last && in.stored_heads && blockIdx.y + 1 == gridDim.y)
    clear_later_values<Item>(in, page, slot);
}

}  // namespace

void prefill_rope(Planner &planner, const PrefillArguments &in) {
  with_cache_shape(in, [&]<int kSize, class Item> {
    bool few = in.token_count <= 4 * planner.multiprocessors;
    int rounds = DIVIDE_UP(in.heads + 2 * in.stored_heads, kRoundHeads<kSize>);
    planner.launch(rotate_kernel<kSize, Item>,
                   {dim3(in.token_count, few ? rounds : 1), kThreads, 0, few}, in);
  });
}
