#include "session/valkey_tls.h"

#include <hiredis/sds.h>
#include <openssl/err.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "rpc/auth/pem.h"

typedef struct {
  redisContextFuncs functions;
  SSL *tls;
} transport;

status valkey_tls_load(const secret_file *authority, SSL_CTX **settings) {
  TRY(pem_check_authority(authority));
  SSL_CTX_free(*settings);
  SSL_CTX *made = *settings = SSL_CTX_new(TLS_client_method());
  SSL_CTX_set_verify(made, SSL_VERIFY_PEER, NULL);
  SSL_CTX_set_options(made, SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_mode(made, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  if (!authority->path) {
    SSL_CTX_set_default_verify_paths(made);
    return ok();
  }
  certificate_list *trusted;
  status result = pem_read_certificates(authority->path, authority->text, &trusted);
  certificate_list_trust(trusted, SSL_CTX_get_cert_store(made));
  certificate_list_free(trusted);
  return result;
}

static SSL *tls_of(const redisContext *context) {
  return ((transport *)context->privctx)->tls;
}

// Turns OpenSSL's result into hiredis's: 0 if the socket is not ready, and -1 after a failure.
static int outcome(redisContext *context, int result) {
  int error = SSL_get_error(tls_of(context), result);
  if (error == SSL_ERROR_NONE) return result;
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
  const char *cause = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  context->err = REDIS_ERR_IO;
  snprintf(context->errstr, sizeof context->errstr, "%s", cause ? cause : "it hung up");
  return -1;
}

// hiredis's buffer fits a whole TLS record, so no bytes stay hidden from the loop inside OpenSSL.
static ssize_t read_some(redisContext *context, char *room, size_t size_bytes) {
  ERR_clear_error();
  return outcome(context, SSL_read(tls_of(context), room, (int)size_bytes));
}

// Writes all that it can, since after each call hiredis moves the rest to the front of its buffer.
static ssize_t write_some(redisContext *context) {
  size_t sent_bytes = 0, size_bytes = sdslen(context->obuf);
  for (int moved = 1; moved && sent_bytes < size_bytes; sent_bytes += moved) {
    int count = size_bytes - sent_bytes > INT_MAX ? INT_MAX : (int)(size_bytes - sent_bytes);
    ERR_clear_error();
    moved = outcome(context, SSL_write(tls_of(context), context->obuf + sent_bytes, count));
    if (moved < 0) return -1;
  }
  return (ssize_t)sent_bytes;
}

// Returns whether the handshake takes this event. hiredis sees a failure at its next read or write.
static bool shakes_hands(redisAsyncContext *connection) {
  SSL *tls = tls_of(&connection->c);
  if (SSL_is_init_finished(tls)) return false;
  ERR_clear_error();
  if (outcome(&connection->c, SSL_do_handshake(tls)) < 0) return false;
  connection->ev.addRead(connection->ev.data);
  (SSL_want_read(tls) ? connection->ev.delWrite : connection->ev.addWrite)(connection->ev.data);
  return true;
}

static void on_readable(redisAsyncContext *connection) {
  if (!shakes_hands(connection)) redisAsyncRead(connection);
}

static void on_writable(redisAsyncContext *connection) {
  if (!shakes_hands(connection)) redisAsyncWrite(connection);
}

static void free_transport(void *context) {
  SSL_free(((transport *)context)->tls);
  free(context);
}

void valkey_tls_start(redisAsyncContext *connection, SSL_CTX *settings, const char *host) {
  redisContext *context = &connection->c;
  transport *self = context->privctx = NEW(transport);
  self->functions = (redisContextFuncs){
      .close = context->funcs->close,
      .free_privctx = free_transport,
      .async_read = on_readable,
      .async_write = on_writable,
      .read = read_some,
      .write = write_some,
  };
  context->funcs = &self->functions;
  self->tls = SSL_new(settings);
  SSL_set_fd(self->tls, context->fd);
  SSL_set1_host(self->tls, host);
  SSL_set_tlsext_host_name(self->tls, host);
  SSL_set_connect_state(self->tls);
}
