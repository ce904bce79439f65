#include "rpc/grpc/client_call.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/memory.h"

typedef struct {
  call *incoming;
  loop *loop;
  loop_task *on_gone;
  void *context;
  grpc_metadata sent[5];
  size_t sent_count;
  grpc_call *rpc;
  completion opened, read, closed;
  int pending;     // of those three; `read` counts until the replies end
  bool suspended;  // no read is in flight, as the caller is backed up
  bool replied;
  grpc_byte_buffer *request, *reply;
  grpc_metadata_array headers, trailers;
  grpc_status_code code;
  grpc_slice details;
  status fault;  // found on this side
} client_call;

static status result_of(client_call *self) {
  if (self->fault.code != STATUS_OK) return self->fault;
  if (self->code == GRPC_STATUS_OK) {
    return self->replied ? ok() : failure(STATUS_INTERNAL, "the server sent no reply");
  }
  bool known = (unsigned)self->code <= STATUS_UNAUTHENTICATED;
  byte_string details = slice_bytes(&self->details);
  return failure(known ? (status_code)self->code : STATUS_UNKNOWN, "%.*s", (int)details.len,
                 (const char *)details.data);
}

static void settle(void *context) {
  client_call *self = context;
  if (--self->pending > 0) return;
  call_finish(self->incoming, result_of(self));
  grpc_byte_buffer_destroy(self->request);
  grpc_metadata_array_destroy(&self->headers);
  grpc_metadata_array_destroy(&self->trailers);
  grpc_slice_unref(self->details);
  grpc_call_unref(self->rpc);
  for (size_t i = 0; i < self->sent_count; i++) grpc_slice_unref(self->sent[i].value);
  self->on_gone(self->context);
  free(self);
}

static void stop_reading(client_call *self) {
  loop_post(self->loop, settle, self);
}

static void read_next(client_call *self) {
  if (call_cancelled(self->incoming)) {
    stop_reading(self);
  } else if (call_backed_up(self->incoming) && !self->read.off_loop) {
    self->suspended = true;
  } else {
    grpc_op read = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&self->reply}};
    wire_start(self->rpc, &read, 1, &self->read);
  }
}

static void on_read(void *context) {
  client_call *self = context;
  if (!self->reply) {
    stop_reading(self);
    return;
  }
  message *reply;
  status result = wire_unpack(self->reply, call_method(self->incoming)->reply_type, &reply);
  self->reply = NULL;
  if (result.code != STATUS_OK) {
    self->fault = failure(STATUS_INTERNAL, "from the server: %s", result.message);
    grpc_call_cancel(self->rpc, NULL);
    stop_reading(self);
    return;
  }
  self->replied = true;
  call_reply(self->incoming, reply);
  message_free(reply);
  read_next(self);
}

static void add_header(client_call *self, const char *name, const char *value) {
  self->sent[self->sent_count++] = (grpc_metadata){.key = grpc_slice_from_static_string(name),
                                                   .value = grpc_slice_from_copied_string(value)};
}

static void add_headers(client_call *self, const client_call_options *options) {
  const call_origin *origin = call_get_origin(self->incoming);
  if (options->authorization) add_header(self, "authorization", options->authorization);
  if (*origin->request_id) add_header(self, REQUEST_ID_HEADER, origin->request_id);
  if (*origin->traceparent) add_header(self, TRACE_HEADER, origin->traceparent);
  if (!options->relays) return;
  add_header(self, TENANT_HEADER, origin->tenant);
  char mux_id[40];
  snprintf(mux_id, sizeof mux_id, "%" PRIx64 " %" PRIx64, origin->mux_id, origin->tag);
  if (origin->mux_id) add_header(self, MUX_HEADER, mux_id);
}

void client_call_start(const client_call_options *options, call *incoming) {
  client_call *self = NEW(client_call);
  self->incoming = incoming;
  self->loop = options->loop;
  self->on_gone = options->on_gone;
  self->context = options->context;
  add_headers(self, options);
  self->request = wire_pack(call_request(incoming));
  self->opened = self->closed = (completion){.task = settle, .context = self};
  self->read = (completion){
      .task = on_read, .context = self, .off_loop = call_method(incoming)->read_eagerly};
  self->pending = 3;
  self->rpc = grpc_channel_create_call(options->channel, NULL, GRPC_PROPAGATE_DEFAULTS,
                                       wire_queue(options->wire),
                                       grpc_slice_from_static_string(call_method(incoming)->path),
                                       NULL, deadline_to_wire(call_deadline(incoming)), NULL);
  call_set_state(incoming, self);

  const grpc_op opening[] = {
      {.op = GRPC_OP_SEND_INITIAL_METADATA,
       .data.send_initial_metadata = {.count = self->sent_count, .metadata = self->sent}},
      {.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {self->request}},
      {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
      {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&self->headers}},
  };
  const grpc_op closing = {
      .op = GRPC_OP_RECV_STATUS_ON_CLIENT,
      .data.recv_status_on_client = {&self->trailers, &self->code, &self->details, NULL},
  };
  wire_start(self->rpc, opening, COUNT_OF(opening), &self->opened);
  wire_start(self->rpc, &closing, 1, &self->closed);
  read_next(self);
}

void client_call_changed(service *base, call *incoming) {
  (void)base;
  client_call *self = call_state(incoming);
  if (call_cancelled(incoming)) grpc_call_cancel(self->rpc, NULL);
  if (!self->suspended) return;
  self->suspended = false;
  read_next(self);
}
