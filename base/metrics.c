#include "base/metrics.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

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

static pthread_mutex_t series_lock = PTHREAD_MUTEX_INITIALIZER;

static char *labels_text(const metric *family, const char *const *values) {
  ARRAY(char) text = {0};
  for (int i = 0; family->label_names[i]; i++) {
    if (i) ARRAY_PUSH(&text, ',');
    ARRAY_APPEND(&text, family->label_names[i], strlen(family->label_names[i]));
    ARRAY_APPEND(&text, "=\"", 2);
    for (const char *at = values ? values[i] : "other"; *at; at++) {
      if (strchr("\"\\\n", *at)) ARRAY_PUSH(&text, '\\');
      ARRAY_PUSH(&text, *at == '\n' ? 'n' : *at);
    }
    ARRAY_PUSH(&text, '"');
  }
  ARRAY_PUSH(&text, '\0');
  return text.items;
}

// NULL `values` ask for the series that takes the overflow.
metric *metric_series(metric *family, const char *const *values) {
  char *labels = labels_text(family, values);
  pthread_mutex_lock(&series_lock);
  metric *found = map_get(&family->series, labels, strlen(labels));
  if (!found && (!values || family->series.count < METRIC_SERIES_LIMIT)) {
    found = NEW(metric);
    found->labels = duplicate(labels, strlen(labels));
    map_put(&family->series, found->labels, strlen(labels), found);
  }
  pthread_mutex_unlock(&series_lock);
  free(labels);
  return found ? found : metric_series(family, NULL);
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

static void print_sample(FILE *out, const char *name, const char *suffix, const char *labels,
                         double value) {
  fprintf(out, labels ? "%s%s{%s}" : "%s%s", name, suffix, labels);
  fprintf(out, " %.15g\n", value);
}

static void print_series(FILE *out, const metric *family, const metric *series) {
  const char *name = family->name, *labels = series->labels;
  if (family->kind != METRIC_HISTOGRAM) {
    print_sample(out, name, "", labels, series->value);
    return;
  }
  uint64_t count = 0;
  for (int i = 0; i <= METRIC_BOUND_COUNT; i++) {
    count += series->buckets[i];
    fprintf(out, "%s_bucket{%s%sle=", name, labels ? labels : "", labels ? "," : "");
    if (i < METRIC_BOUND_COUNT) fprintf(out, "\"%g\"", BOUNDS[i]);
    fprintf(out, "%s} %" PRIu64 "\n", i < METRIC_BOUND_COUNT ? "" : "\"+Inf\"", count);
  }
  print_sample(out, name, "_sum", labels, series->value);
  print_sample(out, name, "_count", labels, (double)count);
}

// The series are printed outside the lock, which the serving loop takes.
static void print_labelled(FILE *out, const metric *family) {
  pthread_mutex_lock(&series_lock);
  size_t count = family->series.capacity;
  map_entry *slots = count ? duplicate(family->series.slots, count * sizeof *slots) : NULL;
  pthread_mutex_unlock(&series_lock);
  for (size_t i = 0; i < count; i++) {
    if (slots[i].value) print_series(out, family, slots[i].value);
  }
  free(slots);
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
    if (each->label_names[0]) {
      print_labelled(out, each);
    } else {
      print_series(out, each, each);
    }
  }
  fclose(out);
  return text;
}
