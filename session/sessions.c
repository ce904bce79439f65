#include "session/sessions.h"

#include <inttypes.h>
#include <stdio.h>

#include "rpc/request_record.h"
#include "session/checks.h"
#include "session/turn.h"

typedef struct {
  service base;
  turn_context shared;
  session_keeper *own_keeper;
} sessions;

bool session_is_of(const served_model *served, byte_string id) {
  char prefix[TOKENIZER_ID_BYTES + 1];
  snprintf(prefix, sizeof prefix, "%08" PRIx32, served->tokenizer_id);
  return id.len == SESSION_ID_BYTES && memcmp(id.data, prefix, TOKENIZER_ID_BYTES) == 0;
}

Sheaf__V1__Model served_model_entry(const served_model *served) {
  Sheaf__V1__Model entry = SHEAF__V1__MODEL__INIT;
  entry.name = byte_string_of(served->name);
  entry.fingerprint = byte_string_of(served->fingerprint);
  entry.vocabulary_size = served->vocabulary_size;
  entry.context_length = served->context_length;
  entry.image_tokens = image_token_limit(&served->images);
  return entry;
}

static void list_models(const served_model *served, call *incoming) {
  Sheaf__V1__Model only = served_model_entry(served), *models = &only;
  list_models_reply reply = SHEAF__V1__LIST_MODELS_RESPONSE__INIT;
  reply.n_models = 1;
  reply.models = &models;
  call_answer(incoming, &reply.base);
}

static status start(service *base, call *incoming) {
  turn_context *shared = &((sessions *)base)->shared;
  const method *called = call_method(incoming);
  if (called == &inference_prefill || called == &inference_decode) {
    return turn_start(shared, incoming);
  }
  if (called == &inference_release) {
    session_keeper_release(shared->keeper, incoming);
    return ok();
  }
  if (called == &inference_list_models) {
    list_models(&shared->served, incoming);
    return ok();
  }
  TRY(check_model_name(&shared->served, message_string(call_request(incoming), "model")));
  return call_forward(incoming, shared->below);
}

service *sessions_create_with(const served_model *served, session_keeper *keeper, service *below) {
  sessions *self = NEW(sessions);
  self->base = (service){.loop = below->loop, .start = start};
  self->shared = (turn_context){.served = *served, .keeper = keeper, .below = below};
  request_record_add_model(served->name);
  return &self->base;
}

service *sessions_create(const served_model *served, session_limits limits, service *below) {
  session_keeper *keeper = session_keeper_create(below->loop, limits, NULL);
  service *base = sessions_create_with(served, keeper, below);
  ((sessions *)base)->own_keeper = keeper;
  return base;
}

void sessions_destroy(service *base) {
  if (!base) return;
  request_record_remove_model(((sessions *)base)->shared.served.name);
  loop_settle(base->loop);
  session_keeper_destroy(((sessions *)base)->own_keeper);
  free(base);
}

void sessions_set_context(service *base, uint32_t context_length) {
  ((sessions *)base)->shared.served.context_length = context_length;
}

bool sessions_are_idle(const service *base) {
  return ((const sessions *)base)->shared.turn_count == 0;
}
