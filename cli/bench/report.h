// The figures of `sheaf bench`, as a table and as JSON. A figure with no samples is NaN.
#pragma once

#include <jansson.h>

#include "cli/bench/load.h"

typedef struct {
  double median, p99;
} spread;

typedef struct {
  load_plan plan;
  double seconds;
  int64_t generated_tokens;
  int64_t cached_tokens, computed_tokens;  // of prompts
  spread first_token_ms, between_tokens_ms;
  double stream_rate, decode_rate, output_rate, prefill_rate;  // in tokens a second
} load_figures;

// Sorts the samples.
load_figures load_figures_of(load_plan plan, load_result *result);

// One rate that a search has tried.
typedef struct {
  load_figures figures;
  bool met;
} rate_trial;

typedef struct {
  load_figures figures;  // after a search, those of the highest rate that met the limits
  ARRAY(rate_trial) trials;
  double gain;  // the tokens that a step gave a stream, on average; known only for a local model
} bench_report;

void bench_report_print(const bench_report *self);
json_t *bench_report_json(const bench_report *self);
