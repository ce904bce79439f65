#include "worker/job.h"

#include "base/clock.h"

// The bias of end tokens before `min_tokens`. They lose to any other token, but as the bias is
// finite, a grammar that allows nothing else can still end.
static const float EARLY_END_BIAS = -1e30F;

job *job_create(call *incoming) {
  job *self = NEW(job);
  self->call = incoming;
  self->record.arrival = clock_seconds();
  return self;
}

void job_finish(job *self, status result) {
  guide_destroy(self->guide);
  call_finish(self->call, result);
  free(self->media.items);
  free(self->scores.items);
  free(self->top_scores.items);
  free(self->tokens.items);
  free(self->top_tokens.items);
  free(self->biases.items);
  free(self);
}

static bool is_decode(const job *self) {
  return call_method(self->call) == &inference_decode;
}

static void hold_back(job *self, const int32_t *end_tokens, size_t count) {
  for (size_t i = 0; i < count; i++) {
    ARRAY_PUSH(&self->biases, (token_bias){end_tokens[i], EARLY_END_BIAS});
  }
}

// Where a token is listed twice, the later bias counts.
static void set_biases(job *self, const decode_request *asked, const job_options *shared,
                       sampling_rules *rules) {
  rules->biases = shared->suppressions.items;
  rules->bias_count = shared->suppressions.count;
  if (!asked->sampling->n_logit_bias && !asked->min_tokens) return;
  for (size_t i = 0; i < asked->sampling->n_logit_bias; i++) {
    const Sheaf__V1__Sampling__LogitBiasEntry *entry = asked->sampling->logit_bias[i];
    ARRAY_PUSH(&self->biases, (token_bias){entry->key, entry->value});
  }
  ARRAY_APPEND(&self->biases, shared->suppressions.items, shared->suppressions.count);
  rules->bias_count = self->biases.count;
  hold_back(self, shared->end_tokens, shared->end_token_count);
  hold_back(self, asked->stop_token_ids, asked->n_stop_token_ids);
  rules->early_bias_count = (int)self->biases.count - rules->bias_count;
  rules->biases = self->biases.items;
}

static sampling_rules rules_of(job *self, const decode_request *asked, const job_options *shared) {
  sampling_rules rules = {
      .sampling.seed = asked->sampling->seed,
      .ignores_logprobs = !asked->logprobs,
      .ignore_eos = asked->ignore_eos,
      .stop_tokens = asked->stop_token_ids,
      .stop_token_count = asked->n_stop_token_ids,
      .min_tokens = asked->min_tokens,
      .mask = self->guide ? guide_mask(self->guide) : NULL,
  };
  COPY_SAMPLING(&rules.sampling, asked->sampling);
  set_biases(self, asked, shared, &rules);
  return rules;
}

sequence_request job_request(job *self, const job_options *shared) {
  common_fields common = common_fields_of(self->call);
  sequence_request request = {
      .owner = self,
      .tenant = call_get_origin(self->call)->tenant,
      .priority = common.priority,
      .group_id = common.group_id,
      .prompt = prompt_of_call(self->call, shared->weights, shared->cache_type, &self->media),
  };
  if (is_decode(self)) {
    const decode_request *asked = (const decode_request *)call_request(self->call);
    request.max_tokens = asked->max_tokens;
    request.rules = rules_of(self, asked, shared);
    request.top_count = self->top_count = asked->top_logprobs;
    request.generated_count = request.prompt.length - generation_start(asked);
  } else {
    const prefill_request *asked = (const prefill_request *)call_request(self->call);
    request.score_from = asked->logprobs ? asked->logprobs_from : 0;
    request.top_count = self->top_count = asked->top_logprobs;
  }
  self->record.prompt_tokens = request.prompt.length;
  return request;
}

static void keep_outputs(job *self, const sequence_report *report) {
  for (int i = 0; i < report->output_count; i++) {
    const step_output *output = &report->outputs[i * (1 + self->top_count)];
    ARRAY_PUSH(&self->tokens, output->token);
    ARRAY_PUSH(&self->scores, output->logprob);
    for (int top = 1; top <= self->top_count; top++) {
      ARRAY_PUSH(&self->top_tokens, output[top].token);
      ARRAY_PUSH(&self->top_scores, output[top].logprob);
    }
  }
}

static void reply_with_tokens(job *self, const sequence_report *report) {
  self->tokens.count = self->scores.count = self->top_tokens.count = self->top_scores.count = 0;
  keep_outputs(self, report);
  Sheaf__V1__Usage usage = SHEAF__V1__USAGE__INIT;
  usage.cached_tokens = report->cached_tokens;
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.n_tokens = self->tokens.count;
  reply.tokens = self->tokens.items;
  reply.n_logprobs =
      ((const decode_request *)call_request(self->call))->logprobs ? reply.n_tokens : 0;
  reply.logprobs = self->scores.items;
  reply.n_top_tokens = reply.n_top_logprobs = self->top_tokens.count;
  reply.top_tokens = self->top_tokens.items;
  reply.top_logprobs = self->top_scores.items;
  bool finishes = report->outcome == OUTCOME_END_TOKEN || report->outcome == OUTCOME_LENGTH;
  if (finishes) {
    reply.finish_reason =
        report->outcome == OUTCOME_END_TOKEN ? FINISH_REASON(EOS) : FINISH_REASON(LENGTH);
  }
  if (!self->record.generated_tokens || finishes) reply.usage = &usage;
  call_record_reply(&self->record, report->cached_tokens, report->output_count);
  call_reply(self->call, &reply.base);
}

static void reply_with_scores(job *self, const sequence_report *report) {
  keep_outputs(self, report);
  if (report->outcome == OUTCOME_RUNNING) return;
  prefill_reply reply = SHEAF__V1__PREFILL_RESPONSE__INIT;
  reply.cached_tokens = report->cached_tokens;
  reply.n_logprobs = self->scores.count;
  reply.logprobs = self->scores.items;
  reply.n_top_tokens = reply.n_top_logprobs = self->top_tokens.count;
  reply.top_tokens = self->top_tokens.items;
  reply.top_logprobs = self->top_scores.items;
  call_record_reply(&self->record, report->cached_tokens, 0);
  call_reply(self->call, &reply.base);
}

void job_reply(job *self, const sequence_report *report) {
  if (is_decode(self)) {
    reply_with_tokens(self, report);
  } else {
    reply_with_scores(self, report);
  }
}
