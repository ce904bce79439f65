#include "rpc/inference.h"

static bool is_delta(const reply_event *event) {
  return event->type == EVENT(DELTA);
}

// Two adjacent deltas always belong to one block, so they are joined.
static void merge_events(decode_reply *into, decode_reply *from) {
  size_t taken = into->n_events && from->n_events && is_delta(into->events[into->n_events - 1]) &&
                 is_delta(from->events[0]);
  if (taken) {
    reply_event *last = into->events[into->n_events - 1];
    byte_string_append(&last->text, from->events[0]->text);
    last->token_count = from->events[0]->token_count;
  }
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

void resume_decode(decode_request *request, int32_t *ids, size_t count, resumed_prompt *storage) {
  size_t start = generation_start(request);
  SET_OPTIONAL(request, DECODE_REQUEST, generated_from, GENERATED_FROM, start);
  *storage = (resumed_prompt){*request->prompt, *request->prompt->tokens};
  request->max_tokens -= count - storage->tokens.n_ids;
  storage->tokens.ids = ids;
  storage->tokens.n_ids = count;
  storage->prompt.tokens = &storage->tokens;
  request->prompt = &storage->prompt;
}

// LiteLLM and LangChain recognize this error by its first words.
status check_context(size_t length, uint32_t context_length) {
  if (length <= context_length) return ok();
  return failure(
      STATUS_OUT_OF_RANGE,
      "this model's maximum context length is %u tokens, but the prompt makes %zu tokens",
      context_length, length);
}

size_t scored_token_limit(uint32_t top_logprobs) {
  enum { REPLY_LIMIT_BYTES = 4 << 20, OTHER_FIELDS_BYTES = 64 };
  size_t score_bytes = sizeof(float) + top_logprobs * (sizeof(float) + sizeof(int32_t));
  return (REPLY_LIMIT_BYTES - OTHER_FIELDS_BYTES) / score_bytes;
}

image_totals images_of_tokens(const Sheaf__V1__Tokens *tokens) {
  image_totals totals = {tokens ? tokens->n_images : 0, 0};
  for (size_t i = 0; i < totals.count; i++) totals.size_bytes += tokens->images[i]->data.len;
  return totals;
}

image_totals images_of_chat(const Sheaf__V1__Chat *chat) {
  image_totals totals = {0};
  for (size_t i = 0; chat && i < chat->n_messages; i++) {
    const Sheaf__V1__ChatMessage *turn = chat->messages[i];
    for (size_t j = 0; j < turn->n_parts; j++) {
      if (!part_is_image(turn->parts[j])) continue;
      totals.count++;
      totals.size_bytes += turn->parts[j]->image.len;
    }
  }
  return totals;
}

image_totals images_of_prompt(const Sheaf__V1__Prompt *prompt) {
  if (prompt && prompt->kind_case == SHEAF__V1__PROMPT__KIND_TOKENS)
    return images_of_tokens(prompt->tokens);
  return images_of_chat(prompt && prompt->kind_case == SHEAF__V1__PROMPT__KIND_CHAT ? prompt->chat
                                                                                    : NULL);
}

image_totals images_of_request(const message *request) {
  if (request->descriptor == inference_prefill.request_type)
    return images_of_prompt(((const prefill_request *)request)->prompt);
  if (request->descriptor == inference_decode.request_type)
    return images_of_prompt(((const decode_request *)request)->prompt);
  if (request->descriptor != inference_tokenize.request_type) return (image_totals){0};
  const tokenize_request *asked = (const tokenize_request *)request;
  return asked->chat ? images_of_chat(asked->chat) : images_of_tokens(asked->tokens);
}
