#include "rpc/auth/guard.h"

#include <ctype.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <strings.h>

#include "base/address.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/metrics.h"
#include "base/random.h"
#include "rpc/auth/api_keys.h"
#include "rpc/auth/pem.h"

COUNTER(unauthenticated_total, "Calls refused for a missing or wrong key or certificate.");

#define COORDINATOR_TENANT "coordinator"

enum { KEYS, CERTIFICATE, PRIVATE_KEY, CLIENT_AUTHORITY, FILE_COUNT };

struct guard {
  bool no_auth;
  pthread_mutex_t lock;  // guards all below, but the files' paths
  secret_file files[FILE_COUNT];
  api_keys keys;
  tls_identity tls;
};

static bool asks_for_proof(const guard *self) {
  return self->files[KEYS].path || self->files[CLIENT_AUTHORITY].path;
}

static char *copy_text(const char *text) {
  return text ? duplicate(text, strlen(text)) : NULL;
}

void tls_identity_deinit(tls_identity *self) {
  free(self->certificate);
  free(self->private_key);
  free(self->client_authority);
}

static void tls_identity_assign(tls_identity *self, tls_identity from) {
  tls_identity_deinit(self);
  *self = (tls_identity){from.version, copy_text(from.certificate), copy_text(from.private_key),
                         copy_text(from.client_authority), from.client_is_required};
}

static status adopt_keys(guard *self) {
  const secret_file *file = &self->files[KEYS];
  if (!file->path) return ok();
  return with_context(api_keys_parse(&self->keys, file->text), "%s", file->path);
}

static status adopt_tls(guard *self) {
  const secret_file *files = self->files;
  TRY(pem_check_pair(&files[CERTIFICATE], &files[PRIVATE_KEY]));
  TRY(pem_check_authority(&files[CLIENT_AUTHORITY]));
  if (!files[CERTIFICATE].path) return ok();
  tls_identity_assign(&self->tls, (tls_identity){self->tls.version + 1, files[CERTIFICATE].text,
                                                 files[PRIVATE_KEY].text,
                                                 files[CLIENT_AUTHORITY].text, !files[KEYS].path});
  return ok();
}

static status load(guard *self) {
  if (self->files[CLIENT_AUTHORITY].path && !self->files[CERTIFICATE].path) {
    return failure(STATUS_INVALID_ARGUMENT, "--tls-client-ca needs --tls-cert and --tls-key");
  }
  if (self->no_auth && asks_for_proof(self)) {
    return failure(STATUS_INVALID_ARGUMENT, "--no-auth contradicts --api-keys and --tls-client-ca");
  }
  for (int i = 0; i < FILE_COUNT; i++) TRY(secret_file_read(&self->files[i]));
  TRY(adopt_keys(self));
  return adopt_tls(self);
}

status guard_create(const guard_options *options, guard **out) {
  guard *self = NEW(guard);
  self->no_auth = options->no_auth;
  pthread_mutex_init(&self->lock, NULL);
  self->files[KEYS].path = options->api_keys;
  self->files[CERTIFICATE].path = options->certificate;
  self->files[PRIVATE_KEY].path = options->private_key;
  self->files[CLIENT_AUTHORITY].path = options->client_authority;
  status result = load(self);
  if (result.code == STATUS_OK) {
    *out = self;
  } else {
    guard_destroy(self);
  }
  return result;
}

void guard_destroy(guard *self) {
  if (!self) return;
  for (int i = 0; i < FILE_COUNT; i++) secret_file_deinit(&self->files[i]);
  api_keys_deinit(&self->keys);
  tls_identity_deinit(&self->tls);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

status guard_check_address(const guard *self, const char *address) {
  listen_address where;
  TRY(listen_address_parse(address, &where));
  bool loopback = strncmp(where.host, "127.", 4) == 0 || strcmp(where.host, "::1") == 0;
  if (loopback || self->no_auth) return ok();
  if (!asks_for_proof(self)) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "anyone who can reach %s could use the model; add --api-keys or "
                   "--tls-client-ca, or --no-auth if that is meant",
                   address);
  }
  if (!self->files[CERTIFICATE].path) {
    log_warning("without --tls-cert, keys and prompts reach %s unencrypted", address);
  }
  return ok();
}

static void log_reload(const char *what, status result) {
  if (result.code == STATUS_OK) {
    log_info("reloaded the %s", what);
  } else {
    log_warning("%s; the old %s stay in force", result.message, what);
  }
}

bool guard_update_tls(guard *self, tls_identity *copy) {
  pthread_mutex_lock(&self->lock);
  bool replaced = false;
  for (int i = CERTIFICATE; i < FILE_COUNT; i++) replaced |= secret_file_refresh(&self->files[i]);
  if (replaced) log_reload("certificates", adopt_tls(self));
  bool changed = copy->version != self->tls.version;
  if (changed) tls_identity_assign(copy, self->tls);
  pthread_mutex_unlock(&self->lock);
  return changed;
}

static void set_request_id(byte_string given, call_origin *out) {
  bool usable = given.len > 0 && given.len <= NAME_LIMIT_BYTES;
  for (size_t i = 0; usable && i < given.len; i++) usable = isgraph(given.data[i]);
  if (usable) {
    memcpy(out->request_id, given.data, given.len);
  } else {
    snprintf(out->request_id, sizeof out->request_id, "%016" PRIx64, secret_bits());
  }
}

static status identify_by_key(guard *self, byte_string header, call_origin *out) {
  const size_t scheme_bytes = strlen("Bearer ");
  if (header.len <= scheme_bytes ||
      strncasecmp((char *)header.data, "Bearer ", scheme_bytes) != 0) {
    return failure(STATUS_UNAUTHENTICATED, "this server needs \"authorization: Bearer KEY\"");
  }
  pthread_mutex_lock(&self->lock);
  if (secret_file_refresh(&self->files[KEYS])) log_reload("keys", adopt_keys(self));
  byte_string key = {header.len - scheme_bytes, header.data + scheme_bytes};
  const char *tenant = api_keys_find(&self->keys, key);
  if (tenant) memcpy(out->tenant, tenant, sizeof out->tenant);
  pthread_mutex_unlock(&self->lock);
  return tenant ? ok() : failure(STATUS_UNAUTHENTICATED, "the API key is wrong");
}

static status identify_by_certificate(byte_string name, call_origin *out) {
  if (!is_tenant_name(name)) {
    return failure(STATUS_UNAUTHENTICATED,
                   "this server needs a client certificate whose common name is a tenant's: 1 to "
                   "64 letters, digits and .-_@");
  }
  memcpy(out->tenant, name.data, name.len);
  return ok();
}

status guard_identify(guard *self, const call_proof *proof, call_origin *out) {
  *out = (call_origin){0};
  set_request_id(proof->request_id, out);
  if (!asks_for_proof(self)) return ok();
  bool by_key = self->files[KEYS].path && (proof->authorization.len || !proof->common_name.len);
  status result = by_key ? identify_by_key(self, proof->authorization, out)
                         : identify_by_certificate(proof->common_name, out);
  if (result.code != STATUS_OK) metric_add(&unauthenticated_total, 1);
  return result;
}

bool guard_is_coordinator(const guard *self, const call_origin *origin) {
  return !asks_for_proof(self) || strcmp(origin->tenant, COORDINATOR_TENANT) == 0;
}
