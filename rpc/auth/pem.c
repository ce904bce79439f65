#include "rpc/auth/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <string.h>

#include "base/memory.h"

// Only part of a block's first and last lines is matched, so that a block with a typo in the rest
// is reported and not skipped.
#define BEGIN "BEGIN"
#define END "END CERTIFICATE"

static int line_of(const char *text, const char *place) {
  int number = 1;
  while (text < place) number += *text++ == '\n';
  return number;
}

static const char *line_start(const char *text, const char *place) {
  while (place > text && place[-1] != '\n') place--;
  return place;
}

// The start of the next line that opens a certificate, or of the last line of one that has lost its
// first. Keys and notes between certificates are passed over.
static const char *find_block(const char *text) {
  const char *begin = strstr(text, BEGIN " CERTIFICATE"), *end = strstr(text, END);
  const char *first = !begin || (end && end < begin) ? end : begin;
  return first ? line_start(text, first) : NULL;
}

// Just after its last line, or at the start of a block that interrupts it.
static const char *block_end(const char *block) {
  const char *end = strstr(block, END), *next = strstr(strchrnul(block, '\n'), BEGIN " ");
  if (next && (!end || next < end)) return line_start(block, next);
  const char *stop = strchrnul(end ? end : block + strlen(block), '\n');
  return stop + (*stop == '\n');
}

status pem_read_certificates(const char *source, const char *text, certificate_list **out) {
  *out = sk_X509_new_null();
  const char *damaged = NULL;
  for (const char *block, *rest = text; (block = find_block(rest));) {
    rest = block_end(block);
    if (*block == '#') continue;
    BIO *bytes = BIO_new_mem_buf(block, (int)(rest - block));
    X509 *certificate = PEM_read_bio_X509(bytes, NULL, NULL, "");
    BIO_free(bytes);
    if (certificate) sk_X509_push(*out, certificate);
    if (!certificate && !damaged) damaged = block;
  }
  ERR_clear_error();
  if (damaged) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: line %d: this PEM certificate is damaged", source,
                   line_of(text, damaged));
  }
  if (sk_X509_num(*out) > 0) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "%s holds no PEM certificate", source);
}

void certificate_list_free(certificate_list *self) {
  sk_X509_pop_free(self, X509_free);
}

void certificate_list_trust(const certificate_list *self, X509_STORE *store) {
  for (int i = 0; i < sk_X509_num(self); i++) X509_STORE_add_cert(store, sk_X509_value(self, i));
}

char *certificate_list_text(const certificate_list *self) {
  BIO *sink = BIO_new(BIO_s_mem());
  for (int i = 0; i < sk_X509_num(self); i++) PEM_write_bio_X509(sink, sk_X509_value(self, i));
  char *bytes;
  long size_bytes = BIO_get_mem_data(sink, &bytes);
  char *text = duplicate(size_bytes ? bytes : "", size_bytes);
  BIO_free(sink);
  return text;
}

status pem_check_authority(const secret_file *authority) {
  if (!authority->path) return ok();
  TRY(authority->result);
  certificate_list *all;
  status result = pem_read_certificates(authority->path, authority->text, &all);
  certificate_list_free(all);
  return result;
}

EVP_PKEY *pem_read_private_key(const char *text) {
  BIO *source = BIO_new_mem_buf(text, -1);
  EVP_PKEY *key = PEM_read_bio_PrivateKey(source, NULL, NULL, "");
  BIO_free(source);
  return key;
}

static bool is_key_of(const char *text, const X509 *certificate) {
  EVP_PKEY *key = pem_read_private_key(text);
  bool matches = key && X509_check_private_key(certificate, key);
  EVP_PKEY_free(key);
  ERR_clear_error();
  return matches;
}

status pem_check_pair(const secret_file *certificate, const secret_file *private_key) {
  if (!certificate->path && !private_key->path) return ok();
  if (!certificate->path || !private_key->path) {
    return failure(STATUS_INVALID_ARGUMENT, "a certificate and its key must be given together");
  }
  TRY(certificate->result);
  TRY(private_key->result);
  certificate_list *chain;
  status result = pem_read_certificates(certificate->path, certificate->text, &chain);
  if (result.code == STATUS_OK && !is_key_of(private_key->text, sk_X509_value(chain, 0))) {
    result = failure(STATUS_INVALID_ARGUMENT, "%s is not the unencrypted PEM key of %s",
                     private_key->path, certificate->path);
  }
  certificate_list_free(chain);
  return result;
}
