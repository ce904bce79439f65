#include "worker/feed.h"

#include "base/memory.h"
#include "rpc/inference.h"

// The most that a coordinator must keep for a client that reads nothing: some 40,000 tokens.
enum { RIDE_LIMIT_BYTES = 512 << 10 };

typedef struct rider {
  feed *feed;  // NULL once its replies go on its own call
  call *incoming, *inner;
  size_t carried_bytes;
  LIST_ENTRY(rider) others;
} rider;

feed *feed_create(call *watch) {
  feed *self = NEW(feed);
  self->watch = watch;
  return self;
}

static void alight(rider *self) {
  if (self->feed) LIST_REMOVE(self, others);
  self->feed = NULL;
}

void feed_destroy(feed *self) {
  for (rider *each; (each = LIST_FIRST(&self->riders));) {
    call_cancel(each->inner, failure(STATUS_UNAVAILABLE, "the coordinator's Watch has ended"));
    alight(each);
  }
  call_finish(self->watch, ok());
  free(self);
}

uint64_t feed_id(const feed *self) {
  return ((const Sheaf__V1__WatchRequest *)call_request(self->watch))->feed;
}

static void deliver(const rider *self, byte_string packed) {
  watch_reply reply = SHEAF__V1__WATCH_RESPONSE__INIT;
  reply.n_tags = reply.n_sizes = 1;
  reply.tags = &(uint64_t){call_get_origin(self->incoming)->tag};
  reply.sizes = &(uint32_t){packed.len};
  reply.replies = packed;
  call_reply(self->feed->watch, &reply.base);
}

static void on_reply(void *context, message *reply) {
  rider *self = context;
  if (self->feed &&
      (((decode_reply *)reply)->finish_reason || self->carried_bytes > RIDE_LIMIT_BYTES)) {
    deliver(self, (byte_string){0});
    alight(self);
  }
  if (!self->feed) {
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
  rider *self = context;
  alight(self);
  call_finish(self->incoming, *result);
  free(self);
}

status feed_carry(feed *self, call *incoming, service *below) {
  rider *added = NEW(rider);
  *added = (rider){.feed = self, .incoming = incoming};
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
    LIST_INSERT_HEAD(&self->riders, added, others);
  } else {
    free(added);
  }
  return result;
}
