#include "worker/scheduler/sequence.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

sequence *sequence_create(const sequence_request *request, const runner_capacity *capacity) {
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
      .images = NEW_ARRAY(step_image, prompt.media_count),
      .length = prompt.length,
      .generated_from = prompt.length - request->generated_count,
      .end = MAX(prompt.length, length_limit - 1),
      .next_scored = request->score_from ? request->score_from : INT_MAX,
      .slot = NO_SLOT,
  };
  memcpy(self->tokens, prompt.tokens, prompt.length * sizeof(int32_t));
  for (int i = 0; i < prompt.media_count; i++) {
    const prompt_media *each = &prompt.media[i];
    self->media[i] = *each;
    self->images[i] = (step_image){each->first, each->rows, .columns = each->columns};
  }
  prompt.tokens = self->tokens;
  prompt.media = self->media;
  int drafts_past_end =
      capacity->queue_depth * capacity->draft_limit + draft_reach(capacity, capacity->draft_limit);
  page_table_init(&self->table, &prompt, length_limit + drafts_past_end);
  for (int i = 0; i < QUEUE_DEPTH_LIMIT; i++) {
    self->draft_records[i] = draft_record_start(&capacity->draft_costs);
  }
  return self;
}

void sequence_destroy(sequence *self) {
  page_table_deinit(&self->table);
  free(self->tokens);
  free(self->media);
  free(self->images);
  free(self);
}

bool sequence_may_start(const sequence *self) {
  return !self->paused && !self->mask_pending;
}

static int bias_count_at(const sequence *self, int position) {
  bool is_early = position - self->generated_from < self->rules.min_tokens;
  return self->rules.bias_count + (is_early ? self->rules.early_bias_count : 0);
}

int sequence_bias_count(const sequence *self) {
  return bias_count_at(self, self->queued + (self->decodes ? 1 : self->chunk));
}

// Whether it may join a step while an earlier one has yet to sample its token. Not if its biases
// must change: a step with masks samples late, so the earlier step would see the new biases.
static bool may_run_ahead(const sequence *self) {
  int bias_count = bias_count_at(self, self->queued + 1);
  return !self->mask_was_late && (!bias_count || bias_count == self->slot_bias_count);
}

static bool may_join_step(const sequence *self) {
  return self->owner && !self->paused && !self->yielding && self->queued < self->end &&
         !self->table.is_loading && !self->drops_sample &&
         !(self->mask_pending && self->mask_was_late);
}

int sequence_prompt_tokens_ready(const sequence *self) {
  return may_join_step(self) && !self->decodes ? self->length - self->queued : 0;
}

// Drafts may run past the sequence's own end, but not past the context's. All its rows in a step
// take the same biases, so they can't cross `min_tokens` either.
int sequence_row_limit(const sequence *self, const runner_capacity *capacity) {
  if (!self->decodes || !may_join_step(self)) return 0;
  if (sequence_samples_under_way(self) && !may_run_ahead(self)) return 0;
  int end = capacity->context;
  if (bias_count_at(self, self->queued + 1) != bias_count_at(self, self->end)) {
    end = self->generated_from + self->rules.min_tokens - 1;
  }
  return MAX(end - self->queued - self->slack, 0);
}

bool sequence_samples(const sequence *self) {
  return self->chunk && self->generates && self->queued + self->chunk >= self->length;
}

int sequence_samples_under_way(const sequence *self) {
  return MAX(self->queued + 1 - self->length, 0);
}

draft_record sequence_draft_record(const sequence *self, const runner_capacity *capacity,
                                   int steps_ahead) {
  return self->draft_records[capacity->queue_depth - 1 - steps_ahead];
}

void sequence_take_drafts(sequence *self, int count, const step_output *drafts, int draft_count) {
  draft_record *records = self->draft_records;
  memmove(records + 1, records, (QUEUE_DEPTH_LIMIT - 1) * sizeof *records);
  for (int i = 0; i < MIN(count, self->draft_count); i++) {
    draft_record_add(records, self->drafts[i] == self->tokens[self->length - count + i]);
  }
  for (int i = 0; i < draft_count; i++) self->drafts[i] = drafts[i].token;
  self->draft_count = draft_count;
}

bool sequence_awaits_mask(const sequence *self) {
  return self->owner && self->rules.mask && sequence_samples_under_way(self) > 1;
}

int sequence_cache_limit(const sequence *self) {
  return MIN(self->length, self->next_scored) - 1;
}

step_sequence sequence_queue_chunk(sequence *self) {
  step_sequence row = {
      .slot = self->slot,
      .position = self->queued,
      .position_slack = self->slack,
      .token_count = self->chunk,
      .kind = self->decodes ? ROWS_DECODE : ROWS_PREFILL,
      .sampling = self->rules.sampling,
      .ignores_logprob = self->rules.ignores_logprobs,
      .biased = sequence_bias_count(self) > 0,
      .masked = self->rules.mask != NULL,
      .top_count = self->top_count,
      .images = self->images,
      .image_count = self->table.prompt.media_count,
  };
  memcpy(row.pages, self->table.pages, sizeof row.pages);
  if (self->decodes) {
    row.output_count = self->chunk;
    self->queued++;
    self->slack += self->chunk - 1;
    return row;
  }
  row.tokens = self->tokens + self->queued;
  self->queued += self->chunk;
  if (self->queued < self->length) row.next_token = self->tokens[self->queued];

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
    self->decodes = true;
  }
  return row;
}
