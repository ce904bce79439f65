// The operations of drafters (model/ops/draft.h).
#include <string.h>

#include "base/numbers.h"
#include "cpu/operations.h"
#include "model/step/drafts.h"

void cpu_lookup(backend *device, const lookup_op *op) {
  (void)device;
  const batch *work = op->sink.batch;
  for (const batch_sequence *own = work->sequences; own < work->sequences + work->sequence_count;
       own++) {
    token_history history = history_of(op, own);
    for (int i = 0; i < own->row_count; i++)
      store_token(&history, &work->tokens[own->first_row + i]);
    if (!op->count || !takes_drafts(&op->sink, own)) continue;
    uint32_t best = 0;
    for (int end = history.first; end < history.length; end++) {
      if (*stored_token(&history, end) != history.sample) continue;
      uint32_t score = match_score(&history, end);
      best = MAX(best, score);
    }
    draft_from_match(op, own, &history, best);
  }
}

void cpu_draft_rows(backend *device, const draft_rows_op *op) {
  (void)device;
  for (int i = 0; i < op->sequence_count; i++) make_draft_rows(op, i);
}

void cpu_shift_rows(backend *device, const shift_rows_op *op) {
  (void)device;
  const batch *work = op->sink.batch;
  for (const batch_sequence *own = work->sequences; own < work->sequences + work->sequence_count;
       own++) {
    for (int i = 0; i < own->row_count; i++) shift_row(op, own, i);
  }
}

static void gather_row(const void *context, int row) {
  const gather_op *op = context;
  float *to = (op->floats ? op->floats : (float *)op->operands) + (size_t)row * op->stride;
  for (const gather_part *part = op->parts; part < op->parts + GATHER_PARTS && part->from; part++) {
    const float *from = part->from + (size_t)(part->pick ? part->pick[row] : row) * op->width;
    if (part->inner_norm) {
      normalize(from, op->width, op->epsilon, part->inner_norm, to + part->column);
      from = to + part->column;
    }
    if (part->norm) {
      normalize(from, op->width, op->epsilon, part->norm, to + part->column);
    } else {
      memcpy(to + part->column, from, op->width * sizeof *from);
    }
  }
}

void cpu_gather(backend *device, const gather_op *op) {
  team_run(cpu_of(device)->team, op->rows, gather_row, op);
}

void cpu_mix_rows(backend *device, const mix_rows_op *op) {
  (void)device;
  float *to = op->floats ? op->floats : (float *)op->operands;
  for (int row = 0; row < op->rows; row++) {
    for (int i = 0; i < op->width; i++)
      *to++ = mix_column(op, op->base ? op->base->placed : NULL, row, i);
  }
}

void cpu_find_floors(backend *device, const find_floors_op *op) {
  (void)device;
  for (int row = 0; row < op->rows; row++) {
    double maxima[FLOOR_CLASSES];
    for (int i = 0; i < FLOOR_CLASSES; i++) maxima[i] = class_maximum(op, row, i);
    qsort(maxima, FLOOR_CLASSES, sizeof *maxima, compare_doubles);
    op->floors[row] = (float)maxima[FLOOR_CLASSES - op->count];
  }
}

static void choose_one(const void *context, int number) {
  const choose_draft_op *op = context;
  draft_choice choice;
  if (!begin_choice(op, number, &choice)) return;
  int32_t best = 0;
  float highest = -INFINITY;
  const float *tokens = op->token_map ? op->token_map->placed : NULL;
  const float *clusters = op->cluster_map ? op->cluster_map->placed : NULL;
  for (int column = 0; column < op->width; column++) {
    draft_candidate own = candidate_at(op, tokens, clusters, number, column);
    float score = draft_score(op, &choice, own);
    if (!(score > highest)) continue;
    highest = score;
    best = own.token;
  }
  end_choice(op, &choice, best);
}

void cpu_choose_draft(backend *device, const choose_draft_op *op) {
  team_run(cpu_of(device)->team, op->sequence_count * op->drafts_each, choose_one, op);
}
