#include "session/sessions.h"

#include <math.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/metrics.h"
#include "tests/rpc/fake_engine.h"
#include "tests/rpc/probe.h"
#include "tests/support/check.h"

enum { VOCABULARY = 100, CONTEXT = 12, NO_OFFSET = -1 };

static const served_model TINY = {
    .name = "tiny",
    .fingerprint = "f00d",
    .vocabulary_size = VOCABULARY,
    .context_length = CONTEXT,
    .default_sampling = {.temperature = 0.7F, .top_k = 64, .top_p = 0.9F, .repetition_penalty = 1},
};

static fake_engine *engine;
static service *front;
static char id[64];  // of the session that was started last

static void create(const served_model *served, session_limits limits) {
  engine = fake_engine_create();
  front = sessions_create(served, limits, fake_engine_service(engine));
  id[0] = '\0';
}

static int set_up(void **state) {
  (void)state;
  create(&TINY, DEFAULT_SESSION_LIMITS);
  return 0;
}

static int tear_down(void **state) {
  (void)state;
  sessions_destroy(front);
  fake_engine_destroy(engine);
  return 0;
}

static decode_request decode_of(Sheaf__V1__Prompt *prompt, int offset) {
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  request.session_id = byte_string_of(id);
  request.prompt = prompt;
  if (offset != NO_OFFSET) SET_OPTIONAL(&request, DECODE_REQUEST, offset, OFFSET, offset);
  return request;
}

static probe *send_decode(decode_request request) {
  return probe_start(front, &inference_decode, &request, 0);
}

static probe *decode(Sheaf__V1__Prompt *prompt, int offset) {
  return send_decode(decode_of(prompt, offset));
}

static prefill_request prefill_of(const char *session_id, Sheaf__V1__Prompt *prompt) {
  prefill_request request = SHEAF__V1__PREFILL_REQUEST__INIT;
  request.session_id = byte_string_of(session_id);
  request.prompt = prompt;
  return request;
}

static probe *send_prefill(prefill_request request) {
  return probe_start(front, &inference_prefill, &request, 0);
}

static void answer_prefill(probe *caller, call *taken, uint32_t expected_length) {
  prefill_reply done = SHEAF__V1__PREFILL_RESPONSE__INIT;
  done.cached_tokens = FAKE_CACHED_TOKENS;
  call_answer(taken, &done.base);
  const prefill_reply *reply = probe_next(caller);
  assert_int_equal(reply->length, expected_length);
  assert_int_equal(reply->cached_tokens, FAKE_CACHED_TOKENS);
  assert_int_equal(reply->session_id.len, SESSION_ID_BYTES);
  memcpy(id, reply->session_id.data, SESSION_ID_BYTES);
  assert_ok(probe_end(caller));
}

static void start_session(const int32_t *ids, size_t count) {
  probe *caller = send_prefill(prefill_of("", TOKEN_PROMPT(ids, count)));
  answer_prefill(caller, fake_engine_take(engine), count);
}

// The engine is told the whole list, so a Prefill with no prompt shows it.
static void assert_session(const int32_t *ids, size_t count) {
  probe *caller = send_prefill(prefill_of(id, NULL));
  call *taken = fake_engine_take(engine);
  assert_prompt(taken, ids, count);
  answer_prefill(caller, taken, count);
}

static void release(void) {
  release_request request = SHEAF__V1__RELEASE_REQUEST__INIT;
  request.session_id = byte_string_of(id);
  assert_ok(call_and_wait(front,
                          &(call_options){.method = &inference_release, .request = &request.base}));
}

TEST(decode_appends_its_prompt_and_its_output) {
  start_session(IDS(1, 2));
  probe *caller = decode(TOKEN_PROMPT(IDS(3)), NO_OFFSET);
  call *taken = fake_engine_take(engine);
  const decode_request *told = (const decode_request *)call_request(taken);
  assert_prompt(taken, IDS(1, 2, 3));
  assert_int_equal(told->session_id.len, 0);
  assert_int_equal(told->max_tokens, CONTEXT - 3);

  fake_send(taken, IDS(4));
  const decode_reply *reply = probe_next(caller);
  assert_int_equal(reply->length, 4);
  assert_int_equal(reply->seed, told->sampling->seed);
  assert_null(reply->usage);
  fake_send_last(taken, IDS(5, 6));
  reply = probe_next(caller);
  assert_int_equal(reply->length, 6);
  assert_int_equal(reply->seed, 0);
  assert_int_equal(reply->usage->prompt_tokens, 3);
  assert_int_equal(reply->usage->completion_tokens, 3);
  assert_int_equal(reply->usage->cached_tokens, FAKE_CACHED_TOKENS);
  assert_ok(probe_end(caller));
  assert_session(IDS(1, 2, 3, 4, 5, 6));
}

TEST(a_broken_call_resumes_from_an_offset) {
  start_session(IDS(1, 2));
  probe *caller = decode(NULL, NO_OFFSET);
  call *taken = fake_engine_take(engine);
  fake_send(taken, IDS(3, 4));
  assert_non_null(probe_next(caller));
  probe_cancel(caller);
  assert_status(probe_end(caller), STATUS_CANCELLED, "");
  fake_send(taken, IDS(5));
  fake_engine_finish_cancelled(engine, taken);
  assert_session(IDS(1, 2, 3, 4));

  for (int retry = 0; retry < 2; retry++) {
    caller = decode(TOKEN_PROMPT(IDS(8)), 3);
    fake_send_last(fake_engine_take(engine), IDS(9));
    assert_ok(probe_end(caller));
    assert_session(IDS(1, 2, 3, 8, 9));
  }
}

TEST(a_refused_call_changes_nothing) {
  start_session(IDS(1, 2));
  probe *running = decode(NULL, NO_OFFSET);
  call *taken = fake_engine_take(engine);

  assert_status(probe_end(decode(NULL, 3)), STATUS_OUT_OF_RANGE, "offset is 3");
  assert_status(probe_end(decode(NULL, 0)), STATUS_INVALID_ARGUMENT, "empty");
  assert_status(probe_end(decode(TEXT_PROMPT(BYTES("")), 0)), STATUS_INVALID_ARGUMENT, "empty");
  assert_status(probe_end(decode(&(Sheaf__V1__Prompt)SHEAF__V1__PROMPT__INIT, 1)),
                STATUS_INVALID_ARGUMENT, "needs tokens");
  assert_status(probe_end(decode(TOKEN_PROMPT(IDS(1, VOCABULARY)), 1)), STATUS_INVALID_ARGUMENT,
                "token 100, at index 1");
  assert_status(probe_end(decode(TOKEN_PROMPT(IDS(-1)), 1)), STATUS_INVALID_ARGUMENT, "token -1");
  assert_status(probe_end(decode(TOKEN_PROMPT((int32_t[CONTEXT]){0}, CONTEXT), 1)),
                STATUS_OUT_OF_RANGE, "13 tokens");
  decode_request request = decode_of(NULL, 1);
  request.model = BYTES("tiny\0");
  assert_status(probe_end(send_decode(request)), STATUS_NOT_FOUND, "unknown model");
  fake_engine_refuse_next(engine);
  assert_status(probe_end(decode(NULL, 1)), STATUS_RESOURCE_EXHAUSTED, "queue");

  fake_send_last(taken, IDS(3));
  assert_ok(probe_end(running));
  probe *failing = decode(TOKEN_PROMPT(IDS(7)), 0);
  call_finish(fake_engine_take(engine), failure(STATUS_INTERNAL, "a fault"));
  assert_status(probe_end(failing), STATUS_INTERNAL, "a fault");
  assert_session(IDS(1, 2, 3));
}

TEST(a_newer_call_aborts_the_running_one) {
  start_session(IDS(1));
  probe *older = decode(NULL, NO_OFFSET);
  call *taken = fake_engine_take(engine);
  fake_send(taken, IDS(2));
  assert_non_null(probe_next(older));
  // What a slow reader has not been sent is not stored.
  probe_pause(older, true);
  fake_send(taken, IDS(3));
  assert_session(IDS(1, 2));
  fake_send(taken, IDS(4));
  assert_status(probe_end(older), STATUS_ABORTED, "newer call");
  fake_engine_finish_cancelled(engine, taken);
  assert_session(IDS(1, 2));
}

TEST(a_call_is_safe_once_its_last_reply_is_out) {
  start_session(IDS(1));
  probe *older = decode(NULL, NO_OFFSET);
  call *taken = fake_engine_take(engine);
  decode_reply last = SHEAF__V1__DECODE_RESPONSE__INIT;
  last.finish_reason = FINISH_REASON(EOS);
  call_reply(taken, &last.base);
  assert_non_null(probe_next(older));
  assert_session(IDS(1));
  call_finish(taken, ok());
  assert_ok(probe_end(older));
}

TEST(a_call_that_is_overtaken_while_tokenizing_is_aborted) {
  start_session(IDS(1));
  probe *older = decode(TEXT_PROMPT(BYTES("long")), NO_OFFSET);
  call *tokenizing = fake_engine_take(engine);
  assert_session(IDS(1));
  tokenize_reply none = SHEAF__V1__TOKENIZE_RESPONSE__INIT;
  call_answer(tokenizing, &none.base);
  fake_engine_finish_cancelled(engine, fake_engine_take(engine));
  assert_status(probe_end(older), STATUS_ABORTED, "newer call");
}

TEST(release_aborts_and_is_idempotent) {
  start_session(IDS(1));
  probe *caller = decode(NULL, NO_OFFSET);
  call *taken = fake_engine_take(engine);
  release();
  release();
  assert_status(probe_end(caller), STATUS_ABORTED, "released");
  fake_engine_finish_cancelled(engine, taken);
  assert_status(probe_end(decode(NULL, NO_OFFSET)), STATUS_NOT_FOUND, "unknown session");
}

TEST(no_room_or_no_budget_generates_nothing) {
  start_session(IDS(1, 2));
  decode_request request = decode_of(TOKEN_PROMPT(IDS(3)), 1);
  SET_OPTIONAL(&request, DECODE_REQUEST, max_tokens, MAX_TOKENS, 0);
  assert_ok(probe_end(send_decode(request)));
  assert_session(IDS(1, 3));

  probe *caller = decode(TOKEN_PROMPT((int32_t[CONTEXT]){0}, CONTEXT), 0);
  const decode_reply *reply = probe_next(caller);
  assert_int_equal(reply->n_tokens, 0);
  assert_int_equal(reply->finish_reason, FINISH_REASON(LENGTH));
  assert_ok(probe_end(caller));
}

#define SAMPLING(field, FIELD, value)                                    \
  &(Sheaf__V1__Sampling){                                                \
      .base = PROTOBUF_C_MESSAGE_INIT(&sheaf__v1__sampling__descriptor), \
      .field = (value),                                                  \
      .optional_##field##_case = SHEAF__V1__SAMPLING__OPTIONAL_##FIELD##_##FIELD}

static probe *decode_with(Sheaf__V1__Sampling *given) {
  decode_request request = decode_of(TOKEN_PROMPT(IDS(1)), NO_OFFSET);
  request.sampling = given;
  return send_decode(request);
}

static Sheaf__V1__Sampling completed(Sheaf__V1__Sampling *given) {
  probe *caller = decode_with(given);
  call *taken = fake_engine_take(engine);
  Sheaf__V1__Sampling told = *((const decode_request *)call_request(taken))->sampling;
  fake_send_last(taken, IDS(2));
  assert_ok(probe_end(caller));
  return told;
}

TEST(unset_sampling_comes_from_the_checkpoint_and_zero_is_set) {
  Sheaf__V1__Sampling told = completed(SAMPLING(temperature, TEMPERATURE, 0));
  assert_true(told.temperature == 0 && told.top_k == 64 && told.top_p == 0.9F);
  told = completed(SAMPLING(seed, SEED, 0));
  assert_true(told.temperature == 0.7F && told.seed == 0);
  assert_int_equal(completed(SAMPLING(top_k, TOP_K, INT32_MAX)).top_k, 0);
  assert_true(completed(SAMPLING(temperature, TEMPERATURE, 1e-40F)).temperature == 0);
  assert_int_not_equal(completed(NULL).seed, completed(NULL).seed);
}

#define assert_refused(field, FIELD, value)                                                     \
  assert_status(probe_end(decode_with(SAMPLING(field, FIELD, value))), STATUS_INVALID_ARGUMENT, \
                #field)

TEST(bad_sampling_is_refused_by_name) {
  assert_refused(temperature, TEMPERATURE, NAN);
  assert_refused(temperature, TEMPERATURE, INFINITY);
  assert_refused(temperature, TEMPERATURE, -1);
  assert_refused(top_k, TOP_K, -1);
  assert_refused(top_p, TOP_P, -0.01F);
  assert_refused(top_p, TOP_P, 1.01F);
  assert_refused(min_p, MIN_P, 2);
  assert_refused(repetition_penalty, REPETITION_PENALTY, 0);
  assert_refused(presence_penalty, PRESENCE_PENALTY, NAN);
  assert_refused(frequency_penalty, FREQUENCY_PENALTY, -3);
}

static void assert_scored_from(prefill_request request, uint32_t from, uint32_t length) {
  request.logprobs = true;
  probe *caller = send_prefill(request);
  call *taken = fake_engine_take(engine);
  assert_int_equal(((const prefill_request *)call_request(taken))->logprobs_from, from);
  answer_prefill(caller, taken, length);
}

TEST(scoring_starts_with_the_prompt) {
  assert_scored_from(prefill_of("", TOKEN_PROMPT(IDS(1, 2, 3))), 1, 3);
  assert_scored_from(prefill_of(id, TOKEN_PROMPT(IDS(4))), 3, 4);
  prefill_request request = prefill_of(id, NULL);
  SET_OPTIONAL(&request, PREFILL_REQUEST, logprobs_from, LOGPROBS_FROM, 2);
  assert_scored_from(request, 2, 4);
  assert_status(probe_end(send_prefill(request)), STATUS_INVALID_ARGUMENT, "needs logprobs");
  request.logprobs = true;
  request.logprobs_from = 5;
  assert_status(probe_end(send_prefill(request)), STATUS_OUT_OF_RANGE, "only 4 tokens");
}

TEST(a_reply_past_4_mib_is_refused_before_it_is_computed) {
  served_model roomy = TINY;
  roomy.context_length = 1 << 20;
  create(&roomy, DEFAULT_SESSION_LIMITS);
  int32_t *zeros = NEW_ARRAY(int32_t, 1 << 20);
  prefill_request request = prefill_of("", TOKEN_PROMPT(zeros, 1 << 20));
  request.logprobs = true;
  assert_status(probe_end(send_prefill(request)), STATUS_OUT_OF_RANGE, "4 MiB");
  free(zeros);
}

TEST(sessions_and_their_tokens_are_capped) {
  create(&TINY,
         (session_limits){.idle_seconds = 1000, .count = 2, .total_tokens = 5, .streams = 9});
  start_session(IDS(1, 2));
  probe *failing = send_prefill(prefill_of("", TOKEN_PROMPT(IDS(1))));
  call_finish(fake_engine_take(engine), failure(STATUS_INTERNAL, "a fault"));
  assert_status(probe_end(failing), STATUS_INTERNAL, "a fault");
  start_session(IDS(1, 2, 3));
  assert_status(probe_end(send_prefill(prefill_of("", TOKEN_PROMPT(IDS(1))))),
                STATUS_RESOURCE_EXHAUSTED, "2 sessions");
  assert_status(probe_end(decode(NULL, NO_OFFSET)), STATUS_RESOURCE_EXHAUSTED, "5 tokens");
  release();
  start_session(IDS(4, 5, 6));
}

static void await_metric(const char *line) {
  for (bool found = false; !found; usleep(1000)) {
    char *text = metrics_text();
    found = strstr(text, line);
    free(text);
  }
}

TEST(only_idle_sessions_expire) {
  session_limits limits = DEFAULT_SESSION_LIMITS;
  limits.idle_seconds = 0.02;
  create(&TINY, limits);
  probe *slow = send_prefill(prefill_of("", TOKEN_PROMPT(IDS(1))));
  call *taken = fake_engine_take(engine);
  start_session(IDS(2));
  await_metric("\nsheaf_sessions_expired_total 1\n");
  assert_status(probe_end(decode(NULL, NO_OFFSET)), STATUS_NOT_FOUND, "expired");
  await_metric("\nsheaf_sessions 1\n");
  answer_prefill(slow, taken, 1);
  await_metric("\nsheaf_sessions 0\n");
}

TEST(the_model_is_listed) {
  list_models_request request = SHEAF__V1__LIST_MODELS_REQUEST__INIT;
  probe *caller = probe_start(front, &inference_list_models, &request, 0);
  const list_models_reply *reply = probe_next(caller);
  assert_int_equal(reply->n_models, 1);
  assert_true(byte_string_equals(reply->models[0]->name, "tiny"));
  assert_true(byte_string_equals(reply->models[0]->fingerprint, "f00d"));
  assert_int_equal(reply->models[0]->vocabulary_size, VOCABULARY);
  assert_int_equal(reply->models[0]->context_length, CONTEXT);
  assert_ok(probe_end(caller));
}

#define USUAL(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
#define OWN_SETUP(test) cmocka_unit_test_teardown(test, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      USUAL(decode_appends_its_prompt_and_its_output),
      USUAL(a_broken_call_resumes_from_an_offset),
      USUAL(a_refused_call_changes_nothing),
      USUAL(a_newer_call_aborts_the_running_one),
      USUAL(a_call_is_safe_once_its_last_reply_is_out),
      USUAL(a_call_that_is_overtaken_while_tokenizing_is_aborted),
      USUAL(release_aborts_and_is_idempotent),
      USUAL(no_room_or_no_budget_generates_nothing),
      USUAL(unset_sampling_comes_from_the_checkpoint_and_zero_is_set),
      USUAL(bad_sampling_is_refused_by_name),
      USUAL(scoring_starts_with_the_prompt),
      USUAL(the_model_is_listed),
      OWN_SETUP(a_reply_past_4_mib_is_refused_before_it_is_computed),
      OWN_SETUP(sessions_and_their_tokens_are_capped),
      OWN_SETUP(only_idle_sessions_expire),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
