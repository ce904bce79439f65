#include "text/tokenizer/detokenizer.h"

#include "tests/support/check.h"

enum { A, B, AB, BBA, SPACE_A, EURO_1, EURO_2, EURO_3, END };

static const char LLAMA_LIKE[] =
    "{\"model\": {\"byte_fallback\": true, \"merges\": [], \"vocab\": {\"a\": 0, \"b\": 1,"
    "   \"ab\": 2, \"bba\": 3, \"_a\": 4, \"<0xE2>\": 5, \"<0x82>\": 6, \"<0xAC>\": 7}},"
    " \"added_tokens\": [{\"content\": \"</s>\", \"special\": true}],"
    " \"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
    "   {\"type\": \"Replace\", \"pattern\": {\"String\": \"_\"}, \"content\": \" \"},"
    "   {\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"},"
    "   {\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}]}}";

static tokenizer *vocabulary;

#define LIST(type, ...) (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}) / sizeof(type)
#define TOKENS(...) LIST(int32_t, __VA_ARGS__)
#define PROMPT(...) ((detokenizer_options){TOKENS(__VA_ARGS__), NULL, 0})
#define STOPS(...) ((detokenizer_options){NULL, 0, LIST(const char *, __VA_ARGS__)})
#define PLAIN ((detokenizer_options){0})

// In `expected`, each piece ends in '|', or in '!' if it has stopped. The last is the finish.
static void expect(detokenizer_options options, const int32_t *tokens, size_t count,
                   const char *expected) {
  detokenizer *stream;
  assert_ok(detokenizer_create(vocabulary, options, &stream));
  char seen[128] = "", *end = seen;
  for (size_t i = 0; i <= count; i++) {
    text_piece piece = i < count ? detokenizer_push(stream, tokens[i]) : detokenizer_finish(stream);
    assert_int_equal(piece.size_bytes, strlen(piece.text));
    end = stpcpy(stpcpy(end, piece.text), piece.stopped ? "!" : "|");
  }
  assert_string_equal(seen, expected);
  detokenizer_destroy(stream);
}

TEST(returns_only_whole_characters) {
  expect(PLAIN, TOKENS(EURO_1, EURO_2, EURO_3, A), "||€|a||");
  expect(PLAIN, TOKENS(EURO_1, EURO_2, A, EURO_3, EURO_1), "||\uFFFD\uFFFDa|\uFFFD||\uFFFD|");
  expect(PROMPT(A, EURO_1), TOKENS(EURO_2, EURO_3), "|€||");
}

TEST(leaves_out_special_and_unknown_ids) {
  expect(PLAIN, TOKENS(A, END, END + 1, -1, INT32_MAX, B), "a|||||b||");
}

TEST(strips_only_the_space_that_begins_the_text) {
  expect(PLAIN, TOKENS(SPACE_A, SPACE_A), "a| a||");
  expect(PROMPT(END), TOKENS(SPACE_A), "a||");
  expect(PROMPT(B, END), TOKENS(SPACE_A), " a||");
}

TEST(holds_back_what_may_be_a_stop) {
  expect(STOPS("abb"), TOKENS(B, A, B, A, AB), "b|||ab|a|ab|");
  expect(STOPS("abb"), TOKENS(B, A, BBA, B), "b||!!!");
  expect(STOPS("bb", "abba"), TOKENS(A, BBA), "|!!");
  expect(STOPS("a€"), TOKENS(B, A, EURO_1, EURO_2, EURO_3), "b||||!!");
}

static const char *first_stop(const char *text, const char *const *stops, size_t count) {
  const char *first = NULL;
  for (size_t i = 0; i < count; i++) {
    const char *found = strstr(text, stops[i]);
    if (found && (!first || found < first)) first = found;
  }
  return first;
}

TEST(stops_where_a_plain_search_does) {
  static const char *const texts[] = {[A] = "a", [B] = "b", [AB] = "ab", [BBA] = "bba"};
  uint64_t seed = 1;
  for (int round = 0; round < 3000; round++) {
    char letters[3][10] = {0};
    const char *stops[] = {letters[0], letters[1], letters[2]};
    for (int i = 0; i < 3; i++) {
      for (int at = 1 + random_below(&seed, 8); at >= 0; at--) {
        letters[i][at] = "ab"[random_below(&seed, 2)];
      }
    }
    detokenizer *stream;
    assert_ok(detokenizer_create(vocabulary, STOPS(stops[0], stops[1], stops[2]), &stream));
    char whole[64] = "", seen[64] = "", *whole_end = whole, *seen_end = seen;
    const char *stop = NULL;
    for (int i = 0; i < 20 && !stop; i++) {
      int token = random_below(&seed, COUNT_OF(texts));
      whole_end = stpcpy(whole_end, texts[token]);
      stop = first_stop(whole, stops, COUNT_OF(stops));
      text_piece piece = detokenizer_push(stream, token);
      assert_int_equal(piece.stopped, stop != NULL);
      seen_end = stpcpy(seen_end, piece.text);
    }
    stpcpy(seen_end, detokenizer_finish(stream).text);
    if (stop) whole[stop - whole] = '\0';
    assert_string_equal(seen, whole);
    detokenizer_destroy(stream);
  }
}

TEST(refuses_bad_stop_strings) {
  detokenizer *stream;
  char long_stop[MAX_STOP_STRING_BYTES + 2] = "";
  memset(long_stop, 'a', MAX_STOP_STRING_BYTES + 1);
  const char *bad[] = {"", "\xE2\x82", long_stop};
  for (size_t i = 0; i < COUNT_OF(bad); i++) {
    assert_status(detokenizer_create(vocabulary, STOPS("a", bad[i]), &stream),
                  STATUS_INVALID_ARGUMENT, "stop string 1");
  }
  const char *many[MAX_STOP_STRINGS + 1];
  for (size_t i = 0; i < COUNT_OF(many); i++) many[i] = "a";
  detokenizer_options options = {.stops = many, .stop_count = COUNT_OF(many)};
  assert_status(detokenizer_create(vocabulary, options, &stream), STATUS_INVALID_ARGUMENT,
                "more than 64");
}

int main(void) {
  assert_ok(tokenizer_from_json(span_of_text(LLAMA_LIKE), SPAN(""), &vocabulary));
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(returns_only_whole_characters),
      cmocka_unit_test(leaves_out_special_and_unknown_ids),
      cmocka_unit_test(strips_only_the_space_that_begins_the_text),
      cmocka_unit_test(holds_back_what_may_be_a_stop),
      cmocka_unit_test(stops_where_a_plain_search_does),
      cmocka_unit_test(refuses_bad_stop_strings),
  };
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  tokenizer_destroy(vocabulary);
  return failures;
}
