#include "rpc/auth/api_keys.h"

#include <ctype.h>
#include <openssl/sha.h>

#include "base/memory.h"
#include "base/secret_file.h"
#include "rpc/origin.h"

enum { SHORTEST_KEY_BYTES = 16 };

typedef struct {
  uint8_t digest[SHA256_DIGEST_LENGTH];
  char tenant[NAME_LIMIT_BYTES + 1];
} api_key;

bool is_tenant_name(byte_string name) {
  for (size_t i = 0; i < name.len; i++) {
    uint8_t c = name.data[i];
    if (!isalnum(c) && c != '.' && c != '-' && c != '_' && c != '@') return false;
  }
  return name.len >= 1 && name.len <= NAME_LIMIT_BYTES;
}

static status add_line(api_keys *self, char *line) {
  char *words[2];
  TRY(secret_split_line(line, "a tenant, a space and a key", COUNT_OF(words), words));
  if (!words[0]) return ok();
  const char *tenant = words[0], *key = words[1];
  if (!is_tenant_name(byte_string_of(tenant))) {
    return failure(STATUS_INVALID_ARGUMENT, "a tenant is 1 to 64 letters, digits and .-_@");
  }
  if (strlen(key) < SHORTEST_KEY_BYTES) {
    return failure(STATUS_INVALID_ARGUMENT, "a key needs %d characters", SHORTEST_KEY_BYTES);
  }
  if (api_keys_find(self, byte_string_of(key))) {
    return failure(STATUS_INVALID_ARGUMENT, "this key is on an earlier line too");
  }
  api_key *entry = NEW(api_key);
  SHA256((const uint8_t *)key, strlen(key), entry->digest);
  memcpy(entry->tenant, tenant, strlen(tenant) + 1);
  map_put(&self->by_digest, entry->digest, sizeof entry->digest, entry);
  return ok();
}

status api_keys_parse(api_keys *self, const char *text) {
  api_keys_deinit(self);
  status first = ok();
  char *lines = duplicate(text, strlen(text)), *rest = lines;
  for (int number = 1; rest; number++) {
    status result = add_line(self, strsep(&rest, "\n"));
    if (first.code == STATUS_OK) first = with_context(result, "line %d", number);
  }
  free(lines);
  TRY(first);
  if (self->by_digest.count) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "there is no key: write a line of TENANT KEY for each");
}

void api_keys_deinit(api_keys *self) {
  for (size_t i = 0; i < self->by_digest.capacity; i++) free(self->by_digest.slots[i].value);
  map_deinit(&self->by_digest);
}

const char *api_keys_find(const api_keys *self, byte_string key) {
  uint8_t digest[SHA256_DIGEST_LENGTH];
  SHA256(key.data, key.len, digest);
  const api_key *entry = map_get(&self->by_digest, digest, sizeof digest);
  return entry ? entry->tenant : NULL;
}
