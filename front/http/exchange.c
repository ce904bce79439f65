#include "base/clock.h"
#include "base/json_input.h"
#include "base/numbers.h"
#include "front/http/errors.h"
#include "front/http/internals.h"

enum { SHORT_BODY_BYTES = 64 << 10, BACKLOG_LIMIT_BYTES = 256 << 10, BLOCK_BYTES = 4 << 10 };

exchange *exchange_create(connection *peer) {
  exchange *self = NEW(exchange);
  self->server = peer->server;
  self->peer = peer;
  self->started_at = clock_seconds();
  LIST_INSERT_HEAD(&self->server->exchanges, self, link);
  self->server->exchange_count++;
  return self;
}

static void free_if_unused(exchange *self) {
  if (self->peer || self->is_working) return;
  LIST_REMOVE(self, link);
  self->server->body_bytes -= self->body.count;
  self->server->exchange_count--;
  free(self->path_rest);
  free(self->body.items);
  free(self->calls.items);
  free(self->unsent.items);
  free(self);
}

void exchange_detach(exchange *self) {
  self->peer = NULL;
  if (self->is_working) exchange_cancel(self, failure(STATUS_CANCELLED, "the client has left"));
  free_if_unused(self);
}

const char *exchange_path_rest(const exchange *self) {
  return self->path_rest;
}

// ---- The endpoint's start

typedef struct {
  exchange *owner;
  status fault;
} reading;

static void start_endpoint(void *context) {
  reading *read = context;
  read->owner->endpoint->start(read->owner->task, read->owner, &read->fault);
  free(read);
}

static void read_request(void *context) {
  reading *read = context;
  exchange *self = read->owner;
  json_t *body = NULL;
  if (self->body.count) read->fault = json_parse_input(self->body.items, self->body.count, &body);
  free(self->body.items);  // it still counts, for what it has become
  self->body.items = NULL;
  fields top = fields_of_body(body, &read->fault);
  self->task = self->endpoint->read(&top);
  fields_finish(&top);
  json_decref(body);
  loop_post(self->server->inference->loop, start_endpoint, read);
}

void exchange_dispatch(exchange *self) {
  http_server *server = self->server;
  self->is_working = true;
  server->working_count++;
  self->helper = self->body.count <= SHORT_BODY_BYTES ? server->short_bodies : server->long_bodies;
  reading *read = NEW(reading);
  read->owner = self;
  loop_post(self->helper, read_request, read);
}

// ---- Its calls

status exchange_clean_up(exchange *self, call_options options) {
  options.origin = &self->origin;
  return call_start(self->server->inference, &options, NULL);
}

status exchange_call(exchange *self, call_options options, call **out) {
  TRY(self->refusal);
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

static void apply_back_pressure(exchange *self) {
  bool is_backed_up = self->unsent.count > BACKLOG_LIMIT_BYTES;
  if (is_backed_up == self->is_backed_up) return;
  self->is_backed_up = is_backed_up;
  for (size_t i = 0; i < self->calls.count; i++) call_pause(self->calls.items[i], is_backed_up);
}

// ---- The response

static int append_dumped(const char *text, size_t size, void *out) {
  append_span(out, (span){text, size});
  return 0;
}

// Nine digits hold a float.
void append_json(byte_array *out, json_t *value) {
  json_dump_callback(value, append_dumped, out, JSON_COMPACT | JSON_REAL_PRECISION(9));
  json_decref(value);
}

static void wake(exchange *self) {
  if (self->is_suspended && self->peer) MHD_resume_connection(self->peer->handle);
  self->is_suspended = false;
}

static void suspend(exchange *self) {
  self->is_suspended = true;
  MHD_suspend_connection(self->peer->handle);
}

static void end_work(exchange *self) {
  wake(self);
  self->is_working = false;
  self->server->working_count--;
  free_if_unused(self);
}

void exchange_refuse(exchange *self, unsigned code, status reason) {
  self->code = code ? code : error_http_code(reason.code);
  append_json(&self->unsent, error_json(&reason));
}

void exchange_send(exchange *self, json_t *event) {
  self->code = MHD_HTTP_OK;
  self->is_stream = true;
  append_span(&self->unsent, SPAN("data: "));
  append_json(&self->unsent, event);
  append_span(&self->unsent, SPAN("\n\n"));
  apply_back_pressure(self);
  wake(self);
}

void exchange_end_stream(exchange *self) {
  append_span(&self->unsent, SPAN("data: [DONE]\n\n"));
  end_work(self);
}

void exchange_fail(exchange *self, status reason) {
  if (self->is_stream) {
    exchange_send(self, error_json(&reason));
  } else {
    exchange_refuse(self, 0, reason);
  }
  end_work(self);
}

static void send_answer(void *context) {
  exchange *self = context;
  self->code = MHD_HTTP_OK;
  end_work(self);
}

static void write_answer(void *context) {
  exchange *self = context;
  self->write(self->task, &self->unsent);
  loop_post(self->server->inference->loop, send_answer, self);
}

void exchange_answer(exchange *self, body_writer *write, void *context) {
  self->write = write;
  self->task = context;
  loop_post(self->helper, write_answer, self);
}

static ssize_t read_unsent(void *context, uint64_t position, char *room, size_t room_bytes) {
  (void)position;
  exchange *self = context;
  size_t size = MIN(room_bytes, self->unsent.count - self->sent_bytes);
  if (!size && !self->is_working) return MHD_CONTENT_READER_END_OF_STREAM;
  if (!size) suspend(self);
  memcpy(room, self->unsent.items + self->sent_bytes, size);
  self->sent_bytes += size;
  if (self->sent_bytes == self->unsent.count) self->sent_bytes = self->unsent.count = 0;
  apply_back_pressure(self);
  return (ssize_t)size;
}

static void add_headers(const exchange *self, struct MHD_Response *response) {
  MHD_add_response_header(response, "Content-Type",
                          self->is_stream ? "text/event-stream" : "application/json");
  MHD_add_response_header(response, REQUEST_ID_HEADER, self->origin.request_id);
  if (self->is_stream) {
    MHD_add_response_header(response, "Cache-Control", "no-cache");
    MHD_add_response_header(response, "X-Accel-Buffering", "no");  // or nginx holds events back
  }
  if (self->code == MHD_HTTP_UNAUTHORIZED) {
    MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
  }
  if (self->code == MHD_HTTP_TOO_MANY_REQUESTS) {
    MHD_add_response_header(response, RETRY_HEADER, RETRY_SECONDS);
  }
}

enum MHD_Result exchange_respond(exchange *self) {
  if (!self->code) {
    suspend(self);
    return MHD_YES;
  }
  struct MHD_Response *response =
      self->is_stream
          ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, BLOCK_BYTES, read_unsent, self,
                                              NULL)
          : MHD_create_response_from_buffer_static(self->unsent.count, self->unsent.items);
  add_headers(self, response);
  enum MHD_Result queued = MHD_queue_response(self->peer->handle, self->code, response);
  MHD_destroy_response(response);
  return queued;
}
