#include "coordinator/cluster/replay.h"

static bool is_decode(const replay *self) {
  return self->request->descriptor == inference_decode.request_type;
}

void replay_init(replay *self, const call *incoming) {
  *self = (replay){.request = call_request(incoming)};
  self->prompt = prompt_of_call(incoming, "", "", &self->media);
  if (is_decode(self)) self->max_tokens = ((const decode_request *)self->request)->max_tokens;
}

void replay_deinit(replay *self) {
  free(self->media.items);
  free(self->tokens.items);
}

uint32_t reply_cached_tokens(const message *reply) {
  if (reply->descriptor == inference_prefill.reply_type) {
    return ((const prefill_reply *)reply)->cached_tokens;
  }
  const Sheaf__V1__Usage *usage = ((const decode_reply *)reply)->usage;
  return usage ? usage->cached_tokens : 0;
}

size_t replay_note(replay *self, message *reply) {
  if (self->tokens.count == 0) self->cached_tokens = reply_cached_tokens(reply);
  if (!is_decode(self)) {
    self->complete = true;
    return 0;
  }
  decode_reply *decoded = (decode_reply *)reply;
  if (self->tokens.count == 0)
    ARRAY_APPEND(&self->tokens, self->prompt.tokens, self->prompt.length);
  if (decoded->usage) decoded->usage->cached_tokens = self->cached_tokens;
  ARRAY_APPEND(&self->tokens, decoded->tokens, decoded->n_tokens);
  self->complete = !FINISHED(decoded, UNSPECIFIED);
  return decoded->n_tokens;
}

const message *replay_build(const replay *self, const char *fingerprint, replay_request *storage) {
  if (!is_decode(self)) {
    storage->prefill = *(const prefill_request *)self->request;
    storage->prefill.model = byte_string_of(fingerprint);
    return &storage->prefill.base;
  }
  storage->decode = *(const decode_request *)self->request;
  storage->decode.model = byte_string_of(fingerprint);
  if (self->tokens.count > 0) {
    resume_decode(&storage->decode, self->tokens.items, self->tokens.count, &storage->prompt);
  }
  return &storage->decode.base;
}
