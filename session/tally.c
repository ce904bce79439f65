#include "session/tally.h"

#include <string.h>

#include "base/memory.h"

typedef struct {
  size_t count;
  char tenant[];
} entry;

size_t tally_get(const tally *self, const char *tenant) {
  const entry *found = map_get(&self->by_tenant, tenant, strlen(tenant));
  return found ? found->count : 0;
}

void tally_add(tally *self, const char *tenant, int amount) {
  size_t name_bytes = strlen(tenant);
  entry *found = map_get(&self->by_tenant, tenant, name_bytes);
  if (!found) {
    found = allocate(1, sizeof(entry) + name_bytes + 1);
    memcpy(found->tenant, tenant, name_bytes + 1);
    map_put(&self->by_tenant, found->tenant, name_bytes, found);
  }
  found->count += amount;
  if (found->count == 0) free(map_remove(&self->by_tenant, tenant, name_bytes));
}

void tally_deinit(tally *self) {
  map_deinit(&self->by_tenant);
}
