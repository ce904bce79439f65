// The start and the end of a step, for one sequence. Both backends compile them.
//
// The device owns each sequence's length, since only it knows in time how many drafts a step has
// accepted. With a cursor at length 40, and two drafts of which the first is right:
//
//     row        0      1      2
//     position   40     41     42        `prepare` takes these from the cursor
//     token      last   draft  draft
//     sample     = next other  rejected  `commit` keeps two rows: the length is now 42
//
// The keys and values of a rejected row stay in their page until a later row overwrites them. A row
// whose mask did not come in time is rejected too, so a decode step may commit no row at all.
#pragma once

#include "model/ops/ops.h"
#include "model/sampling/formulas.h"

FORMULA void prepare_sequence(const batch *work, const slot_cursor *cursors, int index) {
  batch_sequence own = work->sequences[index];
  if (own.kind != ROWS_DECODE) return;
  const slot_cursor *cursor = &cursors[own.slot];
  for (int i = 0; i < own.row_count; i++) {
    work->tokens[own.first_row + i].id = cursor->tokens[i];
    work->tokens[own.first_row + i].position = cursor->length + i;
    work->outputs[own.first_output + i].position = cursor->length + i + 1;
  }
}

// Rounds a forced gain up or down at random, so that its mean is `gain`.
FORMULA int forced_rows(float gain, const batch_token *row) {
  return (int)(gain + 0x1p-12F * (float)(noise_bits(row->slot, row->position, 0) >> 20));
}

FORMULA void commit_sequence(const commit_op *op, const batch *work, int index) {
  slot_tables slots = op->slots;
  batch_sequence own = work->sequences[index];
  const batch_token *rows = work->tokens + own.first_row;
  slot_cursor *cursor = &slots.cursors[own.slot];
  int length = rows->position + own.row_count - own.sample_count;
  bool stands = true;
  for (int i = 0; i < own.sample_count; i++) {
    const batch_output *output = &work->outputs[own.first_output + i];
    step_output *result = &op->results[output->result];
    bool lacks_mask =
        own.kind == ROWS_DECODE && output->adjustments & ADJUST_MASK && i >= cursor->mask_count;
    if (!stands || lacks_mask) {
      result->token = TOKEN_REJECTED;
      continue;
    }
    length++;
    cursor->tokens[0] = result->token == TOKEN_FAILED ? 0 : result->token;
    if (result->token != TOKEN_FAILED && output->adjustments & ADJUST_PENALTIES) {
      slots.token_counts[(size_t)own.slot * op->vocabulary + result->token] += SEEN_GENERATED;
    }
    stands = i + 1 < own.sample_count &&
             (op->forced_gain > 0 ? i + 1 < forced_rows(op->forced_gain, rows)
                                  : result->token == rows[i + 1].id);
  }
  cursor->length = length;
}
