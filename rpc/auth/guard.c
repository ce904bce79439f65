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
#include "rpc/auth/client_authority.h"

COUNTER(unauthenticated_total, "Calls refused for a missing or wrong key or certificate.");

#define COORDINATOR_TENANT "coordinator"

enum { KEYS, CERTIFICATE, PRIVATE_KEY, CLIENT_AUTHORITY, FILE_COUNT };

struct guard {
  bool no_auth;
  pthread_mutex_t lock;  // guards all below, except the files' paths
  secret_file files[FILE_COUNT];
  api_keys keys;
  client_authority clients;
  tls_identity tls;
};

bool guard_asks_for_proof(const guard *self) {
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
  status parsed = api_keys_parse(&self->keys, file->text);
  TRY(file->result);
  return with_context(parsed, "%s", file->path);
}

static void replace_text(char **text, char *newer) {
  free(*text);
  *text = newer;
}

static status adopt_authority(guard *self) {
  const secret_file *file = &self->files[CLIENT_AUTHORITY];
  if (!file->path) return ok();
  certificate_list *trusted;
  status parsed = pem_read_certificates(file->path, file->text, &trusted);
  client_authority_set(&self->clients, trusted);
  // TLS needs at least one CA. So if none is left, the old ones stay for the handshake, and their
  // clients are refused at each call instead.
  if (sk_X509_num(trusted) > 0) {
    replace_text(&self->tls.client_authority, certificate_list_text(trusted));
    self->tls.version++;
  }
  certificate_list_free(trusted);
  TRY(file->result);
  return parsed;
}

static status adopt_certificate(guard *self) {
  const secret_file *files = self->files;
  TRY(pem_check_pair(&files[CERTIFICATE], &files[PRIVATE_KEY]));
  if (!files[CERTIFICATE].path) return ok();
  replace_text(&self->tls.certificate, copy_text(files[CERTIFICATE].text));
  replace_text(&self->tls.private_key, copy_text(files[PRIVATE_KEY].text));
  self->tls.client_is_required = !files[KEYS].path;
  self->tls.version++;
  return ok();
}

static status load(guard *self) {
  if (self->files[CLIENT_AUTHORITY].path && !self->files[CERTIFICATE].path) {
    return failure(STATUS_INVALID_ARGUMENT, "--tls-client-ca needs --tls-cert and --tls-key");
  }
  if (self->no_auth && guard_asks_for_proof(self)) {
    return failure(STATUS_INVALID_ARGUMENT, "--no-auth contradicts --api-keys and --tls-client-ca");
  }
  for (int i = 0; i < FILE_COUNT; i++) TRY(secret_file_read(&self->files[i]));
  TRY(adopt_keys(self));
  TRY(adopt_authority(self));
  return adopt_certificate(self);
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
  client_authority_deinit(&self->clients);
  tls_identity_deinit(&self->tls);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

status guard_check_address(const guard *self, const char *address) {
  listen_address where;
  TRY(listen_address_parse(address, &where));
  if (host_is_loopback(where.host) || self->no_auth) return ok();
  if (!guard_asks_for_proof(self)) {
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

static void log_reload(const char *what, status result, const char *consequence) {
  if (result.code == STATUS_OK) {
    log_info("reloaded the %s", what);
  } else {
    log_error("%s; %s", result.message, consequence);
  }
}

// With the lock.
static void refresh(guard *self) {
  secret_file *files = self->files;
  if (secret_file_refresh(&files[KEYS])) {
    log_reload("keys", adopt_keys(self), "only the keys that can be read now are in force");
  }
  if (secret_file_refresh(&files[CLIENT_AUTHORITY])) {
    log_reload("clients' authorities", adopt_authority(self),
               "only the authorities that can be read now are in force");
  }
  bool renewed = secret_file_refresh(&files[CERTIFICATE]);
  if (secret_file_refresh(&files[PRIVATE_KEY]) || renewed) {
    log_reload("certificate", adopt_certificate(self), "the old certificate stays in force");
  }
}

bool guard_update_tls(guard *self, tls_identity *copy) {
  pthread_mutex_lock(&self->lock);
  refresh(self);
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

// VERSION-TRACE-PARENT-FLAGS, in hexadecimal. Later versions may add fields, which are dropped.
static void set_traceparent(byte_string given, call_origin *out) {
  static const char FORM[] = "00-00000000000000000000000000000000-0000000000000000-00";
  bool usable = given.len == TRACEPARENT_BYTES ||
                (given.len > TRACEPARENT_BYTES && given.data[TRACEPARENT_BYTES] == '-');
  for (size_t i = 0; usable && i < TRACEPARENT_BYTES; i++) {
    uint8_t c = given.data[i];
    usable = FORM[i] == '-' ? c == '-' : isxdigit(c) && !isupper(c);
  }
  if (usable) memcpy(out->traceparent, given.data, TRACEPARENT_BYTES);
}

static status take_tenant(const char *tenant, const char *otherwise, call_origin *out) {
  if (!tenant) return failure(STATUS_UNAUTHENTICATED, "%s", otherwise);
  memcpy(out->tenant, tenant, sizeof out->tenant);
  return ok();
}

// With the lock.
static status identify_by_key(const guard *self, byte_string header, call_origin *out) {
  const size_t scheme_bytes = strlen("Bearer ");
  if (header.len <= scheme_bytes ||
      strncasecmp((char *)header.data, "Bearer ", scheme_bytes) != 0) {
    return failure(STATUS_UNAUTHENTICATED, "this server needs \"authorization: Bearer KEY\"");
  }
  byte_string key = {header.len - scheme_bytes, header.data + scheme_bytes};
  return take_tenant(api_keys_find(&self->keys, key), "the API key is wrong", out);
}

// With the lock.
static status identify_by_certificate(guard *self, const call_proof *proof, call_origin *out) {
  return take_tenant(client_authority_find(&self->clients, proof->client_chain),
                     "this server needs a client certificate from an authority that it trusts, "
                     "whose common name is a tenant's: 1 to 64 letters, digits and .-_@",
                     out);
}

status guard_identify(guard *self, const call_proof *proof, call_origin *out) {
  *out = (call_origin){0};
  set_request_id(proof->request_id, out);
  set_traceparent(proof->traceparent, out);
  if (!guard_asks_for_proof(self)) return ok();
  bool by_key = self->files[KEYS].path && (proof->authorization.len || !proof->client_chain.len);
  pthread_mutex_lock(&self->lock);
  refresh(self);
  status result = by_key ? identify_by_key(self, proof->authorization, out)
                         : identify_by_certificate(self, proof, out);
  pthread_mutex_unlock(&self->lock);
  if (result.code != STATUS_OK) metric_add(&unauthenticated_total, 1);
  return result;
}

bool guard_is_coordinator(const guard *self, const call_origin *origin) {
  return !guard_asks_for_proof(self) || strcmp(origin->tenant, COORDINATOR_TENANT) == 0;
}
