// Shares a limit, such as on bytes or calls, among tenants. A lone tenant may use all of it. Once
// it is passed, the tenant that holds the most gives way, with its newest request first. For one
// thread.
#pragma once

#include <stddef.h>
#include <sys/queue.h>

typedef struct quota_tenant quota_tenant;

// Starts zeroed, but for its owner.
typedef struct quota_holder {
  void *owner;
  size_t amount;
  quota_tenant *tenant;  // NULL while it holds nothing
  LIST_ENTRY(quota_holder) link;
} quota_holder;

// Starts zeroed, but for its limit. It owns nothing once no holder holds anything.
typedef struct {
  size_t limit, used;
  LIST_HEAD(, quota_tenant) tenants;
} quota;

// Sets what a holder holds, always for the same tenant.
void quota_set(quota *self, quota_holder *holder, const char *tenant, size_t amount);

// The owner of the holder that must give way, or NULL if the limit is kept.
void *quota_victim(const quota *self);
