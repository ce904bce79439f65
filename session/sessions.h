// The top layer of every stack: it checks requests, fills in their defaults, and keeps sessions.
//
// It answers Release and ListModels itself, and turns Prefill and Decode into the stateless calls
// that rpc/inference.h describes. A `text` prompt first goes through Tokenize on the layer below.
// Create and destroy it from a thread other than the loop.
#pragma once

#include "model/sampling.h"
#include "rpc/inference.h"

// Its strings must outlive the layer.
typedef struct {
  const char *name;
  const char *fingerprint;
  uint32_t vocabulary_size;
  uint32_t context_length;
  sampling default_sampling;
} served_model;

typedef struct {
  double idle_seconds;  // a session expires this long after its last call
  size_t count;         // at either cap, calls that would add more are refused
  size_t total_tokens;
} session_limits;

#define DEFAULT_SESSION_LIMITS \
  ((session_limits){.idle_seconds = 3600, .count = 100000, .total_tokens = 1 << 28})

service *sessions_create(const served_model *served, session_limits limits, service *below);

// Once its callers have seen every call end, and before the layer below.
void sessions_destroy(service *self);
