#include "front/admin/admin.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <stdatomic.h>
#include <string.h>

#include "base/loop.h"
#include "base/memory.h"
#include "base/metrics.h"
#include "base/socket.h"
#include "front/http/origins.h"

enum { HEADER_LIMIT_BYTES = 8192, IDLE_SECONDS = 10, HTTP_FORBIDDEN = 403 };

struct admin {
  loop *loop;
  struct evhttp *http;
  int listener;  // which `http` closes
  int port;
  origin_policy origins;
  atomic_bool live, ready;
};

static void respond(struct evhttp_request *request, int code, const char *text) {
  evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                    "text/plain; version=0.0.4; charset=utf-8");
  evbuffer_add(evhttp_request_get_output_buffer(request), text, strlen(text));
  evhttp_send_reply(request, code, NULL, NULL);
}

// Only /metrics checks Host and Origin. The probes reveal nothing, and a load balancer may send
// them with any Host.
static void answer_metrics(const admin *self, struct evhttp_request *request) {
  status allowed = origin_check_keyless(&self->origins, evhttp_request_get_input_headers(request));
  char *text = allowed.code == STATUS_OK ? metrics_text() : format_string("%s\n", allowed.message);
  respond(request, allowed.code == STATUS_OK ? HTTP_OK : HTTP_FORBIDDEN, text);
  free(text);
}

static void answer(struct evhttp_request *request, void *context) {
  admin *self = context;
  const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
  if (strcmp(path, "/livez") == 0) {
    bool live = self->live;
    respond(request, live ? HTTP_OK : HTTP_SERVUNAVAIL, live ? "live\n" : "not live\n");
  } else if (strcmp(path, "/readyz") == 0) {
    bool ready = self->ready;
    respond(request, ready ? HTTP_OK : HTTP_SERVUNAVAIL, ready ? "ready\n" : "not ready\n");
  } else if (strcmp(path, "/metrics") == 0) {
    answer_metrics(self, request);
  } else {
    respond(request, HTTP_NOTFOUND, "this port serves /livez, /readyz and /metrics\n");
  }
}

static void open_http(void *context) {
  admin *self = context;
  self->http = evhttp_new(loop_event_base(self->loop));
  evhttp_set_allowed_methods(self->http, EVHTTP_REQ_GET);
  evhttp_set_max_headers_size(self->http, HEADER_LIMIT_BYTES);
  evhttp_set_max_body_size(self->http, 0);
  evhttp_set_timeout(self->http, IDLE_SECONDS);
  evhttp_set_gencb(self->http, answer, self);
  evhttp_accept_socket(self->http, self->listener);
}

status admin_create(const char *address, const char *allowed_hosts, admin **out) {
  int listener, port;
  TRY(socket_listen(address, &listener, &port));
  admin *self = *out = NEW(admin);
  *self = (admin){.loop = loop_create(),
                  .listener = listener,
                  .port = port,
                  .live = true,
                  .origins = origin_policy_of(address, allowed_hosts, NULL)};
  loop_invoke(self->loop, open_http, self);
  return ok();
}

static void close_http(void *http) {
  evhttp_free(http);
}

void admin_destroy(admin *self) {
  if (!self) return;
  loop_invoke(self->loop, close_http, self->http);
  loop_destroy(self->loop);
  free(self);
}

int admin_port(const admin *self) {
  return self->port;
}

void admin_set_live(admin *self, bool live) {
  self->live = live;
}

void admin_set_ready(admin *self, bool ready) {
  self->ready = ready;
}
