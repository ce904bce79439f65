#include "rpc/grpc/wire.h"

#include <grpc/byte_buffer_reader.h>
#include <openssl/crypto.h>
#include <pthread.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

// gRPC is prebuilt, so ThreadSanitizer sees none of its locks. It is told that an operation starts
// before it completes, and to leave the memory of gRPC and its libraries alone.
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>

const char *__tsan_default_suppressions(void) {
  return "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libcrypto.so\n"
         "called_from_lib:libssl.so\n"
         "called_from_lib:libabsl_cord.so\n"
         "called_from_lib:libabsl_cord_internal.so\n"
         "called_from_lib:libabsl_raw_hash_set.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_strings.so\n"
         "called_from_lib:libcares.so\n"
         "called_from_lib:libstdc++.so\n"
         "race:libabsl_\n"
         "race:grpc_core::Thread::Thread\n";  // anything on gRPC's own threads
}
#else
#define __tsan_release(address) (void)(address)  // NOLINT(*-reserved-identifier)
#define __tsan_acquire(address) (void)(address)  // NOLINT(*-reserved-identifier)
#endif

struct wire {
  loop *owner;
  loop *poller;  // only waits on the queue
  grpc_completion_queue *queue;
};

__attribute__((constructor)) static void prepare_libraries(void) {
  // gRPC's own log would repeat what statuses say, in another format.
  setenv("GRPC_VERBOSITY", "NONE", false);
  // Its threads may still be in a handshake when the process exits.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
}

static void poll_queue(void *context) {
  wire *self = context;
  pthread_setname_np(pthread_self(), "grpc poller");
  for (;;) {
    grpc_event event =
        grpc_completion_queue_next(self->queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    if (event.type != GRPC_OP_COMPLETE) return;
    completion *done = event.tag;
    __tsan_acquire(done);
    done->succeeded = event.success;
    if (done->off_loop) {
      done->task(done->context);
    } else {
      loop_post(self->owner, done->task, done->context);
    }
  }
}

wire *wire_create(loop *owner) {
  grpc_init();
  wire *self = NEW(wire);
  self->owner = owner;
  self->queue = grpc_completion_queue_create_for_next(NULL);
  self->poller = loop_create();
  loop_post(self->poller, poll_queue, self);
  return self;
}

void wire_destroy(wire *self) {
  grpc_completion_queue_shutdown(self->queue);
  loop_destroy(self->poller);
  loop_settle(self->owner);
  grpc_completion_queue_destroy(self->queue);
  free(self);
  grpc_shutdown();
}

grpc_completion_queue *wire_queue(const wire *self) {
  return self->queue;
}

void *wire_tag(completion *done) {
  __tsan_release(done);
  return done;
}

void wire_start(grpc_call *rpc, const grpc_op *operations, size_t count, completion *done) {
  grpc_call_error error = grpc_call_start_batch(rpc, operations, count, wire_tag(done), NULL);
  if (error == GRPC_CALL_OK) return;
  log_error("gRPC refused an operation: %s", grpc_call_error_to_string(error));
  abort();
}

grpc_byte_buffer *wire_pack(const message *value) {
  grpc_slice packed = grpc_slice_malloc(protobuf_c_message_get_packed_size(value));
  protobuf_c_message_pack(value, GRPC_SLICE_START_PTR(packed));
  grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&packed, 1);
  grpc_slice_unref(packed);
  return buffer;
}

status wire_unpack(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                   message **out) {
  grpc_byte_buffer_reader reader;
  grpc_byte_buffer_reader_init(&reader, buffer);
  grpc_slice packed = grpc_byte_buffer_reader_readall(&reader);
  grpc_byte_buffer_reader_destroy(&reader);
  grpc_byte_buffer_destroy(buffer);
  status result = message_parse(type, slice_bytes(&packed), out);
  grpc_slice_unref(packed);
  return result;
}

double deadline_from_wire(gpr_timespec deadline) {
  if (gpr_time_cmp(deadline, gpr_inf_future(deadline.clock_type)) == 0) return 0;
  gpr_timespec left = gpr_time_sub(deadline, gpr_now(deadline.clock_type));
  return clock_seconds() + gpr_timespec_to_micros(left) / 1e6;
}

gpr_timespec deadline_to_wire(double deadline) {
  if (!deadline) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  int64_t left_us = (int64_t)((deadline - clock_seconds()) * 1e6);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_micros(left_us, GPR_TIMESPAN));
}
