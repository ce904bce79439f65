#include "session/sessions.h"

#include "session/checks.h"
#include "session/turn.h"

typedef struct {
  service base;
  turn_context shared;
} sessions;

static void release(session_table *table, call *incoming) {
  session *entry =
      session_find(table, ((const release_request *)call_request(incoming))->session_id);
  if (entry) session_remove(table, entry);
  release_reply reply = SHEAF__V1__RELEASE_RESPONSE__INIT;
  call_answer(incoming, &reply.base);
}

static void list_models(const served_model *served, call *incoming) {
  Sheaf__V1__Model only = SHEAF__V1__MODEL__INIT, *models = &only;
  only.name = byte_string_of(served->name);
  only.fingerprint = byte_string_of(served->fingerprint);
  only.vocabulary_size = served->vocabulary_size;
  only.context_length = served->context_length;
  list_models_reply reply = SHEAF__V1__LIST_MODELS_RESPONSE__INIT;
  reply.n_models = 1;
  reply.models = &models;
  call_answer(incoming, &reply.base);
}

static status start(service *base, call *incoming) {
  turn_context *shared = &((sessions *)base)->shared;
  const method *called = call_method(incoming);
  if (called == &inference_release) {
    release(shared->table, incoming);
    return ok();
  }
  if (called == &inference_list_models) {
    list_models(&shared->served, incoming);
    return ok();
  }
  if (called == &inference_tokenize) {
    const tokenize_request *request = (const tokenize_request *)call_request(incoming);
    TRY(check_model_name(&shared->served, request->model));
    return call_forward(incoming, shared->below);
  }
  return turn_start(shared, incoming);
}

service *sessions_create(const served_model *served, session_limits limits, service *below) {
  sessions *self = NEW(sessions);
  self->base = (service){.loop = below->loop, .start = start};
  self->shared.served = *served;
  self->shared.table = session_table_create(below->loop, limits);
  self->shared.below = below;
  return &self->base;
}

static void destroy_table(void *table) {
  session_table_destroy(table);
}

void sessions_destroy(service *self) {
  if (!self) return;
  loop_settle(self->loop);
  loop_invoke(self->loop, destroy_table, ((sessions *)self)->shared.table);
  free(self);
}
