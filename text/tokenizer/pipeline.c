#include "text/tokenizer/pipeline.h"

#include <string.h>

#include "text/tokenizer/byte_tokens.h"
#include "text/tokenizer/nfc.h"

status pipeline_init(pipeline *stages, const pipeline_spec *spec) {
  if (spec->count > MAX_STAGES) {
    return failure(STATUS_INVALID_ARGUMENT, "it has more than %d stages", MAX_STAGES);
  }
  for (size_t i = 0; i < spec->count; i++) {
    const stage_spec *source = &spec->items[i];
    stage *added = &stages->stages[stages->count++];
    added->spec = *source;
    added->spec.pattern = (pattern_spec){0};
    added->spec.text.bytes = duplicate(source->text.bytes, source->text.size);
    if (source->kind == STAGE_SPLIT || source->kind == STAGE_REPLACE) {
      TRY(pattern_create(source->pattern, &added->pattern));
    }
  }
  return ok();
}

void pipeline_deinit(pipeline *stages) {
  for (size_t i = 0; i < stages->count; i++) {
    free((char *)stages->stages[i].spec.text.bytes);
    pattern_destroy(stages->stages[i].pattern);
  }
}

static void run_from(pipeline_run *run, size_t index, piece part);

// A split sees a piece as a row of segments, each a match or the text between two matches.
typedef struct {
  pipeline_run *run;
  size_t index;
  piece whole;
  size_t start, end;  // the segments that are joined so far
  bool ends_in_match;
} splitter;

static bool joins(split_behavior behavior, bool first_is_match, bool second_is_match) {
  switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
      return !first_is_match && second_is_match;
    case SPLIT_MERGED_WITH_NEXT:
      return first_is_match && !second_is_match;
    case SPLIT_CONTIGUOUS:
      return first_is_match == second_is_match;
    case SPLIT_ISOLATED:
    case SPLIT_REMOVED:
      break;
  }
  return false;
}

static void cut(splitter *split) {
  run_from(split->run, split->index + 1, piece_slice(split->whole, split->start, split->end));
  split->start = split->end;
}

static void add_segment(splitter *split, size_t end, bool matched) {
  if (end == split->end) return;
  const stage_spec *spec = &split->run->pipeline->stages[split->index].spec;
  bool is_match = matched != spec->invert;
  if (!joins(spec->behavior, split->ends_in_match, is_match)) cut(split);
  if (is_match && spec->behavior == SPLIT_REMOVED) split->start = end;
  split->end = end;
  split->ends_in_match = is_match;
}

static void split_piece(pipeline_run *run, size_t index, piece whole) {
  const pattern *delimiter = run->pipeline->stages[index].pattern;
  splitter split = {.run = run, .index = index, .whole = whole};
  for (match found; pattern_find(delimiter, run->search, whole.text, split.end, &found);) {
    add_segment(&split, found.start, false);
    add_segment(&split, found.end, true);
  }
  add_segment(&split, whole.text.size, false);
  cut(&split);
}

static void append_replaced(byte_array *out, span text, const stage *replace, matcher *search) {
  size_t at = 0;
  for (match found; pattern_find(replace->pattern, search, text, at, &found); at = found.end) {
    append_span(out, span_slice(text, at, found.start));
    append_span(out, replace->spec.text);
  }
  append_span(out, span_slice(text, at, text.size));
}

static bool needs_prefix(const stage_spec *spec, piece part) {
  if (spec->kind == STAGE_PREPEND) return true;
  if (spec->only_at_start && !part.at_start) return false;
  return part.text.size < spec->text.size ||
         memcmp(part.text.bytes, spec->text.bytes, spec->text.size) != 0;
}

static void run_from(pipeline_run *run, size_t index, piece part) {
  if (!part.text.size) return;
  if (index == run->pipeline->count) {
    run->sink(run->context, part);
    return;
  }
  const stage *current = &run->pipeline->stages[index];
  byte_array *out = &run->rewritten[index];
  out->count = 0;
  switch (current->spec.kind) {
    case STAGE_SPLIT:
      split_piece(run, index, part);
      return;
    case STAGE_REPLACE:
      append_replaced(out, part.text, current, run->search);
      break;
    case STAGE_PREPEND:
    case STAGE_ENSURE_PREFIX:
      if (needs_prefix(&current->spec, part)) append_span(out, current->spec.text);
      append_span(out, part.text);
      break;
    case STAGE_NFC:
      append_nfc(out, part.text);
      break;
    case STAGE_TO_BYTE_LETTERS:
      append_byte_letters(out, part.text);
      break;
    case STAGE_FROM_BYTE_LETTERS:
      append_bytes_of_letters(out, part.text);
      break;
    case STAGE_FROM_BYTE_TOKEN:
      append_bytes_of_token(out, part.text);
      break;
  }
  run_from(run, index + 1, (piece){span_of(out), part.at_start});
}

void pipeline_feed(pipeline_run *run, piece part) {
  run_from(run, 0, part);
}

void pipeline_run_deinit(pipeline_run *run) {
  for (size_t i = 0; i < run->pipeline->count; i++) free(run->rewritten[i].items);
}
