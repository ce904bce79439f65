// Shares a limit, such as on bytes or calls, among tenants. A lone tenant may use all of it. Once
// the limit is exceeded, the victim is the newest request of the tenant that holds the most. One
// thread at a time may use it.
#pragma once

#include <stddef.h>
#include <sys/queue.h>

typedef struct quota_tenant quota_tenant;

// One request's share. Set `owner` and zero the rest.
typedef struct quota_holder {
  void *owner;
  size_t amount;
  quota_tenant *tenant;  // NULL while it holds nothing
  LIST_ENTRY(quota_holder) link;
} quota_holder;

// Set `limit` and zero the rest. It needs no cleanup once every holder is back at 0.
typedef struct {
  size_t limit, used;
  LIST_HEAD(, quota_tenant) tenants;
} quota;

// Sets what a holder holds, always for the same tenant.
void quota_set(quota *self, quota_holder *holder, const char *tenant, size_t amount);

// The `owner` of the request to end, or NULL if the total is within the limit.
void *quota_victim(const quota *self);
