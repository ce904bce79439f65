#include "worker/scheduler/step_part.h"

#include "base/numbers.h"

int step_part_commit(const step_part *part, const step_output *outputs) {
  sequence *seq = part->seq;
  if (part->kind == ROWS_PREFILL) {
    seq->computed += part->token_count;
    return part->output_count;
  }
  int count = 0;
  while (count < part->output_count &&
         outputs[count * part->output_stride].token != TOKEN_REJECTED) {
    count++;
  }
  seq->computed += count;
  seq->queued += count - 1;
  seq->slack -= part->token_count - 1;
  seq->drops_sample = false;
  return count;
}

static bool is_among(int32_t token, const int32_t *list, int count) {
  for (int i = 0; i < count; i++) {
    if (list[i] == token) return true;
  }
  return false;
}

static bool ends_sequence(const scheduler_options *options, const sampling_rules *rules,
                          int32_t token) {
  int end_token_count = rules->ignore_eos ? 0 : options->end_token_count;
  return is_among(token, options->end_tokens, end_token_count) ||
         is_among(token, rules->stop_tokens, rules->stop_token_count);
}

static sequence_outcome take_scores(sequence *seq, const step_output *outputs, int count) {
  for (int i = 0; i < count; i++) {
    if (outputs[i * (1 + seq->top_count)].token == TOKEN_FAILED) return OUTCOME_FAILED;
  }
  seq->next_scored += count;
  return seq->computed == seq->end ? OUTCOME_LENGTH : OUTCOME_RUNNING;
}

// Appends samples until one ends the sequence.
static sequence_outcome take_samples(const scheduler_options *options, sequence *seq,
                                     const step_output *outputs, int count) {
  for (int i = 0; i < count; i++) {
    int32_t token = outputs[i * (1 + seq->top_count)].token;
    if (token == TOKEN_FAILED) return OUTCOME_FAILED;
    seq->tokens[seq->length++] = token;
    seq->mask_pending = seq->rules.mask != NULL;
    if (ends_sequence(options, &seq->rules, token)) return OUTCOME_END_TOKEN;
    if (seq->length > seq->end) return OUTCOME_LENGTH;
  }
  return OUTCOME_RUNNING;
}

// Each draft needs a mask, so a report lists no more than the sequence would verify alone.
static int count_masked_drafts(const runner_capacity *capacity, const sequence *seq) {
  if (!seq->rules.mask) return 0;
  draft_forecast alone = {0};
  draft_forecast_add(&alone, sequence_draft_record(seq, capacity, 0));
  int worthwhile = best_draft_count(&alone, capacity);
  return MIN(seq->draft_count, worthwhile);
}

sequence_report step_part_report(const step_part *part, const step_output *outputs, int count,
                                 const scheduler_options *options,
                                 const runner_capacity *capacity) {
  sequence *seq = part->seq;
  int old_length = seq->length;
  sequence_report report = {seq->owner, outputs, .cached_tokens = seq->cached_tokens};
  if (!seq->generates) {
    report.outcome = take_scores(seq, outputs, count);
    report.output_count = report.outcome == OUTCOME_FAILED ? 0 : count;
  } else if (count) {
    report.outcome = take_samples(options, seq, outputs, count);
    report.output_count = seq->length - old_length;
    sequence_take_drafts(seq, report.output_count,
                         outputs + part->output_count * part->output_stride, part->draft_count);
    report.drafts = seq->drafts;
    report.draft_count = count_masked_drafts(capacity, seq);
  }
  return report;
}
