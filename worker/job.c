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

sequence_request job_request(job *self) {
  sequence_request request = {.owner = self, .tenant = call_get_origin(self->call)->tenant};
  const Sheaf__V1__Prompt *prompt;
  if (is_decode(self)) {
    const decode_request *asked = (const decode_request *)call_request(self->call);
    prompt = asked->prompt;
    request.max_tokens = asked->max_tokens;
    request.sampling = sampling_of(asked->sampling);
    request.ignore_eos = asked->ignore_eos;
    if (asked->optional_generated_from_case) {
      request.generated_count = prompt->tokens->n_ids - asked->generated_from;
    }
  } else {
    const prefill_request *asked = (const prefill_request *)call_request(self->call);
    prompt = asked->prompt;
    request.score_from = asked->logprobs ? asked->logprobs_from : 0;
  }
  request.tokens = prompt->tokens->ids;
  request.token_count = self->record.prompt_tokens = prompt->tokens->n_ids;
  return request;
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
    ARRAY_PUSH(&self->scores, report->outputs[i].logprob);
  }
  if (report->outcome == OUTCOME_RUNNING) return;
  prefill_reply reply = SHEAF__V1__PREFILL_RESPONSE__INIT;
  reply.cached_tokens = report->cached_tokens;
  reply.n_logprobs = self->scores.count;
  reply.logprobs = self->scores.items;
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
