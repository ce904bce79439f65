#include "session/keeper.h"

#include "base/metrics.h"
#include "rpc/inference.h"
#include "session/lease.h"

COUNTER(sessions_evicted_total, "Sessions dropped from a full store for a tenant that held less.");

void count_evicted_sessions(size_t count) {
  metric_add(&sessions_evicted_total, (double)count);
}

session_keeper *session_keeper_create(loop *owner, session_limits limits, session_store *store) {
  session_keeper *self = NEW(session_keeper);
  self->loop = owner;
  self->limits = limits;
  self->store = store ? store : memory_store_create(owner, limits);
  return self;
}

void session_keeper_destroy(session_keeper *self) {
  if (!self) return;
  self->store->destroy(self->store);
  map_deinit(&self->leases);
  tally_deinit(&self->streams);
  image_memory_deinit(&self->image_files);
  free(self);
}

static void on_removed(void *incoming, const status *result, opened_session *opened) {
  (void)opened;
  release_reply reply = SHEAF__V1__RELEASE_RESPONSE__INIT;
  if (result->code == STATUS_OK) call_reply(incoming, &reply.base);
  call_finish(incoming, *result);
}

void session_keeper_release(session_keeper *self, call *incoming) {
  byte_string id = ((const release_request *)call_request(incoming))->session_id;
  session_key key;
  if (!session_key_of(incoming, id, &key)) {
    on_removed(incoming, &(status){.code = STATUS_OK}, NULL);
    return;
  }
  lease_revoke(self, &key, RELEASED);
  self->store->remove(self->store, &key, on_removed, incoming);
}
