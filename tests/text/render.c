// Lets Python drive the template engine. Each line of input is {"template", "variables"}, and gets
// {"text", "own"} or {"error"}, where "own" is the text without its foreign bytes. With "rounds",
// it tries that many damaged copies, and answers {"rendered": how many rendered without an error}.
#include <stdio.h>

#include "base/json.h"
#include "tests/support/damage.h"
#include "text/jinja/jinja.h"

static json_t *render(span source, json_t *variables) {
  jinja_template *parsed = NULL;
  json_t *none = json_object();
  rendered_text out = {0};
  status result = jinja_parse(source, &parsed);
  if (result.code == STATUS_OK) result = jinja_render(parsed, none, variables, JINJA_STRICT, &out);
  byte_array own = {0};
  for (size_t i = 0; i < out.size; i++) {
    if (!out.foreign[i]) ARRAY_PUSH(&own, out.bytes[i]);
  }
  ARRAY_PUSH(&own, '\0');
  json_t *reply = result.code == STATUS_OK
                      ? json_pack("{ss% ss}", "text", out.bytes, out.size, "own", own.items)
                      : json_pack("{so}", "error", json_string_nocheck(result.message));
  assert_non_null(reply);  // or the text is not UTF-8
  free(own.items);
  rendered_text_deinit(&out);
  json_decref(none);
  jinja_destroy(parsed);
  return reply;
}

static json_t *fuzz(span source, json_t *variables, json_int_t rounds) {
  static const char signs[] = "{}%#-+'\"\\()[]|.,:~=0 ";
  uint64_t seed = source.size;
  int rendered = 0;
  for (; rounds > 0; rounds--) {
    char *damaged = duplicate(source.bytes, source.size);
    int size = (int)source.size;
    if (random_below(&seed, 2)) {
      mutate((uint8_t *)damaged, size, &seed);
    } else {
      damaged[random_below(&seed, size)] = signs[random_below(&seed, sizeof signs - 1)];
    }
    json_t *reply =
        render((span){damaged, rounds % 8 ? size : random_below(&seed, size)}, variables);
    rendered += json_object_get(reply, "text") != NULL;
    json_decref(reply);
    free(damaged);
  }
  return json_pack("{si}", "rendered", rendered);
}

int main(void) {
  char *line = NULL;
  size_t capacity;
  for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
    json_t *request = NULL;
    assert_ok(json_parse_object(line, size, &request));
    json_t *text = json_object_get(request, "template");
    json_t *variables = json_object_get(request, "variables");
    span source = {json_string_value(text), json_string_length(text)};
    json_int_t rounds = json_integer_value(json_object_get(request, "rounds"));
    json_t *reply = rounds ? fuzz(source, variables, rounds) : render(source, variables);
    json_dumpf(reply, stdout, JSON_COMPACT);
    putchar('\n');
    json_decref(reply);
    json_decref(request);
  }
  free(line);
}
