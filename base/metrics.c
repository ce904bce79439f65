#include "base/metrics.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static const double BOUNDS[METRIC_BOUND_COUNT] = {
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,
    0.25,   0.5,     1,      2.5,   5,      10,    25,   50,    100,
};

// Only constructors change the list, before any thread starts.
static metric *registered;

void metric_register(metric *self) {
  self->next = registered;
  registered = self;
}

void metric_add(metric *counter_or_gauge, double amount) {
  double seen = counter_or_gauge->value;
  while (!atomic_compare_exchange_weak(&counter_or_gauge->value, &seen, seen + amount)) continue;
}

void metric_set(metric *gauge, double value) {
  gauge->value = value;
}

void metric_observe(metric *histogram, double value) {
  int bucket = 0;
  while (bucket < METRIC_BOUND_COUNT && value > BOUNDS[bucket]) bucket++;
  histogram->buckets[bucket]++;
  metric_add(histogram, value);
}

static void print_histogram(FILE *out, const metric *self) {
  uint64_t count = 0;
  for (int i = 0; i < METRIC_BOUND_COUNT; i++) {
    count += self->buckets[i];
    fprintf(out, "%s_bucket{le=\"%g\"} %" PRIu64 "\n", self->name, BOUNDS[i], count);
  }
  count += self->buckets[METRIC_BOUND_COUNT];
  fprintf(out, "%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", self->name, count);
  fprintf(out, "%s_sum %.15g\n", self->name, self->value);
  fprintf(out, "%s_count %" PRIu64 "\n", self->name, count);
}

char *metrics_text(void) {
  static const char *const KINDS[] = {"counter", "gauge", "histogram"};
  char *text;
  size_t text_bytes;
  FILE *out = open_memstream(&text, &text_bytes);
  if (!out) abort();
  for (const metric *each = registered; each; each = each->next) {
    fprintf(out, "# HELP %s %s\n", each->name, each->help);
    fprintf(out, "# TYPE %s %s\n", each->name, KINDS[each->kind]);
    if (each->kind == METRIC_HISTOGRAM) {
      print_histogram(out, each);
    } else {
      fprintf(out, "%s %.15g\n", each->name, each->value);
    }
  }
  fclose(out);
  return text;
}
