#include "session/queue_shares.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/numbers.h"
#include "rpc/origin.h"

typedef struct {
  char text[2 * sizeof(uint64_t) + NAME_LIMIT_BYTES + 1];
} group_name;

static group_name name_group(const char *tenant, uint64_t group_id) {
  group_name name;
  snprintf(name.text, sizeof name.text, "%016" PRIx64 "%s", group_id, tenant);
  return name;
}

static bool has_group(const queue_shares *self, const char *tenant, uint64_t group_id) {
  return group_id && tally_get(&self->group_calls, name_group(tenant, group_id).text) > 0;
}

void queue_shares_add(queue_shares *self, const char *tenant, uint64_t group_id, int amount) {
  bool had_group = has_group(self, tenant, group_id);
  tally_add(&self->calls, tenant, amount);
  if (group_id) tally_add(&self->group_calls, name_group(tenant, group_id).text, amount);
  if (!had_group || !has_group(self, tenant, group_id)) tally_add(&self->requests, tenant, amount);
}

bool queue_shares_entitle(const queue_shares *self, const char *tenant, uint64_t group_id,
                          size_t limit) {
  size_t tenants = self->calls.by_tenant.count + (tally_get(&self->calls, tenant) == 0);
  const tally *counted = has_group(self, tenant, group_id) ? &self->calls : &self->requests;
  return tally_get(counted, tenant) < DIVIDE_UP(limit, tenants);
}

void queue_shares_deinit(queue_shares *self) {
  tally_deinit(&self->calls);
  tally_deinit(&self->requests);
  tally_deinit(&self->group_calls);
}
