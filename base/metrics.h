// The process's counters, gauges and histograms, and their Prometheus text.
//
// A metric is a static variable of the file that updates it, and registers itself before `main`.
// Any thread may update one, without a lock.
//
//     COUNTER(tokens_total, "Tokens generated.");    // sheaf_tokens_total
//     metric_add(&tokens_total, 1);
//
// A metric with labels is updated through its series, of which it has one for each set of values.
//
//     LABELLED_COUNTER(calls_total, "Calls.", "api", "status");
//     metric_add(SERIES(&calls_total, "grpc", "OK"), 1);
#pragma once

#include <stdint.h>

#include "base/map.h"

typedef enum { METRIC_COUNTER, METRIC_GAUGE, METRIC_HISTOGRAM } metric_kind;

// A histogram's bounds go from 0.0001 to 100 in steps of 1, 2.5, 5, which suits seconds.
enum { METRIC_BOUND_COUNT = 19 };

// Past this many series of one metric, new values share one whose labels all say "other".
enum { METRIC_SERIES_LIMIT = 4096, METRIC_LABEL_LIMIT = 3 };

typedef struct metric {
  const char *name, *help;
  metric_kind kind;
  _Atomic double value;  // a histogram's sum
  _Atomic uint64_t buckets[METRIC_BOUND_COUNT + 1];
  struct metric *next;
  const char *label_names[METRIC_LABEL_LIMIT + 1];  // then NULL
  map series;                                       // by their `labels`
  char *labels;                                     // of a series: name="value",...
} metric;

#define COUNTER(variable, text) DEFINE_METRIC(variable, METRIC_COUNTER, text, NULL)
#define GAUGE(variable, text) DEFINE_METRIC(variable, METRIC_GAUGE, text, NULL)
#define HISTOGRAM(variable, text) DEFINE_METRIC(variable, METRIC_HISTOGRAM, text, NULL)
#define LABELLED_COUNTER(variable, text, ...) \
  DEFINE_METRIC(variable, METRIC_COUNTER, text, __VA_ARGS__)
#define LABELLED_HISTOGRAM(variable, text, ...) \
  DEFINE_METRIC(variable, METRIC_HISTOGRAM, text, __VA_ARGS__)

// The series for these label values, created at first use. This takes a lock. The series lasts as
// long as the process.
#define SERIES(family, ...) metric_series(family, (const char *const[]){__VA_ARGS__})

void metric_add(metric *counter_or_gauge, double amount);
void metric_set(metric *gauge, double value);
void metric_observe(metric *histogram, double value);

// Every metric, in Prometheus' text format. The caller frees it.
char *metrics_text(void);

// The macros' helpers.
#define DEFINE_METRIC(variable, type, text, ...)                       \
  static metric variable;                                              \
  __attribute__((constructor)) static void register_##variable(void) { \
    metric_register(&(variable));                                      \
  }                                                                    \
  static metric variable = {                                           \
      .name = "sheaf_" #variable, .help = (text), .kind = (type), .label_names = {__VA_ARGS__}}

void metric_register(metric *self);
metric *metric_series(metric *family, const char *const *values);
