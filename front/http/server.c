#include <event2/event.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/socket.h"
#include "front/http/internals.h"

enum { CONNECTION_LIMIT = 16384, POLL_US = 2000 };

static void run_daemon(void *context) {
  http_server *self = context;
  MHD_run(self->daemon);
  uint64_t delay_ms;
  if (MHD_get_timeout64(self->daemon, &delay_ms) == MHD_YES) {
    loop_timer_start(self->wake_up, 1e-3 * (double)delay_ms);
  }
}

static void on_activity(evutil_socket_t descriptor, short events, void *context) {
  (void)descriptor, (void)events;
  run_daemon(context);
}

static void watch_daemon(void *context) {
  http_server *self = context;
  loop *owner = self->inference->loop;
  int descriptor = MHD_get_daemon_info(self->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
  self->wake_up = loop_timer_create(owner, run_daemon, self);
  self->activity =
      event_new(loop_event_base(owner), descriptor, EV_READ | EV_PERSIST, on_activity, self);
  event_add(self->activity, NULL);
}

static status start_daemon(http_server *self) {
  TRY(tls_keys_update(&self->keys, self->options.guard));
  int listener = -1;
  TRY(socket_listen(self->options.address, &listener, &self->port));
  const tls_identity *identity = &self->keys.identity;
  struct MHD_OptionItem secure[] = {
      {MHD_OPTION_HTTPS_MEM_CERT, 0, identity->certificate},
      {MHD_OPTION_HTTPS_MEM_KEY, 0, identity->private_key},
      {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
      {MHD_OPTION_END, 0, NULL},
  };
  unsigned stall_seconds =
      self->options.stall_seconds < 86400 ? 1 + (unsigned)self->options.stall_seconds : 0;
  self->daemon = MHD_start_daemon(
      MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | (identity->certificate ? MHD_USE_TLS : 0), 0, NULL,
      NULL, request_advanced, NULL, MHD_OPTION_LISTEN_SOCKET, listener,  //
      MHD_OPTION_CONNECTION_LIMIT, (unsigned)CONNECTION_LIMIT,           //
      MHD_OPTION_CONNECTION_TIMEOUT, stall_seconds,                      //
      MHD_OPTION_NOTIFY_CONNECTION, connection_changed, self,            //
      MHD_OPTION_URI_LOG_CALLBACK, request_begun, NULL,                  //
      MHD_OPTION_NOTIFY_COMPLETED, request_ended, NULL,                  //
      MHD_OPTION_ARRAY, identity->certificate ? secure : &secure[COUNT_OF(secure) - 1],
      MHD_OPTION_END);
  return self->daemon ? ok() : failure(STATUS_INTERNAL, "the HTTP server did not start");
}

status http_server_create(const http_options *options, service *inference, http_server **out) {
  http_server *self = NEW(http_server);
  self->options = *options;
  self->inference = inference;
  status result = start_daemon(self);
  if (result.code != STATUS_OK) {
    tls_keys_deinit(&self->keys);
    free(self);
    return result;
  }
  self->short_bodies = loop_create();
  self->long_bodies = loop_create();
  loop_invoke(inference->loop, watch_daemon, self);
  *out = self;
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

static void stop_daemon(void *context) {
  http_server *self = context;
  event_free(self->activity);
  loop_timer_destroy(self->wake_up);
  MHD_stop_daemon(self->daemon);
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
  loop_invoke(self->inference->loop, stop_daemon, self);
  loop_destroy(self->short_bodies);
  loop_destroy(self->long_bodies);
  tls_keys_deinit(&self->keys);
  free(self);
}
