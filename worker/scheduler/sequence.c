#include "worker/scheduler/sequence.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

sequence *sequence_create(const sequence_request *request) {
  int length_limit = request->token_count + request->max_tokens;
  sequence *self = NEW(sequence);
  *self = (sequence){
      .owner = request->owner,
      .sampling = request->sampling,
      .generates = request->max_tokens > 0,
      .ignore_eos = request->ignore_eos,
      .ignores_logprobs = request->ignores_logprobs,
      .top_count = request->top_count,
      .biases = request->biases,
      .bias_count = request->bias_count,
      .mask = request->mask,
      .tokens = NEW_ARRAY(int32_t, length_limit),
      .length = request->token_count,
      .generated_from = request->token_count - request->generated_count,
      .end = MAX(request->token_count, length_limit - 1),
      .next_scored = request->score_from ? request->score_from : INT_MAX,
      .cached_tokens = -1,
      .slot = NO_SLOT,
  };
  memcpy(self->tokens, request->tokens, self->length * sizeof(int32_t));
  page_table_init(&self->table, request->tenant, self->tokens, self->length, length_limit);
  return self;
}

void sequence_destroy(sequence *self) {
  page_table_deinit(&self->table);
  free(self->tokens);
  free(self);
}

int sequence_tokens_ready(const sequence *self) {
  if (!self->owner || self->paused || self->queued == self->end) return 0;
  return MAX(self->length - self->queued, 1);
}

bool sequence_awaits_mask(const sequence *self) {
  return self->owner && self->mask && self->queued > self->length;
}

int sequence_cache_limit(const sequence *self) {
  return MIN(self->length, self->next_scored) - 1;
}

step_sequence sequence_queue_chunk(sequence *self) {
  step_sequence row = {
      .slot = self->slot,
      .position = self->queued,
      .token_count = self->chunk,
      .tokens = self->queued < self->length ? self->tokens + self->queued : NULL,
      .sampling = self->sampling,
      .ignores_logprob = self->ignores_logprobs,
      .biased = self->bias_count > 0,
      .masked = self->mask != NULL,
      .top_count = self->top_count,
  };
  memcpy(row.pages, self->table.pages, sizeof row.pages);
  self->queued += self->chunk;

  // The token at position p is predicted by the output of the one before it.
  int first_scored = MAX(self->next_scored, row.position + 1);
  int last_scored = MIN(self->queued, self->length - 1);
  if (first_scored <= last_scored) {
    row.first_output = first_scored - 1 - row.position;
    row.output_count = last_scored - first_scored + 1;
    row.targets = self->tokens + first_scored;
  } else if (self->generates && self->queued >= self->length) {
    row.first_output = row.token_count - 1;
    row.output_count = 1;
  }
  return row;
}
