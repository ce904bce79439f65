// The text front, under the sessions as in `sheaf serve`.
#include "front/text/text_front.h"

#include "session/sessions.h"
#include "tests/rpc/fake_engine.h"
#include "tests/rpc/probe.h"
#include "tests/support/check.h"

// One token for each of a few bytes, as byte-level BPE spells them, and one merge.
enum { BOS, A, B, C, AB, NUL, E_ACUTE_HEAD, E_ACUTE_TAIL, VOCABULARY };

static const char TOKENIZER_JSON[] =
    "{'added_tokens': [{'id': 0, 'content': '<s>', 'special': true, 'normalized': false,"
    "                   'single_word': false, 'lstrip': false, 'rstrip': false}],"
    " 'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false, 'use_regex': true},"
    " 'decoder': {'type': 'ByteLevel'},"
    " 'post_processor': {'type': 'TemplateProcessing',"
    "   'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {'id': 'A'}}],"
    "   'special_tokens': {'<s>': {'id': '<s>', 'ids': [0], 'tokens': ['<s>']}}},"
    " 'model': {'type': 'BPE', 'merges': [['a', 'b']],"
    "   'vocab': {'<s>': 0, 'a': 1, 'b': 2, 'c': 3, 'ab': 4, 'Ā': 5, 'Ã': 6, '©': 7}}}";

static language *lang;
static fake_engine *engine;
static service *text, *front;
static char id[SESSION_ID_BYTES + 1];

static int create_stack(void **state) {
  (void)state;
  static const served_model served = {
      "tiny", "", VOCABULARY, 100, {.top_p = 1, .repetition_penalty = 1}, 0, {0}};
  engine = fake_engine_create();
  text = text_front_create(lang, &served.images, fake_engine_service(engine));
  front = sessions_create(&served, DEFAULT_SESSION_LIMITS, text);
  id[0] = '\0';
  return 0;
}

static int create_with_tokenizer(void **state) {
  char json[sizeof TOKENIZER_JSON];
  for (size_t i = 0; i < sizeof json; i++) {
    json[i] = TOKENIZER_JSON[i] == '\'' ? '"' : TOKENIZER_JSON[i];
  }
  named_file file = {"tokenizer.json", json, sizeof json - 1};
  assert_ok(language_load(&(named_files){&file, 1, 1}, &lang));
  return create_stack(state);
}

static int tear_down(void **state) {
  (void)state;
  sessions_destroy(front);
  text_front_destroy(text);
  fake_engine_destroy(engine);
  language_destroy(lang);
  lang = NULL;
  return 0;
}

// Checks the whole list that the engine is told, and keeps the session's id.
static void assert_prefill(Sheaf__V1__Prompt *prompt, bool restart, const int32_t *ids,
                           size_t count) {
  prefill_request request = SHEAF__V1__PREFILL_REQUEST__INIT;
  request.session_id = byte_string_of(id);
  request.prompt = prompt;
  if (restart) SET_OPTIONAL(&request, PREFILL_REQUEST, offset, OFFSET, 0);
  probe *caller = probe_start(front, &inference_prefill, &request, 0);
  call *taken = fake_engine_take(engine);
  assert_prompt(taken, ids, count);
  prefill_reply done = SHEAF__V1__PREFILL_RESPONSE__INIT;
  call_answer(taken, &done.base);
  memcpy(id, ((const prefill_reply *)probe_next(caller))->session_id.data, sizeof id - 1);
  assert_ok(probe_end(caller));
}

static probe *decode(Sheaf__V1__Prompt *prompt, byte_string *stops, size_t stop_count) {
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  request.session_id = byte_string_of(id);
  request.prompt = prompt;
  request.stop = stops;
  request.n_stop = stop_count;
  return probe_start(front, &inference_decode, &request, 0);
}

static probe *tokenize(byte_string input) {
  tokenize_request request = SHEAF__V1__TOKENIZE_REQUEST__INIT;
  request.text = input;
  return probe_start(front, &inference_tokenize, &request, 0);
}

static const decode_reply *assert_next_text(probe *caller, byte_string expected) {
  const decode_reply *reply = probe_next(caller);
  assert_int_equal(reply->text.len, expected.len);
  if (expected.len > 0) assert_memory_equal(reply->text.data, expected.data, expected.len);
  return reply;
}

TEST(bos_comes_only_at_the_start_of_a_session) {
  assert_prefill(TEXT_PROMPT(BYTES("abc")), false, IDS(BOS, AB, C));
  assert_prefill(TEXT_PROMPT(BYTES("a\0b")), false, IDS(BOS, AB, C, A, NUL, B));
  assert_prefill(TEXT_PROMPT(BYTES("c")), true, IDS(BOS, C));
}

TEST(tokenize_gives_ids_and_refuses_invalid_text) {
  probe *caller = tokenize(BYTES("é<s>"));
  const tokenize_reply *reply = probe_next(caller);
  assert_ids(reply->ids, reply->n_ids, IDS(BOS, E_ACUTE_HEAD, E_ACUTE_TAIL, BOS));
  assert_ok(probe_end(caller));
  assert_status(probe_end(tokenize(BYTES("a\xff"))), STATUS_INVALID_ARGUMENT, "UTF-8");
  assert_status(probe_end(decode(TEXT_PROMPT(BYTES("\xc3")), NULL, 0)), STATUS_INVALID_ARGUMENT,
                "UTF-8");
}

TEST(replies_carry_whole_characters) {
  probe *caller = decode(TEXT_PROMPT(BYTES("a")), NULL, 0);
  call *taken = fake_engine_take(engine);
  fake_send(taken, IDS(AB, E_ACUTE_HEAD));
  assert_next_text(caller, BYTES("ab"));
  fake_send_last(taken, IDS(E_ACUTE_TAIL, NUL, BOS, C));
  assert_next_text(caller, BYTES("é\0c"));
  assert_ok(probe_end(caller));
}

TEST(a_stop_string_trims_the_text_and_keeps_its_tokens) {
  assert_prefill(TOKEN_PROMPT(IDS(BOS)), false, IDS(BOS));
  probe *caller = decode(NULL, &BYTES("ca"), 1);
  call *taken = fake_engine_take(engine);
  fake_send(taken, IDS(B, C));
  assert_next_text(caller, BYTES("b"));
  fake_send(taken, IDS(AB, B, B));
  const decode_reply *last = assert_next_text(caller, BYTES(""));
  assert_ids(last->tokens, last->n_tokens, IDS(AB));
  assert_int_equal(last->n_logprobs, 1);
  assert_int_equal(last->finish_reason, FINISH_REASON(STOP));
  assert_int_equal(last->length, 4);
  assert_int_equal(last->usage->completion_tokens, 3);
  assert_int_equal(last->usage->cached_tokens, FAKE_CACHED_TOKENS);
  assert_ok(probe_end(caller));
  fake_send(taken, IDS(C));
  fake_engine_finish_cancelled(engine, taken);
  assert_prefill(NULL, false, IDS(BOS, B, C, AB));
}

TEST(held_text_comes_out_at_the_end) {
  probe *caller = decode(TOKEN_PROMPT(IDS(BOS)), &BYTES("ca"), 1);
  fake_send_last(fake_engine_take(engine), IDS(B, C));
  assert_next_text(caller, BYTES("bc"));
  assert_ok(probe_end(caller));
}

TEST(back_pressure_reaches_the_engine_through_both_layers) {
  probe *caller = decode(TOKEN_PROMPT(IDS(BOS)), NULL, 0);
  call *taken = fake_engine_take(engine);
  probe_pause(caller, true);
  size_t sent = 0;
  for (; !call_backed_up(taken); sent++) {
    assert_true(sent < 10000);
    fake_send(taken, IDS(AB));
    loop_settle(front->loop);
  }
  probe_pause(caller, false);
  fake_engine_await_room(engine, taken);
  const decode_reply *merged = probe_next(caller);
  assert_int_equal(merged->n_tokens, sent);
  assert_int_equal(merged->text.len, 2 * sent);
  fake_send_last(taken, IDS(C));
  assert_ok(probe_end(caller));
}

static status try_stops(byte_string *stops, size_t count) {
  return probe_end(decode(TOKEN_PROMPT(IDS(BOS)), stops, count));
}

TEST(bad_stop_strings_are_refused) {
  byte_string many[65];
  for (size_t i = 0; i < COUNT_OF(many); i++) many[i] = BYTES("a");
  assert_status(try_stops(many, COUNT_OF(many)), STATUS_INVALID_ARGUMENT, "65 stop strings");
  uint8_t long_stop[4097];
  memset(long_stop, 'a', sizeof long_stop);
  byte_string bad[] = {BYTES(""), BYTES("a\0b"), BYTES("\xff"), {sizeof long_stop, long_stop}};
  for (size_t i = 0; i < COUNT_OF(bad); i++) {
    assert_status(try_stops(&bad[i], 1), STATUS_INVALID_ARGUMENT, "stop string");
  }
}

TEST(without_a_tokenizer_only_ids_are_served) {
  assert_status(probe_end(tokenize(BYTES("a"))), STATUS_FAILED_PRECONDITION, "no tokenizer");
  assert_status(probe_end(decode(TEXT_PROMPT(BYTES("a")), NULL, 0)), STATUS_FAILED_PRECONDITION,
                "no text");
  assert_status(try_stops(&BYTES("a"), 1), STATUS_FAILED_PRECONDITION, "no stop strings");
  probe *caller = decode(TOKEN_PROMPT(IDS(BOS)), NULL, 0);
  fake_send_last(fake_engine_take(engine), IDS(A));
  assert_int_equal(assert_next_text(caller, BYTES(""))->n_tokens, 1);
  assert_ok(probe_end(caller));
}

#define WITH_TEXT(test) cmocka_unit_test_setup_teardown(test, create_with_tokenizer, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      WITH_TEXT(bos_comes_only_at_the_start_of_a_session),
      WITH_TEXT(tokenize_gives_ids_and_refuses_invalid_text),
      WITH_TEXT(replies_carry_whole_characters),
      WITH_TEXT(a_stop_string_trims_the_text_and_keeps_its_tokens),
      WITH_TEXT(held_text_comes_out_at_the_end),
      WITH_TEXT(back_pressure_reaches_the_engine_through_both_layers),
      WITH_TEXT(bad_stop_strings_are_refused),
      cmocka_unit_test_setup_teardown(without_a_tokenizer_only_ids_are_served, create_stack,
                                      tear_down),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
