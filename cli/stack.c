#include "cli/stack.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/model_files.h"
#include "cli/ranks.h"
#include "front/text/text_front.h"
#include "text/files.h"
#include "worker/engine.h"
#include "worker/reporter.h"

// Part of the load, on a thread of its own. A zeroed one has succeeded.
typedef struct {
  status (*work)(stack *self);
  stack *owner;
  pthread_t thread;
  bool running;
  status result;
} load_task;

struct stack {
  const settings *asked;
  stack_options options;
  runner_options sizes;
  bool serves_one_sequence;  // so it needs no host tier
  double opened_at;
  stack_facts facts;

  model_files files;
  load_task making_device, making_tokenizer, making_fingerprint;
  backend *device;
  int sharers;
  leader *leader;  // NULL with one rank
  named_files text_files;
  language *language;
  digest digest;
  fingerprint fingerprint;

  runner *runner;
  service *engine, *text_front, *sessions;
};

static void *run_load_task(void *context) {
  load_task *self = context;
  self->result = self->work(self->owner);
  return NULL;
}

static void load_task_start(load_task *self, status (*work)(stack *), stack *owner) {
  *self = (load_task){.work = work, .owner = owner, .running = true};
  pthread_create(&self->thread, NULL, run_load_task, self);
}

static status load_task_wait(load_task *self) {
  if (self->running) pthread_join(self->thread, NULL);
  self->running = false;
  return self->result;
}

static status make_device(stack *self) {
  return ranks_make_device(self->asked, &self->device, &self->sharers);
}

// A template from --chat-template is checked even on a worker, which only passes it to
// coordinators.
static status use_template(named_files *files, const char *path) {
  TRY(text_files_use_template(files, path));
  return chat_check_template(named_files_find(files, CHAT_TEMPLATE_FILE));
}

static status make_tokenizer(stack *self) {
  TRY(text_files_read(self->files.checkpoint, &self->text_files));
  if (self->asked->chat_template) {
    TRY(with_context(use_template(&self->text_files, self->asked->chat_template),
                     "--chat-template"));
  }
  language *loaded;
  TRY(with_context(language_load(&self->text_files, &loaded), "%s", self->files.checkpoint->path));
  // A fine-tune often names its end token only in its tokenizer, while its configs keep the base
  // model's.
  status result = loaded ? model_add_end_token(self->files.model, loaded->end_token) : ok();
  if (self->options.tokenizer) {
    self->language = loaded;
  } else {
    language_destroy(loaded);
  }
  return result;
}

static status make_fingerprint(stack *self) {
  self->digest = checkpoint_hash_share(self->files.checkpoint, 0, 1);
  return ok();
}

status stack_open(const settings *asked, stack_options options, stack **out) {
  stack *self = *out = NEW(stack);
  self->asked = asked;
  self->options = options;
  self->opened_at = clock_seconds();
  self->sizes = (runner_options){
      .slots = asked->max_streams,
      .context = asked->context,
      .step_tokens = asked->step_tokens,
      .memory_bytes = asked->gpu_memory,
      .kv_tokens = asked->kv_tokens,
      .head = asked->head,
      .fp8_cache = asked->fp8_cache,
      .activations = asked->activations,
      .expert_bytes = asked->expert_memory,
      .draft_limit = asked->draft_tokens,
      .times_collectives = options.times_collectives,
      .forced_gain = (float)asked->forced_gain,
  };
  load_task_start(&self->making_device, make_device, self);
  TRY(model_files_open(asked, &self->files));
  TRY(model_check_generation(self->files.checkpoint));
  if (options.tokenizer || options.keeper) {
    load_task_start(&self->making_tokenizer, make_tokenizer, self);
  }
  TRY(ranks_start(asked, &self->files, &self->leader));
  if (options.fingerprint && !self->leader) {  // Ranks share this work out as they load.
    load_task_start(&self->making_fingerprint, make_fingerprint, self);
  }
  return ok();
}

status stack_encode(stack *self, byte_string text, token_array *tokens) {
  TRY(load_task_wait(&self->making_tokenizer));
  if (!self->language) {
    return failure(STATUS_FAILED_PRECONDITION, "%s has no tokenizer; use --prompt-ids",
                   self->asked->model);
  }
  return tokenizer_encode(self->language->vocabulary, (const char *)text.data, text.len,
                          (encode_options){.add_special = true, .parse_special = true}, tokens);
}

status stack_fit_one_sequence(stack *self, size_t prompt_tokens, int max_tokens) {
  size_t context = self->sizes.context;
  if (!context) context = self->files.model->description.context;
  if (prompt_tokens > context) {
    return failure(STATUS_OUT_OF_RANGE, "the prompt has %zu tokens, more than the context of %zu",
                   prompt_tokens, context);
  }
  self->sizes.slots = 1;
  self->serves_one_sequence = true;
  if (prompt_tokens) {  // A prompt that is known here has no images.
    tower_close(self->files.tower);
    self->files.tower = NULL;
  }
  if (!max_tokens) {  // Nothing is generated.
    drafter_destroy(self->files.drafter);
    self->files.drafter = NULL;
  }
  if (prompt_tokens + max_tokens < context) self->sizes.context = prompt_tokens + max_tokens;
  return ok();
}

static void start_services(stack *self, loop *owner) {
  const model *opened = self->files.model;
  if (self->options.fingerprint) self->fingerprint = fingerprint_of(self->digest);
  self->facts = (stack_facts){
      .served = {self->files.name, self->fingerprint.text, opened->description.vocabulary,
                 runner_get_capacity(self->runner)->context, opened->default_sampling,
                 tokenizer_id_of(self->files.name, &self->text_files), self->files.images},
      .device = self->device->name,
      .has_tokenizer = self->language != NULL,
      .text_files = &self->text_files,
      .load_seconds = clock_seconds() - self->opened_at,
      .collectives = runner_get_collective_time(self->runner),
  };
  engine_options options = {
      .end_tokens = opened->end_tokens,
      .end_token_count = opened->end_token_count,
      .suppressed_tokens = opened->suppressed_tokens.items,
      .suppressed_count = (int)opened->suppressed_tokens.count,
      .fingerprint = self->fingerprint.text,
      .max_queue = self->asked->max_queue,
      .step_timeout_seconds = self->asked->step_timeout,
      .lang = self->language,
      .text_files = &self->text_files,
      .vocabulary_size = opened->description.vocabulary,
      .gap_seconds = self->asked->token_gap,
      .logs_calls = self->options.keeper != NULL,
      .images = &self->files.images,
  };
  self->engine = self->facts.engine = engine_create(owner, self->runner, &options);
  self->text_front = text_front_create(self->language, &self->facts.served.images, self->engine);
  const served_model *served = &self->facts.served;
  self->sessions = self->options.keeper
                       ? sessions_create_with(served, self->options.keeper, self->text_front)
                       : sessions_create(served, DEFAULT_SESSION_LIMITS, self->text_front);
}

static status make_runner(stack *self) {
  rank_parts parts = rank_parts_of(self->asked, &self->files);
  parts.device = self->device;
  parts.sharers = self->sharers;
  if (self->serves_one_sequence) parts.host = (host_allowance){.is_given = true, .ranks = 1};
  if (!self->leader) {
    TRY(runner_create_with(self->device, parts.model,
                           &(runner_parts){.drafter = parts.drafter, .tower = parts.tower},
                           &self->sizes, &self->runner));
    return rank_open_host_tier(&parts, self->runner);
  }
  digest *sum = self->options.fingerprint ? &self->digest : NULL;
  return leader_load(self->leader, &parts, &self->sizes, sum, &self->runner);
}

status stack_start(stack *self, loop *owner, service **out) {
  TRY(load_task_wait(&self->making_device));
  log_info("loading %s on %s", self->files.name, self->device->name);
  TRY(make_runner(self));
  TRY(load_task_wait(&self->making_tokenizer));
  TRY(load_task_wait(&self->making_fingerprint));
  if (!runner_get_capacity(self->runner)->images.token_limit) {
    self->files.images = (image_processor){0};
  }
  start_services(self, owner);
  log_info("loaded in %.2f s, with a context of %u tokens and %.3g GB of device memory",
           self->facts.load_seconds, self->facts.served.context_length,
           1e-9 * self->device->used_bytes(self->device));
  const runner_capacity *capacity = runner_get_capacity(self->runner);
  if (capacity->host.block_count) {
    log_info("the host tier may grow to %.3g GB%s", 1e-9 * capacity->host.size_bytes,
             self->leader ? " for each rank" : "");
  }
  *out = self->sessions;
  return ok();
}

const stack_facts *stack_get_facts(const stack *self) {
  return &self->facts;
}

status stack_check_ranks(stack *self) {
  return self->leader ? leader_health(self->leader) : ok();
}

void stack_destroy(stack *self) {
  if (!self) return;
  load_task_wait(&self->making_device);
  load_task_wait(&self->making_tokenizer);
  load_task_wait(&self->making_fingerprint);
  if (self->sessions) {
    sessions_destroy(self->sessions);
    text_front_destroy(self->text_front);
    engine_destroy(self->engine);
  }
  if (self->leader) leader_stop(self->leader);
  runner_destroy(self->runner);
  if (self->device) self->device->destroy(self->device);
  if (self->leader) leader_destroy(self->leader);
  language_destroy(self->language);
  text_files_deinit(&self->text_files);
  model_files_close(&self->files);
  free(self);
}
