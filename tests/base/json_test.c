#include "base/json.h"

#include "base/json_input.h"
#include "base/memory.h"
#include "tests/support/check.h"

static status parse(const char *text, json_t **out) {
  return json_parse_object(text, strlen(text), out);
}

TEST(reads_what_python_and_editors_write) {
  json_t *value = NULL;
  assert_ok(
      parse("\xef\xbb\xbf{\"a\":[NaN,Infinity,-Infinity],\r\n\"b\":1000000000000000019884624838656,"
            "\"c\":-9223372036854775808,\"d\":0.10000000000000000555,\"e\\\\\":\"NaN \\\" NaN\"}",
            &value));
  assert_string_equal(json_string_value(json_array_get(json_object_get(value, "a"), 2)),
                      "-Infinity");
  assert_true(json_real_value(json_object_get(value, "b")) == 1e30);
  assert_true(json_integer_value(json_object_get(value, "c")) == INT64_MIN);
  assert_true(json_real_value(json_object_get(value, "d")) == 0.1);
  assert_string_equal(json_string_value(json_object_get(value, "e\\")), "NaN \" NaN");
  json_decref(value);
}

TEST(long_strings_read_as_jansson_reads_them) {
  char run[2001] = {0};
  memset(run, 'a', sizeof run - 1);
  char *text = format_string(
      "{\"%s\" :\"1%s\",\"b\":[\"%s\\/\",\"\\\"%s\",\"%s\xc3\xa9\",{\"c\":\"2%s\"},\"\"]}", run,
      run, run, run, run, run);
  json_t *value = NULL, *expected = json_loads(text, 0, NULL);
  assert_ok(json_parse_input(text, strlen(text), &value));
  assert_true(json_equal(value, expected));
  json_decref(value);
  json_decref(expected);
  char *position = format_string("at byte %zu:", strlen(text) - 1);
  assert_status(json_parse_input(text, strlen(text) - 1, &value), STATUS_INVALID_ARGUMENT,
                position);
  free(position);
  free(text);
}

TEST(refuses_bad_text_with_its_line) {
  json_t *value;
  assert_status(parse("{\"a\": NaN,\n\"b\": nan}", &value), STATUS_INVALID_ARGUMENT, "line 2");
  assert_status(parse("{\"a\": \"\\", &value), STATUS_INVALID_ARGUMENT, "line 1");
  assert_status(parse("", &value), STATUS_INVALID_ARGUMENT, "line 1");
  assert_status(parse("[]", &value), STATUS_INVALID_ARGUMENT, "not an object");
}

TEST(refuses_text_past_its_limits) {
  json_t *value;
  char *text = NEW_ARRAY(char, JSON_BYTE_LIMIT + 1);
  assert_status(json_parse_object(text, JSON_BYTE_LIMIT + 1, &value), STATUS_INVALID_ARGUMENT,
                "bytes of JSON");
  memset(text, '[', JSON_VALUE_LIMIT + 1);
  assert_status(parse(text, &value), STATUS_INVALID_ARGUMENT, "values");
  assert_status(json_parse_object(text, 10000, &value), STATUS_INVALID_ARGUMENT, "depth");
  free(text);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(reads_what_python_and_editors_write),
      cmocka_unit_test(long_strings_read_as_jansson_reads_them),
      cmocka_unit_test(refuses_bad_text_with_its_line),
      cmocka_unit_test(refuses_text_past_its_limits),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
