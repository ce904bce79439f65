#include "model/run/program.h"

#include "model/backend.h"
#include "model/run/forward.h"

void program_record(program *self, const step_shape *shape) {
  recording *shared = &self->shared;
  const batch *work = &shape->work;
  recording_restart(shared);
  pass target = pass_begin(shared, self->target, work);
  if (self->drafter && self->drafter->tap) target.listener = self->drafter;
  pass_record(&target, op_prepare((prepare_op){work, shared->slots.cursors}));
  forward_embedding(&target);
  forward_images(&target);
  // A drafter with KV of its own computes it from the target's states of every row.
  bool reads_every_row = self->drafter && (self->drafter->stores || self->drafter->tap);
  const operand *normalized =
      reads_every_row ? forward_layers(&target) : forward_layers_for_outputs(&target);

  self->outputs_at = shared->ops.count;
  forward_outputs(&target, normalized, shape->refines);
  pass_record(&target, op_commit((commit_op){work, self->target->vocabulary, shared->slots,
                                             shared->results, self->forced_gain}));
  if (self->drafter) self->drafter->record(self->drafter, &target, shape->draft_count);
}

uint64_t program_graph_key(const program *self, const step_shape *shape, program_part part) {
  const batch *work = &shape->work;
  if (!work->repeats) return NO_GRAPH;
  uint64_t key = (uint64_t)work->sequence_count << 4 | work->token_count / work->sequence_count;
  key = key << 4 | shape->draft_count;
  key = key << 3 | (self->shared.others ? work->filters : work->filters & FILTER_TOP_P_ALONE);
  key = key << 1 | shape->refines;
  return key << 2 | part;
}
