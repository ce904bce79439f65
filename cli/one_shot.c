#include "cli/one_shot.h"

#include "cli/access.h"

static void use_tokens(one_shot *self, int32_t *ids, size_t count) {
  self->tokens.ids = ids;
  self->tokens.n_ids = count;
  self->prompt.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  self->prompt.tokens = &self->tokens;
}

static status load(one_shot *self, const settings *asked, int max_tokens) {
  bool has_text = self->prompt.kind_case == SHEAF__V1__PROMPT__KIND_TEXT;
  TRY(stack_open(asked, (stack_options){.tokenizer = has_text || max_tokens > 0}, &self->stack));
  if (has_text) {
    TRY(stack_encode(self->stack, self->prompt.text, &self->encoded));
    use_tokens(self, self->encoded.items, self->encoded.count);
  }
  if (self->tokens.n_ids == 0) return failure(STATUS_INVALID_ARGUMENT, "the prompt is empty");
  TRY(stack_fit_one_sequence(self->stack, self->tokens.n_ids, max_tokens));
  return stack_start(self->stack, self->loop, &self->service);
}

status one_shot_open(one_shot *self, const settings *asked, byte_string text, int max_tokens) {
  *self = (one_shot){
      .prompt = SHEAF__V1__PROMPT__INIT,
      .loop = loop_create(),
      .tokens = SHEAF__V1__TOKENS__INIT,
  };
  if (asked->prompt_ids.count) {
    use_tokens(self, asked->prompt_ids.items, asked->prompt_ids.count);
  } else {
    self->prompt.kind_case = SHEAF__V1__PROMPT__KIND_TEXT;
    self->prompt.text = text;
  }
  if (!asked->server) return load(self, asked, max_tokens);
  return open_client(asked, self->loop, asked->server, &self->service);
}

void one_shot_close(one_shot *self) {
  if (self->stack) {
    stack_destroy(self->stack);
  } else {
    client_destroy(self->service);
  }
  loop_destroy(self->loop);
  free(self->encoded.items);
}
