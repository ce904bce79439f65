// The real routing code against simulated workers, on a load of many-turn conversations, beside
// round-robin. WORKERS sets the scale; there are 100 sessions for each.
//
// A worker's cache is modelled apart from routing's guess at it: whole system prompts and
// conversations, of which the least recently used goes first.
#include <stdio.h>
#include <sys/queue.h>

#include "base/map.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "coordinator/routing/routing.h"
#include "tests/support/check.h"

// A tick is a fifth of a second.
enum {
  SESSIONS_PER_WORKER = 100,
  SYSTEM_PROMPTS = 50,
  ARRIVAL_TICKS = 500,
  TICK_LIMIT = 4000,
  CACHE_TOKENS = 100000,  // a third of what a worker is sent
  PREFILL_TOKENS_PER_TICK = 4000,
  DECODE_TOKENS_PER_TICK = 10,
  CONTEXT = 8192,
};

typedef struct cached_text {
  int id, length;
  TAILQ_ENTRY(cached_text) link;
} cached_text;

typedef struct {
  target *target;
  map texts;
  TAILQ_HEAD(, cached_text) by_use;
  int cached_tokens, calls;
  long backlog_tokens;
  double computed_tokens, call_ticks;
  double measured_rate;  // All are equally fast, and a little wrong about it.
} worker;

typedef struct session {
  int id, system, system_length, length, stored_length, cached_length, turns_left, reply_length;
  uint64_t seed;
  worker *worker;
  route *route;
  enum { THINKING, PREFILLING, DECODING } phase;
  struct session *next_due;
} session;

typedef enum { ROUND_ROBIN, WITH_SESSIONS, STATELESS } policy;

typedef struct {
  policy policy;
  int worker_count, tick, next_worker, finished;
  worker *workers;
  routing *routing;
  session *due[TICK_LIMIT];
  double prefill_tokens;
} world;

static void schedule(world *self, session *later, int ticks) {
  int tick = self->tick + MAX(ticks, 1);
  if (tick >= TICK_LIMIT) abort();
  later->next_due = self->due[tick];
  self->due[tick] = later;
}

static void evict_oldest(worker *self) {
  cached_text *oldest = TAILQ_FIRST(&self->by_use);
  TAILQ_REMOVE(&self->by_use, oldest, link);
  self->cached_tokens -= oldest->length;
  free(map_remove(&self->texts, &oldest->id, sizeof oldest->id));
}

// Returns how much of the text was there before.
static int cache(worker *self, int id, int length) {
  cached_text *text = map_get(&self->texts, &id, sizeof id);
  if (text) {
    TAILQ_REMOVE(&self->by_use, text, link);
  } else {
    text = NEW(cached_text);
    text->id = id;
    map_put(&self->texts, &text->id, sizeof id, text);
  }
  TAILQ_INSERT_TAIL(&self->by_use, text, link);
  int before = text->length;
  text->length = length;
  for (self->cached_tokens += length - before; self->cached_tokens > CACHE_TOKENS;)
    evict_oldest(self);
  return before;
}

static worker *ask_routing(world *self, session *talk) {
  static int32_t tokens[CONTEXT];
  for (int i = 0; i < talk->length; i++)
    tokens[i] = i < talk->system_length ? ~talk->system : talk->id;
  route_request request = {talk, "", .prompt = {.tokens = tokens, .length = talk->length},
                           .max_tokens = talk->reply_length};
  if (self->policy == WITH_SESSIONS && talk->worker) {
    request.last_instance = talk->worker - self->workers + 1;
    request.session_tokens = talk->stored_length;
  }
  assert_ok(routing_admit(self->routing, &request, &talk->route));
  routing_decision decision;
  assert_true(routing_next_decision(self->routing, &decision) && decision.kind == DECISION_RUN);
  return decision.worker;
}

static void start_turn(world *self, session *talk) {
  talk->length += 50 + random_below(&talk->seed, 350);
  talk->reply_length = 50 + random_below(&talk->seed, 250);
  worker *chosen = talk->worker = self->policy == ROUND_ROBIN
                                      ? &self->workers[self->next_worker++ % self->worker_count]
                                      : ask_routing(self, talk);
  int own = cache(chosen, talk->id, talk->length + talk->reply_length - talk->system_length);
  int shared = cache(chosen, ~talk->system, talk->system_length);
  int computed = talk->length - (shared ? shared + own : 0);
  talk->cached_length = talk->length - computed;
  self->prefill_tokens += computed;
  chosen->computed_tokens += computed + talk->reply_length;
  chosen->backlog_tokens += computed;
  chosen->calls++;
  talk->phase = PREFILLING;
  schedule(self, talk, (int)DIVIDE_UP(chosen->backlog_tokens, PREFILL_TOKENS_PER_TICK));
}

static void end_turn(world *self, session *talk) {
  talk->worker->calls--;
  talk->stored_length = talk->length += talk->reply_length;
  if (talk->route) {
    routing_progress(self->routing, talk->route, talk->reply_length - 1);
    routing_finish(self->routing, talk->route);
  }
  talk->phase = THINKING;
  if (--talk->turns_left) {
    schedule(self, talk, 10 + random_below(&talk->seed, 100));
  } else {
    self->finished++;
  }
}

static void advance(world *self, session *talk) {
  if (talk->phase == THINKING) {
    start_turn(self, talk);
  } else if (talk->phase == PREFILLING) {
    if (talk->route) {
      routing_correct(self->routing, talk->route, talk->cached_length);
      routing_progress(self->routing, talk->route, 1);
    }
    talk->phase = DECODING;
    schedule(self, talk, talk->reply_length / DECODE_TOKENS_PER_TICK);
  } else {
    end_turn(self, talk);
  }
}

static void run_tick(world *self) {
  for (worker *each = self->workers; each < self->workers + self->worker_count; each++) {
    each->backlog_tokens = MAX(each->backlog_tokens - PREFILL_TOKENS_PER_TICK, 0);
    each->call_ticks += each->calls;
    routing_report(
        self->routing, each->target,
        (target_load){false, each->calls, (uint32_t)each->backlog_tokens, each->measured_rate});
  }
  for (session *each = self->due[self->tick], *next; each; each = next) {
    next = each->next_due;
    advance(self, each);
  }
  self->tick++;
}

// A quarter of the sessions share one system prompt, and the others have ever fewer.
static void add_session(world *self, session *talk, int id) {
  *talk = (session){.id = id, .seed = id};
  double draw = (random_float(&talk->seed) + 1) / 2;
  talk->system = (int)(SYSTEM_PROMPTS * draw * draw * draw);
  talk->length = talk->system_length = 1500 - 25 * talk->system;
  talk->turns_left = 2 + random_below(&talk->seed, 7);
  schedule(self, talk, random_below(&talk->seed, ARRIVAL_TICKS));
}

typedef struct {
  double prefill_tokens;
  double most_tokens, most_calls;  // of any worker, over the mean
} figures;

static figures take_figures(world *self) {
  figures most = {self->prefill_tokens, 0, 0};
  double tokens = 0, calls = 0;
  for (worker *each = self->workers; each < self->workers + self->worker_count; each++) {
    tokens += each->computed_tokens / self->worker_count;
    calls += each->call_ticks / self->worker_count;
    most.most_tokens = MAX(most.most_tokens, each->computed_tokens);
    most.most_calls = MAX(most.most_calls, each->call_ticks);
    routing_remove_worker(self->routing, each->target, false);
    while (!TAILQ_EMPTY(&each->by_use)) evict_oldest(each);
    map_deinit(&each->texts);
  }
  return (figures){most.prefill_tokens, most.most_tokens / tokens, most.most_calls / calls};
}

static figures simulate(policy chosen, int worker_count) {
  world *self = NEW(world);
  *self = (world){.policy = chosen, .worker_count = worker_count, .routing = routing_create(1)};
  self->workers = NEW_ARRAY(worker, worker_count);
  for (int i = 0; i < worker_count; i++) {
    target_facts facts = {&self->workers[i], i + 1, 1, CONTEXT, CACHE_TOKENS, 64, 256, 0};
    self->workers[i].target = routing_add_worker(self->routing, &facts);
    self->workers[i].measured_rate = 5 * PREFILL_TOKENS_PER_TICK * (0.9 + 0.02 * (i % 11));
    TAILQ_INIT(&self->workers[i].by_use);
  }
  int session_count = worker_count * SESSIONS_PER_WORKER;
  session *sessions = NEW_ARRAY(session, session_count);
  for (int i = 0; i < session_count; i++) add_session(self, &sessions[i], i);
  while (self->finished < session_count) run_tick(self);
  figures found = take_figures(self);
  routing_destroy(self->routing);
  free(self->workers);
  free(sessions);
  free(self);
  return found;
}

TEST(routing_saves_prefill_and_spreads_the_load) {
  const char *scale = getenv("WORKERS");
  int worker_count = scale ? (int)strtol(scale, NULL, 10) : 50;
  double baseline = simulate(ROUND_ROBIN, worker_count).prefill_tokens;
  for (policy each = WITH_SESSIONS; each <= STATELESS; each++) {
    figures found = simulate(each, worker_count);
    printf(
        "%d workers, %s: %.3f of round-robin's prefill; the busiest has %.3f times the mean "
        "tokens and %.3f times the mean calls\n",
        worker_count, each == STATELESS ? "whole conversations" : "sessions",
        found.prefill_tokens / baseline, found.most_tokens, found.most_calls);
    assert_true(found.prefill_tokens < 0.5 * baseline);
    assert_true(found.most_tokens <= 1.25 && found.most_calls <= 1.25);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(routing_saves_prefill_and_spreads_the_load)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
