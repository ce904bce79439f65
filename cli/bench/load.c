#include "cli/bench/load.h"

#include <inttypes.h>
#include <semaphore.h>
#include <time.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "cli/bench/conversation.h"
#include "cli/calls.h"

enum { PROGRESS_SECONDS = 2 };

typedef struct load_state load_state;

typedef struct {
  load_state *load;
  conversation talk;
  loop_timer *pause;
} agent;

// All of it belongs to the loop until `done` is posted.
struct load_state {
  service *callee;
  const settings *asked;
  load_plan plan;
  load_result *result;
  generator random;
  int32_t *prompt;
  loop_timer *arrivals;
  agent *agents;
  int agent_count;

  int started, ended;
  int prefilling, decoding;  // calls before their first token, and after it
  int late;                  // first tokens beyond the plan's patience
  double started_at;
  double next_arrival_at;
  double prefilling_since, all_prefilled_at;
  status outcome;
  sem_t done;
};

typedef struct {
  load_state *load;
  agent *speaker;  // or NULL
  double started_at, first_reply_at, last_reply_at;
  int tokens;
  int first_reply_tokens;
} timed_call;

static void start_call(load_state *self, agent *speaker);

static void note_first_reply(load_state *self, timed_call *timed, int count, double now) {
  timed->first_reply_at = now;
  timed->first_reply_tokens = count;
  double wait = now - timed->started_at;
  ARRAY_PUSH(&self->result->first_token_seconds, wait);
  self->late += self->plan.patience_seconds && wait > self->plan.patience_seconds;
  self->decoding++;
  if (--self->prefilling > 0) return;
  self->result->prefill_seconds += now - self->prefilling_since;
  self->all_prefilled_at = now;
}

// Allows for 5% of the streams to be missing: the first few run ahead while the others arrive, and
// may end before the last has begun.
static bool is_steady(const load_state *self) {
  int streams = self->plan.streams;
  return streams && self->prefilling == 0 && self->decoding >= streams - streams / 20;
}

// Tokens that come in one reply share its wait.
static void note_later_reply(load_state *self, const timed_call *timed, int count, double now) {
  load_result *result = self->result;
  double wait = now - timed->last_reply_at;
  for (int i = 0; i < count; i++) ARRAY_PUSH(&result->between_tokens_seconds, wait / count);
  if (is_steady(self) && timed->last_reply_at >= self->all_prefilled_at) {
    result->steady_tokens += count;
    result->steady_seconds += wait / self->decoding;
  }
}

static void on_reply(void *context, message *received) {
  timed_call *timed = context;
  load_result *result = timed->load->result;
  const decode_reply *reply = (const decode_reply *)received;
  if (reply->finish_reason && reply->usage) {
    result->prompt_tokens += reply->usage->prompt_tokens;
    result->cached_tokens += reply->usage->cached_tokens;
  }
  if (reply->n_tokens == 0) return;
  if (timed->speaker) ARRAY_APPEND(&timed->speaker->talk.tokens, reply->tokens, reply->n_tokens);

  double now = clock_seconds();
  if (timed->tokens == 0) {
    note_first_reply(timed->load, timed, reply->n_tokens, now);
  } else {
    note_later_reply(timed->load, timed, reply->n_tokens, now);
  }
  timed->last_reply_at = now;
  timed->tokens += reply->n_tokens;
  result->generated_tokens += reply->n_tokens;
}

static bool has_calls_to_start(const load_state *self) {
  bool hopeless = self->late > self->plan.requests / 100;
  return self->started < self->plan.requests && self->outcome.code == STATUS_OK && !hopeless;
}

static void finish_if_over(load_state *self) {
  if (self->ended < self->started || has_calls_to_start(self)) return;
  loop_timer_stop(self->arrivals);
  for (int i = 0; i < self->agent_count; i++) loop_timer_stop(self->agents[i].pause);
  self->result->seconds = clock_seconds() - self->started_at;
  sem_post(&self->done);
}

static void begin_pause(agent *self) {
  const load_plan *plan = &self->load->plan;
  if (self->talk.turns == plan->agents.turns) return;
  loop_timer_start(self->pause, conversation_draw_pause(&self->talk, plan));
}

static void on_pause_end(void *context) {
  agent *self = context;
  conversation_begin_turn(&self->talk, &self->load->plan);
  start_call(self->load, self);
  finish_if_over(self->load);
}

static void on_end(void *context, const status *outcome) {
  timed_call *timed = context;
  load_state *self = timed->load;
  int later_tokens = timed->tokens - timed->first_reply_tokens;
  if (later_tokens > 0) {
    ARRAY_PUSH(&self->result->stream_rates,
               later_tokens / (timed->last_reply_at - timed->first_reply_at));
  }
  self->decoding -= timed->tokens > 0;
  agent *speaker = timed->speaker;
  free(timed);
  self->ended++;
  if (self->outcome.code == STATUS_OK) self->outcome = *outcome;
  if (speaker) {
    begin_pause(speaker);
  } else if (self->plan.streams) {
    start_call(self, NULL);
  }
  finish_if_over(self);
}

static Sheaf__V1__Tokens next_prompt(load_state *self, const agent *speaker) {
  Sheaf__V1__Tokens tokens = SHEAF__V1__TOKENS__INIT;
  tokens.ids = speaker ? speaker->talk.tokens.items : self->prompt;
  tokens.n_ids = speaker ? speaker->talk.tokens.count : (size_t)self->plan.prompt_tokens;
  for (size_t i = 0; !speaker && i < tokens.n_ids; i++) {
    tokens.ids[i] = draw_number(&self->random) % self->plan.vocabulary_size;
  }
  return tokens;
}

static status send_request(load_state *self, agent *speaker, timed_call *timed) {
  Sheaf__V1__Tokens tokens = next_prompt(self, speaker);
  Sheaf__V1__Prompt prompt = SHEAF__V1__PROMPT__INIT;
  prompt.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  prompt.tokens = &tokens;
  Sheaf__V1__Sampling rules = sampling_message(self->asked);
  SET_OPTIONAL(&rules, SAMPLING, seed, SEED, draw_number(&self->random));
  decode_request request = decode_message(self->asked, &prompt, &rules);
  request.model = self->plan.model;
  request.max_tokens = self->plan.max_tokens;
  request.ignore_eos = true;

  call_options options = {.method = &inference_decode,
                          .request = &request.base,
                          .on_reply = on_reply,
                          .on_end = on_end,
                          .context = timed};
  *timed = (timed_call){.load = self, .speaker = speaker, .started_at = clock_seconds()};
  return call_start(self->callee, &options, NULL);
}

// Does nothing once the load is over.
static void start_call(load_state *self, agent *speaker) {
  if (!has_calls_to_start(self)) return;
  timed_call *timed = NEW(timed_call);
  self->outcome = send_request(self, speaker, timed);
  if (self->outcome.code != STATUS_OK) {
    free(timed);
    return;
  }
  self->started++;
  if (self->prefilling++ == 0) self->prefilling_since = timed->started_at;
}

// Each gap counts from when the last arrival was due, so a late timer does not lower the rate.
static void on_arrival(void *context) {
  load_state *self = context;
  start_call(self, NULL);
  self->next_arrival_at += draw_wait_seconds(&self->random, 1 / self->plan.rate);
  if (has_calls_to_start(self)) {
    loop_timer_start(self->arrivals, MAX(self->next_arrival_at - clock_seconds(), 0));
  }
  finish_if_over(self);
}

static void begin(void *context) {
  load_state *self = context;
  self->started_at = self->next_arrival_at = clock_seconds();
  if (self->plan.rate) {
    on_arrival(self);
    return;
  }
  for (int i = 0; i < self->agent_count; i++) begin_pause(&self->agents[i]);
  for (int i = self->agent_count; i < self->plan.streams; i++) start_call(self, NULL);
  finish_if_over(self);
}

static void log_progress(void *context) {
  const load_state *self = context;
  log_info("%d of %d calls have ended, %" PRId64 " tokens generated", self->ended,
           self->plan.requests, self->result->generated_tokens);
}

static bool wait_briefly(sem_t *done) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_sec += PROGRESS_SECONDS;
  return sem_timedwait(done, &until) == 0;
}

static void create_agents(load_state *self) {
  self->agent_count = self->plan.agents.turns ? self->plan.streams : 0;
  self->agents = NEW_ARRAY(agent, self->agent_count);
  for (int i = 0; i < self->agent_count; i++) {
    agent *each = &self->agents[i];
    each->load = self;
    each->pause = loop_timer_create(self->callee->loop, on_pause_end, each);
    conversation_init(&each->talk, &self->plan, i);
  }
}

static void destroy_agents(load_state *self) {
  for (int i = 0; i < self->agent_count; i++) {
    loop_timer_dispose(self->callee->loop, self->agents[i].pause);
    conversation_deinit(&self->agents[i].talk);
  }
  free(self->agents);
}

status load_run(service *callee, const settings *asked, load_plan plan, load_result *out) {
  *out = (load_result){0};
  load_state self = {.callee = callee, .asked = asked, .plan = plan, .result = out};
  self.prompt = NEW_ARRAY(int32_t, plan.prompt_tokens);
  srand48_r(plan.seed, &self.random);
  sem_init(&self.done, 0, 0);
  self.arrivals = loop_timer_create(callee->loop, on_arrival, &self);
  create_agents(&self);
  loop_invoke(callee->loop, begin, &self);
  while (!wait_briefly(&self.done)) loop_invoke(callee->loop, log_progress, &self);
  loop_timer_dispose(callee->loop, self.arrivals);
  destroy_agents(&self);
  sem_destroy(&self.done);
  free(self.prompt);
  return self.outcome;
}

void load_result_deinit(load_result *self) {
  free(self->first_token_seconds.items);
  free(self->between_tokens_seconds.items);
  free(self->stream_rates.items);
}
