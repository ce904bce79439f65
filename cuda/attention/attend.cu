// Attention (attend_op): the choice of kernels, and the merge of a context's splits.
#include "cuda/attention/flash.cuh"

namespace {

constexpr int kSplitLimit = 64;
constexpr int kMergeColumns = 16;
constexpr int kMergeWarps = 4;
constexpr int kSpanRows = 64;

// Contexts are split until there are about this many blocks.
int wanted_blocks(const Gpu &gpu) {
  return 2 * gpu.multiprocessors;
}

// A warp takes 16 columns of one head of one token: four lanes across, and eight down the splits.
// All loads are in flight at once.
__global__ __launch_bounds__(kMergeWarps *kWarp) void merge_kernel(
    const __grid_constant__ FlashArguments in) {
  constexpr int kLaneSplits = kSplitLimit / 8;
  let_next_kernel_start();
  await_inputs();
  int lane = threadIdx.x % kWarp;
  int column = (blockIdx.y * kMergeWarps + threadIdx.x / kWarp) * kMergeColumns + 4 * (lane % 4);
  size_t row = blockIdx.x;
  float2 softmax[kLaneSplits];
  float4 parts[kLaneSplits];
#pragma unroll
  for (int i = 0; i < kLaneSplits; i++) {
    int split = lane / 4 + 8 * i;
    bool real = split < in.splits && column < in.head_size;
    size_t at = row * in.splits + split;
    softmax[i] = real ? in.split_softmax[at] : float2{kNoScore, 0};
    parts[i] =
        real ? *reinterpret_cast<float4 *>(in.split_values + at * in.head_size + column) : float4{};
  }
  float highest = kNoScore;
#pragma unroll
  for (float2 part : softmax) highest = fmaxf(highest, part.x);
  highest = lane_max<4>(highest);
  float weight = 0;
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < kLaneSplits; i++) {
    float decay = exp2f(softmax[i].x - highest);
    weight += decay * softmax[i].y;
    sum = {sum.x + decay * parts[i].x, sum.y + decay * parts[i].y, sum.z + decay * parts[i].z,
           sum.w + decay * parts[i].w};
  }
  float factor = 1 / (lane_sum<4>(weight) + in.sink_weight(row % in.heads, highest));
  uint2 pairs = {pack_pair(lane_sum<4>(sum.x) * factor, lane_sum<4>(sum.y) * factor),
                 pack_pair(lane_sum<4>(sum.z) * factor, lane_sum<4>(sum.w) * factor)};
  bf16 *to = in.output + (row + size_t(in.first_token) * in.heads) * in.head_size + column;
  if (lane < 4 && column < in.head_size) *reinterpret_cast<uint2 *>(to) = pairs;
}

// Attends for `token_count` tokens, which make `span_count` spans of up to `span_tokens`.
template <class Shape>
void attend_spans(Gpu &gpu, FlashArguments in, int token_count, int span_count, int span_tokens) {
  static_assert(Shape::kRows <= kSpanRows);
  if (span_count == 0) return;
  in.row_blocks = DIVIDE_UP(span_tokens * in.heads / in.kv_heads, Shape::kRows);
  int blocks = span_count * in.row_blocks * in.kv_heads;
  int most_splits = MIN(kSplitLimit, in.window / PAGE_TOKENS + 2);
  in.splits = MAX(1, MIN(wanted_blocks(gpu) / blocks, most_splits));
  dim3 grid(span_count * in.row_blocks, in.kv_heads, in.splits);
  gpu.launch(flash_kernel<Shape>,
             {grid, Shape::kThreads, sizeof(typename Shape::Shared), span_tokens == 1}, in);
  if (in.splits == 1) return;
  grid = dim3(token_count * in.heads, DIVIDE_UP(in.head_size, kMergeWarps * kMergeColumns));
  gpu.launch(merge_kernel, {grid, kMergeWarps * kWarp}, in);
}

// Single tokens have few rows, so their warps stand side by side, with 32 kB or more in flight.
// Spans stack theirs, and split the columns only where registers can't hold a whole head.
template <int kSize>
void attend_batch(Gpu &gpu, FlashArguments in, const batch &work) {
  using Singles = Flash<kSize, 1, 4, MAX(2, 512 / kSize)>;
  using Spans = Flash < kSize, kSpanRows / 16, DIVIDE_UP(kSize, 256), kSize<512 ? 4 : 2>;
  attend_spans<Singles>(gpu, in, work.single_count, work.single_count, 1);
  in.spans = work.spans;
  in.first_token = work.single_count;
  attend_spans<Spans>(gpu, in, work.token_count - work.single_count, work.span_count, SPAN_TOKENS);
}

}  // namespace

status reserve_attend(Gpu &gpu, const backend_limits &limits) {
  size_t query_width = 0;
  size_t head_size = 0;
  for (int i = 0; i < limits.model->layer_count; i++) {
    const attention_block &block = limits.model->layers[i].attention;
    if (block.head_size > kHeadSizeLimit || block.head_size % 8) {
      return failure(STATUS_UNIMPLEMENTED,
                     "%s: a GPU needs a head size that is a multiple of 8, up to %d, not %d",
                     block.qkv->name, kHeadSizeLimit, block.head_size);
    }
    query_width = MAX(query_width, size_t(block.heads) * block.head_size);
    head_size = MAX(head_size, size_t(block.head_size));
  }
  size_t split_rows = wanted_blocks(gpu) * kSpanRows;
  TRY(gpu.allocate_array(split_rows, &gpu.split_softmax));
  TRY(gpu.allocate_array(split_rows * head_size, &gpu.split_values));
  return gpu.allocate_array(limits.tokens * query_width, &gpu.queries);
}

void run_attend(Gpu &gpu, const attend_op &op) {
  const attention_block &block = *op.block;
  FlashArguments in = {{op.batch->tokens, op.batch->pages, op.pool, block.heads, block.kv_heads,
                        block.head_size, gpu.queries, reinterpret_cast<bf16 *>(op.cache)}};
  in.window = block.window ? block.window : INT32_MAX;
  in.scale_log2 = block.scale * float{M_LOG2E};
  in.sinks = placed_or_null(block.sinks);
  in.output = reinterpret_cast<bf16 *>(op.output);
  in.split_values = gpu.split_values;
  in.split_softmax = gpu.split_softmax;
  rotate_and_store(gpu, op, in);
  auto attend = block.head_size <= 64    ? attend_batch<64>
                : block.head_size <= 128 ? attend_batch<128>
                : block.head_size <= 256 ? attend_batch<256>
                                         : attend_batch<kHeadSizeLimit>;
  attend(gpu, in, *op.batch);
}
