// A Prefill or Decode request and its tokens so far: all that is needed to resume it on any worker.
//
// The request is copied whole, so a field that is added to it carries over by itself.
#pragma once

#include "base/memory.h"
#include "rpc/inference.h"
#include "session/request_fields.h"

typedef struct {
  const message *request;  // borrowed
  scoped_prompt prompt;    // its scope leaves out the weights and the cache, which are a worker's
  media_list media;
  uint32_t max_tokens;
  ARRAY(int32_t) tokens;   // the prompt and those generated; empty before the first
  uint32_t cached_tokens;  // of the prompt, on the first worker that replied
  bool complete;           // the last reply has come
} replay;

void replay_init(replay *self, const call *incoming);
void replay_deinit(replay *self);

// The `cached_tokens` of a Prefill's or a Decode's reply.
uint32_t reply_cached_tokens(const message *reply);

// Records a reply, and returns its count of tokens. It rewrites `cached_tokens` to the first
// worker's, so that the client sees no trace of a failover.
size_t replay_note(replay *self, message *reply);

typedef struct {
  union {
    prefill_request prefill;
    decode_request decode;
  };
  resumed_prompt prompt;
} replay_request;

// What to ask of a worker with these weights. Valid until the next call of a function here.
const message *replay_build(const replay *self, const char *fingerprint, replay_request *storage);
