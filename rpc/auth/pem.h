// Parses and checks PEM certificates and keys before they go to a TLS library. The library would
// only log why it can't use them, or silently stop at a damaged one.
#pragma once

#include <openssl/x509.h>

#include "base/secret_file.h"

typedef STACK_OF(X509) certificate_list;

// Fails if a certificate is damaged, naming its line, or if there is none. `*out` has the intact
// ones even then, and needs freeing. `source` names the text in messages.
MUST_USE status pem_read_certificates(const char *source, const char *text, certificate_list **out);
void certificate_list_free(certificate_list *self);
void certificate_list_trust(const certificate_list *self, X509_STORE *store);

// As PEM, for the caller to free.
char *certificate_list_text(const certificate_list *self);

// NULL unless the text holds an unencrypted key. Release it with `EVP_PKEY_free`.
EVP_PKEY *pem_read_private_key(const char *text);

// Each accepts files that have no path.
MUST_USE status pem_check_authority(const secret_file *authority);
MUST_USE status pem_check_pair(const secret_file *certificate, const secret_file *private_key);
