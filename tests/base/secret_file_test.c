#include "base/secret_file.h"

#include "base/memory.h"
#include "tests/support/check.h"

#define KEY "k3y#0123456789+/=="
#define NO_BREAK_SPACE "\u00a0"
#define ZERO_WIDTH_SPACE "\u200b"

TEST(a_key_reads_as_meant_however_it_was_saved) {
  const char *const texts[] = {
      KEY,
      KEY "\n",
      "\ufeff" KEY "\r\n\r\n",
      "# the key\r" KEY "\r",
      "# caf\xe9, in Latin-1\n\n\t " KEY " # a note\n",
      "\"" KEY "\"",
      "'" KEY "'\n",
      "\u201c" KEY "\u201d",
      NO_BREAK_SPACE KEY NO_BREAK_SPACE,
      KEY ZERO_WIDTH_SPACE "\n",
      "k3y#01234" ZERO_WIDTH_SPACE "56789+/==",
  };
  for (size_t i = 0; i < COUNT_OF(texts); i++) {
    char *key;
    assert_ok(secret_parse_value("file", texts[i], &key));
    assert_string_equal(key, KEY);
    free(key);
  }
}

TEST(what_is_unclear_is_refused_with_its_line_and_not_quoted) {
  const struct {
    const char *text, *words;
  } cases[] = {
      {"\r\nBearer " KEY, "file: line 2: expected one key, and nothing after it"},
      {KEY "\r\r" KEY, "file: line 3: expected one key, and this is a second"},
      {"\"" KEY, "file: line 1: a quote is not closed"},
      {"#\n" KEY "\u2026", "file: line 2: a character is not printable ASCII"},
      {"HF_TOKEN=" KEY, "file: line 1: expected the key alone"},
  };
  char *key;
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    status result = secret_parse_value("file", cases[i].text, &key);
    assert_status(result, STATUS_INVALID_ARGUMENT, cases[i].words);
    assert_null(strstr(result.message, "0123"));
  }
  assert_status(secret_parse_value("file", "\ufeff\n# none\n", &key), STATUS_NOT_FOUND, "empty");
}

TEST(a_phrase_is_the_whole_first_line) {
  char *phrase;
  assert_ok(secret_parse_phrase("file", "\ufeff\r\n  gr\u00fcn # und blau \r\nmore", &phrase));
  assert_string_equal(phrase, "gr\u00fcn # und blau");
  free(phrase);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_key_reads_as_meant_however_it_was_saved),
      cmocka_unit_test(what_is_unclear_is_refused_with_its_line_and_not_quoted),
      cmocka_unit_test(a_phrase_is_the_whole_first_line),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
