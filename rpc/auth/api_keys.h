// API keys and their tenants. Only the keys' SHA-256 digests are kept and compared, so the time of
// a look-up says nothing about a key.
#pragma once

#include "base/map.h"
#include "rpc/message.h"

// A zeroed one is empty.
typedef struct {
  map by_digest;
} api_keys;

// Replaces the keys by those in `text`, a `secret_file`'s lines of "TENANT KEY". A failure names
// the first bad line. The good lines still take effect, so a typo never keeps a removed key alive.
MUST_USE status api_keys_parse(api_keys *self, const char *text);
void api_keys_deinit(api_keys *self);

// The key's tenant, or NULL.
const char *api_keys_find(const api_keys *self, byte_string key);

// Whether it is 1 to 64 letters, digits and ".-_@", which are safe in a header, a log or a store.
bool is_tenant_name(byte_string name);
