// TLS for a hiredis connection, through the table of transport functions that hiredis offers. Its
// own libhiredis_ssl is not in the packaged builds.
#pragma once

#include <hiredis/async.h>
#include <openssl/ssl.h>

#include "base/secret_file.h"

// Settings that trust the file's certificates, or the system's if it has no path. A failure leaves
// `*settings` as it was, and a success frees what it was.
MUST_USE status valkey_tls_load(const secret_file *authority, SSL_CTX **settings);

// For a new connection. The server's certificate must be for `host`.
void valkey_tls_start(redisAsyncContext *connection, SSL_CTX *settings, const char *host);
