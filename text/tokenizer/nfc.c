#include "text/tokenizer/nfc.h"

#include <stdbool.h>
#include <utf8proc.h>

typedef ARRAY(int32_t) code_point_array;

typedef struct {
  int32_t first, last;
} code_range;

// The characters that take part in normalization and were added after Unicode 9. The tables of
// `tokenizers` end at that version, so it leaves these alone.
static const code_range RECENT[] = {
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
    {0x1ABF, 0x1ADD},   {0x1AE0, 0x1AEB},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C9, 0x105C9}, {0x105D2, 0x105D2}, {0x105DA, 0x105DA}, {0x105E4, 0x105E4},
    {0x10D24, 0x10D27}, {0x10D69, 0x10D6D}, {0x10EAB, 0x10EAC}, {0x10EFA, 0x10EFB},
    {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x11382, 0x11385}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E},
    {0x11390, 0x11391}, {0x113B8, 0x113B8}, {0x113BB, 0x113BB}, {0x113C2, 0x113C2},
    {0x113C5, 0x113C5}, {0x113C7, 0x113C9}, {0x113CE, 0x113D0}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11935, 0x11935}, {0x11938, 0x11938},
    {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45},
    {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x1611E, 0x16129}, {0x1612F, 0x1612F},
    {0x16D63, 0x16D63}, {0x16D67, 0x16D6A}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F},
    {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF},
    {0x1E5EE, 0x1E5EF}, {0x1E6E3, 0x1E6E3}, {0x1E6E6, 0x1E6E6}, {0x1E6EE, 0x1E6EF},
    {0x1E6F5, 0x1E6F5},
};

static int compare_to_range(const void *key, const void *item) {
  int32_t code_point = *(const int32_t *)key;
  const code_range *range = item;
  return (code_point > range->last) - (code_point < range->first);
}

static bool is_recent(int32_t code_point) {
  return bsearch(&code_point, RECENT, COUNT_OF(RECENT), sizeof *RECENT, compare_to_range);
}

static int combining_class(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

typedef struct {
  int32_t code_point;
  size_t position;
} mark;

static int compare_marks(const void *first, const void *second) {
  const mark *a = first, *b = second;
  int order = combining_class(a->code_point) - combining_class(b->code_point);
  return order ? order : (a->position > b->position) - (a->position < b->position);
}

static void sort_marks(int32_t *run, size_t count) {
  mark *marks = NEW_ARRAY(mark, count);
  for (size_t i = 0; i < count; i++) marks[i] = (mark){run[i], i};
  qsort(marks, count, sizeof *marks, compare_marks);
  for (size_t i = 0; i < count; i++) run[i] = marks[i].code_point;
  free(marks);
}

// Composes the pending characters and moves them to `out`. Marks are put in order here because
// utf8proc's own sort is quadratic in the length of a run.
static void flush(code_point_array *pending, byte_array *out) {
  if (!pending->count) return;
  for (size_t start = 0, end = 0; start < pending->count; start = ++end) {
    while (end < pending->count && combining_class(pending->items[end])) end++;
    if (end - start > 1) sort_marks(pending->items + start, end - start);
  }
  utf8proc_ssize_t count =
      utf8proc_normalize_utf32(pending->items, pending->count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  for (utf8proc_ssize_t i = 0; i < count; i++) append_code_point(out, pending->items[i]);
  pending->count = 0;
}

static void decompose(int32_t code_point, code_point_array *pending) {
  enum { LONGEST_DECOMPOSITION = 4 };
  ARRAY_RESERVE(pending, LONGEST_DECOMPOSITION);
  pending->count += utf8proc_decompose_char(code_point, pending->items + pending->count,
                                            LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
}

void append_nfc(byte_array *out, span text) {
  code_point_array pending = {0};
  for (size_t at = 0; at < text.size;) {
    span character = character_at(text, at);
    int32_t code_point = code_point_of(character);
    at += character.size;
    bool is_plain = character.size == 1 && (at == text.size || (uint8_t)text.bytes[at] < 0x80);
    if (is_plain || is_recent(code_point)) {
      flush(&pending, out);
      append_span(out, character);
    } else {
      decompose(code_point, &pending);
    }
  }
  flush(&pending, out);
  free(pending.items);
}
