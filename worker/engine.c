#include "worker/engine.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "model/state/host_plan.h"
#include "session/queue_shares.h"
#include "session/request_fields.h"
#include "worker/job.h"
#include "worker/pixel_loads.h"

COUNTER(preemptions_total, "Times that a call gave up its KV pages to wait again.");
COUNTER(images_encoded_total, "Images that the vision tower has encoded.");
COUNTER(steps_total, "Batches computed.");

GAUGE(host_kv_usage_ratio,
      "The share of the host tier that holds pages which may have left the device.");
COUNTER(host_kv_saved_bytes_total, "Bytes of pages that rank 0 copied to host memory.");
COUNTER(host_kv_loaded_bytes_total, "Bytes of pages that rank 0 copied back.");
COUNTER(host_kv_restores_total, "Times that a call started or resumed from the host tier.");
COUNTER(host_kv_evicted_pages_total, "Pages that a full host tier dropped.");

COUNTER(draft_tokens_total, "Drafted tokens that a step verified.");
COUNTER(draft_accepted_tokens_total, "Those of them that became part of a reply.");
COUNTER(late_masks_total, "Times that a step went on without a stream whose mask was not ready.");

// How long a step waits for a grammar's mask. The mask is made while the step's layers run, so a
// wait of up to this share of a step costs the other streams little. The two bounds are for steps
// that are tiny, or full of prompts.
static const double MASK_SHARE_OF_STEP = 0.75, LEAST_MASK_SECONDS = 1e-3, MOST_MASK_SECONDS = 0.02;

typedef TAILQ_HEAD(, job) job_list;

typedef struct {
  service base;
  engine_options options;
  int job_limit;
  job_options for_jobs;
  pthread_t thread;
  guide_maker *guides;
  pixel_loads *loads;  // NULL: it takes no images

  // What the loop and the guides leave for the engine's thread.
  pthread_mutex_t lock;
  pthread_cond_t has_news;
  job_list arrivals;
  job_list guided;  // jobs whose guides have made a mask, or have failed
  bool calls_changed;
  bool copies_ended;
  bool loads_ended;
  bool stopping;

  // Also under the lock: what other threads count or read.
  int job_count;
  queue_shares shares;
  engine_load load;
  _Atomic double busy_since;  // 0 while it waits for news

  // Only the engine's thread uses the rest.
  runner *runner;
  scheduler *scheduler;
  job_list jobs;
  int working_guides;
  bool *slot_has_suppressions;  // by slot: its biases are just the suppressed tokens
  status health;
  double step_began_at;  // when the device could start on the oldest step under way
  double step_seconds;   // of the last step that ended
} engine;

// Under the lock.
static void count_job(engine *self, const call *counted, int amount) {
  self->job_count += amount;
  queue_shares_add(&self->shares, call_get_origin(counted)->tenant,
                   common_fields_of(counted).group_id, amount);
}

// ---- On the loop

static status start_call(service *base, call *incoming) {
  engine *self = (engine *)base;
  pthread_mutex_lock(&self->lock);
  bool is_taken = self->job_count < self->job_limit ||
                  queue_shares_entitle(&self->shares, call_get_origin(incoming)->tenant,
                                       common_fields_of(incoming).group_id, self->job_limit);
  if (is_taken) {
    count_job(self, incoming, 1);
    job *arrived = job_create(incoming);
    TAILQ_INSERT_TAIL(&self->arrivals, arrived, link);
  }
  pthread_mutex_unlock(&self->lock);
  if (!is_taken) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "the queue is full, with %d calls running or waiting; retry in a second",
                   self->job_limit);
  }
  pthread_cond_signal(&self->has_news);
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

// ---- On a thread of the runner's

static void on_copies_ended(void *context) {
  engine *self = context;
  raise_flag(self, &self->copies_ended);
}

// ---- On an image loader's thread

static void on_load_ended(void *context) {
  engine *self = context;
  raise_flag(self, &self->loads_ended);
}

// ---- On a guide's thread

static void on_guide_done(void *context, const status *result) {
  job *owner = context;
  engine *self = (engine *)owner->engine;
  owner->guide_result = *result;
  owner->mask_made_at = clock_seconds();
  pthread_mutex_lock(&self->lock);
  TAILQ_INSERT_TAIL(&self->guided, owner, guided_link);
  pthread_mutex_unlock(&self->lock);
  pthread_cond_signal(&self->has_news);
}

// ---- On the engine's thread

static void unschedule(engine *self, job *target) {
  if (target->sequence) scheduler_cancel(self->scheduler, target->sequence);
  target->sequence = NULL;
}

// Ends a job with the first result that it is given. While its images are being loaded that is put
// off, and `take_pixels` calls this again.
static void finish(engine *self, job *done, status result) {
  unschedule(self, done);
  if (!done->is_ending) done->ending = result;
  done->is_ending = true;
  if (done->loading_images) return;
  result = done->ending;
  TAILQ_REMOVE(&self->jobs, done, link);
  pthread_mutex_lock(&self->lock);
  count_job(self, done->call, -1);
  pthread_mutex_unlock(&self->lock);
  if (self->options.logs_calls) call_record_log(&done->record, done->call, &result);
  job_finish(done, result);
}

// Passes the caller's pause or cancellation on to the scheduler, and returns whether the job goes
// on. A job can't end while its guide is at work, so `take_mask` reviews it again.
static bool review(engine *self, job *target) {
  if (self->health.code == STATUS_OK && !call_cancelled(target->call)) {
    if (target->sequence) scheduler_pause(target->sequence, call_backed_up(target->call));
    return true;
  }
  if (target->guide_is_working) {
    unschedule(self, target);
  } else {
    finish(self, target, self->health.code ? self->health : failure(STATUS_CANCELLED, "cancelled"));
  }
  return false;
}

static void review_calls(engine *self) {
  for (job *each = TAILQ_FIRST(&self->jobs), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    review(self, each);
  }
}

static void schedule(engine *self, job *target) {
  sequence_request request = job_request(target, &self->for_jobs);
  target->sequence = scheduler_add(self->scheduler, &request);
}

static void set_guide_working(engine *self, job *owner, bool is_working) {
  owner->guide_is_working = is_working;
  self->working_guides += is_working ? 1 : -1;
}

static void take_arrival(engine *self, job *arrived) {
  TAILQ_INSERT_TAIL(&self->jobs, arrived, link);
  if (!call_needs_guide(arrived->call)) {
    schedule(self, arrived);
    return;
  }
  arrived->engine = &self->base;
  arrived->guide = guide_create(self->guides, arrived->call, on_guide_done, arrived);
  set_guide_working(self, arrived, true);
  guide_start(arrived->guide);
}

static void take_mask(engine *self, job *owner) {
  set_guide_working(self, owner, false);
  if (!review(self, owner)) return;
  if (owner->guide_result.code != STATUS_OK) {
    finish(self, owner, owner->guide_result);
  } else if (!owner->sequence) {
    schedule(self, owner);
  } else {
    int slot = scheduler_give_mask(owner->sequence, owner->mask_made_at > owner->mask_due_at);
    if (slot == NO_SLOT) return;
    runner_set_masks(self->runner, slot, guide_mask(owner->guide), guide_mask_count(owner->guide));
  }
}

// Takes the masks that are ready. If none is, it waits up to `seconds` for one.
static void take_masks(engine *self, double seconds) {
  job_list guided = TAILQ_HEAD_INITIALIZER(guided);
  pthread_mutex_lock(&self->lock);
  if (seconds > 0 && TAILQ_EMPTY(&self->guided)) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    long nanoseconds = until.tv_nsec + lround(1e9 * seconds);
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(&self->has_news, &self->lock, &until);
  }
  TAILQ_CONCAT(&guided, &self->guided, guided_link);
  pthread_mutex_unlock(&self->lock);
  for (job *each = TAILQ_FIRST(&guided), *next; each; each = next) {
    next = TAILQ_NEXT(each, guided_link);
    take_mask(self, each);
  }
}

// Before the newest step samples, waits for the masks of its streams. A stream whose mask is
// overdue drops out of the step.
static void settle_masks(engine *self) {
  for (double wait_seconds = 0; self->working_guides > 0;) {
    take_masks(self, wait_seconds);
    wait_seconds = 0;
    double now = clock_seconds();
    job *each;
    TAILQ_FOREACH(each, &self->jobs, link) {
      if (!each->sequence || !scheduler_needs_mask(each->sequence)) continue;
      wait_seconds = MAX(wait_seconds, each->mask_due_at - now);
      if (now < each->mask_due_at) continue;
      runner_set_masks(self->runner, scheduler_drop_sample(each->sequence), NULL, 0);
      metric_add(&late_masks_total, 1);
    }
    if (wait_seconds == 0) return;
  }
}

// A damaged image ends its job, unless the job's guide is at work. The scheduler then asks for the
// image again, and that failure ends the job.
static void take_pixels(engine *self) {
  status result;
  for (job *owner; (owner = pixel_loads_take(self->loads, self->scheduler, &result));) {
    if (owner->is_ending || (result.code != STATUS_OK && !owner->guide_is_working)) {
      finish(self, owner, result);
    }
  }
}

static bool has_news(const engine *self) {
  return !TAILQ_EMPTY(&self->arrivals) || !TAILQ_EMPTY(&self->guided) || self->calls_changed ||
         self->copies_ended || self->loads_ended || (self->stopping && !self->working_guides);
}

// Handles what other threads have left for this one. With `wait`, it first blocks until there is
// something. Returns false when the engine is to stop.
static bool take_news(engine *self, bool wait) {
  job_list arrivals = TAILQ_HEAD_INITIALIZER(arrivals);
  pthread_mutex_lock(&self->lock);
  while (wait && !has_news(self)) {
    self->busy_since = 0;
    pthread_cond_wait(&self->has_news, &self->lock);
  }
  self->busy_since = clock_seconds();
  TAILQ_CONCAT(&arrivals, &self->arrivals, link);
  bool calls_changed = self->calls_changed;
  bool loads_ended = self->loads_ended;
  bool stopping = self->stopping;
  self->calls_changed = self->copies_ended = self->loads_ended = false;
  pthread_mutex_unlock(&self->lock);

  for (job *each = TAILQ_FIRST(&arrivals), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    take_arrival(self, each);
  }
  take_masks(self, 0);
  if (loads_ended) take_pixels(self);
  if (calls_changed || self->health.code != STATUS_OK) review_calls(self);
  return !stopping || self->working_guides > 0;
}

// Setting biases uploads a table of the whole vocabulary, so that is skipped if a call needs only
// the suppressed tokens and its slot already has them.
static void set_table(engine *self, const slot_table *table) {
  if (table->mask) runner_set_mask(self->runner, table->slot, table->mask);
  bool are_usual = table->biases == self->for_jobs.suppressions.items;
  if (!table->bias_count || (are_usual && self->slot_has_suppressions[table->slot])) return;
  runner_set_biases(self->runner, table->slot, table->biases, table->bias_count);
  self->slot_has_suppressions[table->slot] = are_usual;
}

static void submit(engine *self, const step_plan *plan) {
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

// Returns the next step, or NULL. Either way it starts the page copies and image loads that are
// due.
static const step_plan *plan_step(engine *self) {
  copy_progress progress = runner_get_copy_progress(self->runner);
  scheduler_note_copies(self->scheduler, &progress, clock_seconds());
  const step_plan *plan = scheduler_plan(self->scheduler);
  const copy_batch *batches;
  int count = scheduler_take_copies(self->scheduler, &batches);
  for (int i = 0; i < count; i++) runner_copy_pages(self->runner, &batches[i]);
  if (self->loads) pixel_loads_start(self->loads, self->scheduler);
  return plan;
}

// Submits as many steps as may be queued, and settles the masks of the last.
static void submit_steps(engine *self) {
  for (;;) {
    settle_masks(self);
    const step_plan *plan = plan_step(self);
    if (!plan) return;
    submit(self, plan);
  }
}

static void ask_for_mask(engine *self, job *owner, const sequence_report *report) {
  double seconds = MASK_SHARE_OF_STEP * self->step_seconds;
  owner->mask_due_at = clock_seconds() + fmin(fmax(seconds, LEAST_MASK_SECONDS), MOST_MASK_SECONDS);
  set_guide_working(self, owner, true);
  int32_t tokens[DECODE_ROW_LIMIT];
  for (int i = 0; i < report->output_count; i++) {
    tokens[i] = report->outputs[i * (1 + owner->top_count)].token;
  }
  guide_advance(owner->guide, tokens, report->output_count, report->drafts, report->draft_count);
}

static void deliver(engine *self, const sequence_report *report) {
  job *owner = report->owner;
  if (report->outcome != OUTCOME_RUNNING) owner->sequence = NULL;
  if (report->outcome == OUTCOME_FAILED) {
    if (report->output_count) job_reply(owner, report);
    finish(self, owner,
           failure(STATUS_INTERNAL, "the model gave a logit that is not finite%s",
                   owner->guide ? ", or the grammar allows no token" : ""));
    return;
  }
  if (owner->guide && owner->sequence) ask_for_mask(self, owner, report);
  job_reply(owner, report);
  if (owner->sequence) {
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
  self->step_seconds = clock_seconds() - self->step_began_at;
  self->step_began_at += self->step_seconds;
  const sequence_report *reports;
  int count = scheduler_complete(self->scheduler, outputs, self->step_seconds, &reports);
  for (int i = 0; i < count; i++) deliver(self, &reports[i]);
}

static void publish_stats(engine *self, const scheduler_stats *stats) {
  pthread_mutex_lock(&self->lock);
  self->load.health = self->health.code == STATUS_OK ? ENGINE_WORKING : ENGINE_LOST;
  self->load.running = stats->running;
  self->load.backlog_tokens = MIN(stats->backlog_tokens, UINT32_MAX);
  self->load.kv_usage = stats->kv_usage;
  self->load.prefill_rate = stats->prefill_rate;
  self->load.gain = stats->stream_steps ? (double)stats->committed_rows / stats->stream_steps : NAN;
  pthread_mutex_unlock(&self->lock);
  publish_load(stats->running, stats->waiting, stats->kv_usage);
  metric_set(&preemptions_total, stats->preemptions);
  metric_set(&host_kv_usage_ratio, stats->host_usage);
  metric_set(&host_kv_saved_bytes_total, stats->copied_bytes[TO_HOST]);
  metric_set(&host_kv_loaded_bytes_total, stats->copied_bytes[TO_DEVICE]);
  metric_set(&host_kv_restores_total, stats->restores);
  metric_set(&host_kv_evicted_pages_total, stats->host_evicted_pages);
  metric_set(&images_encoded_total, stats->encoded_images);
  metric_set(&draft_tokens_total, stats->verified_drafts);
  metric_set(&draft_accepted_tokens_total, stats->accepted_drafts);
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
  int job_count = self->job_count;
  pthread_mutex_unlock(&self->lock);
  load.running = MIN(load.running, job_count);
  load.waiting = job_count - load.running;
  double since = self->busy_since, limit_seconds = self->options.step_timeout_seconds;
  if (since && limit_seconds && clock_seconds() > since + limit_seconds) {
    load.health = MAX(load.health, ENGINE_STALLED);
  }
  return load;
}

static job_options options_for_jobs(const engine_options *options,
                                    const runner_capacity *capacity) {
  job_options made = {
      .weights = options->fingerprint,
      .cache_type = capacity->kv_item_bytes == 1 ? "fp8" : "native",
      .end_tokens = options->end_tokens,
      .end_token_count = options->end_token_count,
  };
  for (int i = 0; i < options->suppressed_count; i++) {
    ARRAY_PUSH(&made.suppressions, (token_bias){options->suppressed_tokens[i], -INFINITY});
  }
  return made;
}

service *engine_create(loop *owner, runner *model_runner, const engine_options *options) {
  const runner_capacity *capacity = runner_get_capacity(model_runner);
  engine *self = NEW(engine);
  self->base = (service){.loop = owner, .start = start_call, .changed = note_change};
  self->options = *options;
  self->job_limit = capacity->slots + options->max_queue;
  self->for_jobs = options_for_jobs(options, capacity);
  self->runner = model_runner;
  self->slot_has_suppressions = NEW_ARRAY(bool, capacity->slots);
  self->scheduler = scheduler_create(
      capacity,
      &(scheduler_options){options->end_tokens, options->end_token_count, options->gap_seconds});
  self->load = (engine_load){
      .slots = capacity->slots,
      .max_queue = options->max_queue,
      .cache_tokens = MIN(scheduler_cache_tokens(self->scheduler), UINT32_MAX),
      .host_cache_tokens = MIN(host_tokens(capacity), UINT32_MAX),
  };
  self->guides = guide_maker_create(&(guide_options){
      options->lang, options->text_files, options->vocabulary_size, options->end_tokens,
      options->end_token_count, options->suppressed_tokens, options->suppressed_count});
  if (capacity->images.token_limit) {
    self->loads = pixel_loads_create(options->images, on_load_ended, self);
  }
  TAILQ_INIT(&self->arrivals);
  TAILQ_INIT(&self->guided);
  TAILQ_INIT(&self->jobs);
  pthread_mutex_init(&self->lock, NULL);
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&self->has_news, &attributes);
  pthread_condattr_destroy(&attributes);
  runner_set_copy_listener(model_runner, on_copies_ended, self);
  pthread_create(&self->thread, NULL, run, self);
  return &self->base;
}

void engine_destroy(service *base) {
  engine *self = (engine *)base;
  loop_settle(base->loop);
  raise_flag(self, &self->stopping);
  pthread_join(self->thread, NULL);
  runner_set_copy_listener(self->runner, NULL, NULL);
  guide_maker_destroy(self->guides);
  pixel_loads_destroy(self->loads);
  loop_settle(base->loop);
  scheduler_destroy(self->scheduler);
  queue_shares_deinit(&self->shares);
  free(self->for_jobs.suppressions.items);
  free(self->slot_has_suppressions);
  pthread_cond_destroy(&self->has_news);
  pthread_mutex_destroy(&self->lock);
  free(self);
}
