#include "rpc/inference.h"

static bool is_delta(const reply_event *event) {
  return event->type == SHEAF__V1__EVENT_TYPE__EVENT_TYPE_DELTA;
}

// Deltas that meet are of one block, and become one.
static void merge_events(decode_reply *into, decode_reply *from) {
  size_t taken = into->n_events && from->n_events && is_delta(into->events[into->n_events - 1]) &&
                 is_delta(from->events[0]);
  if (taken) byte_string_append(&into->events[into->n_events - 1]->text, from->events[0]->text);
  if (from->n_events == taken) return;
  into->events = (reply_event **)list_join((void *)into->events, &into->n_events,
                                           (void *)(from->events + taken), from->n_events - taken,
                                           sizeof(reply_event *));
  from->n_events = taken;
}

static void merge_decode_replies(message *waiting, message *next) {
  decode_reply *into = (decode_reply *)waiting, *from = (decode_reply *)next;
  MOVE_ITEMS(into, from, tokens);
  MOVE_ITEMS(into, from, logprobs);
  MOVE_ITEMS(into, from, tool_calls);
  MOVE_ITEMS(into, from, top_tokens);
  MOVE_ITEMS(into, from, top_logprobs);
  MOVE_ITEMS(into, from, token_texts);
  byte_string_append(&into->text, from->text);
  byte_string_append(&into->reasoning, from->reasoning);
  byte_string_append(&into->stop_string, from->stop_string);
  merge_events(into, from);
  into->length = from->length;
  into->finish_reason = from->finish_reason;
  if (from->usage) {
    message_free((message *)into->usage);
    into->usage = from->usage;
    from->usage = NULL;
  }
}

#define INFERENCE_METHOD(Name, name)                                                              \
  .path = "/sheaf.v1.Inference/" #Name, .request_type = &sheaf__v1__##name##_request__descriptor, \
  .reply_type = &sheaf__v1__##name##_response__descriptor

const method inference_prefill = {INFERENCE_METHOD(Prefill, prefill)};
const method inference_decode = {INFERENCE_METHOD(Decode, decode), .kind = METHOD_STREAM,
                                 .merge = merge_decode_replies};
const method inference_release = {INFERENCE_METHOD(Release, release)};
const method inference_list_models = {INFERENCE_METHOD(ListModels, list_models)};
const method inference_tokenize = {INFERENCE_METHOD(Tokenize, tokenize)};
const method inference_detokenize = {INFERENCE_METHOD(Detokenize, detokenize)};

const method *const inference_methods[] = {
    &inference_prefill,
    &inference_decode,
    &inference_release,
    &inference_list_models,
    &inference_tokenize,
    &inference_detokenize,
    NULL,
};

// LiteLLM and LangChain know this error by its first words.
status check_context(size_t length, uint32_t context_length) {
  if (length <= context_length) return ok();
  return failure(
      STATUS_OUT_OF_RANGE,
      "this model's maximum context length is %u tokens, but the prompt makes %zu tokens",
      context_length, length);
}
