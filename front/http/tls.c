#include "front/http/tls.h"

#include <gnutls/x509.h>

#include "base/memory.h"

struct tls_credentials {
  gnutls_certificate_credentials_t handle;
  gnutls_certificate_request_t request;
  int users;
};

static gnutls_datum_t datum_of(char *text) {
  return (gnutls_datum_t){(unsigned char *)text, (unsigned)strlen(text)};
}

static int load(tls_credentials *self, const tls_identity *identity) {
  gnutls_datum_t chain = datum_of(identity->certificate), key = datum_of(identity->private_key);
  int error = gnutls_certificate_set_x509_key_mem(self->handle, &chain, &key, GNUTLS_X509_FMT_PEM);
  if (error < 0 || !identity->client_authority) return error;
  self->request = identity->client_is_required ? GNUTLS_CERT_REQUIRE : GNUTLS_CERT_REQUEST;
  gnutls_datum_t authority = datum_of(identity->client_authority);
  return gnutls_certificate_set_x509_trust_mem(self->handle, &authority, GNUTLS_X509_FMT_PEM);
}

status tls_keys_update(tls_keys *self, guard *source) {
  if (!guard_update_tls(source, &self->identity) || !self->identity.certificate) return ok();
  tls_credentials *made = NEW(tls_credentials);
  made->users = 1;
  if (gnutls_certificate_allocate_credentials(&made->handle)) abort();
  int error = load(made, &self->identity);
  tls_release(error < 0 ? made : self->latest);
  if (error < 0) {
    return failure(STATUS_INVALID_ARGUMENT, "the certificate: %s", gnutls_strerror(error));
  }
  self->latest = made;
  return ok();
}

void tls_keys_deinit(tls_keys *self) {
  tls_release(self->latest);
  tls_identity_deinit(&self->identity);
}

tls_credentials *tls_attach(const tls_keys *self, gnutls_session_t session) {
  gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, self->latest->handle);
  gnutls_certificate_server_set_request(session, self->latest->request);
  self->latest->users++;
  return self->latest;
}

void tls_release(tls_credentials *self) {
  if (!self || --self->users > 0) return;
  gnutls_certificate_free_credentials(self->handle);
  free(self);
}

byte_string tls_client_name(gnutls_session_t session, char room[static 256]) {
  gnutls_typed_vdata_st purpose = {GNUTLS_DT_KEY_PURPOSE_OID,
                                   (unsigned char *)GNUTLS_KP_TLS_WWW_CLIENT, 0};
  unsigned faults, count;
  const gnutls_datum_t *chain = gnutls_certificate_get_peers(session, &count);
  if (!chain || gnutls_certificate_verify_peers(session, &purpose, 1, &faults) || faults) {
    return (byte_string){0};
  }
  gnutls_x509_crt_t certificate;
  if (gnutls_x509_crt_init(&certificate)) abort();
  size_t size = 256;
  bool named =
      !gnutls_x509_crt_import(certificate, chain, GNUTLS_X509_FMT_DER) &&
      !gnutls_x509_crt_get_dn_by_oid(certificate, GNUTLS_OID_X520_COMMON_NAME, 0, 0, room, &size);
  gnutls_x509_crt_deinit(certificate);
  return (byte_string){.len = named ? size : 0, .data = (uint8_t *)room};
}
