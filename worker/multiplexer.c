#include "worker/multiplexer.h"

#include "base/memory.h"
#include "rpc/inference.h"

// The most that a coordinator must keep for a client that reads nothing: some 40,000 tokens.
enum { MUX_LIMIT_BYTES = 512 << 10 };

typedef struct muxed_stream {
  multiplexer *owner;  // NULL once its replies go on its own call
  call *incoming, *inner;
  size_t carried_bytes;
  LIST_ENTRY(muxed_stream) others;
} muxed_stream;

multiplexer *multiplexer_create(call *watch) {
  multiplexer *self = NEW(multiplexer);
  self->watch = watch;
  return self;
}

static void detach(muxed_stream *self) {
  if (self->owner) LIST_REMOVE(self, others);
  self->owner = NULL;
}

void multiplexer_destroy(multiplexer *self) {
  for (muxed_stream *each; (each = LIST_FIRST(&self->streams));) {
    call_cancel(each->inner, failure(STATUS_UNAVAILABLE, "the coordinator's Watch has ended"));
    detach(each);
  }
  call_finish(self->watch, ok());
  free(self);
}

uint64_t multiplexer_id(const multiplexer *self) {
  return ((const Sheaf__V1__WatchRequest *)call_request(self->watch))->mux_id;
}

static void deliver(const muxed_stream *self, byte_string packed) {
  watch_reply reply = SHEAF__V1__WATCH_RESPONSE__INIT;
  reply.n_tags = reply.n_sizes = 1;
  reply.tags = &(uint64_t){call_get_origin(self->incoming)->tag};
  reply.sizes = &(uint32_t){packed.len};
  reply.replies = packed;
  call_reply(self->owner->watch, &reply.base);
}

static void on_reply(void *context, message *reply) {
  muxed_stream *self = context;
  if (self->owner &&
      (((decode_reply *)reply)->finish_reason || self->carried_bytes > MUX_LIMIT_BYTES)) {
    deliver(self, (byte_string){0});
    detach(self);
  }
  if (!self->owner) {
    call_reply(self->incoming, reply);
    return;
  }
  byte_string packed = {protobuf_c_message_get_packed_size(reply), NULL};
  packed.data = NEW_ARRAY(uint8_t, packed.len);
  protobuf_c_message_pack(reply, packed.data);
  self->carried_bytes += packed.len;
  deliver(self, packed);
  free(packed.data);
}

static void on_end(void *context, const status *result) {
  muxed_stream *self = context;
  detach(self);
  call_finish(self->incoming, *result);
  free(self);
}

status multiplexer_carry(multiplexer *self, call *incoming, service *below) {
  muxed_stream *added = NEW(muxed_stream);
  *added = (muxed_stream){.owner = self, .incoming = incoming};
  call_options options = {
      .method = &inference_decode,
      .request = call_request(incoming),
      .parent = incoming,
      .on_reply = on_reply,
      .on_end = on_end,
      .context = added,
  };
  status result = call_start(below, &options, &added->inner);
  if (result.code == STATUS_OK) {
    LIST_INSERT_HEAD(&self->streams, added, others);
  } else {
    free(added);
  }
  return result;
}
