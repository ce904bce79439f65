#include "front/http/tls.h"

#include <openssl/err.h>

#include "base/memory.h"
#include "rpc/auth/pem.h"

// Hands each certificate of a PEM text to `use`, and returns whether all went well.
static bool use_certificates(SSL_CTX *context, const char *text, int (*use)(SSL_CTX *, X509 *)) {
  certificate_list *list;
  bool fine = pem_read_certificates("", text, &list).code == STATUS_OK;
  for (int i = 0; fine && i < sk_X509_num(list); i++) fine = use(context, sk_X509_value(list, i));
  certificate_list_free(list);
  return fine;
}

static int extend_chain(SSL_CTX *context, X509 *next) {
  return SSL_CTX_get0_certificate(context) ? (int)SSL_CTX_add1_chain_cert(context, next)
                                           : SSL_CTX_use_certificate(context, next);
}

static bool use_key(SSL_CTX *context, const char *text) {
  EVP_PKEY *key = pem_read_private_key(text);
  bool fine = key && SSL_CTX_use_PrivateKey(context, key);
  EVP_PKEY_free(key);
  return fine;
}

// The handshake proves that the client holds its certificate's key. The guard verifies the chain at
// each request, against the authority as it is then.
static int leave_to_guard(X509_STORE_CTX *chain, void *unused) {
  (void)chain, (void)unused;
  return 1;
}

static bool configure(SSL_CTX *context, const tls_identity *identity) {
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  // A resumed session would lack the client's chain.
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  if (!use_certificates(context, identity->certificate, extend_chain)) return false;
  if (!use_key(context, identity->private_key)) return false;
  if (!identity->client_authority) return true;
  int required = identity->client_is_required ? SSL_VERIFY_FAIL_IF_NO_PEER_CERT : 0;
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | required, NULL);
  SSL_CTX_set_cert_verify_callback(context, leave_to_guard, NULL);
  return use_certificates(context, identity->client_authority, SSL_CTX_add_client_CA);
}

status tls_keys_update(tls_keys *self, guard *source) {
  if (!guard_update_tls(source, &self->identity) || !self->identity.certificate) return ok();
  SSL_CTX *made = SSL_CTX_new(TLS_server_method());
  bool fine = made && configure(made, &self->identity);
  const char *cause = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  SSL_CTX_free(fine ? self->context : made);
  if (!fine)
    return failure(STATUS_INVALID_ARGUMENT, "the certificate: %s", cause ? cause : "unusable");
  self->context = made;
  return ok();
}

void tls_keys_deinit(tls_keys *self) {
  SSL_CTX_free(self->context);
  tls_identity_deinit(&self->identity);
}

char *tls_client_chain(const SSL *session) {
  X509 *own = session ? SSL_get0_peer_certificate(session) : NULL;
  if (!own) return duplicate("", 0);
  certificate_list *borrowed = sk_X509_dup(SSL_get_peer_cert_chain(session));
  sk_X509_unshift(borrowed, own);
  char *text = certificate_list_text(borrowed);
  sk_X509_free(borrowed);
  return text;
}
