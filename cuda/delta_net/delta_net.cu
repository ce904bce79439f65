// The gated delta net (delta_net_op): what a GPU needs of it, and its kernels in order.
#include <cassert>

#include "cuda/delta_net/arguments.cuh"

void plan_delta_net(Planner &planner, const delta_net_op &op) {
  const delta_net_spec &spec = *op.spec;
  if (spec.key_size != kSize || spec.value_size != kSize) {
    return planner.note(failure(STATUS_UNIMPLEMENTED,
                                "a GPU needs linear_key_head_dim and linear_value_head_dim to be "
                                "%d, not %d and %d",
                                kSize, spec.key_size, spec.value_size));
  }
  assert(delta_record_of(kSize, kSize).position_at == kPositionAt);
  DeltaArguments in = {
      .work = *op.batch,
      .spec = spec,
      .convolution = reinterpret_cast<const float4 *>(spec.convolution->placed),
      .decay_rate = spec.decay_rate->placed,
      .decay_bias = spec.decay_bias->placed,
      .norm = reinterpret_cast<const float4 *>(spec.norm->placed),
      .epsilon = op.epsilon,
      .projections = op.projections,
      .input_width = delta_input_width(&spec),
      .gates = op.gates,
      .states = op.states,
      .first_piece = op.first_piece,
      .output = reinterpret_cast<bf16 *>(op.output),
  };
  delta_net_decode(planner, in);
  if (op.batch->longest_query_block > DECODE_ROW_LIMIT) delta_net_prefill(planner, in);
}
