#include "rpc/request_record.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/metrics.h"

LABELLED_COUNTER(requests_total, "Requests that have ended.", "api", "model", "status");
LABELLED_HISTOGRAM(request_seconds, "Time from a request's arrival to its end, if it ended well.",
                   "api", "model");

// The log's rate limit, for each status code, so that a flood of wrong keys can't hide an outage.
enum { BURST_LINES = 20, LINES_PER_SECOND = 2 };

typedef struct {
  double spent_lines, counted_at;
  size_t skipped;
} log_allowance;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(const char *) models;
static log_allowance allowances[STATUS_UNAUTHENTICATED + 1];

void request_record_add_model(const char *name) {
  pthread_mutex_lock(&lock);
  ARRAY_PUSH(&models, name);
  pthread_mutex_unlock(&lock);
}

void request_record_remove_model(const char *name) {
  pthread_mutex_lock(&lock);
  size_t i = 0;
  while (models.items[i] != name) i++;
  models.items[i] = models.items[--models.count];
  pthread_mutex_unlock(&lock);
}

// With the lock. An empty name means the only served model. Returns "" if there is no match.
static const char *served_name(byte_string asked) {
  for (size_t i = 0; i < models.count; i++) {
    if (byte_string_equals(asked, models.items[i])) return models.items[i];
    if (!asked.len && strcmp(models.items[i], models.items[0]) != 0) return "";
  }
  return !asked.len && models.count ? models.items[0] : "";
}

// With the lock. Also gives the lines that were skipped since the last.
static bool may_log(log_allowance *self, double now, size_t *skipped) {
  self->spent_lines = fmax(self->spent_lines - (now - self->counted_at) * LINES_PER_SECOND, 0);
  self->counted_at = now;
  if (self->spent_lines + 1 > BURST_LINES) {
    self->skipped++;
    return false;
  }
  self->spent_lines++;
  *skipped = self->skipped;
  self->skipped = 0;
  return true;
}

static void log_failure(const request_record *ended, const char *model, size_t skipped) {
  const log_field fields[] = {
      {"request_id", ended->origin->request_id, 0},
      {TRACE_HEADER, ended->origin->traceparent, 0},
      {"tenant", ended->origin->tenant, 0},
      {"api", ended->api, 0},
      {"model", model, 0},
      {"status", status_code_name(ended->code), 0},
      {"http_status", ended->http_status ? NULL : "", ended->http_status},
      {"skipped_lines", skipped ? NULL : "", (double)skipped},
  };
  log_event(LOG_LEVEL_WARNING, "request failed", fields, COUNT_OF(fields));
}

void request_record_end(const request_record *ended) {
  bool failed = ended->code != STATUS_OK && ended->code != STATUS_CANCELLED;
  char model[256];
  size_t skipped = 0;
  pthread_mutex_lock(&lock);
  double now = clock_seconds();
  snprintf(model, sizeof model, "%s", served_name(ended->model));
  bool logs = failed && may_log(&allowances[ended->code], now, &skipped);
  pthread_mutex_unlock(&lock);

  metric_add(SERIES(&requests_total, ended->api, model, status_code_name(ended->code)), 1);
  if (ended->code == STATUS_OK) {
    metric_observe(SERIES(&request_seconds, ended->api, model), now - ended->arrival);
  }
  if (logs) log_failure(ended, model, skipped);
}
