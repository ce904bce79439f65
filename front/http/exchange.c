#include "base/numbers.h"
#include "front/http/internals.h"
#include "rpc/request_record.h"

enum {
  QUICK_BYTES = 256 << 10,  // a few milliseconds of JSON
  BACKLOG_LIMIT_BYTES = 256 << 10,
  SLICE_BYTES = 128 << 10,
  TRIM_BYTES = 1 << 20,
  MODEL_NAME_BYTES = 1024,
};

exchange *exchange_create(connection *peer) {
  exchange *self = NEW(exchange);
  self->server = peer->server;
  self->peer = peer;
  self->arrival = peer->started_at;
  self->charge.owner = self;
  LIST_INSERT_HEAD(&self->server->exchanges, self, link);
  self->server->exchange_count++;
  return self;
}

static void free_if_unused(exchange *self) {
  if (self->peer || self->is_working) return;
  http_server *server = self->server;
  quota_set(&server->memory, &self->charge, self->origin.tenant, 0);
  server->trim_is_due |= self->body_bytes + self->held_bytes >= TRIM_BYTES;
  LIST_REMOVE(self, link);
  server->exchange_count--;
  free(self->path_rest);
  free(self->web_origin);
  free(self->model);
  free(self->calls.items);
  free(self);
}

void exchange_detach(exchange *self) {
  self->peer->current = NULL;
  self->peer = NULL;
  self->request = NULL;
  if (self->is_working) exchange_cancel(self, failure(STATUS_CANCELLED, "the client has left"));
  free_if_unused(self);
}

loop *exchange_loop(const exchange *self) {
  return self->server->inference->loop;
}

const char *exchange_path_rest(const exchange *self) {
  return self->path_rest;
}

size_t exchange_body_bytes(const exchange *self) {
  return self->body_bytes;
}

void exchange_set_model(exchange *self, byte_string name) {
  free(self->model);
  self->model = duplicate(name.data, MIN(name.len, MODEL_NAME_BYTES));
}

// ---- Memory

static void update_charge(exchange *self) {
  quota *memory = &self->server->memory;
  size_t size_bytes = self->body_bytes + self->held_bytes;
  if (size_bytes <= UNCHARGED_BYTES || self->refusal.code != STATUS_OK) return;
  if (size_bytes > REQUEST_LIMIT_BYTES) {
    exchange_cancel(self, failure(STATUS_INVALID_ARGUMENT,
                                  "a request and its response may take %d MiB: stream it, or ask "
                                  "for fewer choices, tokens or log-probabilities",
                                  REQUEST_LIMIT_BYTES >> 20));
    return;
  }
  quota_set(memory, &self->charge, self->origin.tenant, size_bytes);
  for (exchange *victim; (victim = quota_victim(memory));) {
    quota_set(memory, &victim->charge, victim->origin.tenant, 0);
    exchange_cancel(
        victim, failure(STATUS_RESOURCE_EXHAUSTED, "too many long requests: retry in a second"));
    if (victim->is_working) continue;
    // It is still arriving, or else its response is leaving.
    victim->request ? evhttp_connection_free(victim->peer->handle)
                    : connection_refuse(victim->peer);
  }
}

void exchange_set_body_bytes(exchange *self, size_t size_bytes) {
  self->body_bytes = size_bytes;
  update_charge(self);
}

status exchange_discount_images(exchange *self, size_t size_bytes) {
  size_t spelled_bytes = size_bytes + size_bytes * 3 / 7;  // in base64, with escapes and line ends
  exchange_set_body_bytes(self, self->body_bytes - MIN(self->body_bytes, spelled_bytes));
  if (self->body_bytes <= TEXT_LIMIT_BYTES) return ok();
  status refusal =
      failure(STATUS_INVALID_ARGUMENT, "the body is longer than %d MiB, apart from images",
              TEXT_LIMIT_BYTES >> 20);
  exchange_refuse(self, HTTP_ENTITYTOOLARGE, refusal);
  return refusal;
}

void exchange_charge(exchange *self, size_t size_bytes) {
  self->held_bytes += size_bytes;
  update_charge(self);
}

// ---- Work off the loop

typedef struct {
  loop *owner;
  const char *tenant;
  loop_task *work, *done;
  void *context;
} offloaded;

static void run_offloaded(void *context) {
  offloaded *job = context;
  job->work(job->context);
  loop_post_for(job->owner, job->tenant, job->done, job->context);
  free(job);
}

void exchange_offload(exchange *self, size_t size_bytes, loop_task *work, loop_task *done,
                      void *context) {
  offloaded *job = NEW(offloaded);
  *job = (offloaded){exchange_loop(self), self->origin.tenant, work, done, context};
  thread_pool_post(self->server->pool, size_bytes <= QUICK_BYTES ? TASK_QUICK : TASK_SLOW,
                   self->origin.tenant, run_offloaded, job);
}

typedef struct {
  exchange *owner;
  struct evbuffer *body;
  void *task;
  status fault;
} reading;

static void read_body(void *context) {
  reading *self = context;
  const http_route *route = self->owner->route;
  size_t size_bytes = evbuffer_get_length(self->body);
  char *text = NEW_ARRAY(char, size_bytes);
  evbuffer_copyout(self->body, text, size_bytes);
  long_body_free(self->body);
  self->task = route->read(route->detail, (span){text, size_bytes}, &self->fault);
  free(text);  // it is still charged, for what it has become
}

static void start_route(void *context) {
  reading *self = context;
  self->owner->route->start(self->task, self->owner, &self->fault);
  free(self);
}

void exchange_start(exchange *self) {
  struct evbuffer *body = evhttp_request_get_input_buffer(self->request);
  self->is_working = true;
  self->server->working_count++;
  exchange_set_body_bytes(self, evbuffer_get_length(body));
  if (self->refusal.code != STATUS_OK) {
    exchange_fail(self, self->refusal);
    return;
  }
  reading *read = NEW(reading);
  *read = (reading){self, .body = evbuffer_new()};
  evbuffer_add_buffer(read->body, body);
  exchange_offload(self, self->body_bytes, read_body, start_route, read);
}

// ---- Calls

status exchange_call(exchange *self, call_options options, call **out) {
  if (self->refusal.code != STATUS_OK) {
    if (options.takes_request) message_free((message *)options.request);
    return self->refusal;
  }
  self->origin.is_local = true;
  options.origin = &self->origin;
  TRY(call_start(self->server->inference, &options, out));
  ARRAY_PUSH(&self->calls, *out);
  if (self->is_backed_up) call_pause(*out, true);
  return ok();
}

void exchange_forget(exchange *self, const call *ended) {
  for (size_t i = 0; i < self->calls.count; i++) {
    if (self->calls.items[i] == ended)
      self->calls.items[i] = self->calls.items[--self->calls.count];
  }
}

void exchange_cancel(exchange *self, status reason) {
  if (self->refusal.code != STATUS_OK) return;
  self->refusal = reason;
  for (size_t i = 0; i < self->calls.count; i++) call_cancel(self->calls.items[i], reason);
}

void exchange_refuse(exchange *self, int http_status, status reason) {
  if (self->refusal.code == STATUS_OK) self->refusal_status = http_status;
  exchange_cancel(self, reason);
}

void exchange_note_backlog(exchange *self, size_t size_bytes) {
  bool is_backed_up = size_bytes > (self->is_backed_up ? 0 : BACKLOG_LIMIT_BYTES);
  if (is_backed_up == self->is_backed_up) return;
  self->is_backed_up = is_backed_up;
  for (size_t i = 0; i < self->calls.count; i++) call_pause(self->calls.items[i], is_backed_up);
}

// ---- The response

int http_status_of(status_code code) {
  switch (code) {
    case STATUS_INVALID_ARGUMENT:
    case STATUS_FAILED_PRECONDITION:
    case STATUS_UNIMPLEMENTED:
    case STATUS_OUT_OF_RANGE:
      return HTTP_BADREQUEST;
    case STATUS_UNAUTHENTICATED:
      return HTTP_UNAUTHORIZED;
    case STATUS_PERMISSION_DENIED:
      return HTTP_FORBIDDEN;
    case STATUS_NOT_FOUND:
      return HTTP_NOTFOUND;
    case STATUS_RESOURCE_EXHAUSTED:
      return HTTP_TOO_MANY_REQUESTS;
    case STATUS_CANCELLED:
      return HTTP_CLIENT_CLOSED_REQUEST;
    case STATUS_UNAVAILABLE:
      return HTTP_SERVUNAVAIL;
    case STATUS_DEADLINE_EXCEEDED:
      return HTTP_GATEWAY_TIMEOUT;
    default:
      return HTTP_INTERNAL;
  }
}

static void record(const exchange *self, status_code code, int http_status) {
  request_record_end(&(request_record){
      .api = self->route->api,
      .model = byte_string_of(self->model ? self->model : ""),
      .origin = &self->origin,
      .arrival = self->arrival,
      .code = code,
      .http_status = http_status,
  });
}

static void add_headers(const exchange *self, int http_status, struct evkeyvalq *headers) {
  evhttp_add_header(headers, "Content-Type",
                    self->is_streaming ? "text/event-stream" : "application/json");
  if (*self->origin.request_id)
    evhttp_add_header(headers, REQUEST_ID_HEADER, self->origin.request_id);
  if (self->is_streaming) {
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_add_header(headers, "X-Accel-Buffering", "no");  // or nginx holds events back
  }
  if (http_status == HTTP_UNAUTHORIZED) evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
  if (http_status == HTTP_TOO_MANY_REQUESTS)
    evhttp_add_header(headers, RETRY_HEADER, RETRY_SECONDS);
  if (self->server->origins.origins) evhttp_add_header(headers, "Vary", "Origin");
  if (self->web_origin) {
    evhttp_add_header(headers, "Access-Control-Allow-Origin", self->web_origin);
    evhttp_add_header(headers, "Access-Control-Expose-Headers",
                      REQUEST_ID_HEADER ", " RETRY_HEADER);
  }
}

typedef struct {
  thread_pool *pool;
  char *bytes;
} lent_bytes;

// Unmapping many megabytes would hold up the loop.
static void free_off_loop(const void *last_slice, size_t size_bytes, void *context) {
  (void)last_slice, (void)size_bytes;
  lent_bytes *lent = context;
  thread_pool_post(lent->pool, TASK_QUICK, "", free, lent->bytes);
  free(lent);
}

// The server's scratch buffer, with the bytes in it. OpenSSL is given a whole slice at a time.
static struct evbuffer *take_bytes(const exchange *self, byte_array *bytes) {
  struct evbuffer *buffer = self->server->scratch;
  if (bytes->count <= SLICE_BYTES) {
    if (bytes->count) evbuffer_add(buffer, bytes->items, bytes->count);
    bytes->count = 0;
    return buffer;
  }
  size_t at = 0;
  for (; at + SLICE_BYTES < bytes->count; at += SLICE_BYTES) {
    evbuffer_add_reference(buffer, bytes->items + at, SLICE_BYTES, NULL, NULL);
  }
  lent_bytes *lent = duplicate(&(lent_bytes){self->server->pool, bytes->items}, sizeof *lent);
  evbuffer_add_reference(buffer, bytes->items + at, bytes->count - at, free_off_loop, lent);
  *bytes = (byte_array){0};
  return buffer;
}

static void send_whole(exchange *self, int http_status, byte_array *body) {
  if (self->request) {
    // evhttp would send a body in answer to HEAD.
    if (evhttp_request_get_command(self->request) == EVHTTP_REQ_HEAD) body->count = 0;
    evhttp_send_reply(self->request, http_status, NULL, take_bytes(self, body));
    connection_await_output(self->peer);
  }
  free(body->items);
  *body = (byte_array){0};
}

void exchange_respond(exchange *self, int http_status, byte_array *body) {
  if (self->request)
    add_headers(self, http_status, evhttp_request_get_output_headers(self->request));
  send_whole(self, http_status, body);
}

int exchange_write_refusal(exchange *self, struct evkeyvalq *headers, byte_array *body) {
  int http_status =
      self->refusal_status ? self->refusal_status : http_status_of(self->refusal.code);
  record(self, self->refusal.code, http_status);
  if (headers) add_headers(self, http_status, headers);
  self->route->write_error(body, &self->refusal);
  return http_status;
}

static void end_work(exchange *self) {
  self->is_working = false;
  self->server->working_count--;
  free_if_unused(self);
}

void exchange_fail(exchange *self, status reason) {
  exchange_cancel(self, reason);
  byte_array body = {0};
  struct evkeyvalq *headers =
      self->request ? evhttp_request_get_output_headers(self->request) : NULL;
  send_whole(self, exchange_write_refusal(self, headers, &body), &body);
  end_work(self);
}

void exchange_answer(exchange *self, byte_array *body) {
  if (body->count > self->held_bytes) exchange_charge(self, body->count - self->held_bytes);
  if (self->refusal.code != STATUS_OK) {
    thread_pool_post(self->server->pool, TASK_QUICK, "", free, body->items);
    *body = (byte_array){0};
    exchange_fail(self, self->refusal);
    return;
  }
  record(self, STATUS_OK, HTTP_OK);
  exchange_respond(self, HTTP_OK, body);
  end_work(self);
}

void exchange_send(exchange *self, byte_array *events) {
  if (!events->count) return;
  bool begins = !self->is_streaming;
  self->is_streaming = true;
  if (!self->request) {
    events->count = 0;
    return;
  }
  if (begins) {
    add_headers(self, HTTP_OK, evhttp_request_get_output_headers(self->request));
    evhttp_send_reply_start(self->request, HTTP_OK, NULL);
  }
  evhttp_send_reply_chunk(self->request, take_bytes(self, events));
}

bool exchange_is_streaming(const exchange *self) {
  return self->is_streaming;
}

void exchange_end_stream(exchange *self, status_code result) {
  record(self, result, HTTP_OK);
  if (self->request) evhttp_send_reply_end(self->request);
  if (self->peer) connection_await_output(self->peer);  // unless that has ended it
  end_work(self);
}
