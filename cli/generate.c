#include <limits.h>
#include <signal.h>

#include "cli/calls.h"
#include "cli/command.h"
#include "cli/one_shot.h"

typedef struct {
  bool streaming;
  id_list tokens;
  ARRAY(char) text;
  uint64_t seed;
  Sheaf__V1__FinishReason finish_reason;
} completion;

static void on_reply(void *context, message *received) {
  completion *self = context;
  const decode_reply *reply = (const decode_reply *)received;
  if (self->tokens.count == 0) self->seed = reply->seed;
  self->finish_reason = reply->finish_reason;
  ARRAY_APPEND(&self->tokens, reply->tokens, reply->n_tokens);
  ARRAY_APPEND(&self->text, reply->text.data, reply->text.len);
  if (self->streaming && reply->text.len) {
    fwrite(reply->text.data, 1, reply->text.len, stdout);
    fflush(stdout);
  }
}

// Text is printed on the loop, where a closed pipe should end the program as it ends any filter.
static void unblock_sigpipe(void *unused) {
  (void)unused;
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
}

static void print_as_json(const completion *self) {
  json_t *tokens = json_array();
  for (size_t i = 0; i < self->tokens.count; i++) {
    json_array_append_new(tokens, json_integer(self->tokens.items[i]));
  }
  bool ended = self->finish_reason == FINISH_REASON(EOS);
  print_json(json_pack("{s:o, s:s%, s:s, s:o}", "tokens", tokens, "text",
                       self->text.count ? self->text.items : "", self->text.count, "finish_reason",
                       ended ? "eos" : "length", "seed", seed_json(self->seed)));
}

// A model without a tokenizer gives no text, so its ids stand in.
static void end_line(const completion *self, bool prompt_is_ids) {
  for (size_t i = 0; prompt_is_ids && self->text.count == 0 && i < self->tokens.count; i++) {
    printf(i ? ",%d" : "%d", self->tokens.items[i]);
  }
  if (self->tokens.count) putchar('\n');
}

static status complete(const settings *asked, one_shot *target) {
  Sheaf__V1__Sampling rules = sampling_message(asked);
  decode_request request = decode_message(asked, &target->prompt, &rules);
  completion made = {.streaming = !asked->json};
  loop_invoke(target->loop, unblock_sigpipe, NULL);
  status result = call_and_wait(target->service, &(call_options){.method = &inference_decode,
                                                                 .request = &request.base,
                                                                 .on_reply = on_reply,
                                                                 .context = &made});
  if (made.streaming) {
    end_line(&made, !asked->input);
  } else if (result.code == STATUS_OK) {
    print_as_json(&made);
  }
  free(made.tokens.items);
  free(made.text.items);
  return result;
}

static status run_generate(const settings *asked) {
  one_shot target;
  status result = one_shot_open(&target, asked, byte_string_of(asked->input ? asked->input : ""),
                                asked->max_tokens ? asked->max_tokens : INT_MAX);
  if (result.code == STATUS_OK) result = complete(asked, &target);
  one_shot_close(&target);
  return result;
}

const command generate_command = {
    .name = "generate",
    .summary = "Print one completion",
    .input = "TEXT",
    .example = EXAMPLE_MODEL " 'Once upon a time' --max-tokens 64",
    .groups =
        OPTIONS_LOADING | OPTIONS_CLIENT | OPTIONS_PROMPT | OPTIONS_SAMPLING | OPTIONS_GENERATE,
    .run = run_generate,
};
