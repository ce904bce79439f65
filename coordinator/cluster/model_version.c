#include "coordinator/cluster/model_version.h"

#include <xxhash.h>

#include "base/numbers.h"
#include "front/text/text_front.h"
#include "session/request_fields.h"

static status load_language(const describe_reply *description, language **out) {
  named_files files = {0};
  for (size_t i = 0; i < description->n_files; i++) {
    const Sheaf__V1__File *file = description->files[i];
    const char *bytes = file->contents.len ? (const char *)file->contents.data : "";
    ARRAY_PUSH(&files,
               (named_file){duplicate(file->name.data, file->name.len), bytes, file->contents.len});
  }
  status result = language_load(&files, out);
  for (size_t i = 0; i < files.count; i++) free((char *)files.items[i].name);
  free(files.items);
  return result;
}

static bool is_within(int32_t value, int32_t least, int32_t most) {
  return value >= least && value <= most;
}

static status check_image_processor(const Sheaf__V1__ImageProcessor *images) {
  if (!images || (is_within(images->sizing, SIZING_FILL, SIZING_ROUND) &&
                  is_within(images->patch_side, 1, PATCH_SIDE_LIMIT) &&
                  is_within(images->merge_side, 1, MERGE_SIDE_LIMIT) &&
                  is_within(images->max_pixels, 1, IMAGE_PIXEL_LIMIT))) {
    return ok();
  }
  return failure(STATUS_UNIMPLEMENTED, "its image processor is of an unknown kind");
}

static served_model served_model_of(const describe_reply *description) {
  served_model served = {
      .name = duplicate(description->name.data, description->name.len),
      .fingerprint = "",
      .vocabulary_size = description->vocabulary_size,
      .tokenizer_id = description->tokenizer_id,
  };
  COPY_SAMPLING(&served.default_sampling, description);
  if (description->images) COPY_IMAGE_PROCESSOR(&served.images, description->images);
  return served;
}

status model_version_create(const describe_reply *description, session_keeper *keeper,
                            double failover_seconds, model_version **out) {
  TRY(check_image_processor(description->images));
  language *lang;
  TRY(load_language(description, &lang));
  model_version *self = *out = NEW(model_version);
  self->served = served_model_of(description);
  self->language = lang;
  router_init(&self->router, keeper->loop, failover_seconds);
  self->text_front = text_front_create(lang, &self->served.images, &self->router.base);
  self->sessions = sessions_create_with(&self->served, keeper, self->text_front);
  return ok();
}

void model_version_destroy(model_version *self) {
  if (!self) return;
  sessions_destroy(self->sessions);
  text_front_destroy(self->text_front);
  router_deinit(&self->router);
  language_destroy(self->language);
  free((char *)self->served.name);
  free(self->workers.items);
  free(self);
}

// The shortest of the workers' contexts, so that a call can move to any of them.
static void update_context(model_version *self) {
  if (self->workers.count == 0) return;
  uint32_t context = UINT32_MAX;
  for (size_t i = 0; i < self->workers.count; i++) {
    context = MIN(context, self->workers.items[i].context);
  }
  self->served.context_length = context;
  sessions_set_context(self->sessions, context);
}

// Far above real use, and low enough that sums of these fit an int.
static int bounded(uint32_t count) {
  return (int)MIN(count, 1U << 24);
}

target *model_version_add_worker(model_version *self, worker_link *link,
                                 const worker_report *report) {
  target_facts facts = {
      .owner = link,
      .instance = link->instance,
      .weights = XXH3_64bits(link->fingerprint, strlen(link->fingerprint)) | 1,
      .context = report->context_length,
      .cache_tokens = report->cache_tokens,
      .host_cache_tokens = report->host_cache_tokens,
      .slots = bounded(report->max_streams),
      .max_queue = bounded(report->max_queue),
  };
  target *added = routing_add_worker(self->router.routing, &facts);
  ARRAY_PUSH(&self->workers, (model_version_worker){link, added, facts.context});
  update_context(self);
  return added;
}

void model_version_report(model_version *self, target *worker, const worker_report *report,
                          bool draining) {
  target_load load = {draining, bounded(report->running) + bounded(report->waiting),
                      report->backlog_tokens, report->prefill_rate};
  routing_report(self->router.routing, worker, load);
  router_apply_decisions(&self->router);
}

void model_version_remove_worker(model_version *self, target *worker, bool crashed) {
  size_t kept = 0;
  for (size_t i = 0; i < self->workers.count; i++) {
    if (self->workers.items[i].target != worker)
      self->workers.items[kept++] = self->workers.items[i];
  }
  self->workers.count = kept;
  update_context(self);
  routing_remove_worker(self->router.routing, worker, crashed);
  router_apply_decisions(&self->router);
}
