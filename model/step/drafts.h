// The formulas of the operations in model/ops/draft.h. Both backends compile them.
#pragma once

#include "model/ops/draft.h"
#include "model/sampling/formulas.h"

// The rows of a sequence that the step's commit has kept.
FORMULA int committed_rows(const draft_sink *sink, const batch_sequence *own) {
  return sink->slots.cursors[own->slot].length - sink->batch->tokens[own->first_row].position;
}

FORMULA bool takes_drafts(const draft_sink *sink, const batch_sequence *own) {
  return own->sample_count && committed_rows(sink, own);
}

FORMULA void put_draft(const draft_sink *sink, const batch_sequence *own, int index,
                       int32_t token) {
  sink->slots.cursors[own->slot].tokens[1 + index] = token;
  step_output result = {token, 0};
  sink->results[own->first_draft + index] = result;
}

// ---- Lookup

// A match counts at most MATCH_LIMIT tokens, and is sought among the last LOOKUP_SPAN.
enum { MATCH_LIMIT = 15, LOOKUP_SPAN = 1 << 16 };

// One sequence's tokens, from `first` to `length`. The last is its new sample.
typedef struct {
  int32_t *pages;
  const int32_t *table;
  int first;
  int length;
  int32_t sample;
} token_history;

FORMULA int32_t *stored_token(const token_history *history, int position) {
  return history->pages + (size_t)history->table[position / PAGE_TOKENS] * PAGE_TOKENS +
         position % PAGE_TOKENS;
}

FORMULA token_history history_of(const lookup_op *op, const batch_sequence *own) {
  const batch *work = op->sink.batch;
  const slot_cursor *cursor = &op->sink.slots.cursors[own->slot];
  int span = op->window && op->window < LOOKUP_SPAN ? op->window : LOOKUP_SPAN;
  token_history history = {op->pages, work->pages + work->tokens[own->first_row].table[op->pool],
                           cursor->length < span ? 0 : cursor->length + 1 - span, cursor->length,
                           cursor->tokens[0]};
  return history;
}

FORMULA void store_token(const token_history *history, const batch_token *row) {
  *stored_token(history, row->position) = row->id;
}

// Scores a match that ends at `end`, a position that holds the same token as the new sample. The
// longer match wins, and then the later one.
FORMULA uint32_t match_score(const token_history *history, int end) {
  int size = 1;
  while (size < MATCH_LIMIT && end - size >= history->first &&
         *stored_token(history, end - size) == *stored_token(history, history->length - size)) {
    size++;
  }
  return size * LOOKUP_SPAN + end - history->first;
}

// A match near the end runs on into its own drafts. With no match, the sample repeats.
FORMULA void draft_from_match(const lookup_op *op, const batch_sequence *own,
                              const token_history *history, uint32_t score) {
  const int32_t *newest = op->sink.slots.cursors[own->slot].tokens;
  int next = score ? history->first + (int)(score % LOOKUP_SPAN) + 1 : history->length;
  for (int i = 0; i < op->count; i++, next++) {
    put_draft(
        &op->sink, own, i,
        next < history->length ? *stored_token(history, next) : newest[next - history->length]);
  }
}

// ---- A drafter's rows

// A sequence that takes no drafts still gets rows, which lie within its pages.
FORMULA void make_draft_rows(const draft_rows_op *op, int index) {
  const batch_sequence *own = &op->sink.batch->sequences[index];
  int committed = committed_rows(&op->sink, own), first = index * op->rows_each;
  op->last_rows[index] = own->first_row + (committed ? committed - 1 : 0);
  batch_token row = op->sink.batch->tokens[op->last_rows[index]];
  row.position += takes_drafts(&op->sink, own) ? op->shift : op->idle_shift;
  for (int i = 0; i < op->rows_each; i++, row.position++) {
    row.id = i ? op->filler : op->sink.slots.cursors[own->slot].tokens[0];
    op->tokens[first + i] = row;
  }
  query_block rows = {first, op->rows_each};
  op->query_blocks[index] = rows;
}

FORMULA void shift_row(const shift_rows_op *op, const batch_sequence *own, int index) {
  const batch_token *rows = op->sink.batch->tokens + own->first_row;
  int32_t last = own->sample_count ? op->sink.slots.cursors[own->slot].tokens[0] : own->next_token;
  batch_token row = rows[index];
  row.id = index + 1 < committed_rows(&op->sink, own) ? rows[index + 1].id : last;
  op->tokens[own->first_row + index] = row;
}

FORMULA float mix_column(const mix_rows_op *op, const float *base, size_t row, int column) {
  float sum = 0;
  for (int tap = 0; tap < op->tap_count && tap <= (int)row % op->rows_each; tap++) {
    int at = tap * op->width + column;
    float weight = base ? base[op->first_base + at] : op->own ? 0 : 1;
    if (op->own) weight += op->own[row * op->own_stride + op->first_own + at / op->group_size];
    sum += weight * op->from[(row - tap) * op->width + column];
  }
  return sum;
}

// ---- Choosing a draft

FORMULA float class_maximum(const find_floors_op *op, size_t row, int first_column) {
  float highest = -INFINITY;
  for (int i = first_column; i < op->width; i += FLOOR_CLASSES) {
    highest = fmaxf(highest, op->sums[row * op->width + i]);
  }
  return highest;
}

// One draft to be chosen.
typedef struct {
  int sequence;
  int index;  // among the sequence's drafts
  batch_sequence own;
  const float *ranked;  // the sums that are compared with the floor
  float floor;
  sample_op tables;
  batch_output output;  // as the next step will sample at its position, but with no mask
} draft_choice;

// The row of `sums` for the operation's draft `number`.
FORMULA size_t draft_row(const choose_draft_op *op, int number) {
  return number / op->drafts_each * op->rows_each + op->first_row + number % op->drafts_each;
}

// False if its sequence takes no drafts.
FORMULA bool begin_choice(const choose_draft_op *op, int number, draft_choice *out) {
  out->sequence = number / op->drafts_each;
  out->index = op->first_draft + number % op->drafts_each;
  out->own = op->sink.batch->sequences[out->sequence];
  if (!takes_drafts(&op->sink, &out->own)) return false;
  size_t row = draft_row(op, number);
  out->ranked =
      op->cluster_sums ? op->cluster_sums + row * op->cluster_count : op->sums + row * op->width;
  out->floor = op->floors ? op->floors[row] : -INFINITY;
  out->tables.vocabulary = op->vocabulary;
  out->tables.slots = op->sink.slots;
  out->output = op->sink.batch->outputs[out->own.first_output];
  out->output.position = op->sink.slots.cursors[out->own.slot].length + 1 + out->index;
  out->output.adjustments &= ~ADJUST_MASK;
  out->output.drafts_before = op->first_draft;
  if (!op->draws) out->output.sampling.temperature = 0;
  return true;
}

// One of a row's sums, and what it stands for.
typedef struct {
  int column;
  float sum;
  int32_t token;
  int cluster;  // Without clusters it is the column.
} draft_candidate;

// The maps are the backend's copies of the operation's own.
FORMULA draft_candidate candidate_at(const choose_draft_op *op, const float *token_map,
                                     const float *cluster_map, int number, int column) {
  draft_candidate found = {column, op->sums[draft_row(op, number) * op->width + column],
                           token_map ? (int32_t)token_map[column] : column,
                           cluster_map ? (int)cluster_map[column] : column};
  return found;
}

FORMULA float draft_score(const choose_draft_op *op, const draft_choice *choice,
                          draft_candidate own) {
  if (op->floors && choice->ranked[own.cluster] < choice->floor) return -INFINITY;
  float logit = finish_logit(own.sum, op->logit_scale, op->logit_cap);
  if (op->addends) logit += op->addends[(size_t)choice->sequence * op->width + own.column];
  if (choice->output.adjustments)
    logit = adjust_logit(&choice->tables, &choice->output, logit, own.token);
  return choice->output.sampling.temperature > 0 ? draw_score(&choice->output, logit, own.token)
                                                 : logit;
}

FORMULA void end_choice(const choose_draft_op *op, const draft_choice *choice, int32_t token) {
  put_draft(&op->sink, &choice->own, choice->index, token);
  if (!op->next_rows) return;
  batch_token *row = &op->next_rows[choice->sequence];
  row->id = token;
  row->position += op->advance;
}
