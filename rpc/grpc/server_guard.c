#include "rpc/grpc/server_guard.h"

#include <assert.h>
#include <grpc/grpc_security.h>

#include "base/memory.h"
#include "rpc/auth/api_keys.h"
#include "rpc/grpc/wire.h"

void server_guard_init(server_guard *self, guard *given, bool is_worker) {
  *self = (server_guard){.rules = given, .is_worker = is_worker, .lock = PTHREAD_MUTEX_INITIALIZER};
  if (given) return;
  status result = guard_create(&(guard_options){0}, &self->open);
  assert(result.code == STATUS_OK);
  self->rules = self->open;
}

void server_guard_deinit(server_guard *self) {
  pthread_mutex_lock(&self->lock);
  tls_identity_deinit(&self->offered);
  pthread_mutex_unlock(&self->lock);
  guard_destroy(self->open);
}

static grpc_ssl_certificate_config_reload_status fetch_certificate(
    void *context, grpc_ssl_server_certificate_config **config) {
  server_guard *self = context;
  tls_identity *tls = &self->offered;
  pthread_mutex_lock(&self->lock);
  bool changed = guard_update_tls(self->rules, tls);
  grpc_ssl_pem_key_cert_pair pair = {tls->private_key, tls->certificate};
  if (changed) *config = grpc_ssl_server_certificate_config_create(tls->client_authority, &pair, 1);
  pthread_mutex_unlock(&self->lock);
  return changed ? GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW
                 : GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
}

static grpc_ssl_client_certificate_request_type client_policy(const tls_identity *tls) {
  if (!tls->client_authority) return GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE;
  return tls->client_is_required ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                 : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY;
}

grpc_server_credentials *server_guard_credentials(server_guard *self) {
  tls_identity tls = {0};
  if (!guard_update_tls(self->rules, &tls)) return grpc_insecure_server_credentials_create();
  grpc_ssl_server_credentials_options *options =
      grpc_ssl_server_credentials_create_options_using_config_fetcher(client_policy(&tls),
                                                                      fetch_certificate, self);
  tls_identity_deinit(&tls);
  return grpc_ssl_server_credentials_create_with_options(options);
}

// Its `data` is NULL if the header is absent.
static byte_string find_header(const grpc_metadata_array *headers, const char *name) {
  for (grpc_metadata *each = headers->metadata; each < headers->metadata + headers->count; each++) {
    if (!byte_string_equals(slice_bytes(&each->key), name)) continue;
    return GRPC_SLICE_IS_EMPTY(each->value) ? byte_string_of("") : slice_bytes(&each->value);
  }
  return (byte_string){0};
}

static byte_string find_property(const grpc_auth_context *peer, const char *name) {
  grpc_auth_property_iterator all = grpc_auth_context_find_properties_by_name(peer, name);
  const grpc_auth_property *first = grpc_auth_property_iterator_next(&all);
  return first ? (byte_string){first->value_length, (uint8_t *)first->value} : (byte_string){0};
}

// On a server, gRPC's chain lacks the client's own certificate. The caller frees the result's data.
static byte_string client_chain(grpc_call *rpc) {
  grpc_auth_context *peer = grpc_call_auth_context(rpc);
  byte_string chain = {0}, own = find_property(peer, GRPC_X509_PEM_CERT_PROPERTY_NAME);
  if (own.len) {
    byte_string_append(&chain, own);
    byte_string_append(&chain, find_property(peer, GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME));
  }
  grpc_auth_context_release(peer);
  return chain;
}

status server_guard_check_coordinator(const server_guard *self, const call_origin *origin) {
  if (origin->relayed || guard_is_coordinator(self->rules, origin)) return ok();
  return failure(STATUS_PERMISSION_DENIED,
                 "this needs a key or certificate of the tenant \"coordinator\", not \"%s\"",
                 origin->tenant);
}

static status take_tenant(const server_guard *self, byte_string tenant, call_origin *origin) {
  if (!self->is_worker) {
    return failure(STATUS_PERMISSION_DENIED, "only `sheaf worker` takes a coordinator's calls");
  }
  TRY(server_guard_check_coordinator(self, origin));
  if (tenant.len > 0 && !is_tenant_name(tenant)) {
    return failure(STATUS_INVALID_ARGUMENT, "the header " TENANT_HEADER " is not a tenant's name");
  }
  memcpy(origin->tenant, tenant.data, tenant.len);
  origin->tenant[tenant.len] = '\0';
  origin->relayed = true;
  return ok();
}

static void read_mux_header(byte_string header, call_origin *origin) {
  char *text = duplicate(header.data, header.len), *rest;
  origin->mux_id = strtoull(text, &rest, 16);
  origin->tag = strtoull(rest, NULL, 16);
  free(text);
}

status server_guard_identify(const server_guard *self, grpc_call *rpc,
                             const grpc_metadata_array *headers, call_origin *out) {
  call_proof proof = {
      .authorization = find_header(headers, "authorization"),
      .client_chain = client_chain(rpc),
      .traceparent = find_header(headers, TRACE_HEADER),
      .request_id = find_header(headers, REQUEST_ID_HEADER),
  };
  status result = guard_identify(self->rules, &proof, out);
  free(proof.client_chain.data);
  TRY(result);
  byte_string tenant = find_header(headers, TENANT_HEADER);
  if (!tenant.data) return ok();
  read_mux_header(find_header(headers, MUX_HEADER), out);
  return take_tenant(self, tenant, out);
}
