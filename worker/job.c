#include "worker/job.h"

#include "base/clock.h"

job *job_create(call *incoming) {
  job *self = NEW(job);
  self->call = incoming;
  self->record.arrival = clock_seconds();
  return self;
}

void job_finish(job *self, status result) {
  call_finish(self->call, result);
  free(self->scores.items);
  free(self->top_scores.items);
  free(self->top_tokens.items);
  free(self->biases.items);
  guide_destroy(self->guide);
  free(self);
}

static bool is_decode(const job *self) {
  return call_method(self->call) == &inference_decode;
}

static sampling sampling_of(const Sheaf__V1__Sampling *asked) {
  return (sampling){
      .seed = asked->seed,
      .temperature = asked->temperature,
      .top_k = asked->top_k,
      .top_p = asked->top_p,
      .min_p = asked->min_p,
      .repetition_penalty = asked->repetition_penalty,
      .presence_penalty = asked->presence_penalty,
      .frequency_penalty = asked->frequency_penalty,
  };
}

static void steer(job *self, const Sheaf__V1__Sampling *asked, sequence_request *request) {
  for (size_t i = 0; i < asked->n_logit_bias; i++) {
    ARRAY_PUSH(&self->biases, (token_bias){asked->logit_bias[i]->key, asked->logit_bias[i]->value});
  }
  request->biases = self->biases.items;
  request->bias_count = self->biases.count;
  if (self->guide) request->mask = guide_mask(self->guide);
}

sequence_request job_request(job *self) {
  sequence_request request = {.owner = self, .tenant = call_get_origin(self->call)->tenant};
  const Sheaf__V1__Prompt *prompt;
  if (is_decode(self)) {
    const decode_request *asked = (const decode_request *)call_request(self->call);
    prompt = asked->prompt;
    request.max_tokens = asked->max_tokens;
    request.sampling = sampling_of(asked->sampling);
    request.ignore_eos = asked->ignore_eos;
    request.ignores_logprobs = !asked->logprobs;
    request.top_count = self->top_count = asked->top_logprobs;
    steer(self, asked->sampling, &request);
    request.generated_count = prompt->tokens->n_ids - generation_start(asked);
  } else {
    const prefill_request *asked = (const prefill_request *)call_request(self->call);
    prompt = asked->prompt;
    request.score_from = asked->logprobs ? asked->logprobs_from : 0;
    request.top_count = self->top_count = asked->top_logprobs;
  }
  request.tokens = prompt->tokens->ids;
  request.token_count = self->record.prompt_tokens = prompt->tokens->n_ids;
  return request;
}

static void keep_top(job *self, const step_output *output) {
  for (int i = 1; i <= self->top_count; i++) {
    ARRAY_PUSH(&self->top_tokens, output[i].token);
    ARRAY_PUSH(&self->top_scores, output[i].logprob);
  }
}

static void reply_with_token(job *self, const sequence_report *report) {
  step_output output = *report->outputs;
  Sheaf__V1__Usage usage = SHEAF__V1__USAGE__INIT;
  usage.cached_tokens = report->cached_tokens;
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.n_tokens = 1;
  reply.tokens = &output.token;
  reply.n_logprobs = ((const decode_request *)call_request(self->call))->logprobs ? 1 : 0;
  reply.logprobs = &output.logprob;
  self->top_tokens.count = self->top_scores.count = 0;
  keep_top(self, report->outputs);
  reply.n_top_tokens = reply.n_top_logprobs = self->top_tokens.count;
  reply.top_tokens = self->top_tokens.items;
  reply.top_logprobs = self->top_scores.items;
  if (report->outcome != OUTCOME_RUNNING) {
    reply.finish_reason = report->outcome == OUTCOME_END_TOKEN
                              ? SHEAF__V1__FINISH_REASON__FINISH_REASON_EOS
                              : SHEAF__V1__FINISH_REASON__FINISH_REASON_LENGTH;
  }
  if (!self->record.generated_tokens || report->outcome != OUTCOME_RUNNING) reply.usage = &usage;
  call_record_reply(&self->record, report->cached_tokens, 1);
  call_reply(self->call, &reply.base);
}

static void reply_with_scores(job *self, const sequence_report *report) {
  for (int i = 0; i < report->output_count; i++) {
    const step_output *output = &report->outputs[i * (1 + self->top_count)];
    ARRAY_PUSH(&self->scores, output->logprob);
    keep_top(self, output);
  }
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
    reply_with_token(self, report);
  } else {
    reply_with_scores(self, report);
  }
}
