// Takes requests off a connection, and refuses those that are too long, too slow or not allowed.
#include <event2/event.h>
#include <poll.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "front/http/errors.h"
#include "front/http/internals.h"

enum { BODY_LIMIT_BYTES = 16 << 20, ALL_BODIES_LIMIT_BYTES = 512 << 20 };

// A request has this long, and a second more for each so many bytes.
enum { GRACE_SECONDS = 5, LEAST_BYTES_PER_SECOND = 16 << 10 };

static const struct {
  const char *verb, *path;  // a path that ends in a slash takes more
  const endpoint *endpoint;
} routes[] = {
    {"POST", "/v1/chat/completions", &chat_endpoint},
    {"POST", "/v1/completions", &completions_endpoint},
    {"GET", "/v1/models", &models_endpoint},
    {"GET", "/v1/models/", &models_endpoint},
    {"POST", "/tokenize", &tokenize_endpoint},
    {"POST", "/detokenize", &detokenize_endpoint},
};

static status too_long(void) {
  return failure(STATUS_INVALID_ARGUMENT, "the body is longer than %d MiB", BODY_LIMIT_BYTES >> 20);
}

// MHD can't respond in the middle of a request, so without TLS the response goes straight out.
static void hang_up_with(const connection *self, unsigned code, status reason) {
  if (self->current && !self->credentials) {
    json_t *error = error_json(&reason);
    char *body = json_dumps(error, JSON_COMPACT);
    char *response = format_string(
        "HTTP/1.1 %u %s\r\nConnection: close\r\nContent-Type: application/json\r\n"
        "Content-Length: %zu\r\n\r\n%s",
        code, MHD_get_reason_phrase_for(code), strlen(body), body);
    send(self->socket, response, strlen(response), MSG_NOSIGNAL | MSG_DONTWAIT);
    free(response);
    free(body);
    json_decref(error);
  }
  shutdown(self->socket, SHUT_RDWR);
}

static void lose_patience(void *context) {
  hang_up_with(context, MHD_HTTP_REQUEST_TIMEOUT,
               failure(STATUS_INVALID_ARGUMENT, "the request arrived too slowly"));
}

static void check_for_hang_up(evutil_socket_t descriptor, short events, void *context) {
  (void)events;
  connection *self = context;
  if (poll(&(struct pollfd){.fd = descriptor, .events = POLLRDHUP}, 1, 0) > 0) {
    exchange_cancel(self->current, failure(STATUS_CANCELLED, "the client has left"));
  }
}

static gnutls_session_t session_of(struct MHD_Connection *handle) {
  return MHD_get_connection_info(handle, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session;
}

static connection *connection_create(http_server *server, struct MHD_Connection *handle) {
  loop *owner = server->inference->loop;
  connection *self = NEW(connection);
  *self = (connection){
      server, handle,
      .socket = MHD_get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd};
  self->patience = loop_timer_create(owner, lose_patience, self);
  loop_timer_start(self->patience, GRACE_SECONDS);
  self->hang_up = event_new(loop_event_base(owner), self->socket, EV_READ | EV_ET | EV_PERSIST,
                            check_for_hang_up, self);
  if (server->keys.latest) {
    status updated = tls_keys_update(&server->keys, server->options.guard);
    if (updated.code != STATUS_OK) log_error("%s", updated.message);
    self->credentials = tls_attach(&server->keys, session_of(handle));
  }
  return self;
}

void connection_changed(void *server, struct MHD_Connection *handle, void **context,
                        enum MHD_ConnectionNotificationCode change) {
  if (change == MHD_CONNECTION_NOTIFY_STARTED) {
    *context = connection_create(server, handle);
    return;
  }
  connection *self = *context;
  if (self->current) exchange_detach(self->current);
  loop_timer_destroy(self->patience);
  event_free(self->hang_up);
  tls_release(self->credentials);
  free(self);
}

static connection *connection_of(struct MHD_Connection *handle) {
  return MHD_get_connection_info(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

void *request_begun(void *unused, const char *uri, struct MHD_Connection *handle) {
  (void)unused, (void)uri;
  connection *self = connection_of(handle);
  if (self->current) exchange_detach(self->current);
  self->current = exchange_create(self);
  loop_timer_start(self->patience, GRACE_SECONDS);
  return NULL;
}

void request_ended(void *unused, struct MHD_Connection *handle, void **context,
                   enum MHD_RequestTerminationCode cause) {
  (void)unused, (void)context, (void)cause;
  connection *self = connection_of(handle);
  event_del(self->hang_up);
  if (self->current) exchange_detach(self->current);
  self->current = NULL;
  loop_timer_start(self->patience, self->server->options.stall_seconds + GRACE_SECONDS);
}

// ---- A request's head

static const char *header(const connection *self, const char *name) {
  const char *value = MHD_lookup_connection_value(self->handle, MHD_HEADER_KIND, name);
  return value ? value : "";
}

static status identify(const connection *self) {
  char name[256];
  call_proof proof = {.authorization = byte_string_of(header(self, "Authorization")),
                      .request_id = byte_string_of(header(self, REQUEST_ID_HEADER))};
  if (self->credentials) proof.common_name = tls_client_name(session_of(self->handle), name);
  TRY(guard_identify(self->server->options.guard, &proof, &self->current->origin));
  // Any web page can make a browser send a form here, but not JSON.
  if (*header(self, "Origin") &&
      strncasecmp(header(self, "Content-Type"), "application/json", 16) != 0) {
    return failure(STATUS_PERMISSION_DENIED, "a web page must send Content-Type: application/json");
  }
  return ok();
}

static void route(exchange *request, const char *verb, const char *path) {
  for (size_t i = 0; i < COUNT_OF(routes); i++) {
    size_t size = strlen(routes[i].path);
    if (strncmp(path, routes[i].path, size) != 0 || (path[size] && path[size - 1] != '/')) continue;
    if (strcmp(verb, routes[i].verb) != 0) {
      exchange_refuse(
          request, MHD_HTTP_METHOD_NOT_ALLOWED,
          failure(STATUS_INVALID_ARGUMENT, "%s takes %s", routes[i].path, routes[i].verb));
      return;
    }
    request->endpoint = routes[i].endpoint;
    request->path_rest = format_string("%s", path + size);
    return;
  }
  exchange_refuse(request, 0, failure(STATUS_NOT_FOUND, "there is nothing at %.100s", path));
}

static void answer_health(exchange *request) {
  if (request->server->healthy && !request->server->draining) {
    request->code = MHD_HTTP_OK;
    append_span(&request->unsent, SPAN("{\"status\":\"ok\"}"));
  } else {
    exchange_refuse(request, 0, failure(STATUS_UNAVAILABLE, "the server is not ready"));
  }
}

// A refused request is still read to its end, or its client might never see why.
static enum MHD_Result read_head(connection *self, const char *verb, const char *path) {
  exchange *request = self->current;
  status allowed = identify(self);
  if (strtoull(header(self, "Content-Length"), NULL, 10) > BODY_LIMIT_BYTES) {
    exchange_refuse(request, MHD_HTTP_CONTENT_TOO_LARGE, too_long());
    return exchange_respond(request);
  }
  if (strcmp(path, "/health") == 0) {
    answer_health(request);
  } else if (allowed.code != STATUS_OK) {
    exchange_refuse(request, 0, allowed);
  } else {
    route(request, verb, path);
  }
  return MHD_YES;
}

// ---- Its body

static enum MHD_Result read_body(connection *self, span data) {
  exchange *request = self->current;
  request->received_bytes += data.size;
  if (request->received_bytes > BODY_LIMIT_BYTES) {
    hang_up_with(self, MHD_HTTP_CONTENT_TOO_LARGE, too_long());
    return MHD_NO;
  }
  double allowed_seconds = GRACE_SECONDS + (double)request->received_bytes / LEAST_BYTES_PER_SECOND;
  double left_seconds = request->started_at + allowed_seconds - clock_seconds();
  loop_timer_start(self->patience, left_seconds > 0 ? left_seconds : 0);
  if (!request->code && self->server->body_bytes > ALL_BODIES_LIMIT_BYTES) {
    exchange_refuse(
        request, 0,
        failure(STATUS_RESOURCE_EXHAUSTED, "too many long requests: retry in a second"));
  }
  if (request->code) return MHD_YES;
  append_span(&request->body, data);
  self->server->body_bytes += data.size;
  return MHD_YES;
}

enum MHD_Result request_advanced(void *unused, struct MHD_Connection *handle, const char *path,
                                 const char *verb, const char *version, const char *data,
                                 size_t *size_bytes, void **context) {
  (void)unused, (void)version;
  connection *self = connection_of(handle);
  exchange *request = self->current;
  if (!*context) {
    *context = request;
    return read_head(self, verb, path);
  }
  if (*size_bytes) {
    span piece = {data, *size_bytes};
    *size_bytes = 0;
    return read_body(self, piece);
  }
  loop_timer_stop(self->patience);
  if (!request->code && !request->is_working && self->server->draining) {
    exchange_refuse(request, 0, failure(STATUS_UNAVAILABLE, "the server is stopping"));
  }
  if (!request->code && !request->is_working) {
    event_add(self->hang_up, NULL);
    exchange_dispatch(request);
  }
  return exchange_respond(request);
}
