#include "worker/scheduler/sequence.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

sequence *sequence_create(const sequence_request *request) {
  scoped_prompt prompt = request->prompt;
  int length_limit = prompt.length + request->max_tokens;
  sequence *self = NEW(sequence);
  *self = (sequence){
      .owner = request->owner,
      .rules = request->rules,
      .generates = request->max_tokens > 0,
      .top_count = request->top_count,
      .tokens = NEW_ARRAY(int32_t, length_limit),
      .media = NEW_ARRAY(prompt_media, prompt.media_count),
      .length = prompt.length,
      .generated_from = prompt.length - request->generated_count,
      .end = MAX(prompt.length, length_limit - 1),
      .next_scored = request->score_from ? request->score_from : INT_MAX,
      .slot = NO_SLOT,
  };
  memcpy(self->tokens, prompt.tokens, prompt.length * sizeof(int32_t));
  for (int i = 0; i < prompt.media_count; i++) self->media[i] = prompt.media[i];
  prompt.tokens = self->tokens;
  prompt.media = self->media;
  page_table_init(&self->table, &prompt, length_limit);
  return self;
}

void sequence_destroy(sequence *self) {
  page_table_deinit(&self->table);
  free(self->tokens);
  free(self->media);
  free(self);
}

bool sequence_may_start(const sequence *self) {
  return !self->paused && !self->mask_pending;
}

int sequence_bias_count(const sequence *self, int position) {
  bool is_early = position - self->generated_from < self->rules.min_tokens;
  return self->rules.bias_count + (is_early ? self->rules.early_bias_count : 0);
}

// Whether it may join a step while an earlier one has yet to sample its token. New biases must
// wait, as a step with masks draws late, and would take them a token too soon.
static bool may_run_ahead(const sequence *self) {
  int bias_count = sequence_bias_count(self, self->queued + 1);
  return !self->mask_was_late && (!bias_count || bias_count == self->slot_bias_count);
}

int sequence_tokens_ready(const sequence *self) {
  if (!self->owner || self->paused || self->yielding || self->queued == self->end) return 0;
  if (self->drops_sample || (self->mask_pending && self->mask_was_late)) return 0;
  return self->queued < self->length ? self->length - self->queued : may_run_ahead(self);
}

bool sequence_awaits_mask(const sequence *self) {
  return self->owner && self->rules.mask && self->queued > self->length;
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
      .sampling = self->rules.sampling,
      .ignores_logprob = self->rules.ignores_logprobs,
      .biased = sequence_bias_count(self, self->queued + self->chunk) > 0,
      .masked = self->rules.mask != NULL,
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
