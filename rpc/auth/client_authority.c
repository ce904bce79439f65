#include "rpc/auth/client_authority.h"

#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/x509v3.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/auth/api_keys.h"
#include "rpc/origin.h"

enum { REMEMBERED_SECONDS = 60, REMEMBERED_LIMIT = 16384, INTERMEDIATE_LIMIT = 1024 };

typedef struct {
  uint8_t digest[SHA256_DIGEST_LENGTH];
  char tenant[NAME_LIMIT_BYTES + 1];
} passed_chain;

static void forget(client_authority *self) {
  for (size_t i = 0; i < self->passed.capacity; i++) free(self->passed.slots[i].value);
  map_deinit(&self->passed);
  self->emptied_at = clock_seconds();
}

void client_authority_deinit(client_authority *self) {
  forget(self);
  X509_STORE_free(self->trusted);
  certificate_list_free(self->intermediates);
}

void client_authority_set(client_authority *self, const certificate_list *trusted) {
  forget(self);
  X509_STORE_free(self->trusted);
  if (!self->intermediates) self->intermediates = sk_X509_new_null();
  self->trusted = X509_STORE_new();
  certificate_list_trust(trusted, self->trusted);
  // An authority need not be a root.
  X509_STORE_set_flags(self->trusted, X509_V_FLAG_PARTIAL_CHAIN);
  X509_STORE_set_purpose(self->trusted, X509_PURPOSE_SSL_CLIENT);
  X509_VERIFY_PARAM_set_auth_level(X509_STORE_get0_param(self->trusted), 1);  // no MD5 or SHA-1
}

// This keeps the trusted CA too, as it may later be trusted only through its own issuer.
static void keep_issuers(client_authority *self, const certificate_list *verified) {
  for (int i = 1; i < sk_X509_num(verified); i++) {
    X509_add_cert(self->intermediates, sk_X509_value(verified, i),
                  X509_ADD_FLAG_UP_REF | X509_ADD_FLAG_NO_DUP);
  }
  while (sk_X509_num(self->intermediates) > INTERMEDIATE_LIMIT)
    X509_free(sk_X509_shift(self->intermediates));
}

static bool is_vouched_for(client_authority *self, certificate_list *sent) {
  X509_add_certs(sent, self->intermediates, X509_ADD_FLAG_UP_REF);
  X509_STORE_CTX *check = X509_STORE_CTX_new();
  bool passes = X509_STORE_CTX_init(check, self->trusted, sk_X509_value(sent, 0), sent) &&
                X509_verify_cert(check) == 1;
  if (passes) keep_issuers(self, X509_STORE_CTX_get0_chain(check));
  X509_STORE_CTX_free(check);
  return passes;
}

static bool read_tenant(const X509 *leaf, passed_chain *out) {
  const X509_NAME *subject = X509_get_subject_name(leaf);
  int index = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
  if (index < 0) return false;
  uint8_t *name = NULL;
  int length =
      ASN1_STRING_to_UTF8(&name, X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, index)));
  bool usable = length > 0 && is_tenant_name((byte_string){length, name});
  if (usable) memcpy(out->tenant, name, length);
  OPENSSL_free(name);
  return usable;
}

static bool verify(client_authority *self, byte_string chain, passed_chain *out) {
  char *text = duplicate(chain.data, chain.len);
  certificate_list *sent;
  bool passes = pem_read_certificates("", text, &sent).code == STATUS_OK &&
                is_vouched_for(self, sent) && read_tenant(sk_X509_value(sent, 0), out);
  ERR_clear_error();
  certificate_list_free(sent);
  free(text);
  return passes;
}

const char *client_authority_find(client_authority *self, byte_string chain) {
  if (!self->trusted || !chain.len) return NULL;
  bool stale = clock_seconds() > self->emptied_at + REMEMBERED_SECONDS;
  if (stale || self->passed.count >= REMEMBERED_LIMIT) forget(self);
  passed_chain made = {0};
  SHA256(chain.data, chain.len, made.digest);
  passed_chain *known = map_get(&self->passed, made.digest, sizeof made.digest);
  if (known) return known->tenant;
  if (!verify(self, chain, &made)) return NULL;
  known = duplicate(&made, sizeof made);
  map_put(&self->passed, known->digest, sizeof known->digest, known);
  return known->tenant;
}
