// The pieces that trained drafters build their passes from.
#include "base/numbers.h"
#include "model/drafters/trained.h"

void trained_tap(drafter *base, pass *target, int layers_done) {
  trained *self = (trained *)base;
  int width = target->model->hidden;
  gather_op op = {target->rows, width, self->tap_count * width, .epsilon = self->model.epsilon};
  if (layers_done == 0) {
    size_t item_bytes = self->joint_tap_norm ? sizeof(float) : target->shared->operand_bytes;
    self->tapped = pass_take_for_step(target, item_bytes * op.rows * op.stride);
  }
  op.floats = self->joint_tap_norm ? self->tapped : NULL;
  op.operands = self->joint_tap_norm ? NULL : self->tapped;
  for (int i = 0; i < self->tap_count; i++) {
    op.parts[0] =
        (gather_part){target->hidden, op.rows, .norm = self->tap_norms[i], .column = i * width};
    if (self->taps[i] == layers_done) pass_record(target, op_gather(op));
  }
}

void trained_project_taps(trained *self, pass *context, const matrix *weights) {
  operand *input = self->tapped;
  if (self->joint_tap_norm) {
    input = pass_rms_norm(context, self->tapped, weights->columns, self->joint_tap_norm,
                          self->model.epsilon);
  }
  pass_multiply_into(context, weights, input, context->hidden);
}

static pass begin_rows(trained *self, recording *shared, draft_rows_op *op, batch *out) {
  arena *lasting = &shared->arenas[ARENA_STEP];
  int sequences = op->sequence_count, rows = sequences * op->rows_each;
  op->tokens = arena_take(lasting, rows * sizeof(batch_token));
  op->query_blocks = arena_take(lasting, sequences * sizeof(query_block));
  op->last_rows = arena_take(lasting, sequences * sizeof(int32_t));
  *out = (batch){
      .token_count = rows,
      .decode_count = op->rows_each == 1 ? rows : 0,
      .query_block_count = op->rows_each == 1 ? 0 : sequences,
      .longest_query_block = op->rows_each,
      .tokens = op->tokens,
      .query_blocks = op->query_blocks,
      .pages = op->sink.batch->pages,
  };
  pass own = pass_begin(shared, &self->model, out);
  pass_record(&own, op_draft_rows(*op));
  return own;
}

pass trained_begin(trained *self, const pass *target, draft_rows_op shape) {
  self->made = shape;
  self->made.sink = draft_sink_of(target);
  self->made.sequence_count = MIN(target->work->sequence_count, self->base.sequence_limit);
  return begin_rows(self, target->shared, &self->made, &self->rows);
}

pass trained_begin_single(trained *self, const pass *own) {
  draft_rows_op single = self->made;
  single.rows_each = 1;
  return begin_rows(self, own->shared, &single, &self->single_rows);
}

pass trained_begin_shifted(trained *self, const pass *target) {
  self->shifted_rows = *target->work;
  self->shifted_rows.tokens = pass_take_for_step(target, target->rows * sizeof(batch_token));
  pass context = pass_begin(target->shared, &self->model, &self->shifted_rows);
  pass_record(&context,
              op_shift_rows((shift_rows_op){draft_sink_of(target), self->shifted_rows.tokens}));
  return context;
}

void trained_embed(const trained *self, const pass *target, const batch *rows, float *hidden) {
  const model_description *own = &self->model;
  model_description scaled = *target->model;
  scaled.embedding_scale = own->embedding_scale;
  pass lookup = {target->shared, &scaled, rows, rows->token_count, .hidden = hidden};
  if (own->embedding) {
    pass_record(&lookup,
                op_embed((embed_op){rows, own->embedding, own->embedding_scale, .hidden = hidden}));
  } else {
    forward_embedding(&lookup);
  }
}

const operand *trained_join(const trained *self, const pass *target, pass *p,
                            const vector *embedding_norm, gather_part state) {
  int width = state.column = target->model->hidden;
  float *embedded = pass_scratch(p, sizeof(float) * width);
  operand *joined = pass_operands(p, 2 * (size_t)width);
  trained_embed(self, target, p->work, embedded);
  pass_record(p, op_gather((gather_op){p->rows,
                                       width,
                                       2 * width,
                                       p->model->epsilon,
                                       {{embedded, p->rows, .norm = embedding_norm}, state},
                                       .operands = joined}));
  return joined;
}

void trained_gather(pass *p, gather_part from, float *to) {
  int width = p->model->hidden;
  pass_record(
      p, op_gather((gather_op){p->rows, width, width, p->model->epsilon, {from}, .floats = to}));
}

void trained_add(pass *p, add_norm_branch result) {
  pass_add_norm(p, (add_norm_op){.rows = p->rows, .branches = {result}, .scalar = 1});
}

choose_draft_op trained_score(trained *self, pass *own, const operand *normalized) {
  const model_description *model = &self->model;
  return (choose_draft_op){
      .sink = self->made.sink,
      .vocabulary = self->from.target->vocabulary,
      .sequence_count = self->made.sequence_count,
      .drafts_each = 1,
      .sums = pass_multiply(own, model->head, normalized),
      .rows_each = self->made.rows_each,
      .width = model->head->rows,
      .logit_scale = model->logit_scale,
      .logit_cap = model->logit_cap,
      .token_map = self->token_map,
  };
}

const float *trained_find_floors(pass *own, const float *sums, int width, int count) {
  float *floors = pass_scratch(own, sizeof(float));
  pass_record(own, op_find_floors((find_floors_op){own->rows, width, count, sums, floors}));
  return floors;
}

void trained_choose_next(trained *self, pass *own, const operand *normalized, int draft) {
  choose_draft_op choice = trained_score(self, own, normalized);
  if (self->centroids) {
    choice.cluster_map = self->cluster_map;
    choice.cluster_sums = pass_multiply(own, self->centroids, normalized);
    choice.cluster_count = self->centroids->rows;
    choice.floors =
        trained_find_floors(own, choice.cluster_sums, choice.cluster_count, self->kept_clusters);
  }
  choice.first_draft = draft;
  choice.draws = true;
  choice.next_rows = self->made.tokens;
  choice.advance = self->base.stores;
  pass_record(own, op_choose_draft(choice));
  own->shared->arenas[ARENA_SCRATCH].used_bytes = 0;
}
