#include "rpc/grpc/uploads.h"

#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/origin.h"

typedef TAILQ_HEAD(, upload) upload_list;

struct uploader {
  char name[NAME_LIMIT_BYTES + 1];
  int turns;
  upload_list waiting;
  TAILQ_ENTRY(uploader) link;
};

struct uploads {
  loop *loop;
  int free_turns;  // below 0 by one for each tenant at most
  double slow_seconds;
  upload_list reading;  // the oldest first
  TAILQ_HEAD(, uploader) tenants;
  loop_timer *check;
  bool is_checking;
};

// Of those that wait, the one with the fewest turns.
static uploader *next_tenant(const uploads *self) {
  uploader *best = NULL, *each;
  TAILQ_FOREACH(each, &self->tenants, link) {
    if (!TAILQ_EMPTY(&each->waiting) && (!best || each->turns < best->turns)) best = each;
  }
  return best;
}

static void give_turns(uploads *self) {
  uploader *tenant;
  while ((tenant = next_tenant(self)) && (self->free_turns > 0 || !tenant->turns)) {
    upload *next = TAILQ_FIRST(&tenant->waiting);
    TAILQ_REMOVE(&tenant->waiting, next, link);
    TAILQ_INSERT_TAIL(&self->reading, next, link);
    next->has_turn = true;
    next->turn_since = clock_seconds();
    tenant->turns++;
    self->free_turns--;
    next->on_turn(next->context);
  }
  if (!tenant || self->is_checking) return;
  self->is_checking = true;
  loop_timer_start(self->check, self->slow_seconds / 4);
}

static upload *find_overdue(const uploads *self, double began_before) {
  const uploader *waiter = next_tenant(self);
  upload *each;
  TAILQ_FOREACH(each, &self->reading, link) {
    if (!waiter || each->turn_since >= began_before) break;
    if (each->tenant == waiter || each->tenant->turns > waiter->turns + 1) return each;
  }
  return NULL;
}

static void end_overdue(void *context) {
  uploads *self = context;
  self->is_checking = false;
  double began_before = clock_seconds() - self->slow_seconds;
  for (upload *overdue; (overdue = find_overdue(self, began_before));) {
    uploads_leave(self, overdue);
    overdue->on_overdue(overdue->context);
  }
  give_turns(self);
}

uploads *uploads_create(loop *owner, int turns, double slow_seconds) {
  uploads *self = NEW(uploads);
  *self = (uploads){.loop = owner, .free_turns = turns, .slow_seconds = slow_seconds};
  TAILQ_INIT(&self->reading);
  TAILQ_INIT(&self->tenants);
  self->check = loop_timer_create(owner, end_overdue, self);
  return self;
}

void uploads_destroy(uploads *self) {
  loop_timer_dispose(self->loop, self->check);
  free(self);
}

static uploader *tenant_named(uploads *self, const char *name) {
  uploader *each;
  TAILQ_FOREACH(each, &self->tenants, link) {
    if (strcmp(each->name, name) == 0) return each;
  }
  each = NEW(uploader);
  memcpy(each->name, name, strnlen(name, NAME_LIMIT_BYTES));
  TAILQ_INIT(&each->waiting);
  TAILQ_INSERT_TAIL(&self->tenants, each, link);
  return each;
}

void uploads_join(uploads *self, upload *added, const char *tenant) {
  added->tenant = tenant_named(self, tenant);
  TAILQ_INSERT_TAIL(&added->tenant->waiting, added, link);
  give_turns(self);
}

void uploads_leave(uploads *self, upload *removed) {
  uploader *tenant = removed->tenant;
  if (!tenant) return;
  upload_list *list = removed->has_turn ? &self->reading : &tenant->waiting;
  TAILQ_REMOVE(list, removed, link);
  tenant->turns -= removed->has_turn;
  self->free_turns += removed->has_turn;
  removed->tenant = NULL;
  removed->has_turn = false;
  if (!tenant->turns && TAILQ_EMPTY(&tenant->waiting)) {
    TAILQ_REMOVE(&self->tenants, tenant, link);
    free(tenant);
  }
  give_turns(self);
}
