#include "text/tokenizer/tokenizer.h"

#include "tests/support/check.h"

#define VOCABULARY "'vocab': {'a': 0, 'b': 1, 'ab': 2}"
#define MODEL "'model': {" VOCABULARY ", 'merges': ['a b']}"
#define WITH(member) "{" MODEL ", " member "}"
#define SPLIT(regex)                                                                             \
  WITH("'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': '" regex \
       "'}}")

// Reads JSON that is written with single quotes.
static status load(const char *quoted, tokenizer **out) {
  char *json = duplicate(quoted, strlen(quoted));
  for (char *at = json; (at = strchr(at, '\''));) *at = '"';
  status result = tokenizer_from_json(span_of_text(json), SPAN(""), out);
  free(json);
  return result;
}

TEST(names_what_it_cannot_load) {
  static const struct {
    const char *json;
    status_code code;
    const char *words;
  } cases[] = {
      {"{", STATUS_INVALID_ARGUMENT, "line"},
      {"{}", STATUS_INVALID_ARGUMENT, "model: it has no \"vocab\""},
      {"{'model': {'type': 'Unigram'}}", STATUS_UNIMPLEMENTED, "Unigram"},
      {"{'model': {'dropout': 0.1}}", STATUS_UNIMPLEMENTED, "dropout"},
      {"{'model': {'end_of_word_suffix': '</w>'}}", STATUS_UNIMPLEMENTED, "end_of_word_suffix"},
      {"{'model': {'vocab': {'a': -1}}}", STATUS_INVALID_ARGUMENT, "token \"a\": an id must"},
      {"{'model': {'vocab': {'a': 4000000000}}}", STATUS_INVALID_ARGUMENT, "an id must"},
      {"{'model': {'vocab': {'a': 0, 'b': 0}}}", STATUS_INVALID_ARGUMENT, "another token has"},
      {"{'model': {" VOCABULARY "}}", STATUS_INVALID_ARGUMENT, "no \"merges\""},
      {"{'model': {" VOCABULARY ", 'merges': [7]}}", STATUS_INVALID_ARGUMENT, "not a pair"},
      {"{'model': {" VOCABULARY ", 'merges': ['a b', ['b', 'a']]}}", STATUS_INVALID_ARGUMENT,
       "merge 1: \"ba\" is not in the vocabulary"},
      {"{'model': {" VOCABULARY ", 'merges': [], 'unk_token': '?'}}", STATUS_INVALID_ARGUMENT,
       "the unknown token"},
      {WITH("'added_tokens': [{'id': 3}]"), STATUS_INVALID_ARGUMENT, "item 0"},
      {WITH("'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFKD'}]}"),
       STATUS_UNIMPLEMENTED, "normalizer: the type \"NFKD\""},
      {WITH("'pre_tokenizer': {'type': 'Whitespace'}"), STATUS_UNIMPLEMENTED, "Whitespace"},
      {WITH("'post_processor': {'type': 'BertProcessing'}"), STATUS_UNIMPLEMENTED, "Bert"},
      {WITH("'decoder': {'type': 'WordPiece'}"), STATUS_UNIMPLEMENTED, "WordPiece"},
      {WITH("'decoder': {'type': 'Sequence', 'decoders': [{'type': 'Fuse'}, {'type': 'Replace'}]}"),
       STATUS_UNIMPLEMENTED, "after tokens are joined"},
      {WITH(
           "'post_processor': {'type': 'TemplateProcessing', 'special_tokens': {'x': {'ids': [3]}},"
           "'single': [{'SpecialToken': {'id': 'x'}}, {'Sequence': {}}]}"),
       STATUS_INVALID_ARGUMENT, "token 3 is not in the vocabulary"},
      {SPLIT("(a"), STATUS_INVALID_ARGUMENT, "pattern \"(a\""},
      {SPLIT("a*"), STATUS_UNIMPLEMENTED, "empty"},
  };
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    tokenizer *loaded = NULL;
    assert_status(load(cases[i].json, &loaded), cases[i].code, cases[i].words);
    assert_null(loaded);
  }
}

TEST(appends_ids_or_nothing) {
  tokenizer *loaded;
  assert_ok(load("\xEF\xBB\xBF{" MODEL "}\r\n", &loaded));
  assert_int_equal(tokenizer_size(loaded), 3);
  token_array tokens = {0};
  encode_options options = {0};
  assert_ok(tokenizer_encode(loaded, "bab", 3, options, &tokens));
  assert_ok(tokenizer_encode(loaded, NULL, 0, options, &tokens));
  const char *invalid[] = {"ab\xFF", "ab\xE2\x82", "ab\xC0\x80", "ab\xED\xA0\x80"};
  for (size_t i = 0; i < COUNT_OF(invalid); i++) {
    assert_status(tokenizer_encode(loaded, invalid[i], strlen(invalid[i]), options, &tokens),
                  STATUS_INVALID_ARGUMENT, "invalid UTF-8 at byte 2");
  }
  assert_ok(tokenizer_encode(loaded, "a", 1, options, &tokens));
  int32_t expected[] = {1, 2, 0};
  assert_int_equal(tokens.count, COUNT_OF(expected));
  assert_memory_equal(tokens.items, expected, sizeof expected);
  free(tokens.items);
  tokenizer_destroy(loaded);
}

TEST(reports_a_pattern_that_gives_up) {
  tokenizer *loaded;
  assert_ok(load(SPLIT("(*LIMIT_MATCH=10)(a|aa)+b\\\\d"), &loaded));
  token_array tokens = {0};
  const char text[] = "aaaaaaaaaaaaaaaaaaaaaab";
  assert_status(tokenizer_encode(loaded, text, strlen(text), (encode_options){0}, &tokens),
                STATUS_INVALID_ARGUMENT, "pattern failed");
  assert_int_equal(tokens.count, 0);
  free(tokens.items);
  tokenizer_destroy(loaded);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(names_what_it_cannot_load),
      cmocka_unit_test(appends_ids_or_nothing),
      cmocka_unit_test(reports_a_pattern_that_gives_up),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
