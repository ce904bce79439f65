#include "worker/reporter.h"

#include <unistd.h>
#include <xxhash.h>

#include "base/random.h"
#include "session/request_fields.h"
#include "worker/engine.h"
#include "worker/multiplexer.h"

typedef struct {
  service base;
  reporter_options options;
  service *below;
  uint64_t instance;
  describe_reply description;
  Sheaf__V1__File *files;
  Sheaf__V1__ImageProcessor images;
  LIST_HEAD(, multiplexer) watchers;
  loop_timer *beat;
  bool draining, was_watched;
} reporter;

static uint64_t hash_file(const named_file *file, uint64_t before) {
  uint64_t named = XXH3_64bits_withSeed(file->name, strlen(file->name), before);
  return XXH3_64bits_withSeed(file->bytes, file->size_bytes, named);
}

uint32_t tokenizer_id_of(const char *name, const named_files *files) {
  uint64_t hash = XXH3_64bits(name, strlen(name));
  for (size_t i = 0; i < files->count; i++) {
    const named_file *file = &files->items[i];
    if (strncmp(file->name, "tokenizer.", strlen("tokenizer.")) == 0) hash = hash_file(file, hash);
  }
  return (uint32_t)hash;
}

static describe_reply describe_without_files(const served_model *served) {
  describe_reply reply = SHEAF__V1__DESCRIBE_RESPONSE__INIT;
  reply.name = byte_string_of(served->name);
  reply.tokenizer_id = served->tokenizer_id;
  reply.vocabulary_size = served->vocabulary_size;
  COPY_SAMPLING(&reply, &served->default_sampling);
  return reply;
}

static void describe(reporter *self) {
  describe_reply *reply = &self->description;
  *reply = describe_without_files(self->options.served);
  sheaf__v1__image_processor__init(&self->images);
  COPY_IMAGE_PROCESSOR(&self->images, &self->options.served->images);
  if (self->images.sizing) reply->images = &self->images;
  byte_string packed = message_pack(&reply->base);
  reply->model_version = XXH3_64bits(packed.data, packed.len);
  free(packed.data);

  const named_files *files = self->options.files;
  self->files = NEW_ARRAY(Sheaf__V1__File, files->count);
  reply->files = NEW_ARRAY(Sheaf__V1__File *, files->count);
  reply->n_files = files->count;
  for (size_t i = 0; i < files->count; i++) {
    const named_file *file = &files->items[i];
    sheaf__v1__file__init(reply->files[i] = &self->files[i]);
    reply->files[i]->name = byte_string_of(file->name);
    reply->files[i]->contents = (byte_string){file->size_bytes, (uint8_t *)file->bytes};
    reply->model_version = hash_file(file, reply->model_version);
  }
}

static worker_report report_now(const reporter *self) {
  const served_model *served = self->options.served;
  engine_load load = engine_get_load(self->options.engine);
  worker_report report = SHEAF__V1__REPORT__INIT;
  report.instance = self->instance;
  report.state = self->draining ? WORKER_STATE(DRAINING) : WORKER_STATE(READY);
  if (load.health != ENGINE_WORKING) report.state = WORKER_STATE(BROKEN);
  report.model = byte_string_of(served->name);
  report.fingerprint = byte_string_of(served->fingerprint);
  report.model_version = self->description.model_version;
  report.context_length = served->context_length;
  report.cache_tokens = load.cache_tokens;
  report.max_streams = load.slots;
  report.max_queue = load.max_queue;
  report.running = load.running;
  report.waiting = load.waiting;
  report.backlog_tokens = load.backlog_tokens;
  report.kv_usage = load.kv_usage;
  report.host_cache_tokens = load.host_cache_tokens;
  report.prefill_rate = (float)load.prefill_rate;
  return report;
}

static void send_report(call *incoming, worker_report *report) {
  watch_reply reply = SHEAF__V1__WATCH_RESPONSE__INIT;
  reply.report = report;
  call_reply(incoming, &reply.base);
}

static void report_to_all(void *context) {
  reporter *self = context;
  worker_report report = report_now(self);
  bool drained = self->draining && report.running + report.waiting == 0;
  for (multiplexer *each = LIST_FIRST(&self->watchers), *next; each; each = next) {
    next = LIST_NEXT(each, others);
    send_report(each->watch, &report);
    if (!call_cancelled(each->watch) && !(drained && LIST_EMPTY(&each->streams))) continue;
    LIST_REMOVE(each, others);
    multiplexer_destroy(each);
  }
  if (!LIST_EMPTY(&self->watchers)) loop_timer_start(self->beat, REPORT_SECONDS);
}

static void watch(reporter *self, call *incoming) {
  if (LIST_EMPTY(&self->watchers)) loop_timer_start(self->beat, REPORT_SECONDS);
  multiplexer *added = multiplexer_create(incoming);
  LIST_INSERT_HEAD(&self->watchers, added, others);
  worker_report report = report_now(self);
  send_report(incoming, &report);
}

static void answer_status(const reporter *self, call *incoming) {
  worker_report report = report_now(self);
  Sheaf__V1__Member only = SHEAF__V1__MEMBER__INIT, *members = &only;
  only.report = &report;
  status_reply reply = SHEAF__V1__STATUS_RESPONSE__INIT;
  reply.n_members = 1;
  reply.members = &members;
  call_answer(incoming, &reply.base);
}

static status pass_down(reporter *self, call *incoming) {
  uint64_t wanted = call_get_origin(incoming)->mux_id;
  if (!wanted || call_method(incoming) != &inference_decode) {
    return call_forward(incoming, self->below);
  }
  multiplexer *each;
  LIST_FOREACH(each, &self->watchers, others) {
    if (multiplexer_id(each) == wanted) return multiplexer_carry(each, incoming, self->below);
  }
  return failure(STATUS_NOT_FOUND, "no Watch multiplexes this stream");
}

static status start(service *base, call *incoming) {
  reporter *self = (reporter *)base;
  const method *called = call_method(incoming);
  if (called == &cluster_status) {
    answer_status(self, incoming);
  } else if (called != &cluster_watch && called != &cluster_describe) {
    return pass_down(self, incoming);
  } else if (!self->options.is_worker) {
    return failure(STATUS_UNIMPLEMENTED, "this is `sheaf serve`, not `sheaf worker`");
  } else if (called == &cluster_watch) {
    watch(self, incoming);
  } else {
    call_answer(incoming, &self->description.base);
  }
  return ok();
}

static void changed(service *base, call *incoming) {
  if (call_method(incoming) == &cluster_watch && call_cancelled(incoming)) report_to_all(base);
}

service *reporter_create(const reporter_options *options, service *below) {
  reporter *self = NEW(reporter);
  self->base = (service){.loop = below->loop, .start = start, .changed = changed};
  self->options = *options;
  self->below = below;
  self->instance = secret_bits() | 1;
  self->beat = loop_timer_create(below->loop, report_to_all, self);
  if (options->is_worker) describe(self);
  return &self->base;
}

void reporter_destroy(service *base) {
  if (!base) return;
  reporter *self = (reporter *)base;
  loop_timer_dispose(base->loop, self->beat);
  free(self->description.files);
  free(self->files);
  free(self);
}

static void start_draining(void *context) {
  reporter *self = context;
  self->draining = true;
  self->was_watched = !LIST_EMPTY(&self->watchers);
  report_to_all(self);
}

void reporter_drain(service *base) {
  loop_invoke(base->loop, start_draining, base);
  // A call that was sent before the news arrived should find the port still open.
  if (((reporter *)base)->was_watched) usleep((useconds_t)(1e6 * REPORT_SECONDS));
}
