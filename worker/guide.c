#include "worker/guide.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/thread_pool.h"
#include "text/chat/marked_text.h"
#include "text/grammar/grammar.h"

// After a mask that took longer, the next is kept off the threads that quick masks need.
static const double QUICK_MASK_SECONDS = 0.005;

struct guide_maker {
  guide_options options;
  thread_pool *threads;
  pthread_mutex_t opening;  // held while the compiler is made
  grammar_compiler *compiler;
};

struct guide {
  guide_maker *maker;
  const call *incoming;
  guide_callback *done;
  void *context;
  grammar_matcher *matcher;
  uint32_t *mask;
  int32_t last_token;
  task_kind next_kind;
};

guide_maker *guide_maker_create(const guide_options *options) {
  guide_maker *self = NEW(guide_maker);
  self->options = *options;
  self->threads = thread_pool_create("grammar");
  pthread_mutex_init(&self->opening, NULL);
  return self;
}

void guide_maker_destroy(guide_maker *self) {
  thread_pool_destroy(self->threads);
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
  for (int i = 0; i < options->suppressed_count; i++)
    tokens[options->suppressed_tokens[i]].size = 0;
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

static bool caller_has_left(const void *incoming) {
  return call_cancelled(incoming);
}

// Moves past the tokens, and makes the mask that follows.
static status make_mask(guide *self, const int32_t *tokens, size_t count) {
  if (caller_has_left(self->incoming)) return failure(STATUS_CANCELLED, "cancelled");
  for (size_t i = 0; i < count; i++) TRY(grammar_accept(self->matcher, tokens[i]));
  double began_at = clock_seconds();
  TRY(grammar_fill_mask(self->matcher, self->mask));
  self->next_kind = clock_seconds() - began_at > QUICK_MASK_SECONDS ? TASK_SLOW : TASK_QUICK;
  return ok();
}

static status compile(guide *self) {
  if (caller_has_left(self->incoming)) return failure(STATUS_CANCELLED, "cancelled");
  const decode_request *request = (const decode_request *)call_request(self->incoming);
  byte_string grammar = request->reply_format->grammar;
  guide_maker *maker = self->maker;
  pthread_mutex_lock(&maker->opening);
  status opened = open_compiler(maker);
  pthread_mutex_unlock(&maker->opening);
  TRY(opened);
  TRY(grammar_compile(maker->compiler, (span){(const char *)grammar.data, grammar.len},
                      (grammar_cancel){caller_has_left, self->incoming}, &self->matcher));
  const Sheaf__V1__Tokens *list = request->prompt->tokens;
  size_t from = generation_start(request);
  return make_mask(self, list->ids + from, list->n_ids - from);
}

static void work(void *context) {
  guide *self = context;
  status result = self->matcher ? make_mask(self, &self->last_token, 1) : compile(self);
  self->done(self->context, &result);
}

bool call_needs_guide(const call *incoming) {
  if (call_method(incoming) != &inference_decode) return false;
  const Sheaf__V1__ReplyFormat *format =
      ((const decode_request *)call_request(incoming))->reply_format;
  return format && format->grammar.len > 0;
}

guide *guide_create(guide_maker *maker, const call *incoming, guide_callback *done, void *context) {
  guide *self = NEW(guide);
  *self = (guide){maker, incoming, done, context, .next_kind = TASK_SLOW};
  self->mask = NEW_ARRAY(uint32_t, DIVIDE_UP(maker->options.vocabulary_size, 32));
  return self;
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

void guide_start(guide *self) {
  const char *tenant = call_get_origin(self->incoming)->tenant;
  thread_pool_post(self->maker->threads, self->next_kind, tenant, work, self);
}

void guide_advance(guide *self, int32_t token) {
  self->last_token = token;
  guide_start(self);
}
