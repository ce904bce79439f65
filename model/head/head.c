#include "model/head/head.h"

#include "base/memory.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "model/head/narrow.h"

COUNTER(head_refined_steps_total, "Steps that scanned the narrow head and refined it.");
COUNTER(head_refined_rows_total, "Rows of the stored head that those steps computed.");
COUNTER(head_stored_steps_total, "Steps that read the whole stored head although it has a scan.");

// Refining's extra kernels take about as long as an H100 needs to read half this many bytes.
enum { LEAST_WEIGHTS_WORTH_A_SCAN = 64 << 20 };

// The scan reads half as many bytes as the stored head, so refining saves nothing once it computes
// more than about a third of the rows. When steps have exceeded that third by OVERRUN_HEADS whole
// heads in all, the next RESTING_STEPS use the stored head.
enum { REFINED_SHARE_DIVISOR = 3, OVERRUN_HEADS = 2, RESTING_STEPS = 32 };

struct head {
  model_description model;
  ARRAY(matrix *) matrices;
  ARRAY(vector *) vectors;
  matrix *made[2];
  vector reaches;
  bool adapts;
  int overrun_rows;
  int resting_steps;
};

static matrix *add_narrow(head *self, const matrix *stored, narrowing how) {
  matrix *made = narrow_create(stored, how, self->reaches.values);
  self->made[self->made[0] != NULL] = made;
  ARRAY_PUSH(&self->matrices, made);
  return made;
}

static void add_scan(head *self) {
  model_description *model = &self->model;
  self->reaches = (vector){model->head->rows, NEW_ARRAY(float, model->head->rows), NULL};
  ARRAY_PUSH(&self->vectors, &self->reaches);
  model->head_scan = add_narrow(self, model->head, NARROW_INT8);
  model->head_reaches = &self->reaches;
}

// A tied embedding is replaced too, or no memory would be saved.
static void replace_head(head *self, head_plan plan) {
  model_description *model = &self->model;
  matrix *stored = model->head;
  size_t at = 0;
  while (self->matrices.items[at] != stored) at++;
  self->matrices.items[at] = self->matrices.items[--self->matrices.count];
  model->head =
      add_narrow(self, stored, plan == HEAD_FP8_BLOCK ? NARROW_FP8_BLOCK : NARROW_FP8_ROW);
  if (model->embedding == stored) model->embedding = model->head;
  if (plan == HEAD_FP8_RESIDUAL) model->head_residual = add_narrow(self, stored, NARROW_RESIDUAL);
}

status head_create(const model_description *stored, head_plan plan, size_t scan_bytes, head **out) {
  const matrix *weights = stored->head;
  bool dense = weights->parts[0].encoding.code_bits >= 16;
  if (!dense && plan != HEAD_AUTO && plan != HEAD_STORED) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "%s is already stored as %s, so the head's plan must be auto or stored",
                   weights->name, encoding_describe(&weights->parts[0].encoding).text);
  }
  head *self = *out = NEW(head);
  *self = (head){*stored, .adapts = plan == HEAD_AUTO};
  ARRAY_APPEND(&self->matrices, stored->matrices, stored->matrix_count);
  ARRAY_APPEND(&self->vectors, stored->vectors, stored->vector_count);
  size_t count = (size_t)weights->rows * weights->columns;  // and so the copy's bytes
  bool pays = dense && count >= LEAST_WEIGHTS_WORTH_A_SCAN && count <= scan_bytes;
  if (plan == HEAD_REFINED || (plan == HEAD_AUTO && pays)) {
    add_scan(self);
  } else if (plan != HEAD_AUTO && plan != HEAD_STORED) {
    replace_head(self, plan);
  }
  self->model.matrices = self->matrices.items;
  self->model.matrix_count = (int)self->matrices.count;
  self->model.vectors = self->vectors.items;
  self->model.vector_count = (int)self->vectors.count;
  return ok();
}

void head_destroy(head *self) {
  if (!self) return;
  for (size_t i = 0; i < COUNT_OF(self->made); i++) free(self->made[i]);
  free(self->reaches.values);
  free(self->matrices.items);
  free(self->vectors.items);
  free(self);
}

model_description *head_model(head *self) {
  return &self->model;
}

bool head_choose(head *self, const batch *work) {
  if (!self->model.head_scan || !work->output_count) return false;
  // A rank can't bound the probability of other ranks' tokens.
  bool lacks_total =
      work->filters & FILTER_TOP_P_ALONE && self->model.head->rows < self->model.vocabulary;
  bool refines = !work->needs_all_logits && !lacks_total &&
                 work->output_count <= REFINE_OUTPUT_LIMIT && self->resting_steps == 0;
  self->resting_steps -= self->resting_steps > 0;
  metric_add(refines ? &head_refined_steps_total : &head_stored_steps_total, 1);
  return refines;
}

void head_report(head *self, int refined_rows) {
  metric_add(&head_refined_rows_total, refined_rows);
  int rows = self->model.head->rows, limit = OVERRUN_HEADS * rows;
  int overrun = self->overrun_rows + refined_rows - rows / REFINED_SHARE_DIVISOR;
  self->overrun_rows = MAX(0, MIN(overrun, limit));
  if (self->adapts && overrun > limit) self->resting_steps = RESTING_STEPS;
}
