// Runs the grammar engine for the Python tests. Each line in and out is JSON.
//
// The first line is the vocabulary, {"tokens": [[byte, ...], ...], "weights": [...]}, whose last
// token is the end token. Each later line is a task, which gets one line in answer:
//
//     "grammar"       its text
//     "follow"        lists of tokens. "followed" says whether the masks allow each, and its end.
//     "samples"       how many replies to draw by the weights, from "seed", of at most "steps"
//                     tokens. "sampled" has their tokens, with the end token if they finished.
//     "verify"        checks each mask of those against accepting every token and rolling back
//     "cancel_after"  cancels at that check
//
// The answer also has "error" and "code" if a call failed, and the CPU time of each kind of call.
#include <time.h>

#include "base/numbers.h"
#include "tests/schema/lines.h"
#include "text/grammar/grammar.h"

typedef struct {
  grammar_compiler *compiler;
  int token_count;
  double *weights;
  uint32_t *mask;
  json_t *task, *answer;
  grammar_matcher *matcher;
  long *checks;
} driver;

static long number(const json_t *object, const char *key) {
  return json_integer_value(json_object_get(object, key));
}

static double cpu_seconds(void) {
  return (double)clock() / CLOCKS_PER_SEC;
}

static bool is_cancelled(const void *context) {
  const driver *self = context;
  return ++*self->checks == number(self->task, "cancel_after");
}

static bool allows(const driver *self, int token) {
  return self->mask[token / 32] >> token % 32 & 1;
}

static status fill_mask(driver *self) {
  double start = cpu_seconds();
  TRY(grammar_fill_mask(self->matcher, self->mask));
  json_array_append_new(json_object_get(self->answer, "mask_seconds"),
                        json_real(cpu_seconds() - start));
  return ok();
}

static status check_token(driver *self, int token) {
  status result = grammar_accept(self->matcher, token);
  if (result.code != STATUS_OK && !strstr(result.message, "does not allow")) return result;
  if ((result.code == STATUS_OK) == allows(self, token)) return ok();
  return failure(STATUS_INTERNAL, "the mask is wrong about token %d", token);
}

static status follow(driver *self, const json_t *tokens) {
  size_t done = 0;
  for (; done < json_array_size(tokens); done++) {
    int token = (int)json_integer_value(json_array_get(tokens, done));
    TRY(fill_mask(self));
    TRY(check_token(self, token));
    if (!allows(self, token)) break;
  }
  TRY(fill_mask(self));
  bool is_whole = done == json_array_size(tokens) && allows(self, self->token_count - 1);
  json_array_append_new(json_object_get(self->answer, "followed"), json_boolean(is_whole));
  grammar_rollback(self->matcher, done);
  return ok();
}

static status verify(driver *self) {
  for (int token = 0; token < self->token_count - 1; token++) {
    TRY(check_token(self, token));
    grammar_rollback(self->matcher, allows(self, token));
  }
  return ok();
}

// -1 if no token is allowed.
static int draw(const driver *self) {
  int chosen = -1;
  double total = 0;
  for (int token = 0; token < self->token_count; token++) {
    if (!allows(self, token)) continue;
    total += self->weights[token];
    if (drand48() * total <= self->weights[token]) chosen = token;
  }
  return chosen;
}

static status sample(driver *self) {
  json_t *tokens = json_array();
  json_array_append_new(json_object_get(self->answer, "sampled"), tokens);
  long done = 0;
  for (; done < number(self->task, "steps"); done++) {
    TRY(fill_mask(self));
    if (json_is_true(json_object_get(self->task, "verify"))) TRY(verify(self));
    int token = draw(self);
    if (token < 0) return failure(STATUS_INTERNAL, "a dead end");
    json_array_append_new(tokens, json_integer(token));
    if (token == self->token_count - 1) break;
    TRY(check_token(self, token));
  }
  grammar_rollback(self->matcher, done);
  return ok();
}

static status run(driver *self) {
  const json_t *text = json_object_get(self->task, "grammar");
  const json_t *lists = json_object_get(self->task, "follow");
  double start = cpu_seconds();
  status result =
      grammar_compile(self->compiler, (span){json_string_value(text), json_string_length(text)},
                      (grammar_cancel){is_cancelled, self}, &self->matcher);
  json_object_set_new(self->answer, "compile_seconds", json_real(cpu_seconds() - start));
  TRY(result);
  for (size_t i = 0; i < json_array_size(lists); i++) TRY(follow(self, json_array_get(lists, i)));
  srand48(number(self->task, "seed"));
  for (long i = 0; i < number(self->task, "samples"); i++) TRY(sample(self));
  return ok();
}

static status read_vocabulary(driver *self) {
  json_t *given = read_line(), *list = json_object_get(given, "tokens");
  int count = self->token_count = (int)json_array_size(list);
  span *tokens = NEW_ARRAY(span, count);
  self->weights = NEW_ARRAY(double, count);
  self->mask = NEW_ARRAY(uint32_t, DIVIDE_UP(count, 32));
  for (int id = 0; id < count; id++) {
    const json_t *bytes = json_array_get(list, id);
    char *text = allocate(json_array_size(bytes), 1);
    tokens[id] = (span){text, json_array_size(bytes)};
    for (size_t i = 0; i < tokens[id].size; i++)
      text[i] = (char)json_integer_value(json_array_get(bytes, i));
    self->weights[id] = json_number_value(json_array_get(json_object_get(given, "weights"), id));
  }
  status result = grammar_compiler_create(tokens, count, &(int32_t){count - 1}, 1, &self->compiler);
  for (int id = 0; id < count; id++) free((char *)tokens[id].bytes);
  free(tokens);
  json_decref(given);
  return result;
}

int main(void) {
  long checks;
  driver self = {.checks = &checks};
  if (read_vocabulary(&self).code != STATUS_OK) return 1;
  while ((self.task = read_line())) {
    checks = 0;
    self.matcher = NULL;
    self.answer = json_pack("{s[] s[] s[]}", "followed", "sampled", "mask_seconds");
    status result = run(&self);
    if (result.code != STATUS_OK) {
      json_object_update_new(self.answer, json_pack("{ss ss}", "error", result.message, "code",
                                                    status_code_name(result.code)));
      if (!json_object_get(self.answer, "code")) return 1;  // the message is not UTF-8
    }
    write_line(self.answer);
    grammar_matcher_destroy(self.matcher);
    json_decref(self.task);
  }
  grammar_compiler_destroy(self.compiler);
  free(self.weights);
  free(self.mask);
  return 0;
}
