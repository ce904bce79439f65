// All of a worker's grammars together stay within about 1 GiB.
#include "tests/support/check.h"
#include "text/grammar/grammar.h"

// Each byte of the long token leads to a new state, whose row in the DFA's table takes 1 KiB.
enum { LONG_TOKEN_BYTES = 50 << 10, EACH_MIB = 50, MATCHER_LIMIT = 32 };

static grammar_compiler *compiler;

static status mask_of_letters(int most, grammar_matcher **out) {
  char *grammar = format_string("{\"reply\": {\"regex\": \"a{0,%d}\"}}", most);
  assert_ok(grammar_compile(compiler, span_of_text(grammar), (grammar_cancel){0}, out));
  free(grammar);
  uint32_t mask;
  return grammar_fill_mask(*out, &mask);
}

TEST(past_the_limit_only_small_grammars_work_until_others_end) {
  char *letters = memset(allocate(LONG_TOKEN_BYTES, 1), 'a', LONG_TOKEN_BYTES);
  span tokens[] = {{letters, LONG_TOKEN_BYTES}, SPAN("")};
  assert_ok(grammar_compiler_create(tokens, COUNT_OF(tokens), &(int32_t){1}, 1, &compiler));
  free(letters);

  grammar_matcher *large[MATCHER_LIMIT], *small, *later;
  int count = 0;
  status result = ok();
  for (; count < MATCHER_LIMIT && result.code == STATUS_OK; count++) {
    result = mask_of_letters(LONG_TOKEN_BYTES + count, &large[count]);
  }
  assert_status(result, STATUS_RESOURCE_EXHAUSTED, "retry later");
  assert_int_in_range(count * EACH_MIB, 900, 1024 + 2 * EACH_MIB);
  assert_ok(mask_of_letters(100, &small));

  for (int i = 0; i < count; i++) grammar_matcher_destroy(large[i]);
  assert_ok(mask_of_letters(LONG_TOKEN_BYTES + count - 1, &later));
  grammar_matcher_destroy(small);
  grammar_matcher_destroy(later);
  grammar_compiler_destroy(compiler);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(past_the_limit_only_small_grammars_work_until_others_end)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
