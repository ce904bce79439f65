// The gated delta net (delta_net_op): what a GPU needs of it, and its kernels in order.
#include <cassert>

#include "cuda/delta_net/arguments.cuh"

namespace {

constexpr int kGroupLimit = 4096;  // of the values that Mamba-2 normalizes together

// Mamba-2's step 4. A block takes one key head of one row, and a thread four values.
__global__ __launch_bounds__(kGroupLimit /
                             4) void mamba_norm_kernel(const __grid_constant__ DeltaArguments in) {
  __shared__ float partials[kWarp];
  let_next_kernel_start();
  int count = delta_group(&in.spec) * in.spec.value_size,
      first = min(4 * int(threadIdx.x), count - 4);
  bool real = 4 * threadIdx.x < count;
  delta_columns at = delta_columns_of(&in.spec, blockIdx.y * delta_group(&in.spec));
  uint2 *own = reinterpret_cast<uint2 *>(in.result(blockIdx.x, at) + first);
  float4 norm = in.norm[(at.output + first) / 4];
  await_inputs();
  float4 x = real ? widen_quad(*own) * silu(in.projected(blockIdx.x, at.gate + first)) : float4{};
  float squares = block_sum(dot(x, x), partials);
  if (real) *own = pack_quad(x * rsqrtf(squares / count + in.epsilon) * norm);
}

status check_sizes(const delta_net_spec &spec) {
  int values = spec.value_size;
  if (!spec.mamba && (spec.key_size != kSize || values != kSize)) {
    return failure(
        STATUS_UNIMPLEMENTED,
        "a GPU needs linear_key_head_dim and linear_value_head_dim to be %d, not %d and %d", kSize,
        spec.key_size, values);
  }
  if (spec.key_size != kSize || values > kSize || values % 16 ||
      (spec.mamba && delta_group(&spec) * values > kGroupLimit)) {
    return failure(
        STATUS_UNIMPLEMENTED,
        "a GPU needs an ssm_state_size of %d, and a mamba_head_dim that is a multiple of "
        "16 up to that, in groups of up to %d values, not %d, %d and %d",
        kSize, kGroupLimit, spec.key_size, values, delta_group(&spec) * values);
  }
  return ok();
}

}  // namespace

void plan_delta_net(Planner &planner, const delta_net_op &op) {
  const delta_net_spec &spec = *op.spec;
  if (status sizes = check_sizes(spec); sizes.code != STATUS_OK) return planner.note(sizes);
  delta_record record = delta_record_of(kSize, spec.value_size);
  assert(record.position_at == kPositionAt && record.state_at == kStateAt);
  DeltaArguments in = {
      .work = *op.batch,
      .spec = spec,
      .convolution = reinterpret_cast<const float4 *>(spec.convolution->placed),
      .decay_rate = spec.decay_rate->placed,
      .decay_bias = spec.decay_bias->placed,
      .norm = reinterpret_cast<const float4 *>(spec.norm->placed),
      .skip = placed_or_null(spec.skip),
      .epsilon = op.epsilon,
      .projections = op.projections,
      .input_width = delta_input_width(&spec),
      .gates = op.gates,
      .states = op.states,
      .first_piece = op.first_piece,
      .record_pieces = record.pieces,
      .output = reinterpret_cast<bf16 *>(op.output),
  };
  delta_net_decode(planner, in);
  if (op.batch->longest_query_block > DECODE_ROW_LIMIT) delta_net_prefill(planner, in);
  if (!spec.mamba) return;
  int threads = ROUND_UP(delta_group(&spec) * spec.value_size / 4, kWarp);
  planner.launch(mamba_norm_kernel, {dim3(op.batch->token_count, spec.key_heads), threads}, in);
}
