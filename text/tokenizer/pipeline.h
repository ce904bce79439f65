// A list of stages that rewrite and cut text: a normalizer, a pre-tokenizer or a decoder.
//
// Each piece goes through all the later stages as soon as it is cut, so none is stored. A pipeline
// is immutable and may be shared. A run holds one thread's working memory.
#pragma once

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/spec.h"

enum { MAX_STAGES = 32 };

typedef struct {
  stage_spec spec;  // owns its `text`, and has no source for its pattern
  pattern *pattern;
} stage;

typedef struct {
  stage stages[MAX_STAGES];
  size_t count;
} pipeline;

typedef struct {
  span text;
  bool at_start;  // it is the first piece of the input
} piece;

// Receives each piece that is not empty, in order. The piece lasts until it returns.
typedef void piece_sink(void *context, piece part);

typedef struct {
  const pipeline *pipeline;
  matcher *search;
  piece_sink *sink;
  void *context;
  byte_array rewritten[MAX_STAGES];  // starts zeroed
} pipeline_run;

// `stages` starts zeroed, and needs `pipeline_deinit` even after a failure.
MUST_USE status pipeline_init(pipeline *stages, const pipeline_spec *spec);
void pipeline_deinit(pipeline *stages);

void pipeline_feed(pipeline_run *run, piece part);
void pipeline_run_deinit(pipeline_run *run);

static inline piece piece_slice(piece whole, size_t start, size_t end) {
  return (piece){span_slice(whole.text, start, end), whole.at_start && start == 0};
}
