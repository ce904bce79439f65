#include "session/lease.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/random.h"

struct lease {
  session_keeper *keeper;
  session_key key;
  void (*on_done)(void *context, const status *result);
  void *context;
  int holds;  // its owner's, and one for each operation of the store

  opened_session found;
  bool provisional;  // it made the session, whose id no client has yet
  call *holder;      // set while it is among the keeper's leases
  loop_timer *renewal;
  token_list tokens;  // empty until they are saved
  session_images *images;
  uint64_t worker;
};

bool session_key_of(const call *incoming, byte_string id, session_key *out) {
  if (id.len != SESSION_ID_BYTES) return false;
  *out = (session_key){0};
  const char *tenant = call_get_origin(incoming)->tenant;
  memcpy(out->tenant, tenant, strlen(tenant) + 1);
  memcpy(out->id, id.data, id.len);
  return strspn(out->id, "0123456789abcdef") == SESSION_ID_BYTES;
}

session_key session_key_new(const call *incoming, uint32_t tokenizer_id) {
  char id[SESSION_ID_BYTES + 1];
  snprintf(id, sizeof id, "%08" PRIx32 "%016" PRIx64 "%016" PRIx64, tokenizer_id, secret_bits(),
           secret_bits());
  session_key key;
  session_key_of(incoming, byte_string_of(id), &key);
  return key;
}

static void forget_found(lease *self) {
  free(self->found.tokens.items);
  self->found.tokens = (token_list){0};
  message_free((message *)self->found.images);
  self->found.images = NULL;
}

static void release_hold(lease *self) {
  if (--self->holds > 0) return;
  forget_found(self);
  message_free((message *)self->images);
  free(self->tokens.items);
  free(self);
}

static lease *find_holder(const session_keeper *keeper, const session_key *key) {
  return map_get(&keeper->leases, key, sizeof *key);
}

static void let_go(lease *self) {
  if (!self->holder) return;
  self->holder = NULL;
  map_remove(&self->keeper->leases, &self->key, sizeof self->key);
  loop_timer_destroy(self->renewal);
}

static void revoke_lease(lease *self, status reason) {
  if (self->holder) call_cancel(self->holder, reason);
  let_go(self);
}

// Other errors are ignored: only the call's last write must succeed, as it has the whole list.
static void on_written(void *context, const status *result, opened_session *opened) {
  (void)opened;
  lease *self = context;
  if (result->code == STATUS_ABORTED) revoke_lease(self, *result);
  release_hold(self);
}

static void on_awaited(void *context, const status *result, opened_session *opened) {
  lease *self = context;
  if (opened) self->found = *opened;
  self->on_done(self->context, result);
  release_hold(self);
}

static void write_change(lease *self, call_stage stage, bool with_tokens) {
  session_change change = {self->found.claim, stage,
                           with_tokens && self->tokens.count ? &self->tokens : NULL, self->worker,
                           self->images};
  session_store *store = self->keeper->store;
  self->holds++;
  store->write(store, &self->key, &change, stage == CALL_FINISHED ? on_awaited : on_written, self);
}

static void renew(void *context) {
  lease *self = context;
  loop_timer_start(self->renewal, RENEWAL_SECONDS);
  write_change(self, CALL_RUNNING, false);
}

static void flush_holder(const lease *self) {
  lease *running = find_holder(self->keeper, &self->key);
  if (running) write_change(running, CALL_RUNNING, true);
}

lease *lease_create(session_keeper *keeper, const session_key *key,
                    void (*on_done)(void *context, const status *result), void *context) {
  lease *self = NEW(lease);
  *self =
      (lease){.keeper = keeper, .key = *key, .on_done = on_done, .context = context, .holds = 1};
  return self;
}

void lease_destroy(lease *self) {
  if (!self) return;
  bool holding = self->holder;
  let_go(self);
  if (self->provisional) {
    self->holds++;
    self->keeper->store->remove(self->keeper->store, &self->key, on_written, self);
  } else if (holding) {
    write_change(self, CALL_BROKEN, true);
  }
  release_hold(self);
}

void lease_open(lease *self, bool create) {
  flush_holder(self);
  self->provisional = create;
  self->holds++;
  self->keeper->store->open(self->keeper->store, &self->key, create, on_awaited, self);
}

const opened_session *lease_found(const lease *self) {
  return &self->found;
}

const char *lease_id(const lease *self) {
  return self->key.id;
}

void lease_hold(lease *self, call *holder) {
  forget_found(self);
  const lease *running = find_holder(self->keeper, &self->key);
  if (running && running->found.claim.epoch > self->found.claim.epoch) {
    call_cancel(holder, SUPERSEDED);
    return;
  }
  flush_holder(self);
  lease_revoke(self->keeper, &self->key, SUPERSEDED);
  self->holder = holder;
  map_put(&self->keeper->leases, &self->key, sizeof self->key, self);
  self->renewal = loop_timer_create(self->keeper->loop, renew, self);
  renew(self);
}

void lease_save(lease *self, token_list *tokens, const session_images *images) {
  self->images = session_images_copy(images);
  self->tokens = *tokens;
  *tokens = (token_list){0};
}

void lease_append(lease *self, const int32_t *tokens, size_t count, uint64_t worker) {
  ARRAY_APPEND(&self->tokens, tokens, count);
  self->worker = worker;
}

void lease_finish(lease *self) {
  let_go(self);
  self->provisional = false;
  write_change(self, CALL_FINISHED, true);
}

void lease_revoke(session_keeper *keeper, const session_key *key, status reason) {
  lease *running = find_holder(keeper, key);
  if (running) revoke_lease(running, reason);
}
