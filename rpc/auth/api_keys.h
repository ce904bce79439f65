// API keys and their tenants. Only the keys' SHA-256 digests are kept and compared, so the time of
// a look-up says nothing about a key.
#pragma once

#include "base/map.h"
#include "rpc/message.h"

// A zeroed one is empty.
typedef struct {
  map by_digest;
} api_keys;

// Replaces the keys by those in lines of "TENANT KEY", or keeps them on failure. No message quotes
// the text.
MUST_USE status api_keys_parse(api_keys *self, const char *text);
void api_keys_deinit(api_keys *self);

// The key's tenant, or NULL.
const char *api_keys_find(const api_keys *self, byte_string key);

// Whether it is 1 to 64 letters, digits and ".-_@", which are safe in a header, a log or a store.
bool is_tenant_name(byte_string name);
