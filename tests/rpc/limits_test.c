// A tenant may use all of a gRPC server's open calls, uploads and replies, and shuts out nobody.
//
// The calls are made with gRPC's own API, which can leave a request unsent and a reply unread.
#include <grpc/credentials.h>
#include <grpc/grpc.h>

#include "tests/rpc/fake_engine.h"
#include "tests/rpc/loopback.h"

enum { OPEN_CALLS = 16384, UPLOAD_TURNS = 32, REPLY_MIB = 512 };

typedef struct {
  grpc_call *rpc;
  grpc_metadata_array trailers;
  grpc_status_code code;
  grpc_slice details;
  bool has_ended;
} raw_call;

static fake_engine *engine;
static server *listener;
static grpc_channel *channel;
static grpc_completion_queue *queue;
static raw_call calls[OPEN_CALLS + 8];
static int call_count, ended_count;

static void serve(double stall_seconds) {
  engine = fake_engine_create();
  server_options options = {
      .address = "127.0.0.1:0", .stall_seconds = stall_seconds, .is_worker = true};
  assert_ok(server_create(&options, fake_engine_service(engine), &listener));
  char *address = format_string("127.0.0.1:%d", server_port(listener));
  grpc_arg arguments[] = {
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_HTTP_PROXY, .value.integer = 0},
      {GRPC_ARG_INTEGER, GRPC_ARG_HTTP2_BDP_PROBE, .value.integer = 0},
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_RETRIES, .value.integer = 0},
  };
  grpc_init();
  grpc_channel_credentials *plain = grpc_insecure_credentials_create();
  channel =
      grpc_channel_create(address, plain, &(grpc_channel_args){COUNT_OF(arguments), arguments});
  grpc_channel_credentials_release(plain);
  queue = grpc_completion_queue_create_for_next(NULL);
  free(address);
  call_count = ended_count = 0;
}

static void start_batch(raw_call *self, grpc_op operation, void *tag) {
  assert_int_equal(grpc_call_start_batch(self->rpc, &operation, 1, tag, NULL), GRPC_CALL_OK);
}

// Waits for the next call to end, or with `or_batch` for any operation.
static raw_call *next_event(bool or_batch) {
  for (;;) {
    grpc_event event = grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    raw_call *ended = event.tag;
    if (ended) ended->has_ended = true;
    ended_count += ended != NULL;
    if (ended || or_batch) return ended;
  }
}

// A Decode without its request. Calls reach the server in the order of these.
static raw_call *open_call(const char *tenant) {
  raw_call *self = &calls[call_count++];
  *self =
      (raw_call){.rpc = grpc_channel_create_call(
                     channel, NULL, 0, queue, grpc_slice_from_static_string(inference_decode.path),
                     NULL, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL)};
  grpc_metadata header = {.key = grpc_slice_from_static_string("sheaf-tenant"),
                          .value = grpc_slice_from_static_string(tenant)};
  start_batch(self,
              (grpc_op){GRPC_OP_SEND_INITIAL_METADATA, .data.send_initial_metadata = {1, &header}},
              NULL);
  while (next_event(true)) continue;
  start_batch(
      self,
      (grpc_op){GRPC_OP_RECV_STATUS_ON_CLIENT,
                .data.recv_status_on_client = {&self->trailers, &self->code, &self->details}},
      self);
  return self;
}

static raw_call *send_request(raw_call *self) {
  grpc_slice empty = grpc_empty_slice();
  grpc_byte_buffer *request = grpc_raw_byte_buffer_create(&empty, 1);
  start_batch(self, (grpc_op){GRPC_OP_SEND_MESSAGE, .data.send_message = {request}}, NULL);
  while (next_event(true)) continue;
  grpc_byte_buffer_destroy(request);
  return self;
}

static void assert_ends(const raw_call *self, grpc_status_code code) {
  while (!self->has_ended) next_event(false);
  assert_int_equal(self->code, code);
}

static void assert_is_served(raw_call *self, const char *tenant) {
  call *taken = fake_engine_take(engine);
  assert_string_equal(call_get_origin(taken)->tenant, tenant);
  call_finish(taken, ok());
  assert_ends(self, GRPC_STATUS_OK);
}

static int tear_down(void **state) {
  (void)state;
  for (int i = 0; i < call_count; i++) grpc_call_cancel(calls[i].rpc, NULL);
  while (ended_count < call_count) next_event(false);
  for (int i = 0; i < call_count; i++) {
    grpc_metadata_array_destroy(&calls[i].trailers);
    grpc_slice_unref(calls[i].details);
    grpc_call_unref(calls[i].rpc);
  }
  grpc_channel_destroy(channel);
  grpc_completion_queue_destroy(queue);
  grpc_shutdown();
  server_destroy(listener, 0);
  fake_engine_destroy(engine);
  return 0;
}

TEST(a_tenant_with_every_call_and_upload_makes_room_for_another) {
  serve(1e6);
  for (int i = 0; i <= OPEN_CALLS; i++) open_call("hog");
  while (!ended_count) next_event(false);
  assert_is_served(send_request(open_call("other")), "other");
  while (ended_count < 3) next_event(false);
  int refused = 0;
  for (int i = 0; i < call_count; i++) {
    refused += calls[i].has_ended && calls[i].code == GRPC_STATUS_RESOURCE_EXHAUSTED;
  }
  assert_int_equal(refused, 2);
}

TEST(slow_uploads_give_way_to_their_own_tenant_but_not_to_a_heavier_one) {
  serve(12);
  raw_call *slow = open_call("other");
  for (int i = 0; i < UPLOAD_TURNS + 2; i++) open_call("hog");
  assert_is_served(send_request(open_call("hog")), "hog");
  assert_ends(&calls[1], GRPC_STATUS_RESOURCE_EXHAUSTED);
  assert_is_served(send_request(slow), "other");
}

TEST(unread_replies_end_only_the_calls_of_the_tenant_that_has_the_most) {
  enum { MIB = 16, COUNT = REPLY_MIB / MIB };
  serve(1e6);
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.text = (byte_string){(MIB << 20) - 100, allocate(MIB << 20, 1)};
  call *taken[COUNT + 1];
  for (int i = 0; i <= COUNT; i++) {
    send_request(open_call(i < COUNT ? "hog" : "other"));
    taken[i] = fake_engine_take(engine);
    call_reply(taken[i], &reply.base);
    loop_settle(fake_engine_service(engine)->loop);
  }
  free(reply.text.data);
  fake_engine_finish_cancelled(engine, taken[COUNT - 1]);
  for (int i = 0; i <= COUNT; i++) {
    if (i == COUNT - 1) continue;
    assert_false(call_cancelled(taken[i]));
    call_finish(taken[i], ok());
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_teardown(a_tenant_with_every_call_and_upload_makes_room_for_another,
                                tear_down),
      cmocka_unit_test_teardown(slow_uploads_give_way_to_their_own_tenant_but_not_to_a_heavier_one,
                                tear_down),
      cmocka_unit_test_teardown(unread_replies_end_only_the_calls_of_the_tenant_that_has_the_most,
                                tear_down),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
