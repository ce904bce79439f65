// The top layer of a model's stack: it checks requests, fills in their defaults, and keeps
// sessions.
//
// It answers Release and ListModels itself, and turns Prefill and Decode into the stateless calls
// that rpc/inference.h describes. A `text` prompt first goes through Tokenize on the layer below.
// Create and destroy it from a thread other than the loop.
#pragma once

#include "image/processor.h"
#include "model/sampling/sampling.h"
#include "rpc/inference.h"
#include "session/keeper.h"

// Its strings must outlive the layer.
typedef struct {
  const char *name;
  const char *fingerprint;
  uint32_t vocabulary_size;
  uint32_t context_length;
  sampling default_sampling;
  uint32_t tokenizer_id;  // a hash of the name and the tokenizer, which starts each session's id
  image_processor images;
} served_model;

// Whether an id could be that of one of the model's sessions.
bool session_is_of(const served_model *served, byte_string id);

// Its entry in ListModels, which borrows from it.
Sheaf__V1__Model served_model_entry(const served_model *served);

// Creates the layer with a keeper of its own, which holds sessions in memory.
service *sessions_create(const served_model *served, session_limits limits, service *below);

// The keeper must outlive the layer.
service *sessions_create_with(const served_model *served, session_keeper *keeper, service *below);

// Once its callers have seen every call end, and before the layer below.
void sessions_destroy(service *base);

// On the loop, for a model whose workers come and go.
void sessions_set_context(service *base, uint32_t context_length);
bool sessions_are_idle(const service *base);
