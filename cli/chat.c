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
#include "image/file.h"

#define IMAGE_COMMAND "/image "

typedef struct {
  const settings *asked;
  service *callee;
  bool is_terminal;
  ARRAY(Sheaf__V1__ChatMessage *) messages;
  ARRAY(Sheaf__V1__ContentPart *) images;  // for the user's next message
  prefill_reply *session;
} chat;

static void add_message(chat *self, const char *role, span text) {
  Sheaf__V1__ChatMessage said = SHEAF__V1__CHAT_MESSAGE__INIT;
  said.role = byte_string_of(role);
  said.content = (byte_string){.len = text.size, .data = (uint8_t *)text.bytes};
  ARRAY_PUSH(&self->messages, (Sheaf__V1__ChatMessage *)message_copy(&said.base));
}

static status attach_image(chat *self, const char *path) {
  mapped_file file;
  TRY(file_map(path, &file));
  int width, height;
  status result = image_file_measure((image_file){file.bytes, file.size_bytes}, &width, &height);
  Sheaf__V1__ContentPart part = SHEAF__V1__CONTENT_PART__INIT;
  part.kind_case = SHEAF__V1__CONTENT_PART__KIND_IMAGE;
  part.image = (byte_string){file.size_bytes, (uint8_t *)file.bytes};
  if (result.code == STATUS_OK) {
    ARRAY_PUSH(&self->images, (Sheaf__V1__ContentPart *)message_copy(&part.base));
  }
  file_unmap(&file);
  return with_context(result, "%s", path);
}

static void drop_images(chat *self) {
  while (self->images.count) message_free(&self->images.items[--self->images.count]->base);
}

// The images come first, as the models were trained.
static void add_question(chat *self, const char *line) {
  add_message(self, "user", self->images.count ? SPAN("") : span_of_text(line));
  if (!self->images.count) return;
  Sheaf__V1__ContentPart text = SHEAF__V1__CONTENT_PART__INIT;
  text.kind_case = SHEAF__V1__CONTENT_PART__KIND_TEXT;
  text.text = byte_string_of(line);
  ARRAY_PUSH(&self->images, (Sheaf__V1__ContentPart *)message_copy(&text.base));
  Sheaf__V1__ChatMessage *question = self->messages.items[self->messages.count - 1];
  question->parts = self->images.items;
  question->n_parts = self->images.count;
  memset(&self->images, 0, sizeof self->images);
}

static void keep_messages(chat *self, size_t count) {
  while (self->messages.count > count) {
    message_free(&self->messages.items[--self->messages.count]->base);
  }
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
  if (self->asked->reasoning_effort) {
    whole.reasoning_effort = byte_string_of(self->asked->reasoning_effort);
  }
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
  add_question(self, line);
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
  if (self->is_terminal) {
    fputs(
        "Ctrl-C ends a reply, /image FILE shows a picture, /clear starts afresh, and Ctrl-D "
        "leaves.\n",
        stderr);
  }
  status result = ok();
  for (char *line; result.code == STATUS_OK && (line = read_line(self)); free(line)) {
    if (strcmp(line, "/clear") == 0) {
      keep_messages(self, opening_count);
      drop_images(self);
    } else if (strncmp(line, IMAGE_COMMAND, strlen(IMAGE_COMMAND)) == 0) {
      result = attach_image(self, line + strlen(IMAGE_COMMAND));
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
  status result = asked->image ? attach_image(&self, asked->image) : ok();
  if (result.code == STATUS_OK) {
    result = asked->server ? open_client(asked, owner, asked->server, &self.callee)
                           : load(asked, owner, &loaded, &self.callee);
  }
  if (result.code == STATUS_OK) result = converse(&self);
  if (asked->server) client_destroy(self.callee);
  stack_destroy(loaded);
  drop_images(&self);
  free(self.images.items);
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
