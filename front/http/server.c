#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <malloc.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/socket.h"
#include "front/http/internals.h"

enum { POLL_US = 2000 };

static const double TICK_SECONDS = 0.25;

// At the limit on connections or on open files, new connections wait in the kernel's queue.
static void stop_listening(struct evconnlistener *listener, void *unused) {
  (void)unused;
  evconnlistener_disable(listener);
}

// The allocator keeps freed memory for reuse, unless it is told otherwise.
static void return_memory(void *unused) {
  (void)unused;
  malloc_trim(0);
}

static void tick(void *context) {
  http_server *self = context;
  if (self->trim_is_due) thread_pool_post(self->pool, TASK_SLOW, "", return_memory, NULL);
  self->trim_is_due = false;
  if (self->connection_count < CONNECTION_LIMIT) evconnlistener_enable(self->listener);
  loop_timer_start(self->tick, TICK_SECONDS);
}

typedef struct {
  http_server *server;
  int socket;
} opening;

static void open_port(void *context) {
  const opening *asked = context;
  http_server *self = asked->server;
  struct event_base *base = loop_event_base(self->inference->loop);
  self->http = evhttp_new(base);
  evhttp_set_allowed_methods(self->http, UINT16_MAX);
  evhttp_set_max_headers_size(self->http, HEAD_LIMIT_BYTES);
  evhttp_set_default_content_type(self->http, NULL);
  evhttp_set_bevcb(self->http, connection_open, self);
  evhttp_set_gencb(self->http, connection_dispatch, self);
  self->listener = evconnlistener_new(
      base, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, asked->socket);
  evconnlistener_set_error_cb(self->listener, stop_listening);
  evhttp_bind_listener(self->http, self->listener);
  self->tick = loop_timer_create(self->inference->loop, tick, self);
  tick(self);
}

// Limits a TLS connection to 1 MiB each millisecond. Without that, the loop would go on encrypting
// for as long as one client kept up.
static struct ev_token_bucket_cfg *create_tls_pace(void) {
  const size_t size_bytes = 1 << 20;
  return ev_token_bucket_cfg_new(size_bytes, size_bytes, size_bytes, size_bytes,
                                 &(struct timeval){0, 1000});
}

status http_server_create(const http_options *options, service *inference, http_server **out) {
  tls_keys keys = {0};
  int listener = -1, port = 0;
  status result = tls_keys_update(&keys, options->guard);
  if (result.code == STATUS_OK) result = socket_listen(options->address, &listener, &port);
  if (result.code != STATUS_OK) {
    tls_keys_deinit(&keys);
    return result;
  }
  setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));  // connections inherit it
  http_server *self = *out = NEW(http_server);
  *self = (http_server){
      .options = *options,
      .origins =
          origin_policy_of(options->address, options->allowed_hosts, options->allowed_origins),
      .inference = inference,
      .port = port,
      .keys = keys,
      .tls_pace = create_tls_pace(),
      .pool = thread_pool_create("http"),
      .memory.limit = ALL_REQUESTS_LIMIT_BYTES,
      .scratch = evbuffer_new(),
  };
  loop_invoke(inference->loop, open_port, &(opening){self, listener});
  return ok();
}

int http_server_port(const http_server *self) {
  return self->port;
}

void http_server_set_healthy(http_server *self, bool healthy) {
  if (self) self->healthy = healthy;
}

void http_server_drain(http_server *self, double drain_seconds) {
  if (!self) return;
  self->draining = true;
  self->drained_at = clock_seconds() + drain_seconds;
}

static void cancel_exchanges(void *context) {
  exchange *each;
  LIST_FOREACH(each, &((http_server *)context)->exchanges, link) {
    exchange_cancel(each, failure(STATUS_UNAVAILABLE, "the server is stopping"));
  }
}

static void close_port(void *context) {
  http_server *self = context;
  loop_timer_destroy(self->tick);
  evhttp_free(self->http);
}

static void wait_for_exchanges(const http_server *self, double deadline) {
  while (self->exchange_count && clock_seconds() < deadline) usleep(POLL_US);
}

void http_server_destroy(http_server *self) {
  if (!self) return;
  self->draining = true;
  wait_for_exchanges(self, self->drained_at);
  loop_invoke(self->inference->loop, cancel_exchanges, self);
  while (self->working_count) usleep(POLL_US);
  wait_for_exchanges(self, clock_seconds() + 1);  // to send their errors
  loop_invoke(self->inference->loop, close_port, self);
  loop_settle(self->inference->loop);
  thread_pool_destroy(self->pool);
  evbuffer_free(self->scratch);
  ev_token_bucket_cfg_free(self->tls_pace);
  map_deinit(&self->connections);
  tls_keys_deinit(&self->keys);
  free(self);
}
