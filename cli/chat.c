#include <editline/readline.h>
#include <limits.h>
#include <locale.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/access.h"
#include "cli/calls.h"
#include "cli/chat_reply.h"
#include "cli/command.h"
#include "cli/stack.h"

typedef struct {
  const settings *asked;
  service *callee;
  bool is_terminal;
  ARRAY(Sheaf__V1__ChatMessage *) messages;
  prefill_reply *session;
} chat;

static void add_message(chat *self, const char *role, span text) {
  Sheaf__V1__ChatMessage said = SHEAF__V1__CHAT_MESSAGE__INIT;
  said.role = byte_string_of(role);
  said.content = (byte_string){.len = text.size, .data = (uint8_t *)text.bytes};
  ARRAY_PUSH(&self->messages, (Sheaf__V1__ChatMessage *)message_copy(&said.base));
}

static void keep_messages(chat *self, size_t count) {
  while (self->messages.count > count)
    message_free(&self->messages.items[--self->messages.count]->base);
}

static void close_session(chat *self) {
  if (!self->session) return;
  release_session(self->callee, self->session->session_id);  // else it expires
  message_free(&self->session->base);
  self->session = NULL;
}

static status open_session(chat *self, Sheaf__V1__Prompt *prompt) {
  prefill_request request = prefill_message(self->asked, prompt);
  message *reply;
  TRY(call_unary(self->callee, &inference_prefill, &request.base, &reply));
  self->session = (prefill_reply *)reply;
  return ok();
}

static status ask(chat *self, byte_array *answer) {
  Sheaf__V1__Chat whole = SHEAF__V1__CHAT__INIT;
  whole.messages = self->messages.items;
  whole.n_messages = self->messages.count;
  if (self->asked->reasoning_effort)
    whole.reasoning_effort = byte_string_of(self->asked->reasoning_effort);
  Sheaf__V1__Prompt prompt = SHEAF__V1__PROMPT__INIT;
  prompt.kind_case = SHEAF__V1__PROMPT__KIND_CHAT;
  prompt.chat = &whole;
  if (!self->session) TRY(open_session(self, &prompt));
  Sheaf__V1__Sampling rules = sampling_message(self->asked);
  decode_request request = decode_message(self->asked, &prompt, &rules);
  request.session_id = self->session->session_id;
  return show_reply(self->callee, &request, answer);
}

// A turn that fails leaves the conversation as it was.
static status take_turn(chat *self, const char *line) {
  add_message(self, "user", span_of_text(line));
  byte_array answer = {0};
  status result = ask(self, &answer);
  if (result.code == STATUS_NOT_FOUND && self->session) {  // it has expired
    close_session(self);
    result = ask(self, &answer);
  }
  if (result.code == STATUS_OK) {
    add_message(self, "assistant", span_of(&answer));
  } else {
    keep_messages(self, self->messages.count - 1);
  }
  free(answer.items);
  return result;
}

// NULL at the end of the input.
static char *read_line(const chat *self) {
  if (self->is_terminal) {
    char *line = readline("> ");
    if (line && *line) add_history(line);
    return line;
  }
  char *line = NULL;
  ssize_t size = getline(&line, &(size_t){0}, stdin);
  while (size > 0 && strchr("\r\n", line[size - 1])) line[--size] = '\0';
  if (size >= 0) return line;
  free(line);
  return NULL;
}

static status converse(chat *self) {
  if (self->asked->system) add_message(self, "system", span_of_text(self->asked->system));
  size_t opening_count = self->messages.count;
  if (self->is_terminal)
    fputs("Ctrl-C ends a reply, /clear starts afresh, and Ctrl-D leaves.\n", stderr);
  status result = ok();
  for (char *line; result.code == STATUS_OK && (line = read_line(self)); free(line)) {
    if (strcmp(line, "/clear") == 0) {
      keep_messages(self, opening_count);
    } else if (*line) {
      result = take_turn(self, line);
    }
    if (result.code != STATUS_OK && self->is_terminal) {
      log_error("%s", result.message);
      result = ok();
    }
  }
  close_session(self);
  keep_messages(self, 0);
  free(self->messages.items);
  return result;
}

static status load(const settings *asked, loop *owner, stack **loaded, service **out) {
  TRY(stack_open(asked, (stack_options){.tokenizer = true}, loaded));
  TRY(stack_fit_one_sequence(*loaded, 0, INT_MAX));
  return stack_start(*loaded, owner, out);
}

static status run_chat(const settings *asked) {
  setlocale(LC_CTYPE, "");  // for editing lines of UTF-8
  chat self = {asked, .is_terminal = isatty(STDIN_FILENO) && isatty(STDOUT_FILENO)};
  loop *owner = loop_create();
  stack *loaded = NULL;
  status result = asked->server ? open_client(asked, owner, asked->server, &self.callee)
                                : load(asked, owner, &loaded, &self.callee);
  if (result.code == STATUS_OK) result = converse(&self);
  if (asked->server) client_destroy(self.callee);
  stack_destroy(loaded);
  loop_destroy(owner);
  return result;
}

const command chat_command = {
    .name = "chat",
    .summary = "Talk with a model in the terminal",
    .example = EXAMPLE_MODEL " --system 'Answer in one sentence.'",
    .groups = OPTIONS_LOADING | OPTIONS_CLIENT | OPTIONS_SAMPLING | OPTIONS_GENERATE |
              OPTIONS_TEMPLATE | OPTIONS_CHAT,
    .run = run_chat,
};
