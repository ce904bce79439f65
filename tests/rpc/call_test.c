// The rules of a call, which hold alike within a process and through a gRPC client and server.
#include "base/clock.h"
#include "base/memory.h"
#include "proto/grpc/health/v1/health.pb-c.h"
#include "tests/rpc/fake_engine.h"
#include "tests/rpc/loopback.h"
#include "tests/rpc/probe.h"
#include "tests/support/check.h"

static fake_engine *engine;
static server *listener;
static service *front;  // the engine, or a client of it

static int in_process(void **state) {
  (void)state;
  engine = fake_engine_create();
  front = fake_engine_service(engine);
  return 0;
}

static void serve(double stall_seconds) {
  in_process(NULL);
  front = loopback_open(front, stall_seconds, front->loop, &listener);
}

static int over_grpc(void **state) {
  (void)state;
  serve(SERVER_STALL_SECONDS);
  return 0;
}

static int tear_down(void **state) {
  (void)state;
  if (front != fake_engine_service(engine)) client_destroy(front);
  server_destroy(listener, 0);
  listener = NULL;
  fake_engine_destroy(engine);
  return 0;
}

static probe *start_decode(double deadline) {
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  request.prompt = TOKEN_PROMPT(IDS(5, 6));
  return probe_start(front, &inference_decode, &request, deadline);
}

static void assert_a_call_works(void) {
  probe *caller = start_decode(0);
  call *taken = fake_engine_take(engine);
  assert_prompt(taken, IDS(5, 6));
  fake_send(taken, IDS(7));
  const decode_reply *reply = probe_next(caller);
  assert_ids(reply->tokens, reply->n_tokens, IDS(7));
  fake_send_last(taken, IDS(8, 9));
  reply = probe_next(caller);
  assert_ids(reply->tokens, reply->n_tokens, IDS(8, 9));
  assert_null(probe_next(caller));
  assert_ok(probe_end(caller));
}

TEST(replies_arrive_one_by_one) {
  assert_a_call_works();
}

TEST(a_refusal_reaches_the_caller) {
  fake_engine_refuse_next(engine);
  assert_status(probe_end(start_decode(0)), STATUS_RESOURCE_EXHAUSTED, "the queue is full");
}

TEST(a_failure_follows_the_replies) {
  probe *caller = start_decode(0);
  call *taken = fake_engine_take(engine);
  fake_send(taken, IDS(7));
  call_finish(taken, failure(STATUS_INTERNAL, "100%% of naïve logits"));
  assert_non_null(probe_next(caller));
  assert_status(probe_end(caller), STATUS_INTERNAL, "100% of naïve logits");
}

TEST(a_cancel_ends_the_call_before_the_service_does) {
  probe *caller = start_decode(0);
  call *taken = fake_engine_take(engine);
  probe_pause(caller, true);
  fake_send(taken, IDS(7));
  probe_cancel(caller);
  assert_null(probe_next(caller));
  assert_status(probe_end(caller), STATUS_CANCELLED, "by the test");
  fake_engine_finish_cancelled(engine, taken);
}

typedef struct {
  call *parent;
  status started;
} late_start;

static void cancel_well_and_start_a_child(void *context) {
  late_start *self = context;
  call_cancel(self->parent, ok());
  call_options options = {
      .method = &inference_decode, .request = call_request(self->parent), .parent = self->parent};
  self->started = call_start(front, &options, NULL);
}

TEST(no_call_starts_under_one_that_was_cancelled_with_ok) {
  probe *caller = start_decode(0);
  late_start late = {.parent = fake_engine_take(engine)};
  loop_invoke(front->loop, cancel_well_and_start_a_child, &late);
  assert_status(late.started, STATUS_CANCELLED, "");
  assert_ok(probe_end(caller));
  fake_engine_finish_cancelled(engine, late.parent);
}

TEST(the_service_sees_the_deadline) {
  double deadline = clock_seconds() + 1000;
  probe *caller = start_decode(deadline);
  call *taken = fake_engine_take(engine);
  assert_float_equal(call_deadline(taken) - deadline, 0, 30);
  fake_send_last(taken, IDS(7));
  assert_ok(probe_end(caller));
}

TEST(a_deadline_cancels) {
  assert_status(probe_end(start_decode(clock_seconds() + 0.01)), STATUS_DEADLINE_EXCEEDED, "");
  fake_engine_finish_cancelled(engine, fake_engine_take(engine));
}

TEST(megabytes_pass_both_ways) {
  enum { COUNT = 2 << 20 };
  int32_t *ids = NEW_ARRAY(int32_t, COUNT);
  for (int32_t i = 0; i < COUNT; i++) ids[i] = i;
  tokenize_request request = SHEAF__V1__TOKENIZE_REQUEST__INIT;
  request.text = (byte_string){COUNT * sizeof *ids, (uint8_t *)ids};
  probe *caller = probe_start(front, &inference_tokenize, &request, 0);
  call *taken = fake_engine_take(engine);
  byte_string text = ((const tokenize_request *)call_request(taken))->text;
  tokenize_reply echo = SHEAF__V1__TOKENIZE_RESPONSE__INIT;
  echo.ids = (int32_t *)text.data;
  echo.n_ids = text.len / sizeof *ids;
  call_answer(taken, &echo.base);
  const tokenize_reply *reply = probe_next(caller);
  assert_ids(reply->ids, reply->n_ids, ids, COUNT);
  assert_ok(probe_end(caller));
  free(ids);
}

enum { CHUNK = 1000 };

// Sends the next thousand of 0, 1, 2 and so on.
static void send_chunk(call *taken, int32_t *sent) {
  int32_t ids[CHUNK];
  for (int i = 0; i < CHUNK; i++) ids[i] = (*sent)++;
  fake_send(taken, ids, CHUNK);
}

TEST(a_slow_reader_stalls_only_itself_and_loses_nothing) {
  probe *slow = start_decode(0);
  call *taken = fake_engine_take(engine);
  probe_pause(slow, true);
  // Over gRPC the buffers take megabytes first. Any write may seem stuck for a moment, so only a
  // backlog that outlasts other calls counts.
  int32_t sent = 0;
  for (int outlasted = 0; outlasted < 20;) {
    if (call_backed_up(taken)) {
      assert_a_call_works();
      outlasted++;
    } else {
      send_chunk(taken, &sent);
      loop_settle(front->loop);
      outlasted = 0;
    }
    assert_true(sent < 20 << 20);
  }
  probe_pause(slow, false);
  fake_engine_await_room(engine, taken);
  fake_send_last(taken, &sent, 1);

  int32_t expected = 0;
  for (const decode_reply *reply; (reply = probe_next(slow));) {
    for (size_t i = 0; i < reply->n_tokens; i++, expected++) {
      assert_true(reply->tokens[i] == expected && reply->logprobs[i] == -(float)expected);
    }
    assert_int_equal(reply->finish_reason != 0, expected > sent);
  }
  assert_int_equal(expected, sent + 1);
  assert_ok(probe_end(slow));
}

TEST(many_streams_keep_their_own_tokens) {
  enum { STREAMS = 1500 };
  probe *callers[STREAMS];
  for (int32_t i = 0; i < STREAMS; i++) {
    decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
    request.prompt = TOKEN_PROMPT(&i, 1);
    callers[i] = probe_start(front, &inference_decode, &request, 0);
  }
  call *taken[STREAMS];
  for (int i = 0; i < STREAMS; i++) taken[i] = fake_engine_take(engine);
  for (int i = 0; i < STREAMS; i++) {
    fake_send_last(taken[i], ((const decode_request *)call_request(taken[i]))->prompt->tokens->ids,
                   1);
  }
  for (int32_t i = 0; i < STREAMS; i++) {
    const decode_reply *reply = probe_next(callers[i]);
    assert_ids(reply->tokens, reply->n_tokens, &i, 1);
    assert_ok(probe_end(callers[i]));
  }
}

// ---- Only over gRPC.

TEST(a_reader_that_stays_stalled_is_ended) {
  serve(1);
  probe *slow = start_decode(0);
  call *taken = fake_engine_take(engine);
  probe_pause(slow, true);
  for (int32_t sent = 0; !call_cancelled(taken); fake_engine_await_room(engine, taken)) {
    send_chunk(taken, &sent);
  }
  fake_engine_finish_cancelled(engine, taken);
  probe_pause(slow, false);
  assert_status(probe_end(slow), STATUS_DEADLINE_EXCEEDED, "stopped reading");
}

TEST(bad_calls_harm_no_other) {
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  method unknown = inference_decode;
  unknown.path = "/sheaf.v1.Inference/Chat";
  assert_status(probe_end(probe_start(front, &unknown, &request, 0)), STATUS_UNIMPLEMENTED,
                "method");

  // Its field 3 is a number, where a Decode request has a message.
  tokenize_request wrong = SHEAF__V1__TOKENIZE_REQUEST__INIT;
  wrong.continuation = true;
  assert_status(probe_end(probe_start(front, &inference_decode, &wrong, 0)),
                STATUS_INVALID_ARGUMENT, "malformed");

  request.model = (byte_string){17 << 20, allocate(17 << 20, 1)};
  assert_status(probe_end(probe_start(front, &inference_decode, &request, 0)),
                STATUS_RESOURCE_EXHAUSTED, "larger than 16 MiB");
  free(request.model.data);
  assert_a_call_works();
}

TEST(a_bad_or_busy_address_is_refused) {
  char *busy = format_string("127.0.0.1:%d", server_port(listener));
  server *second;
  assert_status(server_create(&(server_options){.address = busy}, front, &second),
                STATUS_UNAVAILABLE, busy);
  free(busy);
  const char *malformed[] = {"127.0.0.1", "127.0.0.1:65536", "127.0.0.1:-1", "127.0.0.1:0x", ""};
  for (size_t i = 0; i < COUNT_OF(malformed); i++) {
    assert_status(server_create(&(server_options){.address = malformed[i]}, front, &second),
                  STATUS_INVALID_ARGUMENT, "HOST:PORT");
  }
}

#define HEALTH_METHOD(path, kind)                        \
  {"/grpc.health.v1.Health/" path,                       \
   kind,                                                 \
   &grpc__health__v1__health_check_request__descriptor,  \
   &grpc__health__v1__health_check_response__descriptor, \
   NULL,                                                 \
   false}

static const method health_check = HEALTH_METHOD("Check", METHOD_UNARY);
static const method health_watch = HEALTH_METHOD("Watch", METHOD_STREAM);

static probe *ask_health(const method *called, const char *name) {
  Grpc__Health__V1__HealthCheckRequest request = GRPC__HEALTH__V1__HEALTH_CHECK_REQUEST__INIT;
  request.service = byte_string_of(name);
  return probe_start(front, called, &request, 0);
}

enum { SERVING = 1, NOT_SERVING = 2, SERVICE_UNKNOWN = 3 };

static int next_health(probe *caller) {
  return (int)((const Grpc__Health__V1__HealthCheckResponse *)probe_next(caller))->status;
}

TEST(health_follows_the_server) {
  probe *watch = ask_health(&health_watch, "sheaf.v1.Inference");
  assert_int_equal(next_health(watch), SERVING);
  server_set_healthy(listener, false);
  assert_int_equal(next_health(watch), NOT_SERVING);
  probe *check = ask_health(&health_check, "");
  assert_int_equal(next_health(check), NOT_SERVING);
  assert_ok(probe_end(check));
  probe_cancel(watch);
  assert_status(probe_end(watch), STATUS_CANCELLED, "");

  assert_status(probe_end(ask_health(&health_check, "other")), STATUS_NOT_FOUND, "service");
  watch = ask_health(&health_watch, "other");
  assert_int_equal(next_health(watch), SERVICE_UNKNOWN);
  probe_cancel(watch);
  assert_status(probe_end(watch), STATUS_CANCELLED, "");
}

static void drain_patiently(void *stopping) {
  server_destroy(stopping, 1000);
}

TEST(a_drain_lets_running_calls_finish) {
  probe *caller = start_decode(0), *watch = ask_health(&health_watch, "");
  call *taken = fake_engine_take(engine);
  assert_int_equal(next_health(watch), SERVING);
  loop *other_thread = loop_create();
  loop_post(other_thread, drain_patiently, listener);
  listener = NULL;
  assert_int_equal(next_health(watch), NOT_SERVING);
  assert_status(probe_end(watch), STATUS_UNAVAILABLE, "stopping");
  fake_send_last(taken, IDS(7));
  assert_ok(probe_end(caller));
  loop_destroy(other_thread);
}

TEST(the_end_of_a_drain_ends_the_rest) {
  probe *caller = start_decode(0);
  call *taken = fake_engine_take(engine);
  server_destroy(listener, 0.01);
  listener = NULL;
  assert_status(probe_end(caller), STATUS_UNAVAILABLE, "");
  fake_engine_finish_cancelled(engine, taken);
}

#define ON(setup, test) {#test " " #setup, test, setup, tear_down, NULL}
#define BOTH_WAYS(test) ON(in_process, test), ON(over_grpc, test)

int main(void) {
  const struct CMUnitTest tests[] = {
      BOTH_WAYS(replies_arrive_one_by_one),
      BOTH_WAYS(a_refusal_reaches_the_caller),
      BOTH_WAYS(a_failure_follows_the_replies),
      BOTH_WAYS(a_cancel_ends_the_call_before_the_service_does),
      BOTH_WAYS(the_service_sees_the_deadline),
      BOTH_WAYS(a_slow_reader_stalls_only_itself_and_loses_nothing),
      BOTH_WAYS(megabytes_pass_both_ways),
      BOTH_WAYS(many_streams_keep_their_own_tokens),
      ON(in_process, a_deadline_cancels),
      ON(in_process, no_call_starts_under_one_that_was_cancelled_with_ok),
      cmocka_unit_test_teardown(a_reader_that_stays_stalled_is_ended, tear_down),
      ON(over_grpc, bad_calls_harm_no_other),
      ON(over_grpc, a_bad_or_busy_address_is_refused),
      ON(over_grpc, health_follows_the_server),
      ON(over_grpc, a_drain_lets_running_calls_finish),
      ON(over_grpc, the_end_of_a_drain_ends_the_rest),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
