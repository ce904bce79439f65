#include "session/valkey.h"

#include <event2/buffer.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <semaphore.h>
#include <sys/queue.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/metrics.h"
#include "base/secret_file.h"
#include "session/valkey_url.h"

COUNTER(store_errors_total, "Operations of the session store that failed.");

// Counted in beats, so that a pause of this process is not taken for the server's silence.
#define BEAT_SECONDS 0.5
enum { SILENT_BEAT_LIMIT = 10 };

typedef struct command {
  valkey_done *done;  // NULL: part of the greeting, whose failure is the connection's
  void *context;
  STAILQ_ENTRY(command) later;
} command;

struct valkey {
  loop *loop, *resolver;
  valkey_url url;

  bool resolving;  // the resolver's thread has the next four
  secret_file authority;
  SSL_CTX *tls;
  struct addrinfo *addresses;
  int resolve_error;
  unsigned failures;  // picks the address to try

  struct bufferevent *socket;
  redisReader *reader;
  struct evbuffer *unsent;  // until there is a socket
  STAILQ_HEAD(, command) waiting;
  loop_timer *beat;
  int silent_beats;
  bool down;
  bool closing;
  sem_t closed;
};

static void close_socket(valkey *self) {
  if (!self->socket) return;
  bufferevent_free(self->socket);
  redisReaderFree(self->reader);
  self->socket = NULL;
}

static void close_if_wanted(valkey *self) {
  if (!self->closing || self->resolving || !STAILQ_EMPTY(&self->waiting)) return;
  close_socket(self);
  loop_timer_stop(self->beat);
  sem_post(&self->closed);
}

static void fail_all(valkey *self, const char *cause) {
  status result = failure(STATUS_UNAVAILABLE, "the session store is out of reach: %s", cause);
  if (!self->down) log_warning("%s", result.message);
  self->down = true;
  self->failures++;
  close_socket(self);
  evbuffer_drain(self->unsent, SIZE_MAX);
  command *each = STAILQ_FIRST(&self->waiting);
  STAILQ_INIT(&self->waiting);
  for (command *next; each; each = next) {
    next = STAILQ_NEXT(each, later);
    if (each->done) {
      metric_add(&store_errors_total, 1);
      each->done(each->context, &result, NULL);
    }
    free(each);
  }
  close_if_wanted(self);
}

static void on_beat(void *context) {
  valkey *self = context;
  if (STAILQ_EMPTY(&self->waiting)) return;
  loop_timer_start(self->beat, BEAT_SECONDS);
  if (++self->silent_beats >= SILENT_BEAT_LIMIT) fail_all(self, "it does not answer");
}

static status result_of(const redisReply *reply) {
  if (reply->type != REDIS_REPLY_ERROR) return ok();
  metric_add(&store_errors_total, 1);
  if (strncmp(reply->str, "OOM", 3) == 0) {
    return failure(STATUS_RESOURCE_EXHAUSTED, "the session store is full: retry later");
  }
  return failure(STATUS_UNAVAILABLE, "the session store says: %s", reply->str);
}

static void take_reply(valkey *self, const redisReply *reply) {
  command *oldest = STAILQ_FIRST(&self->waiting);
  if (!oldest || (!oldest->done && reply->type == REDIS_REPLY_ERROR)) {
    fail_all(self, oldest ? reply->str : "it speaks unasked");
    return;
  }
  STAILQ_REMOVE_HEAD(&self->waiting, later);
  if (self->down) log_info("the session store is back");
  self->down = false;
  status result = result_of(reply);
  if (oldest->done) oldest->done(oldest->context, &result, result.code ? NULL : reply);
  free(oldest);
  close_if_wanted(self);
}

static void on_readable(struct bufferevent *socket, void *context) {
  valkey *self = context;
  self->silent_beats = 0;
  char piece[16 << 10];
  for (size_t size_bytes; (size_bytes = bufferevent_read(socket, piece, sizeof piece)) > 0;) {
    redisReaderFeed(self->reader, piece, size_bytes);
  }
  for (void *reply; self->socket; freeReplyObject(reply)) {
    if (redisReaderGetReply(self->reader, &reply) != REDIS_OK) fail_all(self, "it is not Valkey");
    if (!reply) return;
    take_reply(self, reply);
  }
}

static void on_event(struct bufferevent *socket, short events, void *context) {
  if (events & BEV_EVENT_CONNECTED) {
    setsockopt(bufferevent_getfd(socket), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return;
  }
  const char *cause = events & BEV_EVENT_EOF || !errno ? "it hung up" : strerror(errno);
  const char *tls_cause = ERR_reason_error_string(bufferevent_get_openssl_error(socket));
  fail_all(context, tls_cause ? tls_cause : cause);
}

static struct bufferevent *create_socket(const valkey *self) {
  struct event_base *base = loop_event_base(self->loop);
  int options = BEV_OPT_CLOSE_ON_FREE | BEV_OPT_DEFER_CALLBACKS;
  if (!self->tls) return bufferevent_socket_new(base, -1, options);
  SSL *tls = SSL_new(self->tls);
  SSL_set1_host(tls, self->url.host);
  SSL_set_tlsext_host_name(tls, self->url.host);
  return bufferevent_openssl_socket_new(base, -1, tls, BUFFEREVENT_SSL_CONNECTING, options);
}

static void connect_socket(valkey *self) {
  const struct addrinfo *address = self->addresses;
  unsigned count = 1;
  while ((address = address->ai_next)) count++;
  address = self->addresses;
  for (unsigned i = 0; i < self->failures % count; i++) address = address->ai_next;

  self->socket = create_socket(self);
  self->reader = redisReaderCreate();
  bufferevent_setcb(self->socket, on_readable, NULL, on_event, self);
  bufferevent_enable(self->socket, EV_READ);
  bufferevent_write_buffer(self->socket, self->unsent);
  if (bufferevent_socket_connect(self->socket, address->ai_addr, (int)address->ai_addrlen) != 0) {
    fail_all(self, strerror(errno));
  }
}

static void on_resolved(void *context) {
  valkey *self = context;
  self->resolving = false;
  if (self->resolve_error) {
    fail_all(self, gai_strerror(self->resolve_error));
    return;
  }
  bool wanted = !STAILQ_EMPTY(&self->waiting);
  if (wanted) connect_socket(self);
  freeaddrinfo(self->addresses);
  if (!wanted) close_if_wanted(self);
}

// A failure leaves the last settings in force.
static status load_tls(valkey *self) {
  const char *path = self->authority.path;
  SSL_CTX *tls = SSL_CTX_new(TLS_client_method());
  SSL_CTX_set_verify(tls, SSL_VERIFY_PEER, NULL);
  bool loaded = path ? SSL_CTX_load_verify_file(tls, path) : SSL_CTX_set_default_verify_paths(tls);
  ERR_clear_error();
  SSL_CTX_free(loaded ? self->tls : tls);
  if (!loaded) {
    return failure(STATUS_INVALID_ARGUMENT, "cannot read certificates from %s",
                   path ? path : "the system");
  }
  self->tls = tls;
  return ok();
}

static void refresh_authority(valkey *self) {
  if (!secret_file_refresh(&self->authority)) return;
  status result = load_tls(self);
  if (result.code != STATUS_OK) log_warning("%s; the old ones stay in force", result.message);
}

static void resolve(void *context) {
  valkey *self = context;
  refresh_authority(self);
  char *port = format_string("%d", self->url.port);
  self->resolve_error = getaddrinfo(
      self->url.host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &self->addresses);
  free(port);
  loop_post(self->loop, on_resolved, self);
}

static void enqueue(valkey *self, const byte_string *words, int count, valkey_done *done,
                    void *context) {
  const char *starts[count];
  size_t lengths[count];
  for (int i = 0; i < count; i++) {
    starts[i] = words[i].len ? (const char *)words[i].data : "";
    lengths[i] = words[i].len;
  }
  char *packed;
  long long size_bytes = redisFormatCommandArgv(&packed, count, starts, lengths);
  if (size_bytes < 0) abort();
  evbuffer_add(self->socket ? bufferevent_get_output(self->socket) : self->unsent, packed,
               size_bytes);
  redisFreeCommand(packed);
  command *sent = NEW(command);
  *sent = (command){.done = done, .context = context};
  STAILQ_INSERT_TAIL(&self->waiting, sent, later);
}

static void greet(valkey *self) {
  const valkey_url *url = &self->url;
  if (url->password) {
    byte_string words[] = {byte_string_of("AUTH"), byte_string_of(url->user),
                           byte_string_of(url->password)};
    enqueue(self, words, COUNT_OF(words), NULL, NULL);
  }
  byte_string words[] = {byte_string_of("SELECT"), byte_string_of(url->database)};
  enqueue(self, words, COUNT_OF(words), NULL, NULL);
  if (!self->resolving) loop_post(self->resolver, resolve, self);
  self->resolving = true;
}

void valkey_send(valkey *self, const byte_string *words, int count, valkey_done *done,
                 void *context) {
  if (STAILQ_EMPTY(&self->waiting)) {
    self->silent_beats = 0;
    loop_timer_start(self->beat, BEAT_SECONDS);
    if (!self->socket) greet(self);
  }
  enqueue(self, words, count, done, context);
}

static status set_up_tls(valkey *self, const char *authority) {
  self->authority.path = authority;
  TRY(secret_file_read(&self->authority));
  return load_tls(self);
}

status valkey_create(loop *owner, const char *url, const char *authority, valkey **out) {
  valkey *self = NEW(valkey);
  self->loop = owner;
  self->resolver = loop_create();
  self->unsent = evbuffer_new();
  self->beat = loop_timer_create(owner, on_beat, self);
  STAILQ_INIT(&self->waiting);
  status result = valkey_url_parse(url, &self->url);
  if (result.code == STATUS_OK && self->url.tls) result = set_up_tls(self, authority);
  if (result.code == STATUS_OK) {
    *out = self;
  } else {
    valkey_destroy(self);
  }
  return result;
}

static void start_closing(void *context) {
  valkey *self = context;
  self->closing = true;
  close_if_wanted(self);
}

void valkey_destroy(valkey *self) {
  sem_init(&self->closed, 0, 0);
  loop_post(self->loop, start_closing, self);
  await_post(&self->closed);
  loop_settle(self->loop);
  loop_destroy(self->resolver);
  loop_timer_destroy(self->beat);
  evbuffer_free(self->unsent);
  SSL_CTX_free(self->tls);
  secret_file_deinit(&self->authority);
  valkey_url_deinit(&self->url);
  sem_destroy(&self->closed);
  free(self);
}
