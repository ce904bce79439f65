#include "rpc/inference.h"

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
