#include "worker/guide.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/numbers.h"
#include "text/chat/marked_text.h"
#include "text/grammar/grammar.h"

struct guide {
  grammar_matcher *matcher;
  uint32_t *mask;
};

enum { MAKER_THREADS = 4 };

typedef struct {
  loop *thread;
  atomic_int owed;  // guides
} workbench;

struct guide_maker {
  guide_options options;
  workbench benches[MAKER_THREADS];
  pthread_mutex_t opening;  // held while the compiler is made
  grammar_compiler *compiler;
};

typedef struct {
  guide_maker *maker;
  workbench *bench;
  const call *incoming;
  guide_callback *done;
  void *context;
} compile_task;

guide_maker *guide_maker_create(const guide_options *options) {
  guide_maker *self = NEW(guide_maker);
  self->options = *options;
  pthread_mutex_init(&self->opening, NULL);
  for (int i = 0; i < MAKER_THREADS; i++) self->benches[i].thread = loop_create();
  return self;
}

void guide_maker_destroy(guide_maker *self) {
  for (int i = 0; i < MAKER_THREADS; i++) loop_destroy(self->benches[i].thread);
  pthread_mutex_destroy(&self->opening);
  grammar_compiler_destroy(self->compiler);
  free(self);
}

static status compile_vocabulary(guide_maker *self, const tokenizer *vocabulary) {
  const guide_options *options = &self->options;
  span *tokens = NEW_ARRAY(span, options->vocabulary_size);
  byte_array texts = {0};
  ARRAY_RESERVE(&texts, 1);
  for (int id = 0; id < options->vocabulary_size; id++) {
    size_t start = texts.count;
    append_marked(&texts, vocabulary, id);
    tokens[id].size = texts.count - start;
  }
  for (int id = 0; id < options->vocabulary_size; id++) {
    tokens[id].bytes = id ? tokens[id - 1].bytes + tokens[id - 1].size : texts.items;
  }
  status result = grammar_compiler_create(tokens, options->vocabulary_size, options->end_tokens,
                                          options->end_token_count, &self->compiler);
  free(texts.items);
  free(tokens);
  return result;
}

static status open_compiler(guide_maker *self) {
  if (self->compiler) return ok();
  const guide_options *options = &self->options;
  language *loaded = NULL;
  if (!options->lang && options->text_files && options->end_token_count) {
    TRY(language_load(options->text_files, &loaded));
  }
  const language *lang = loaded ? loaded : options->lang;
  if (!lang || !options->end_token_count) {
    return failure(STATUS_FAILED_PRECONDITION, "a grammar needs a tokenizer and an end token");
  }
  status result = compile_vocabulary(self, lang->vocabulary);
  language_destroy(loaded);
  return result;
}

static status prepare(guide *self, guide_maker *maker, const call *incoming) {
  if (call_cancelled(incoming)) return failure(STATUS_CANCELLED, "cancelled");
  const decode_request *request = (const decode_request *)call_request(incoming);
  byte_string grammar = request->reply_format->grammar;
  pthread_mutex_lock(&maker->opening);
  status opened = open_compiler(maker);
  pthread_mutex_unlock(&maker->opening);
  TRY(opened);
  TRY(grammar_matcher_create(maker->compiler, (span){(const char *)grammar.data, grammar.len},
                             &self->matcher));
  const Sheaf__V1__Tokens *list = request->prompt->tokens;
  size_t from = generation_start(request);
  for (size_t i = from; i < list->n_ids; i++) TRY(grammar_accept(self->matcher, list->ids[i]));
  self->mask = NEW_ARRAY(uint32_t, DIVIDE_UP(maker->options.vocabulary_size, 32));
  return grammar_fill_mask(self->matcher, self->mask);
}

static void run_compile_task(void *context) {
  compile_task *asked = context;
  guide *made = NEW(guide);
  status result = prepare(made, asked->maker, asked->incoming);
  if (result.code != STATUS_OK) {
    guide_destroy(made);
    made = NULL;
  }
  asked->bench->owed--;
  asked->done(asked->context, made, &result);
  free(asked);
}

bool call_needs_guide(const call *incoming) {
  if (call_method(incoming) != &inference_decode) return false;
  const Sheaf__V1__ReplyFormat *format =
      ((const decode_request *)call_request(incoming))->reply_format;
  return format && format->grammar.len > 0;
}

void guide_make(guide_maker *maker, const call *incoming, guide_callback *done, void *context) {
  workbench *idlest = maker->benches;
  for (workbench *each = idlest; each < maker->benches + MAKER_THREADS; each++) {
    if (each->owed < idlest->owed) idlest = each;
  }
  idlest->owed++;
  compile_task *asked = NEW(compile_task);
  *asked = (compile_task){maker, idlest, incoming, done, context};
  loop_post(idlest->thread, run_compile_task, asked);
}

void guide_destroy(guide *self) {
  if (!self) return;
  grammar_matcher_destroy(self->matcher);
  free(self->mask);
  free(self);
}

const uint32_t *guide_mask(const guide *self) {
  return self->mask;
}

status guide_advance(guide *self, int32_t token) {
  TRY(grammar_accept(self->matcher, token));
  return grammar_fill_mask(self->matcher, self->mask);
}
