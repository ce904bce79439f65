// Attention (attend_op): its working memory, and the choice of kernels.
#include "cuda/attention/prefill.cuh"

namespace {

AttentionArguments arguments_of(const attend_op &op) {
  const attention_spec &spec = *op.spec;
  return {
      .tokens = op.batch->tokens,
      .pages = op.batch->pages,
      .pool = op.pool,
      .heads = spec.heads,
      .kv_heads = spec.kv_heads,
      .stored_heads = spec.shares_kv ? 0 : spec.kv_heads,
      .group = spec.heads / spec.kv_heads,
      .head_size = spec.head_size,
      .window = op.stores_only ? 1
                : spec.window  ? spec.window
                               : INT32_MAX,
      .sees_block = spec.sees_block,
      .sees_ahead = spec.bidirectional && op.batch->sees_ahead && !op.stores_only,
      .sinks = placed_or_null(spec.sinks),
      .cache = op.cache,
      .fp8_cache = op.fp8_cache,
      .output = reinterpret_cast<bf16 *>(op.output),
      .qkv = op.qkv,
      .qkv_width = attention_input_width(&spec),
      .query_norm = placed_or_null(spec.query_norm),
      .key_norm = placed_or_null(spec.key_norm),
      .frequencies = placed_or_null(spec.rope.frequencies),
      .rope_pairs = spec.rope.size / 2,
      .axes = spec.rope.axes,
      .rope_scale = spec.rope.scale,
      .growth = spec.rope.growth,
      .growth_period = spec.rope.growth_period,
      .query_scale = spec.scale * float{M_LOG2E},
      .column_share = 1.0F / spec.head_size,
      .epsilon = op.epsilon,
      .value_from_key = spec.value_from_key,
      .value_norm = spec.value_norm,
  };
}

}  // namespace

void plan_attend(Planner &planner, const attend_op &op) {
  const attention_spec &spec = *op.spec;
  int multiple = op.fp8_cache ? 16 : 8;  // Keys and values move 16 bytes at a time.
  if (spec.head_size > kHeadSizeLimit || spec.head_size % multiple || spec.rope.size % 8) {
    return planner.note(
        failure(STATUS_UNIMPLEMENTED,
                "a GPU needs a head size that is a multiple of %d, up to %d, of which a "
                "multiple of 8 rotate, not %d and %d",
                multiple, kHeadSizeLimit, spec.head_size, spec.rope.size));
  }
  const batch &work = *op.batch;
  size_t query_count = size_t(work.token_count) * spec.heads * spec.head_size;
  PrefillArguments in = {arguments_of(op),
                         work.query_blocks,
                         work.query_block_count,
                         work.longest_query_block,
                         work.longest_context,
                         work.decode_count,
                         work.token_count - work.decode_count,
                         planner.buffer<bf16>(Buffer::kQueries, query_count)};
  // Any mix of rows must find its buffers, so all are asked for whichever kernels run.
  uint4 *partials = decode_buffer(planner, in);
  SplitBuffers splits = prefill_buffers(planner, spec.head_size);
  if (work.decode_count) attend_decode(planner, in, work.decode_count, partials);
  if (!work.query_block_count) return;
  prefill_rope(planner, in);
  if (op.stores_only || (!in.sees_ahead && attend_decode_rows(planner, in, partials))) return;
  if (!prefill_with_wgmma(planner, in)) prefill_with_mma(planner, in, splits);
}
