#include "worker/guide.h"

#include <pthread.h>
#include <string.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/thread_pool.h"
#include "model/step/step.h"
#include "text/chat/marked_text.h"
#include "text/grammar/grammar.h"

// After a mask that took longer than this, the guide's next is a slow task of the thread pool, so
// that it does not hold up quick ones.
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
  uint32_t *masks;
  int mask_count;
  int32_t tokens[DECODE_ROW_LIMIT], drafts[DECODE_ROW_LIMIT];
  int token_count, draft_count;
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
  for (int i = 0; i < options->suppressed_count; i++) {
    tokens[options->suppressed_tokens[i]].size = 0;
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

static bool caller_has_left(const void *incoming) {
  return call_cancelled(incoming);
}

static bool is_end_token(const guide_maker *self, int32_t token) {
  for (int i = 0; i < self->options.end_token_count; i++) {
    if (self->options.end_tokens[i] == token) return true;
  }
  return false;
}

static size_t mask_words(const guide *self) {
  return DIVIDE_UP(self->maker->options.vocabulary_size, 32);
}

// Makes a mask after each draft, up to the first that the grammar refuses. An error here only keeps
// that draft from being verified: if it is sampled anyway, `make_mask` meets the error again and
// fails the call.
static void mask_drafts(guide *self) {
  int accepted = 0;
  for (self->mask_count = 1; accepted < self->draft_count; self->mask_count++) {
    int32_t draft = self->drafts[accepted];
    uint32_t *before = self->masks + accepted * mask_words(self);
    if (!(before[draft / 32] >> draft % 32 & 1) || is_end_token(self->maker, draft) ||
        grammar_accept(self->matcher, draft).code != STATUS_OK) {
      break;
    }
    accepted++;
    if (grammar_fill_mask(self->matcher, before + mask_words(self)).code != STATUS_OK) break;
  }
  if (accepted) grammar_rollback(self->matcher, accepted);
}

// Moves past the tokens, and makes the masks that follow.
static status make_mask(guide *self, const int32_t *tokens, size_t count) {
  if (caller_has_left(self->incoming)) return failure(STATUS_CANCELLED, "cancelled");
  for (size_t i = 0; i < count; i++) TRY(grammar_accept(self->matcher, tokens[i]));
  double began_at = clock_seconds();
  TRY(grammar_fill_mask(self->matcher, self->masks));
  mask_drafts(self);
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
  status result = self->matcher ? make_mask(self, self->tokens, self->token_count) : compile(self);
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
  self->masks = NEW_ARRAY(uint32_t, mask_words(self) * DECODE_ROW_LIMIT);
  return self;
}

void guide_destroy(guide *self) {
  if (!self) return;
  grammar_matcher_destroy(self->matcher);
  free(self->masks);
  free(self);
}

const uint32_t *guide_mask(const guide *self) {
  return self->masks;
}

int guide_mask_count(const guide *self) {
  return self->mask_count;
}

void guide_start(guide *self) {
  const char *tenant = call_get_origin(self->incoming)->tenant;
  thread_pool_post(self->maker->threads, self->next_kind, tenant, work, self);
}

void guide_advance(guide *self, const int32_t *tokens, int count, const int32_t *drafts,
                   int draft_count) {
  memcpy(self->tokens, tokens, count * sizeof *tokens);
  memcpy(self->drafts, drafts, draft_count * sizeof *drafts);
  self->token_count = count;
  self->draft_count = draft_count;
  guide_start(self);
}
