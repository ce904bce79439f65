#include "rpc/auth/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>

static status read_certificate(const secret_file *file, X509 **out) {
  BIO *source = BIO_new_mem_buf(file->text, -1);
  *out = PEM_read_bio_X509(source, NULL, NULL, "");
  BIO_free(source);
  ERR_clear_error();
  return *out ? ok() : failure(STATUS_INVALID_ARGUMENT, "%s holds no PEM certificate", file->path);
}

status pem_check_authority(const secret_file *authority) {
  if (!authority->path) return ok();
  X509 *first;
  TRY(read_certificate(authority, &first));
  X509_free(first);
  return ok();
}

status pem_check_pair(const secret_file *certificate, const secret_file *private_key) {
  if (!certificate->path && !private_key->path) return ok();
  if (!certificate->path || !private_key->path) {
    return failure(STATUS_INVALID_ARGUMENT, "a certificate and its key must be given together");
  }
  X509 *leaf;
  TRY(read_certificate(certificate, &leaf));
  BIO *source = BIO_new_mem_buf(private_key->text, -1);
  EVP_PKEY *key = PEM_read_bio_PrivateKey(source, NULL, NULL, "");
  bool matches = key && X509_check_private_key(leaf, key);
  EVP_PKEY_free(key);
  BIO_free(source);
  X509_free(leaf);
  ERR_clear_error();
  if (matches) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "%s is not the unencrypted PEM key of %s",
                 private_key->path, certificate->path);
}
