#include "model/run/forward.h"

#include <assert.h>

#include "base/numbers.h"
#include "model/blocks/layer_input.h"
#include "model/parallel/rank_comm.h"
#include "model/run/drafter.h"

void forward_embedding(pass *p) {
  const model_description *model = p->model;
  embed_op lookup = {p->work,   model->embedding,   model->embedding_scale,
                     p->hidden, model->first_token, .adds = false};
  pass_record(p, op_embed(lookup));
  if (model->head_residual && model->embedding == model->head) {
    lookup.table = model->head_residual;
    lookup.adds = true;
    pass_record(p, op_embed(lookup));
  }
  if (p->shared->others) rank_comm_all_reduce(p, p->hidden, p->rows);
}

void forward_images(pass *p) {
  if (!p->work->has_images) return;
  row_output hidden = {p->rows, p->model->hidden, p->model->hidden, .floats = p->hidden};
  pass_record(
      p, op_embed_images((embed_images_op){hidden, p->work->tokens, p->shared->encoded_images}));
}

// The results of parallel blocks, collected for the add-norm that adds them to the residual stream.
typedef struct {
  add_norm_op add;
  float *partial_sums;  // the first of the split blocks' results, which lie end to end
  int split_count;
} block_results;

static void run_block(pass *p, const layer_block *own, block_results *results) {
  add_norm_branch result = own->kind->run(own, p);
  result.norm = own->output_norm;
  add_norm_branch *branches = results->add.branches;
  add_norm_branch *place = &branches[result.weights || branches[0].sums];
  assert(!place->sums);
  *place = result;
  results->add.sum_norm = own->sum_norm;
  results->add.scalar = own->scalar;
  if (own->split && !results->split_count++) results->partial_sums = (float *)result.sums;
}

static void add_results(pass *p, block_results *results) {
  if (results->split_count) {
    rank_comm_all_reduce(p, results->partial_sums, results->split_count * p->rows);
  }
  results->add.rows = p->rows;
  pass_add_norm(p, results->add);
  *results = (block_results){0};
}

// Walks the blocks from `at` to the end of layer `end_layer` - 1, but stops after `last`.
static void run_blocks(pass *p, block_iterator at, int end_layer, const layer_block *last) {
  block_results results = {0};
  for (const layer_block *each; (each = next_block(p->model, &at)) && at.layer < end_layer;) {
    if (!each->parallel) add_results(p, &results);
    if (p->listener && at.index == 1) p->listener->tap(p->listener, p, at.layer);
    run_block(p, each, &results);
    if (each == last) break;
  }
  add_results(p, &results);
}

void forward_layer_range(pass *p, int first, int end) {
  run_blocks(p, (block_iterator){first, 0}, end, NULL);
}

const operand *forward_layers(pass *p) {
  const model_description *model = p->model;
  if (model->per_layer.table) record_layer_inputs(p);
  forward_layer_range(p, 0, model->layer_count);
  if (p->listener) p->listener->tap(p->listener, p, model->layer_count);
  return pass_normalize(p, model->final_norm);
}

// The last block that every row must run, because it stores state or is parallel to one that does.
// `*after` is set to the blocks after it. Returns NULL if there are none.
static const layer_block *last_stateful_block(const model_description *model,
                                              block_iterator *after) {
  const layer_block *last = NULL, *before = NULL;
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(model, &at)); before = each) {
    bool stores = each->kind->state && each->kind->state(each, 1).kind != STATE_NONE;
    if (stores || (each->parallel && before == last)) last = each, *after = at;
  }
  return last == before ? NULL : last;
}

// An operation that gathers the rows that have an output, into a buffer that suffices for any step.
static copy_rows_op output_picker(pass *p, size_t row_bytes) {
  void *to = pass_take_for_step(p, row_bytes * p->shared->sample_rows);
  return (copy_rows_op){p->work->output_count, row_bytes, to, .other_rows = p->rows,
                        .pick = p->work->output_rows};
}

static void *pick_outputs(pass *p, copy_rows_op picker, const void *from) {
  picker.from = from;
  pass_record(p, op_copy_rows(picker));
  return picker.to;
}

const operand *forward_layers_for_outputs(pass *p) {
  const model_description *model = p->model;
  const batch *work = p->work;
  const matrix *layer_table = model->per_layer.table;
  block_iterator rest;
  const layer_block *last = last_stateful_block(model, &rest);
  if (!last) return forward_layers(p);
  copy_rows_op tokens = output_picker(p, sizeof(batch_token));
  copy_rows_op hidden = output_picker(p, sizeof(float) * model->hidden);
  copy_rows_op inputs = output_picker(p, layer_table ? sizeof(float) * layer_table->columns : 0);
  int count = work->output_count;
  if (work->sees_ahead || count > p->shared->sample_rows || 2 * count > p->rows)
    return forward_layers(p);

  if (layer_table) record_layer_inputs(p);
  run_blocks(p, (block_iterator){0}, model->layer_count, last);
  if (count == 0) return NULL;

  // Each row with an output goes on as a sequence of one row.
  p->shared->output_rows =
      (batch){count, count, .tokens = pick_outputs(p, tokens, work->tokens), .pages = work->pages};
  pass few = *p;
  few.work = &p->shared->output_rows, few.rows = count;
  few.hidden = pick_outputs(p, hidden, p->hidden);
  if (layer_table) few.layer_inputs = pick_outputs(p, inputs, p->layer_inputs);
  run_blocks(&few, rest, model->layer_count, NULL);
  hidden.to = p->hidden, hidden.from = few.hidden, hidden.scatters = true;
  pass_record(p, op_copy_rows(hidden));
  return NULL;
}

static void compute_logits(pass *p, const operand *input, const sample_op *sample, bool refines) {
  const model_description *model = p->model;
  linear_op product = {sample->rows, refines ? model->head_scan : model->head, input,
                       .output = sample->sums};
  pass_record(p, op_linear(product));
  if (model->head_residual) {
    product.matrix = model->head_residual;
    product.adds = true;
    pass_record(p, op_linear(product));
  }
  if (!refines) return;
  // A step that is only being sized has no results yet.
  int32_t *refined_rows = sample->results ? &sample->results[p->work->result_count].token : NULL;
  pass_record(p, op_refine((refine_op){*sample, model->head, model->head->rows, model->first_token,
                                       model->head_reaches->placed, input, refined_rows}));
}

static void run_head(pass *p, const operand *input, int first, int rows, bool refines) {
  const model_description *model = p->model;
  recording *shared = p->shared;
  if (!input || !p->work->outputs_follow_rows || rows < p->rows) {
    pass_add_norm(p, (add_norm_op){.rows = rows, .pick = p->work->output_rows + first});
    input = pass_normalize(p, model->final_norm);
  }
  sample_op sample = {
      .rows = rows,
      .vocabulary = model->vocabulary,
      .logit_scale = model->logit_scale,
      .logit_cap = model->logit_cap,
      .outputs = p->work->outputs + first,
      .sums = arena_take(&shared->arenas[ARENA_SCRATCH], sizeof(float) * rows * model->head->rows),
      .slots = shared->slots,
      .results = shared->results,
      .top_p_alone = p->work->filters & FILTER_TOP_P_ALONE,
  };
  compute_logits(p, input, &sample, refines);
  if (shared->others) {
    rank_comm_sample(p, &sample, p->work->filters);
  } else {
    pass_record(p, op_sample(sample));
  }
}

void forward_outputs(pass *p, const operand *normalized, bool refines) {
  int count = p->work->output_count, most = p->shared->sample_rows;
  for (int first = 0; first < count; first += most) {
    run_head(p, normalized, first, MIN(most, count - first), refines);
  }
}
