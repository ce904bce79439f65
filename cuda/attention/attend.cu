// Attention (attend_op): its working memory, and the choice of kernels.
#include "cuda/attention/prefill.cuh"

namespace {

AttentionArguments arguments_of(const attend_op &op) {
  const attention_block &block = *op.block;
  return {
      .tokens = op.batch->tokens,
      .pages = op.batch->pages,
      .pool = op.pool,
      .heads = block.heads,
      .kv_heads = block.kv_heads,
      .group = block.heads / block.kv_heads,
      .head_size = block.head_size,
      .window = block.window ? block.window : INT32_MAX,
      .sinks = placed_or_null(block.sinks),
      .cache = op.cache,
      .fp8_cache = op.fp8_cache,
      .output = reinterpret_cast<bf16 *>(op.output),
      .qkv = op.qkv,
      .qkv_width = block.qkv->rows,
      .query_norm = placed_or_null(block.query_norm),
      .key_norm = placed_or_null(block.key_norm),
      .frequencies = block.frequencies->placed,
      .rope_scale = block.rope_scale,
      .query_scale = block.scale * float{M_LOG2E},
      .column_share = 1.0F / block.head_size,
      .epsilon = op.epsilon,
      .value_from_key = block.value_from_key,
      .value_norm = block.value_norm,
  };
}

}  // namespace

status reserve_attend(Gpu &gpu, const backend_limits &limits) {
  size_t query_width = 0;
  int head_size = 0;
  for (int i = 0; i < limits.model->layer_count; i++) {
    const attention_block &block = limits.model->layers[i].attention;
    if (block.head_size > kHeadSizeLimit || block.head_size % 8) {
      return failure(STATUS_UNIMPLEMENTED,
                     "%s: a GPU needs a head size that is a multiple of 8, up to %d, not %d",
                     block.qkv->name, kHeadSizeLimit, block.head_size);
    }
    query_width = MAX(query_width, size_t(block.heads) * block.head_size);
    head_size = MAX(head_size, block.head_size);
  }
  TRY(reserve_decode(gpu, head_size));
  TRY(reserve_prefill(gpu, head_size));
  return gpu.allocate_array(limits.tokens * query_width, &gpu.queries);
}

void run_attend(Gpu &gpu, const attend_op &op) {
  const batch &work = *op.batch;
  PrefillArguments in = {arguments_of(op),
                         work.query_blocks,
                         work.query_block_count,
                         work.longest_query_block,
                         work.decode_count,
                         work.token_count - work.decode_count,
                         gpu.queries};
  if (work.decode_count) attend_decode(gpu, in, work.decode_count);
  if (!work.query_block_count) return;
  prefill_rope(gpu, in);
  if (!prefill_with_wgmma(gpu, in)) prefill_with_mma(gpu, in);
}
