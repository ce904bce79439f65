#include "coordinator/cluster/catalog.h"

#include <sys/queue.h>

#include "base/clock.h"

#define DESCRIBE_SECONDS 20.0
#define JOINING_SECONDS 2.0  // a worker joins only with its next report after the load
#define ABSENCE_SECONDS 3600.0

typedef struct entry {
  catalog *owner;
  uint64_t id;
  call *fetching;
  bool loading;  // meanwhile the builder's thread may be using the next three
  message *description;
  model_version *model_version;
  status result;
  double needed_at;
  LIST_ENTRY(entry) others;
} entry;

struct catalog {
  session_keeper *keeper;
  double failover_seconds;
  loop *builder;
  LIST_HEAD(, entry) entries;  // the newest first
};

catalog *catalog_create(session_keeper *keeper, double failover_seconds) {
  catalog *self = NEW(catalog);
  *self = (catalog){keeper, failover_seconds, loop_create(), {0}};
  return self;
}

static void entry_destroy(void *context) {
  entry *self = context;
  model_version_destroy(self->model_version);
  free(self);
}

static void cancel_fetches(void *context) {
  entry *each;
  LIST_FOREACH(each, &((catalog *)context)->entries, others) {
    if (each->fetching) call_cancel(each->fetching, failure(STATUS_CANCELLED, "stopping"));
  }
}

void catalog_destroy(catalog *self) {
  loop_invoke(self->keeper->loop, cancel_fetches, self);
  loop_settle(self->keeper->loop);
  loop_destroy(self->builder);
  loop_settle(self->keeper->loop);
  for (entry *each = LIST_FIRST(&self->entries), *next; each; each = next) {
    next = LIST_NEXT(each, others);
    entry_destroy(each);
  }
  free(self);
}

// ---- Coming and going

static void on_loaded(void *context) {
  entry *self = context;
  self->loading = false;
  self->needed_at = clock_seconds();
}

static void load(void *context) {
  entry *self = context;
  catalog *owner = self->owner;
  self->result =
      with_context(model_version_create((describe_reply *)self->description, owner->keeper,
                                        owner->failover_seconds, &self->model_version),
                   "cannot use its model");
  message_free(self->description);
  loop_post(owner->keeper->loop, on_loaded, self);
}

static void on_description(void *context, message *reply) {
  entry *self = context;
  message_free(self->description);
  self->description = message_take(reply);
}

static void on_fetched(void *context, const status *result) {
  entry *self = context;
  self->fetching = NULL;
  if (result->code == STATUS_OK &&
      ((describe_reply *)self->description)->model_version == self->id) {
    loop_post(self->owner->builder, load, self);
    return;
  }
  // The next report of a worker asks again.
  LIST_REMOVE(self, others);
  message_free(self->description);
  free(self);
}

static status fetch(catalog *self, uint64_t id, service *worker) {
  entry *added = NEW(entry);
  *added = (entry){.owner = self, .id = id, .loading = true};
  Sheaf__V1__DescribeRequest request = SHEAF__V1__DESCRIBE_REQUEST__INIT;
  call_options options = {
      .method = &cluster_describe,
      .request = &request.base,
      .deadline = clock_seconds() + DESCRIBE_SECONDS,
      .on_reply = on_description,
      .on_end = on_fetched,
      .context = added,
  };
  status result = call_start(worker, &options, &added->fetching);
  if (result.code == STATUS_OK) {
    LIST_INSERT_HEAD(&self->entries, added, others);
  } else {
    free(added);
  }
  return result;
}

status catalog_obtain(catalog *self, uint64_t id, service *worker, model_version **out) {
  entry *found = LIST_FIRST(&self->entries);
  while (found && found->id != id) found = LIST_NEXT(found, others);
  if (!found) TRY(fetch(self, id, worker));
  if (!found || found->loading) return failure(STATUS_UNAVAILABLE, "fetching its tokenizer");
  found->needed_at = clock_seconds();
  *out = found->model_version;
  return found->result;
}

// The first model version that has loaded, from `at` on.
static const entry *usable(const entry *at) {
  while (at && (at->loading || !at->model_version)) at = LIST_NEXT(at, others);
  return at;
}

static const entry *first_usable(const catalog *self) {
  return usable(LIST_FIRST(&self->entries));
}

static const entry *next_usable(const entry *after) {
  return usable(LIST_NEXT(after, others));
}

// The newest model version of this name that has a worker, or NULL.
static const model_version *find_served(const catalog *self, const char *name) {
  for (const entry *each = first_usable(self); each; each = next_usable(each)) {
    if (each->model_version->workers.count && !strcmp(each->model_version->served.name, name)) {
      return each->model_version;
    }
  }
  return NULL;
}

static bool is_over(const catalog *self, entry *candidate) {
  const model_version *model = candidate->model_version;
  if (model && (model->workers.count || !sessions_are_idle(model->sessions))) {
    candidate->needed_at = clock_seconds();
  }
  double spared_seconds =
      model && find_served(self, model->served.name) ? JOINING_SECONDS : ABSENCE_SECONDS;
  return clock_seconds() > candidate->needed_at + spared_seconds;
}

void catalog_sweep(catalog *self) {
  for (entry *each = LIST_FIRST(&self->entries), *next; each; each = next) {
    next = LIST_NEXT(each, others);
    if (each->loading || !is_over(self, each)) continue;
    LIST_REMOVE(each, others);
    loop_post(self->builder, entry_destroy, each);
  }
}

// ---- Calls

static status check_one_name(const catalog *self) {
  const char *name = NULL;
  for (const entry *each = first_usable(self); each; each = next_usable(each)) {
    const model_version *model = each->model_version;
    if (!model->workers.count) continue;
    if (name && strcmp(name, model->served.name) != 0) {
      return failure(STATUS_INVALID_ARGUMENT, "`model` must be set: there are \"%s\" and \"%s\"",
                     name, model->served.name);
    }
    name = model->served.name;
  }
  return ok();
}

static bool serves_images(const model_version *model) {
  return model->served.images.sizing && model->workers.count;
}

// Some of a model's workers may have no vision tower.
static bool is_better(const model_version *left, const model_version *right, bool for_images) {
  if (for_images && serves_images(left) != serves_images(right)) return serves_images(left);
  return routing_pressure(left->router.routing) < routing_pressure(right->router.routing);
}

status catalog_forward(catalog *self, call *incoming) {
  byte_string name = message_string(call_request(incoming), "model");
  byte_string session_id = message_string(call_request(incoming), "session_id");
  if (!name.len && !session_id.len) TRY(check_one_name(self));
  bool may_have_images = session_id.len || images_of_request(call_request(incoming)).count;
  const model_version *best = NULL;
  bool any = false, named = false;
  for (const entry *each = first_usable(self); each; each = next_usable(each)) {
    const model_version *model = each->model_version;
    if (!model->served.context_length) continue;  // no worker has joined yet
    any = true;
    if (name.len && !byte_string_equals(name, model->served.name)) continue;
    named = true;
    if (session_id.len && !session_is_of(&model->served, session_id)) continue;
    if (!best || is_better(model, best, may_have_images)) best = model;
  }
  if (best) return call_forward(incoming, best->sessions);
  if (!any) return failure(STATUS_UNAVAILABLE, "no worker is ready yet");
  return named ? UNKNOWN_SESSION
               : failure(STATUS_NOT_FOUND, "unknown model: ListModels has those that are served");
}

void catalog_list_models(const catalog *self, call *incoming) {
  ARRAY(Sheaf__V1__Model) models = {0};
  for (const entry *each = first_usable(self); each; each = next_usable(each)) {
    const model_version *model = each->model_version;
    if (model != find_served(self, model->served.name)) continue;
    served_model newest = model->served;
    newest.fingerprint = model->workers.items[model->workers.count - 1].link->fingerprint;
    ARRAY_PUSH(&models, served_model_entry(&newest));
  }
  list_models_reply reply = SHEAF__V1__LIST_MODELS_RESPONSE__INIT;
  reply.n_models = models.count;
  reply.models = NEW_ARRAY(Sheaf__V1__Model *, models.count);
  for (size_t i = 0; i < models.count; i++) reply.models[i] = &models.items[i];
  call_answer(incoming, &reply.base);
  free(reply.models);
  free(models.items);
}

int catalog_waiting_count(const catalog *self) {
  int count = 0;
  for (const entry *each = first_usable(self); each; each = next_usable(each)) {
    count += routing_waiting_count(each->model_version->router.routing);
  }
  return count;
}
