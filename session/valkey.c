#include "session/valkey.h"

#include <fcntl.h>
#include <hiredis/adapters/libevent.h>
#include <netdb.h>
#include <semaphore.h>
#include <sys/queue.h>

#include "base/log.h"
#include "base/metrics.h"
#include "session/valkey_tls.h"
#include "session/valkey_url.h"

COUNTER(store_errors_total, "Operations of the session store that failed.");

// The timeout is counted in timer ticks (beats), so that a pause of this process is not mistaken
// for the server's silence.
#define BEAT_SECONDS 0.5
enum { SILENT_BEAT_LIMIT = 10 };

// It keeps its bytes until it is answered, in case they must go to another server.
typedef struct command {
  char *packed;
  size_t size_bytes;
  valkey_done *done;
  void *context;
  STAILQ_ENTRY(command) later;
} command;

struct valkey {
  loop *loop, *resolver;
  valkey_url url;

  bool resolving;  // meanwhile the resolver's thread owns `url.password` and this group
  secret_file authority, password;
  SSL_CTX *tls;
  int resolve_error;
  char host[NI_MAXHOST];  // the address to try, in numbers
  unsigned address_count;
  unsigned turn;  // picks among the name's addresses

  redisAsyncContext *connection;  // whose `data` is this, until it is dropped
  bool logged_in;                 // and so all that wait have been sent
  unsigned lost_connections;      // since the last answer or failure of a command
  STAILQ_HEAD(, command) waiting;
  loop_timer *beat;
  int silent_beats;
  bool down;
  bool closing;
  sem_t closed;
};

// ---- Failing and closing

// hiredis puts off freeing a connection while it is inside one of its callbacks.
static void drop_connection(valkey *self) {
  redisAsyncContext *dropped = self->connection;
  self->connection = NULL;
  self->logged_in = false;
  if (!dropped) return;
  dropped->data = NULL;
  redisAsyncFree(dropped);
}

static void close_if_wanted(valkey *self) {
  if (!self->closing || self->resolving || !STAILQ_EMPTY(&self->waiting)) return;
  drop_connection(self);
  loop_timer_stop(self->beat);
  sem_post(&self->closed);
}

static void finish(command *self, status result, const redisReply *reply) {
  if (result.code != STATUS_OK) metric_add(&store_errors_total, 1);
  self->done(self->context, &result, result.code == STATUS_OK ? reply : NULL);
  redisFreeCommand(self->packed);
  free(self);
}

static void fail_all(valkey *self, const char *cause) {
  status result = failure(STATUS_UNAVAILABLE, "the session store is out of reach: %s", cause);
  if (!self->down) log_warning("%s", result.message);
  self->down = true;
  self->lost_connections = 0;
  drop_connection(self);
  command *each = STAILQ_FIRST(&self->waiting);
  STAILQ_INIT(&self->waiting);
  for (command *next; each; each = next) {
    next = STAILQ_NEXT(each, later);
    finish(each, result, NULL);
  }
  close_if_wanted(self);
}

static void on_beat(void *context) {
  valkey *self = context;
  if (STAILQ_EMPTY(&self->waiting)) return;
  loop_timer_start(self->beat, BEAT_SECONDS);
  if (++self->silent_beats < SILENT_BEAT_LIMIT) return;
  if (!self->resolving) self->turn++;
  fail_all(self, "it does not answer");
}

static void start_connecting(valkey *self);

// Retries at the next address, which is safe only if none of the waiting commands has run. A lone
// address gets a second try, as the name or a proxy behind it may lead to a new primary by now.
static void try_elsewhere(valkey *self, const char *cause) {
  self->turn++;
  if (++self->lost_connections > self->address_count) {
    fail_all(self, cause);
    return;
  }
  drop_connection(self);
  start_connecting(self);
}

// The last thing that hiredis does with a connection, however it ends.
static void on_connection_gone(void *context) {
  valkey *self = context;
  if (!self) return;
  const char *cause = self->connection->c.errstr;
  self->connection = NULL;
  if (STAILQ_EMPTY(&self->waiting)) {
    drop_connection(self);
  } else if (self->logged_in) {
    fail_all(self, cause);
  } else {
    try_elsewhere(self, cause);
  }
}

// ---- Commands

static bool is_error(const redisReply *reply, const char *kind) {
  return reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, kind, strlen(kind)) == 0;
}

static status result_of(const redisReply *reply) {
  if (reply->type != REDIS_REPLY_ERROR) return ok();
  if (is_error(reply, "OOM")) {
    return failure(STATUS_RESOURCE_EXHAUSTED, "the session store is full: retry later");
  }
  return failure(STATUS_UNAVAILABLE, "the session store says: %s", reply->str);
}

static void on_reply(redisAsyncContext *connection, void *reply, void *answered) {
  valkey *self = connection->data;
  if (!self || !reply) return;
  self->silent_beats = 0;
  if (is_error(reply, "READONLY") || is_error(reply, "MASTERDOWN")) {
    try_elsewhere(self, "it is a replica, not the primary");
    return;
  }
  if (self->down) log_info("the session store is back");
  self->down = false;
  self->lost_connections = 0;
  STAILQ_REMOVE_HEAD(&self->waiting, later);
  finish(answered, result_of(reply), reply);
  close_if_wanted(self);
}

static void write_command(valkey *self, command *next) {
  redisAsyncFormattedCommand(self->connection, on_reply, next, next->packed, next->size_bytes);
}

void valkey_send(valkey *self, const byte_string *words, int count, valkey_done *done,
                 void *context) {
  const char *starts[count];
  size_t lengths[count];
  for (int i = 0; i < count; i++) {
    starts[i] = words[i].len ? (const char *)words[i].data : "";
    lengths[i] = words[i].len;
  }
  command *added = NEW(command);
  long long size_bytes = redisFormatCommandArgv(&added->packed, count, starts, lengths);
  if (size_bytes < 0) abort();
  added->size_bytes = size_bytes;
  added->done = done;
  added->context = context;
  if (STAILQ_EMPTY(&self->waiting)) {
    self->silent_beats = 0;
    loop_timer_start(self->beat, BEAT_SECONDS);
  }
  STAILQ_INSERT_TAIL(&self->waiting, added, later);
  if (self->logged_in) write_command(self, added);
  if (!self->connection) start_connecting(self);
}

// ---- A new connection

// Commands are held back until SELECT has succeeded, or they could run in the wrong database.
static void on_login_step(redisAsyncContext *connection, void *answer, void *is_last) {
  valkey *self = connection->data;
  const redisReply *reply = answer;
  if (!self || !reply) return;
  if (reply->type == REDIS_REPLY_ERROR) {
    // An error may repeat the command's arguments, and with them the password.
    int length = (int)strcspn(reply->str, "'`\"");
    try_elsewhere(self, failure(STATUS_UNAVAILABLE, "%.*s", length, reply->str).message);
  } else if (is_last) {
    self->logged_in = true;
    command *each;
    STAILQ_FOREACH(each, &self->waiting, later) write_command(self, each);
  }
}

static void open_connection(valkey *self) {
  const valkey_url *url = &self->url;
  redisAsyncContext *made = self->connection = redisAsyncConnect(self->host, url->port);
  if (!made) abort();
  if (made->err) {
    try_elsewhere(self, made->errstr);
    return;
  }
  fcntl(made->c.fd, F_SETFD, FD_CLOEXEC);
  made->data = self;
  made->dataCleanup = on_connection_gone;
  redisLibeventAttach(made, loop_event_base(self->loop));
  if (self->tls) valkey_tls_start(made, self->tls, url->host);
  if (url->password) {
    redisAsyncCommand(made, on_login_step, NULL, "AUTH %s %s", url->user, url->password);
  }
  redisAsyncCommand(made, on_login_step, self, "SELECT %s", url->database);
}

static void on_resolved(void *context) {
  valkey *self = context;
  self->resolving = false;
  if (STAILQ_EMPTY(&self->waiting)) {
    close_if_wanted(self);
  } else if (self->resolve_error) {
    fail_all(self, gai_strerror(self->resolve_error));
  } else {
    open_connection(self);
  }
}

static status adopt_password(valkey *self) {
  char *password;
  TRY(self->password.result);
  TRY(secret_parse_phrase(self->password.path, self->password.text, &password));
  free(self->url.password);
  self->url.password = password;
  return ok();
}

static void warn_if_failed(status reloaded) {
  if (reloaded.code != STATUS_OK) log_warning("%s; the old one stays in force", reloaded.message);
}

static int by_address(const void *left, const void *right) {
  return strcmp(left, right);
}

// In a fixed order, so that a name server that rotates its answers can't hide one.
static void pick_address(valkey *self, const struct addrinfo *found) {
  ARRAY(struct { char text[NI_MAXHOST]; }) hosts = {0};
  for (; found; found = found->ai_next) {
    ARRAY_RESERVE(&hosts, 1);
    getnameinfo(found->ai_addr, found->ai_addrlen, hosts.items[hosts.count++].text, NI_MAXHOST,
                NULL, 0, NI_NUMERICHOST);
  }
  if (!hosts.count) abort();
  qsort(hosts.items, hosts.count, sizeof *hosts.items, by_address);
  self->address_count = hosts.count;
  memcpy(self->host, hosts.items[self->turn % hosts.count].text, NI_MAXHOST);
  free(hosts.items);
}

// On the resolver's thread, as these may block.
static void resolve(void *context) {
  valkey *self = context;
  if (secret_file_refresh(&self->authority)) {
    warn_if_failed(valkey_tls_load(&self->authority, &self->tls));
  }
  if (secret_file_refresh(&self->password)) warn_if_failed(adopt_password(self));
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
  self->resolve_error = getaddrinfo(self->url.host, NULL, &hints, &found);
  if (!self->resolve_error) {
    pick_address(self, found);
    freeaddrinfo(found);
  }
  loop_post(self->loop, on_resolved, self);
}

static void start_connecting(valkey *self) {
  if (!self->resolving) loop_post(self->resolver, resolve, self);
  self->resolving = true;
}

// ---- The client

static status read_options(valkey *self, const valkey_options *options) {
  TRY(valkey_url_parse(options->url, &self->url));
  self->password.path = options->password_file;
  TRY(secret_file_read(&self->password));
  if (self->password.path) TRY(adopt_password(self));
  if (!self->url.tls) return ok();
  self->authority.path = options->authority;
  TRY(secret_file_read(&self->authority));
  return valkey_tls_load(&self->authority, &self->tls);
}

status valkey_create(loop *owner, const valkey_options *options, valkey **out) {
  valkey *self = NEW(valkey);
  self->loop = owner;
  self->resolver = loop_create();
  self->beat = loop_timer_create(owner, on_beat, self);
  STAILQ_INIT(&self->waiting);
  status result = read_options(self, options);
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
  SSL_CTX_free(self->tls);
  secret_file_deinit(&self->authority);
  secret_file_deinit(&self->password);
  valkey_url_deinit(&self->url);
  sem_destroy(&self->closed);
  free(self);
}
