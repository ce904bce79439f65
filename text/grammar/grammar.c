// The matchers of one grammar share an automaton, which grows as they use it. One that reaches its
// memory limit is dropped from the cache, and each of its matchers moves to a new one by replaying
// its tokens.
#include "text/grammar/grammar.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>

#include "text/grammar/grammar_reader.h"
#include "text/grammar/masks.h"
#include "text/grammar/unique_items.h"

enum {
  AUTOMATON_LIMIT_BYTES = 64 << 20,
  // Once all of them take this much, only small ones may grow. Usual schemas take under 1 MiB.
  ALL_AUTOMATA_LIMIT_BYTES = 1 << 30,
  SMALL_AUTOMATON_BYTES = 8 << 20,
  CACHE_LIMIT_BYTES = 256 << 20,
  CACHE_ENTRIES = 256,
};

typedef struct {
  char *grammar;
  size_t grammar_bytes;
  int users;  // its matchers and the cache; under the compiler's lock
  atomic_size_t size_bytes;

  pthread_mutex_t lock;  // guards the fields below
  expr_pool pool;
  mask_cache masks;
  expr start;      // EXPR_NOTHING until it is compiled
  status refusal;  // the error of a compile that is not worth trying again
} automaton;

struct grammar_compiler {
  token_tries tries;
  atomic_int users;  // its owner and its matchers
  atomic_size_t automata_bytes;
  pthread_mutex_t lock;
  ARRAY(automaton *) cache;  // least recently used first
};

typedef struct {
  expr state;
  size_t reply_bytes;
} position;

struct grammar_matcher {
  grammar_compiler *compiler;
  grammar_cancel cancel;
  automaton *shared;
  bool is_crowded;  // the automata together exceed ALL_AUTOMATA_LIMIT_BYTES
  ARRAY(int32_t) tokens;
  ARRAY(position) states;  // before each token and after the last, as far as they are known
  byte_array reply;        // the tokens' text, at least up to the last known state
};

// ---- The cache. These need the compiler's lock.

static void release(grammar_compiler *self, automaton *shared) {
  if (--shared->users) return;
  self->automata_bytes -= shared->size_bytes;
  mask_cache_deinit(&shared->masks);
  pool_deinit(&shared->pool);
  pthread_mutex_destroy(&shared->lock);
  free(shared->grammar);
  free(shared);
}

// Returns whether it was in the cache. If so, the cache's reference passes to the caller.
static bool take_from_cache(grammar_compiler *self, const automaton *shared) {
  size_t kept = 0, count = self->cache.count;
  for (size_t i = 0; i < count; i++) {
    if (self->cache.items[i] != shared) self->cache.items[kept++] = self->cache.items[i];
  }
  self->cache.count = kept;
  return kept < count;
}

static void trim_cache(grammar_compiler *self) {
  for (size_t i = 0; i < self->cache.count;) {
    if (self->cache.count <= CACHE_ENTRIES && self->automata_bytes <= CACHE_LIMIT_BYTES) return;
    automaton *each = self->cache.items[i];
    if (each->users == 1) {
      take_from_cache(self, each);
      release(self, each);
    } else {
      i++;
    }
  }
}

static automaton *acquire(grammar_compiler *self, span grammar) {
  automaton *found = NULL;
  for (size_t i = 0; i < self->cache.count && !found; i++) {
    automaton *each = self->cache.items[i];
    if (spans_equal(grammar, (span){each->grammar, each->grammar_bytes})) found = each;
  }
  if (!found) {
    found = NEW(automaton);
    found->grammar = duplicate(grammar.bytes, grammar.size);
    found->grammar_bytes = grammar.size;
    pthread_mutex_init(&found->lock, NULL);
    pool_init(&found->pool);
  }
  found->users += take_from_cache(self, found) ? 1 : 2;
  ARRAY_PUSH(&self->cache, found);
  return found;
}

// ---- Compilers

status grammar_compiler_create(const span *tokens, int token_count, const int32_t *end_tokens,
                               int end_token_count, grammar_compiler **out) {
  grammar_compiler *self = *out = NEW(grammar_compiler);
  token_tries_init(&self->tries, tokens, token_count, end_tokens, end_token_count);
  self->users = 1;
  pthread_mutex_init(&self->lock, NULL);
  return ok();
}

void grammar_compiler_destroy(grammar_compiler *self) {
  if (!self || --self->users) return;
  for (size_t i = 0; i < self->cache.count; i++) release(self, self->cache.items[i]);
  free(self->cache.items);
  pthread_mutex_destroy(&self->lock);
  token_tries_deinit(&self->tries);
  free(self);
}

// ---- Work on an automaton, which needs its lock

static void begin_task(grammar_matcher *self) {
  pool_begin(&self->shared->pool, self->cancel,
             self->is_crowded ? SMALL_AUTOMATON_BYTES : AUTOMATON_LIMIT_BYTES);
}

// A failure empties the pool.
static status compile(grammar_matcher *self) {
  automaton *shared = self->shared;
  expr_pool *pool = &shared->pool;
  TRY(shared->refusal);
  begin_task(self);
  expr start = grammar_read(pool, (span){shared->grammar, shared->grammar_bytes});
  shared->masks.plain_character = expr_plain_character(pool);
  status result = pool->fault;
  if (pool_ok(pool)) {
    shared->start = start;
    return result;
  }
  pool_restart(pool);
  if (result.code != STATUS_CANCELLED && !self->is_crowded) shared->refusal = result;
  return result;
}

static position advance(grammar_matcher *self, position from, span text) {
  expr_pool *pool = &self->shared->pool;
  expr state = text.size ? from.state : EXPR_NOTHING;
  self->reply.count = from.reply_bytes;
  for (size_t i = 0; i < text.size && state; i++) {
    ARRAY_PUSH(&self->reply, text.bytes[i]);
    state =
        expr_settle(pool, expr_derive(pool, state, text.bytes[i]).target, span_of(&self->reply));
  }
  return (position){state, self->reply.count};
}

// Finds the state after the last token, and its mask if one is wanted.
static status catch_up(grammar_matcher *self, uint32_t *mask) {
  automaton *shared = self->shared;
  expr_pool *pool = &shared->pool;
  const token_tries *tries = &self->compiler->tries;
  if (!shared->start) TRY(compile(self));
  if (!self->states.count) ARRAY_PUSH(&self->states, (position){shared->start, 0});
  begin_task(self);
  while (self->states.count <= self->tokens.count && pool_ok(pool)) {
    size_t at = self->states.count - 1;
    int32_t token = self->tokens.items[at];
    span text = token >= 0 && token < tries->token_count ? tries->texts[token] : SPAN("");
    position next = advance(self, self->states.items[at], text);
    if (!pool_ok(pool)) break;
    if (!next.state)
      return failure(STATUS_INVALID_ARGUMENT, "the grammar does not allow token %d", token);
    ARRAY_PUSH(&self->states, next);
    begin_task(self);
  }
  if (mask && pool_ok(pool)) {
    position last = self->states.items[self->tokens.count];
    self->reply.count = last.reply_bytes;
    find_mask(pool, &shared->masks, tries, last.state, &self->reply, mask);
  }
  return pool_ok(pool) ? ok() : with_context(pool->fault, "the grammar");
}

// ---- Matchers

static status attempt(grammar_matcher *self, uint32_t *mask) {
  automaton *shared = self->shared;
  self->is_crowded = self->compiler->automata_bytes > ALL_AUTOMATA_LIMIT_BYTES;
  pthread_mutex_lock(&shared->lock);
  status result = catch_up(self, mask);
  size_t size_bytes = pool_bytes(&shared->pool) + shared->grammar_bytes;
  self->compiler->automata_bytes += size_bytes - shared->size_bytes;
  shared->size_bytes = size_bytes;
  pthread_mutex_unlock(&shared->lock);
  return result;
}

static void move_to_new_automaton(grammar_matcher *self) {
  grammar_compiler *compiler = self->compiler;
  automaton *full = self->shared;
  pthread_mutex_lock(&compiler->lock);
  full->users -= take_from_cache(compiler, full);
  self->shared = acquire(compiler, (span){full->grammar, full->grammar_bytes});
  release(compiler, full);
  pthread_mutex_unlock(&compiler->lock);
  self->states.count = 0;
}

static status update(grammar_matcher *self, uint32_t *mask) {
  status result = attempt(self, mask);
  if (result.code == STATUS_RESOURCE_EXHAUSTED && self->states.count) {
    move_to_new_automaton(self);
    result = attempt(self, mask);
  }
  if (result.code != STATUS_RESOURCE_EXHAUSTED) return result;
  if (self->is_crowded)
    return with_context(result, "other large grammars are in use, so retry later");
  result.code = STATUS_INVALID_ARGUMENT;
  return result;
}

status grammar_compile(grammar_compiler *compiler, span grammar, grammar_cancel cancel,
                       grammar_matcher **out) {
  grammar_matcher *self = NEW(grammar_matcher);
  *self = (grammar_matcher){.compiler = compiler, .cancel = cancel};
  compiler->users++;
  pthread_mutex_lock(&compiler->lock);
  self->shared = acquire(compiler, grammar);
  pthread_mutex_unlock(&compiler->lock);
  status result = update(self, NULL);
  if (result.code == STATUS_OK) {
    *out = self;
  } else {
    grammar_matcher_destroy(self);
  }
  return result;
}

void grammar_matcher_destroy(grammar_matcher *self) {
  if (!self) return;
  pthread_mutex_lock(&self->compiler->lock);
  release(self->compiler, self->shared);
  trim_cache(self->compiler);
  pthread_mutex_unlock(&self->compiler->lock);
  grammar_compiler_destroy(self->compiler);
  free(self->tokens.items);
  free(self->states.items);
  free(self->reply.items);
  free(self);
}

status grammar_accept(grammar_matcher *self, int32_t token) {
  ARRAY_PUSH(&self->tokens, token);
  status result = update(self, NULL);
  if (result.code != STATUS_OK) grammar_rollback(self, 1);
  return result;
}

void grammar_rollback(grammar_matcher *self, size_t count) {
  assert(count <= self->tokens.count);
  self->tokens.count -= count;
  if (self->states.count > self->tokens.count) self->states.count = self->tokens.count + 1;
}

status grammar_fill_mask(grammar_matcher *self, uint32_t *mask) {
  return update(self, mask);
}
