#include "rpc/quota.h"

#include <string.h>

#include "base/memory.h"

struct quota_tenant {
  size_t amount;
  LIST_HEAD(, quota_holder) holders;  // the newest first
  LIST_ENTRY(quota_tenant) link;
  char name[];
};

static quota_tenant *find_or_add(quota *self, const char *name) {
  quota_tenant *each;
  LIST_FOREACH(each, &self->tenants, link) {
    if (strcmp(each->name, name) == 0) return each;
  }
  each = allocate(1, sizeof *each + strlen(name) + 1);
  memcpy(each->name, name, strlen(name) + 1);
  LIST_INSERT_HEAD(&self->tenants, each, link);
  return each;
}

void quota_set(quota *self, quota_holder *holder, const char *tenant, size_t amount) {
  if (amount == holder->amount) return;
  if (!holder->tenant) {
    holder->tenant = find_or_add(self, tenant);
    LIST_INSERT_HEAD(&holder->tenant->holders, holder, link);
  }
  quota_tenant *charged = holder->tenant;
  charged->amount += amount - holder->amount;
  self->used += amount - holder->amount;
  holder->amount = amount;
  if (amount) return;
  LIST_REMOVE(holder, link);
  holder->tenant = NULL;
  if (!LIST_EMPTY(&charged->holders)) return;
  LIST_REMOVE(charged, link);
  free(charged);
}

void *quota_victim(const quota *self) {
  if (self->used <= self->limit) return NULL;
  const quota_tenant *heaviest = LIST_FIRST(&self->tenants), *each;
  LIST_FOREACH(each, &self->tenants, link) {
    if (each->amount > heaviest->amount) heaviest = each;
  }
  return LIST_FIRST(&heaviest->holders)->owner;
}
