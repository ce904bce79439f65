#include "rpc/grpc/server_call.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "rpc/inference.h"
#include "rpc/request_record.h"

COUNTER(grpc_errors_total, "gRPC calls that the server ended with an error.");
COUNTER(grpc_stalls_total, "gRPC calls ended because the peer stopped reading or writing.");

enum { LARGE_MESSAGE_BYTES = 64 << 10, MODEL_LIMIT_BYTES = 1024 };

typedef struct {
  server_call_options options;
  call *running;
  status result;  // of the latest call
  double arrival;
  byte_string model;  // that it asked for

  // At most one step is in flight: a read, a conversion, a write or the status.
  completion step;
  bool stepping;
  loop_timer *stall;
  grpc_byte_buffer *buffer;
  message *unpacked;
  loop_task *conversion;
  grpc_metadata request_id, retry_hints[2];
  bool large;
  bool wants_request, sent_headers, sent_status;

  upload reading;
  quota_holder open, reply;
  bool was_evicted;

  completion closing;
  int cancelled;
  bool closed;
} server_call;

static void advance(server_call *self);

static void start_step(server_call *self, grpc_op operation, loop_task *then) {
  grpc_op operations[] = {
      operation,
      {.op = GRPC_OP_SEND_INITIAL_METADATA,
       .data.send_initial_metadata = {.count = 1, .metadata = &self->request_id}},
  };
  bool with_headers = !self->sent_headers && operation.op != GRPC_OP_RECV_MESSAGE;
  self->sent_headers |= with_headers;
  self->stepping = true;
  self->step = (completion){.task = then, .context = self};
  loop_timer_start(self->stall, self->options.stall_seconds);
  wire_start(self->options.rpc, operations, with_headers ? 2 : 1, &self->step);
}

static void end_step(server_call *self) {
  self->stepping = false;
  loop_timer_stop(self->stall);
}

static void convert_on_helper(void *context) {
  server_call *self = context;
  self->conversion(self);
  loop_post(self->options.loop, self->step.task, self);
}

// Turns `buffer` into `unpacked` or back, on the helper's thread if that would hold up the loop.
static void convert(server_call *self, loop_task *conversion, loop_task *then) {
  if (!self->large) {
    conversion(self);
    then(self);
    return;
  }
  self->stepping = true;
  self->conversion = conversion;
  self->step.task = then;
  loop_post(self->options.helper, convert_on_helper, self);
}

static void on_stall(void *context) {
  server_call *self = context;
  metric_add(&grpc_stalls_total, 1);
  grpc_call_cancel_with_status(self->options.rpc, GRPC_STATUS_DEADLINE_EXCEEDED,
                               "the client stopped reading or writing", NULL);
}

static void hold(server_call *self, quota *limit, quota_holder *holder, size_t amount) {
  holder->owner = self;
  quota_set(limit, holder, self->options.origin.tenant, amount);
}

static void release_limits(server_call *self) {
  server_limits *limits = self->options.limits;
  hold(self, &limits->calls, &self->open, 0);
  hold(self, &limits->reply_bytes, &self->reply, 0);
  uploads_leave(limits->uploads, &self->reading);
}

// Ends the call, whatever it is doing, to make room for another.
static void evict(server_call *self, const char *why) {
  release_limits(self);
  self->was_evicted = true;
  grpc_call_cancel_with_status(self->options.rpc, GRPC_STATUS_RESOURCE_EXHAUSTED, why, NULL);
}

static void on_written(void *context) {
  server_call *self = context;
  end_step(self);
  hold(self, &self->options.limits->reply_bytes, &self->reply, 0);
  grpc_byte_buffer_destroy(self->buffer);
  self->buffer = NULL;
  if (self->running && self->step.succeeded) call_pause(self->running, false);
  advance(self);
}

static grpc_metadata constant_header(const char *name, const char *value) {
  return (grpc_metadata){.key = grpc_slice_from_static_string(name),
                         .value = grpc_slice_from_static_string(value)};
}

static void record(const server_call *self, status_code code) {
  if (!self->options.recorded && self->options.refusal.code == STATUS_OK) return;
  request_record_end(
      &(request_record){.api = "grpc",
                        .model = self->model,
                        .origin = &self->options.origin,
                        .arrival = self->arrival,
                        .code = self->was_evicted ? STATUS_RESOURCE_EXHAUSTED : code});
}

static void send_status(server_call *self) {
  record(self, self->result.code);
  if (self->result.code != STATUS_OK) metric_add(&grpc_errors_total, 1);
  self->sent_status = true;
  grpc_slice details = grpc_slice_from_copied_string(self->result.message);
  self->retry_hints[0] = constant_header(RETRY_HEADER, RETRY_SECONDS);
  self->retry_hints[1] = constant_header("grpc-retry-pushback-ms", RETRY_SECONDS "000");
  bool overloaded = self->result.code == STATUS_RESOURCE_EXHAUSTED;
  grpc_op operation = {
      .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
      .data.send_status_from_server = {overloaded ? COUNT_OF(self->retry_hints) : 0,
                                       self->retry_hints, (grpc_status_code)self->result.code,
                                       &details},
  };
  start_step(self, operation, on_written);
  grpc_slice_unref(details);
}

static void pack_reply(void *context) {
  server_call *self = context;
  self->buffer = wire_pack(self->unpacked);
  message_free(self->unpacked);
}

static void write_reply(void *context) {
  server_call *self = context;
  size_t size_bytes = grpc_byte_buffer_length(self->buffer);  // before gRPC empties it
  start_step(self, (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {self->buffer}},
             on_written);
  quota *replies = &self->options.limits->reply_bytes;
  if (size_bytes > LARGE_MESSAGE_BYTES) hold(self, replies, &self->reply, size_bytes);
  for (server_call *victim; (victim = quota_victim(replies));) {
    evict(victim, "too many long replies are unread: retry in a second");
  }
}

static void on_reply(void *context, message *reply) {
  server_call *self = context;
  call_pause(self->running, true);
  self->unpacked = message_take(reply);
  convert(self, pack_reply, write_reply);
}

static void on_end(void *context, const status *result) {
  server_call *self = context;
  self->running = NULL;
  self->result = *result;
  advance(self);
}

static void parse_request(void *context) {
  server_call *self = context;
  size_t size_bytes = grpc_byte_buffer_length(self->buffer);
  self->result = wire_unpack(self->buffer, self->options.method->request_type, &self->unpacked);
  self->buffer = NULL;
  if (self->result.code == STATUS_OK &&
      size_bytes - images_of_request(self->unpacked).size_bytes > TEXT_LIMIT_BYTES) {
    self->result =
        failure(STATUS_RESOURCE_EXHAUSTED, "the request is larger than %d MiB, apart from images",
                TEXT_LIMIT_BYTES >> 20);
  }
}

static void call_service(void *context) {
  server_call *self = context;
  end_step(self);
  uploads_leave(self->options.limits->uploads, &self->reading);
  self->large &= self->options.method->kind != METHOD_STREAM;  // tokens never wait for the helper
  call_options options = {
      .method = self->options.method,
      .request = self->unpacked,
      .deadline = self->options.deadline,
      .on_reply = on_reply,
      .on_end = on_end,
      .context = self,
      .origin = &self->options.origin,
      .takes_request = true,
  };
  if (self->result.code == STATUS_OK && !self->closed) {
    byte_string model = message_string(self->unpacked, "model");
    model.len = MIN(model.len, MODEL_LIMIT_BYTES);
    byte_string_append(&self->model, model);
    self->result = call_start(self->options.callee, &options, &self->running);
  } else {
    message_free(self->unpacked);
  }
  advance(self);
}

static void on_read(void *context) {
  server_call *self = context;
  end_step(self);
  bool dialogue = self->options.method->kind == METHOD_DIALOGUE;
  self->wants_request = dialogue && self->buffer;
  if (self->buffer) {
    self->large = grpc_byte_buffer_length(self->buffer) > LARGE_MESSAGE_BYTES;
    convert(self, parse_request, call_service);
    return;
  }
  uploads_leave(self->options.limits->uploads, &self->reading);
  if (!dialogue) self->result = failure(STATUS_INVALID_ARGUMENT, "the call has no request");
  advance(self);
}

static void read_request(void *context) {
  server_call *self = context;
  start_step(self, (grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&self->buffer}},
             on_read);
}

static void on_slow_request(void *context) {
  evict(context, "the request is slow to arrive, and others wait: retry in a second");
}

static void on_closed(void *context) {
  server_call *self = context;
  self->closed = true;
  if (self->running) call_cancel(self->running, failure(STATUS_CANCELLED, "the client has left"));
  advance(self);
}

static void server_call_free(server_call *self) {
  bool late = self->options.deadline && clock_seconds() >= self->options.deadline;
  if (!self->sent_status) record(self, late ? STATUS_DEADLINE_EXCEEDED : STATUS_CANCELLED);
  release_limits(self);
  free(self->model.data);
  grpc_call_unref(self->options.rpc);
  grpc_slice_unref(self->request_id.value);
  loop_timer_destroy(self->stall);
  self->options.on_gone(self->options.context);
  free(self);
}

// Does whatever comes next, once neither gRPC nor the service is busy.
static void advance(server_call *self) {
  if (self->stepping || self->running) return;
  if (self->closed) {
    server_call_free(self);
  } else if (self->wants_request && self->result.code == STATUS_OK) {
    uploads_join(self->options.limits->uploads, &self->reading, self->options.origin.tenant);
  } else if (!self->sent_status) {
    send_status(self);
  }
}

// Past the limit, the newest call of the tenant that has the most gives way, which may be this one.
static status take_place(server_call *self) {
  quota *calls = &self->options.limits->calls;
  hold(self, calls, &self->open, 1);
  server_call *victim = quota_victim(calls);
  if (!victim) return ok();
  status full =
      failure(STATUS_RESOURCE_EXHAUSTED, "%zu calls are open: retry in a second", calls->limit);
  if (victim == self) {
    release_limits(self);
    return full;
  }
  evict(victim, full.message);
  return ok();
}

void server_call_start(const server_call_options *options) {
  server_call *self = NEW(server_call);
  self->options = *options;
  if (options->refusal.code == STATUS_OK) self->options.refusal = take_place(self);
  self->result = self->options.refusal;
  self->reading = (upload){.on_turn = read_request, .on_overdue = on_slow_request, .context = self};
  self->arrival = clock_seconds();
  self->request_id.key = grpc_slice_from_static_string(REQUEST_ID_HEADER);
  self->request_id.value = grpc_slice_from_copied_string(options->origin.request_id);
  self->wants_request = true;
  self->stall = loop_timer_create(options->loop, on_stall, self);
  self->closing = (completion){.task = on_closed, .context = self};
  grpc_op closing = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                     .data.recv_close_on_server = {&self->cancelled}};
  wire_start(options->rpc, &closing, 1, &self->closing);
  advance(self);
}
