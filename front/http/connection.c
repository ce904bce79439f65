// Watches the bytes of a connection, and refuses requests that are too long, too slow or not
// allowed.
//
// libevent's evhttp does the parsing, but hands over a request only once its whole body is in
// memory. So this file watches the connection's input and output buffers. It copies each request's
// head, and from that authenticates a long request before the body has all been read.
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <strings.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "front/http/internals.h"

// A request must arrive within the grace period, plus the time that its bytes take at this rate.
enum { GRACE_SECONDS = 5, LEAST_BYTES_PER_SECOND = 16 << 10 };

enum { WRITE_BYTES = 256 << 10 };  // in one turn of the loop

// ---- A request that is still arriving

// Adds the last `size` bytes of the input to the copy of the head, up to its blank line.
static void copy_head(connection *self, struct evbuffer *input, size_t size) {
  byte_array *head = &self->head;
  size_t searched = head->count - MIN(head->count, 2);
  struct evbuffer_ptr from;
  evbuffer_ptr_set(input, &from, evbuffer_get_length(input) - size, EVBUFFER_PTR_SET);
  size = MIN(size, HEAD_LIMIT_BYTES - head->count);
  ARRAY_RESERVE(head, size + 1);
  head->count += evbuffer_copyout_from(input, &from, head->items + head->count, size);
  head->items[head->count] = '\0';
  for (char *end = head->items + searched; !self->has_head && (end = strchr(end, '\n')); end++) {
    size_t blank = end[1] == '\n' ? 1 : end[1] == '\r' && end[2] == '\n' ? 2 : 0;
    if (!blank) continue;
    head->count = end + 1 + blank - head->items;
    head->items[head->count] = '\0';
    self->has_head = true;
  }
}

// The rest of the head after `start`, or "".
static const char *head_after(const connection *self, const char *start) {
  const char *line = self->has_head ? strcasestr(self->head.items, start) : NULL;
  return line ? line + strlen(start) : "";
}

static size_t declared_bytes(const connection *self) {
  return strtoull(head_after(self, "\nContent-Length:"), NULL, 10);
}

// evhttp can disagree only on a request that is not plainly framed, which ends its connection.
static bool is_chunked(const connection *self) {
  return strcasestr(head_after(self, "\nTransfer-Encoding:"), "chunked");
}

static void admit_from_copy(connection *self) {
  char *text = duplicate(self->head.items, self->head.count), *rest = text;
  char *target = strsep(&rest, "\n");
  const char *verb = strsep(&target, " ");
  char *path = evhttp_uridecode(target ? strsep(&target, " ?") : "", 0, NULL);
  struct evkeyvalq headers = TAILQ_HEAD_INITIALIZER(headers);
  for (char *line; (line = strsep(&rest, "\n"));) {
    const char *name = strsep(&line, ":");
    if (line) evhttp_add_header(&headers, name, strsep(&(char *){line + strspn(line, " ")}, "\r"));
  }
  self->current = exchange_create(self);
  exchange_admit(self->current, verb, path, &headers);
  evhttp_clear_headers(&headers);
  free(path);
  free(text);
}

// evhttp may pass this its own context.
static void discard_input(struct bufferevent *socket, void *unused) {
  (void)unused;
  struct evbuffer *input = bufferevent_get_input(socket);
  evbuffer_drain(input, evbuffer_get_length(input));
}

static void drop_body(connection *self) {
  struct evbuffer *dropped = evbuffer_new();
  evbuffer_add_buffer(dropped, bufferevent_get_input(self->socket));
  chunks_end(&self->chunks, dropped);
  long_body_drop(dropped, self->server->pool);
}

// Takes reading and writing from evhttp, which still closes the connection when the peer does.
static void set_reader(connection *self, bufferevent_data_cb reader) {
  bufferevent_event_cb on_event;
  bufferevent_getcb(self->socket, NULL, NULL, &on_event, NULL);
  bufferevent_setcb(self->socket, reader, NULL, on_event, self->handle);
  bufferevent_enable(self->socket, EV_READ);
}

// The rest of the request is still read, or its client might never see the response.
void connection_refuse(connection *self) {
  struct evkeyvalq headers = TAILQ_HEAD_INITIALIZER(headers);
  byte_array body = {0};
  int http_status = exchange_write_refusal(self->current, &headers, &body);
  exchange_detach(self->current);
  self->state = CONNECTION_CLOSING;
  set_reader(self, discard_input);
  drop_body(self);
  struct evbuffer *output = bufferevent_get_output(self->socket);
  evbuffer_add_printf(output, "HTTP/1.1 %d Refused\r\nConnection: close\r\nContent-Length: %zu\r\n",
                      http_status, body.count);
  const struct evkeyval *each;
  TAILQ_FOREACH(each, &headers, next) {
    evbuffer_add_printf(output, "%s: %s\r\n", each->key, each->value);
  }
  evbuffer_add_printf(output, "\r\n%.*s", (int)body.count, body.items);
  bufferevent_enable(self->socket, EV_WRITE);
  loop_timer_start(self->timeout, GRACE_SECONDS);
  evhttp_clear_headers(&headers);
  free(body.items);
}

static void on_timeout(void *context) {
  connection *self = context;
  if (self->state != CONNECTION_RECEIVING || !self->received_bytes) {
    evhttp_connection_free(self->handle);
    return;
  }
  if (!self->current) admit_from_copy(self);
  exchange_refuse(self->current, HTTP_REQUEST_TIMEOUT,
                  failure(STATUS_DEADLINE_EXCEEDED, "the request arrived too slowly"));
  connection_refuse(self);
}

static void note_arrival(connection *self, struct evbuffer *input, size_t size) {
  double now = clock_seconds();
  if (!self->received_bytes) self->started_at = now;
  self->received_bytes += size;
  size_t unread_head_bytes = 0;
  if (!self->has_head) {
    copy_head(self, input, size);
    if (is_chunked(self)) {
      chunks_begin(&self->chunks);
      unread_head_bytes = evbuffer_get_length(input) - (self->received_bytes - self->head.count);
    }
  }
  if (self->chunks.state == CHUNKS_OPEN) {
    evbuffer_cb_clear_flags(input, self->input_watch, EVBUFFER_CB_ENABLED);
    chunks_take(&self->chunks, input, unread_head_bytes);
    evbuffer_cb_set_flags(input, self->input_watch, EVBUFFER_CB_ENABLED);
  }
  size_t credited = MIN(self->received_bytes, BODY_LIMIT_BYTES);
  double allowed_seconds = GRACE_SECONDS + (double)credited / LEAST_BYTES_PER_SECOND;
  loop_timer_start(self->timeout, self->started_at + allowed_seconds - now);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context) {
  connection *self = context;
  if (!change->n_added || self->state == CONNECTION_ANSWERING) return;
  if (self->state == CONNECTION_CLOSING) {
    if (self->received_bytes < BODY_LIMIT_BYTES) loop_timer_start(self->timeout, GRACE_SECONDS);
    self->received_bytes += change->n_added;
    return;
  }
  note_arrival(self, input, change->n_added);
  size_t body_bytes = self->received_bytes - self->head.count;
  bool is_too_long = MAX(body_bytes, self->current ? 0 : declared_bytes(self)) > BODY_LIMIT_BYTES;
  bool is_malformed = self->chunks.state == CHUNKS_MALFORMED;
  if (body_bytes <= UNCHARGED_BYTES && !is_too_long && !is_malformed) return;
  if (!self->current) admit_from_copy(self);
  if (is_malformed) {
    exchange_refuse(self->current, HTTP_BADREQUEST,
                    failure(STATUS_INVALID_ARGUMENT, "a chunk of the body has no valid size"));
  } else if (is_too_long) {
    exchange_refuse(
        self->current, HTTP_ENTITYTOOLARGE,
        failure(STATUS_INVALID_ARGUMENT, "the body is longer than %d MiB", BODY_LIMIT_BYTES >> 20));
  }
  if (self->current->refusal.code != STATUS_OK) {
    connection_refuse(self);
  } else {
    if (!self->chunks.data) long_body_make_room(input, change->n_added);
    exchange_set_body_bytes(self->current, body_bytes);
  }
}

// ---- A whole request

static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *context) {
  connection *self = context;
  if (self->state != CONNECTION_ANSWERING) return;
  size_t backlog_bytes = evbuffer_get_length(output);
  if (!backlog_bytes) {
    loop_timer_stop(self->timeout);
  } else if (change->n_deleted || !change->orig_size) {
    loop_timer_start(self->timeout, self->server->options.stall_seconds);
  }
  exchange_note_backlog(self->current, backlog_bytes);
}

static _Atomic bufferevent_data_cb evhttp_on_written;  // the same for every connection

static void on_written(struct bufferevent *socket, void *handle) {
  if (!evbuffer_get_length(bufferevent_get_output(socket))) evhttp_on_written(socket, handle);
}

// Under TLS, the write callback can come late. evhttp would take the callback of an earlier write
// for the end of the response, and never send the rest. So it is passed on only once the output is
// empty.
void connection_await_output(connection *self) {
  bufferevent_data_cb writer;
  bufferevent_event_cb on_event;
  bufferevent_getcb(self->socket, NULL, &writer, &on_event, NULL);
  evhttp_on_written = writer;
  bufferevent_setcb(self->socket, NULL, on_written, on_event, self->handle);
}

static void on_answered(struct evhttp_request *request, void *context) {
  (void)request;
  connection *self = context;
  exchange_detach(self->current);
  self->state = CONNECTION_RECEIVING;
  self->received_bytes = self->head.count = 0;
  self->has_head = false;
  bufferevent_setwatermark(self->socket, EV_READ, 0, 0);
  loop_timer_start(self->timeout, self->server->options.stall_seconds);
  struct evbuffer *input = bufferevent_get_input(self->socket);
  if (evbuffer_get_length(input)) note_arrival(self, input, evbuffer_get_length(input));
}

static const char *verb_of(const struct evhttp_request *request) {
  switch (evhttp_request_get_command(request)) {
    case EVHTTP_REQ_GET:
      return "GET";
    case EVHTTP_REQ_POST:
      return "POST";
    case EVHTTP_REQ_OPTIONS:
      return "OPTIONS";
    default:
      return "";
  }
}

// Whether the request's length is unambiguous. If it is not, a proxy might disagree with evhttp on
// where it ends (request smuggling), so the connection is closed after the response.
static bool is_plainly_framed(const char *verb, const struct evkeyvalq *headers) {
  int count = 0;
  const struct evkeyval *each;
  TAILQ_FOREACH(each, headers, next) {
    bool is_coding = strcasecmp(each->key, "Transfer-Encoding") == 0;
    if (is_coding && strcasecmp(each->value, "chunked") != 0) return false;
    count += is_coding || strcasecmp(each->key, "Content-Length") == 0;
  }
  return count <= (*verb != '\0');
}

void connection_dispatch(struct evhttp_request *request, void *server) {
  struct evhttp_connection *handle = evhttp_request_get_connection(request);
  connection *self =
      map_get(&((http_server *)server)->connections, (void *)&handle, sizeof(void *));
  if (self->current) exchange_detach(self->current);  // it was admitted from the copy
  self->state = CONNECTION_ANSWERING;
  self->current = exchange_create(self);
  self->current->request = request;
  chunks_end(&self->chunks, evhttp_request_get_input_buffer(request));
  loop_timer_stop(self->timeout);
  evhttp_request_set_on_complete_cb(request, on_answered, self);
  // Reading goes on, to notice a client that leaves.
  bufferevent_setwatermark(self->socket, EV_READ, 0, UNCHARGED_BYTES);
  set_reader(self, NULL);

  const char *verb = verb_of(request),
             *raw = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
  const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
  if (!is_plainly_framed(verb, headers)) {
    evhttp_add_header(evhttp_request_get_output_headers(request), "Connection", "close");
  }
  char *path = evhttp_uridecode(raw ? raw : "", 0, NULL);
  exchange_admit(self->current, verb, path, headers);
  exchange_serve(self->current, verb, path);
  free(path);
}

// ---- Opening and closing

static void on_closed(struct evhttp_connection *handle, void *context) {
  (void)handle;
  connection *self = context;
  if (self->current) {
    // evhttp lets go of a request that is not yet answered if it finds the connection broken.
    struct evhttp_request *request = self->current->request;
    if (request && !evhttp_request_get_connection(request)) evhttp_request_free(request);
    exchange_detach(self->current);
  }
  evbuffer_remove_cb(bufferevent_get_input(self->socket), on_input, self);
  evbuffer_remove_cb(bufferevent_get_output(self->socket), on_output, self);
  drop_body(self);
  map_remove(&self->server->connections, (void *)&self->handle, sizeof(void *));
  self->server->connection_count--;
  loop_timer_destroy(self->timeout);
  free(self->client_chain);
  free(self->head.items);
  free(self);
}

// Runs once evhttp has made its connection, and before the loop reads from it. That connection is
// the context of the socket's callbacks, which are cleared if evhttp has dropped it already.
static void adopt(evutil_socket_t unused, short events, void *context) {
  (void)unused, (void)events;
  connection *self = context;
  http_server *server = self->server;
  bufferevent_getcb(self->socket, NULL, NULL, NULL, (void **)&self->handle);
  bufferevent_decref(self->socket);
  if (!self->handle) {
    server->connection_count--;
    free(self);
    return;
  }
  evhttp_connection_set_closecb(self->handle, on_closed, self);
  self->input_watch = evbuffer_add_cb(bufferevent_get_input(self->socket), on_input, self);
  evbuffer_add_cb(bufferevent_get_output(self->socket), on_output, self);
  bufferevent_set_max_single_write(self->socket, WRITE_BYTES);
  self->timeout = loop_timer_create(server->inference->loop, on_timeout, self);
  loop_timer_start(self->timeout, GRACE_SECONDS);
  map_put(&server->connections, (void *)&self->handle, sizeof(void *), self);
}

static struct bufferevent *secure_socket(struct event_base *base, http_server *server) {
  status updated = tls_keys_update(&server->keys, server->options.guard);
  if (updated.code != STATUS_OK) log_error("%s", updated.message);
  struct bufferevent *socket = bufferevent_openssl_socket_new(
      base, -1, SSL_new(server->keys.context), BUFFEREVENT_SSL_ACCEPTING, BEV_OPT_CLOSE_ON_FREE);
  bufferevent_openssl_set_allow_dirty_shutdown(socket, 1);
  bufferevent_set_rate_limit(socket, server->tls_pace);
  return socket;
}

struct bufferevent *connection_open(struct event_base *base, void *context) {
  http_server *server = context;
  connection *self = NEW(connection);
  self->server = server;
  self->socket = server->keys.context ? secure_socket(base, server)
                                      : bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
  bufferevent_incref(self->socket);
  event_base_once(base, -1, EV_TIMEOUT, adopt, self, NULL);
  if (++server->connection_count >= CONNECTION_LIMIT) evconnlistener_disable(server->listener);
  return self->socket;
}
