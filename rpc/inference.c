#include "rpc/inference.h"

#include "base/memory.h"

// Returns a list that holds its own items and then those of another.
static void *join(void *items, size_t *count, const void *more, size_t extra, size_t item_bytes) {
  if (extra == 0) return items;
  size_t capacity = *count;
  items = array_grow(items, &capacity, *count + extra, item_bytes);
  array_append(items, count, more, extra, item_bytes);
  return items;
}

static void merge_decode_replies(message *waiting, message *next) {
  decode_reply *into = (decode_reply *)waiting, *from = (decode_reply *)next;
  into->tokens = join(into->tokens, &into->n_tokens, from->tokens, from->n_tokens, sizeof(int32_t));
  into->logprobs =
      join(into->logprobs, &into->n_logprobs, from->logprobs, from->n_logprobs, sizeof(float));
  into->text.data = join(into->text.data, &into->text.len, from->text.data, from->text.len, 1);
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

const method *const inference_methods[] = {
    &inference_prefill,     &inference_decode,   &inference_release,
    &inference_list_models, &inference_tokenize, NULL,
};
