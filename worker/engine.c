#include "worker/engine.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "worker/job.h"

COUNTER(preemptions_total, "Times that a call gave up its KV pages to wait again.");
COUNTER(steps_total, "Batches computed.");

typedef TAILQ_HEAD(, job) job_list;

typedef struct {
  service base;
  engine_options options;
  int job_limit;
  atomic_int job_count;
  pthread_t thread;
  guide_maker *guides;

  // What the loop leaves for the engine's thread.
  pthread_mutex_t lock;
  pthread_cond_t has_news;
  job_list arrivals;
  bool calls_changed;
  bool stopping;

  // What it leaves for others, under the same lock.
  engine_load load;
  _Atomic double busy_since;  // 0 while it waits for news

  // The engine's thread's own.
  runner *runner;
  scheduler *scheduler;
  job_list jobs;
  status health;
  double step_began_at;  // when the device could start on the oldest step under way
} engine;

// ---- On the loop

static void enqueue(engine *self, job *arrived) {
  pthread_mutex_lock(&self->lock);
  TAILQ_INSERT_TAIL(&self->arrivals, arrived, link);
  self->calls_changed |= arrived->guide != NULL;  // it may have, while its guide was made
  pthread_mutex_unlock(&self->lock);
  pthread_cond_signal(&self->has_news);
}

typedef struct {
  engine *engine;
  job *job;
} unguided_job;

// On one of the guide maker's threads.
static void on_guide(void *context, guide *made, const status *result) {
  unguided_job *waiting = context;
  waiting->job->guide = made;
  if (made) {
    enqueue(waiting->engine, waiting->job);
  } else {
    waiting->engine->job_count--;
    job_finish(waiting->job, *result);
  }
  free(waiting);
}

static status start_call(service *base, call *incoming) {
  engine *self = (engine *)base;
  if (self->job_count >= self->job_limit) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "the queue is full, with %d calls running or waiting; retry in a second",
                   self->job_limit);
  }
  self->job_count++;
  job *arrived = job_create(incoming);
  if (call_needs_guide(incoming)) {
    unguided_job waiting = {self, arrived};
    guide_make(self->guides, incoming, on_guide, duplicate(&waiting, sizeof waiting));
  } else {
    enqueue(self, arrived);
  }
  return ok();
}

static void raise_flag(engine *self, bool *flag) {
  pthread_mutex_lock(&self->lock);
  *flag = true;
  pthread_mutex_unlock(&self->lock);
  pthread_cond_signal(&self->has_news);
}

static void note_change(service *base, call *changed) {
  (void)changed;
  engine *self = (engine *)base;
  raise_flag(self, &self->calls_changed);
}

// ---- On the engine's thread

static void finish(engine *self, job *done, status result) {
  TAILQ_REMOVE(&self->jobs, done, link);
  self->job_count--;
  if (self->options.logs_calls) call_record_log(&done->record, done->call, &result);
  job_finish(done, result);
}

// Tells the scheduler what the callers want now.
static void review_calls(engine *self) {
  for (job *each = TAILQ_FIRST(&self->jobs), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    if (self->health.code == STATUS_OK && !call_cancelled(each->call)) {
      scheduler_pause(each->sequence, call_backed_up(each->call));
      continue;
    }
    scheduler_cancel(self->scheduler, each->sequence);
    finish(self, each, self->health.code ? self->health : failure(STATUS_CANCELLED, "cancelled"));
  }
}

// With `wait`, blocks until there is news. Returns false when the engine is to stop.
static bool take_news(engine *self, bool wait) {
  job_list arrivals = TAILQ_HEAD_INITIALIZER(arrivals);
  pthread_mutex_lock(&self->lock);
  while (wait && TAILQ_EMPTY(&self->arrivals) && !self->calls_changed && !self->stopping) {
    self->busy_since = 0;
    pthread_cond_wait(&self->has_news, &self->lock);
  }
  self->busy_since = clock_seconds();
  TAILQ_CONCAT(&arrivals, &self->arrivals, link);
  bool calls_changed = self->calls_changed;
  bool stopping = self->stopping;
  self->calls_changed = false;
  pthread_mutex_unlock(&self->lock);

  job *each;
  TAILQ_FOREACH(each, &arrivals, link) {
    sequence_request request = job_request(each);
    each->sequence = scheduler_add(self->scheduler, &request);
  }
  TAILQ_CONCAT(&self->jobs, &arrivals, link);
  if (calls_changed || self->health.code != STATUS_OK) review_calls(self);
  return !stopping;
}

static void set_table(engine *self, const slot_table *table) {
  if (table->mask) runner_set_mask(self->runner, table->slot, table->mask);
  if (table->bias_count) {
    runner_set_biases(self->runner, table->slot, table->biases, table->bias_count);
  }
}

static void submit_steps(engine *self) {
  for (const step_plan *plan; (plan = scheduler_plan(self->scheduler));) {
    for (int i = 0; i < plan->history_count; i++) {
      const slot_history *past = &plan->histories[i];
      runner_set_history(self->runner, past->slot, past->tokens, past->count, past->generated_from);
    }
    for (int i = 0; i < plan->started_count; i++) {
      call_record_start(&((job *)plan->started[i])->record);
    }
    for (int i = 0; i < plan->table_count; i++) set_table(self, &plan->tables[i]);
    runner_submit(self->runner, &plan->step);
    metric_add(&steps_total, 1);
  }
}

static void deliver(engine *self, const sequence_report *report) {
  job *owner = report->owner;
  if (report->outcome == OUTCOME_FAILED) {
    finish(self, owner,
           failure(STATUS_INTERNAL, "the model gave a logit that is not finite%s",
                   owner->guide ? ", or the grammar allows no token" : ""));
    return;
  }
  job_reply(owner, report);
  if (owner->guide && report->outcome == OUTCOME_RUNNING) {
    status advanced = guide_advance(owner->guide, report->outputs->token);
    if (advanced.code != STATUS_OK) {
      scheduler_cancel(self->scheduler, owner->sequence);
      finish(self, owner, advanced);
      return;
    }
    runner_set_mask(self->runner, report->slot, guide_mask(owner->guide));
  }
  if (report->outcome == OUTCOME_RUNNING) {
    scheduler_pause(owner->sequence, call_backed_up(owner->call));
  } else {
    finish(self, owner, ok());
  }
}

static void lose_backend(engine *self, const status *cause) {
  self->health = failure(STATUS_UNAVAILABLE, "the device has failed: %s", cause->message);
  log_error("%s", self->health.message);
  review_calls(self);
}

static void collect_step(engine *self) {
  const step_output *outputs;
  status result = runner_collect(self->runner, &outputs);
  if (result.code != STATUS_OK) {
    lose_backend(self, &result);
    return;
  }
  double seconds = clock_seconds() - self->step_began_at;
  self->step_began_at += seconds;
  const sequence_report *reports;
  int count = scheduler_complete(self->scheduler, outputs, seconds, &reports);
  for (int i = 0; i < count; i++) deliver(self, &reports[i]);
}

static void publish_stats(engine *self, const scheduler_stats *stats) {
  pthread_mutex_lock(&self->lock);
  self->load.health = self->health.code == STATUS_OK ? ENGINE_WORKING : ENGINE_LOST;
  self->load.running = stats->running;
  self->load.backlog_tokens = MIN(stats->backlog_tokens, UINT32_MAX);
  self->load.kv_usage = stats->kv_usage;
  pthread_mutex_unlock(&self->lock);
  publish_load(stats->running, stats->waiting, stats->kv_usage);
  metric_set(&preemptions_total, stats->preemptions);
}

static void *run(void *context) {
  engine *self = context;
  pthread_setname_np(pthread_self(), "engine");
  for (bool busy = false; take_news(self, !busy) || busy;) {
    if (!busy) self->step_began_at = clock_seconds();
    submit_steps(self);
    scheduler_stats stats = scheduler_get_stats(self->scheduler);
    publish_stats(self, &stats);
    busy = stats.steps_under_way > 0 && self->health.code == STATUS_OK;
    if (busy) collect_step(self);
  }
  return NULL;
}

engine_load engine_get_load(service *base) {
  engine *self = (engine *)base;
  pthread_mutex_lock(&self->lock);
  engine_load load = self->load;
  pthread_mutex_unlock(&self->lock);
  int job_count = self->job_count;
  load.running = MIN(load.running, job_count);
  load.waiting = job_count - load.running;
  double since = self->busy_since, limit_seconds = self->options.step_timeout_seconds;
  if (since && limit_seconds && clock_seconds() > since + limit_seconds) {
    load.health = MAX(load.health, ENGINE_STALLED);
  }
  return load;
}

// Pools with a window need only a part of each sequence, so the largest pool is the measure.
static uint32_t cache_tokens(const runner_capacity *capacity) {
  uint64_t pages = 0;
  for (int i = 0; i < capacity->pool_count; i++) {
    pages = MAX(pages, (uint64_t)capacity->pools[i].page_count);
  }
  return MIN(pages * PAGE_TOKENS, UINT32_MAX);
}

service *engine_create(loop *owner, runner *model_runner, const engine_options *options) {
  const runner_capacity *capacity = runner_get_capacity(model_runner);
  engine *self = NEW(engine);
  self->base = (service){.loop = owner, .start = start_call, .changed = note_change};
  self->options = *options;
  self->job_limit = capacity->slots + options->max_queue;
  self->load = (engine_load){.slots = capacity->slots,
                             .max_queue = options->max_queue,
                             .cache_tokens = cache_tokens(capacity)};
  self->runner = model_runner;
  self->scheduler = scheduler_create(
      capacity,
      &(scheduler_options){options->end_tokens, options->end_token_count, options->gap_seconds});
  self->guides = guide_maker_create(&(guide_options){options->lang, options->text_files,
                                                     options->vocabulary_size, options->end_tokens,
                                                     options->end_token_count});
  TAILQ_INIT(&self->arrivals);
  TAILQ_INIT(&self->jobs);
  pthread_mutex_init(&self->lock, NULL);
  pthread_cond_init(&self->has_news, NULL);
  pthread_create(&self->thread, NULL, run, self);
  return &self->base;
}

void engine_destroy(service *base) {
  engine *self = (engine *)base;
  loop_settle(base->loop);
  guide_maker_destroy(self->guides);
  raise_flag(self, &self->stopping);
  pthread_join(self->thread, NULL);
  loop_settle(base->loop);
  scheduler_destroy(self->scheduler);
  pthread_cond_destroy(&self->has_news);
  pthread_mutex_destroy(&self->lock);
  free(self);
}
