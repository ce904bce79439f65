#include "text/tokenizer/detokenizer.h"

#include <assert.h>
#include <string.h>

#include "base/numbers.h"
#include "text/tokenizer/stop_string.h"
#include "text/tokenizer/tokenizer_parts.h"

struct detokenizer {
  const tokenizer *vocabulary;
  bool strip_space;
  uint8_t partial[4];  // the start of a character
  size_t partial_size;
  byte_array text;  // whole characters, of which the first `returned` bytes have been handed out
  size_t returned;
  byte_array piece;
  stop_string *stops;
  size_t stop_count;
  bool ignores_stops;
  const stop_string *matched;       // once one has ended the stream
  ARRAY(text_range) held_controls;  // in `text`, from `returned` on
  ARRAY(text_range) piece_controls;
};

// The length of the character that `lead` begins, or 0 if it begins none.
static size_t character_size(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  return lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

static bool continues_character(const detokenizer *stream, uint8_t byte) {
  // The second byte's range rules out overlong forms, surrogates and all above U+10FFFF.
  uint8_t lead = stream->partial_size == 1 ? stream->partial[0] : 0;
  uint8_t least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  return byte >= least && byte <= most;
}

// Writes U+FFFD for a broken character: one for each byte with byte fallback, or else one in all.
static void replace_partial(detokenizer *stream) {
  size_t count = stream->partial_size;
  if (!stream->vocabulary->byte_fallback) count = MIN(count, 1);
  for (size_t i = 0; i < count; i++) append_span(&stream->text, SPAN("\uFFFD"));
  stream->partial_size = 0;
}

static void add_byte(detokenizer *stream, uint8_t byte) {
  if (stream->partial_size && !continues_character(stream, byte)) replace_partial(stream);
  assert(stream->partial_size < sizeof stream->partial);
  stream->partial[stream->partial_size++] = byte;
  size_t size = character_size(stream->partial[0]);
  if (!size) {
    replace_partial(stream);
  } else if (size == stream->partial_size) {
    ARRAY_APPEND(&stream->text, stream->partial, size);
    stream->partial_size = 0;
  }
}

static void add_token(detokenizer *stream, int32_t token) {
  span text = tokenizer_bytes(stream->vocabulary, token);
  for (size_t at = 0; at < text.size; at++) {
    uint8_t byte = text.bytes[at];
    if (!stream->strip_space || byte != ' ') add_byte(stream, byte);
    stream->strip_space = false;
  }
}

// Scans the text from `from` on for stop strings. Returns how far the text can be released: up to
// the earliest complete stop string, or else up to the earliest partial one.
static size_t scan_for_stops(detokenizer *stream, size_t from) {
  span text = span_of(&stream->text);
  size_t complete = text.size, begun = text.size;
  for (size_t i = 0; i < stream->stop_count; i++) {
    stop_string *stop = &stream->stops[i];
    size_t end = from + stop_string_scan(stop, span_slice(text, from, text.size));
    while (stream->ignores_stops && stop_string_is_complete(stop)) {
      stop_string_resume(stop);
      end += stop_string_scan(stop, span_slice(text, end, text.size));
    }
    size_t start = end - stop->matched;
    if (!stop_string_is_complete(stop)) {
      begun = MIN(begun, start);
    } else if (start < complete) {
      complete = start;
      stream->matched = stop;
    }
  }
  return stream->matched ? complete : begun;
}

// Hands out the control tokens that lie before `end`, and returns where the piece ends. If `end` is
// within a control token the piece ends before that token, unless the stream has stopped.
static size_t release_controls(detokenizer *stream, size_t end) {
  text_range *held = stream->held_controls.items;
  size_t size = end - stream->returned, whole = 0, count = stream->held_controls.count;
  while (whole < count && held[whole].end <= size) whole++;
  if (whole < count && !stream->matched) size = MIN(size, held[whole].start);
  stream->piece_controls.count = 0;
  ARRAY_APPEND(&stream->piece_controls, held, whole);
  stream->held_controls.count = stream->matched ? 0 : count - whole;
  for (size_t i = 0; i < stream->held_controls.count; i++) {
    held[i] = (text_range){held[whole + i].start - size, held[whole + i].end - size};
  }
  return stream->returned + size;
}

static text_piece release(detokenizer *stream, size_t end) {
  end = release_controls(stream, end);
  byte_array *text = &stream->text;
  stream->piece.count = 0;
  append_span(&stream->piece, span_slice(span_of(text), stream->returned, end));
  ARRAY_PUSH(&stream->piece, '\0');
  stream->returned = end;
  // Moving the held text only when it is the smaller part keeps the time linear.
  if (text->count - end <= end) {
    text->count -= end;
    memmove(text->items, text->items + end, text->count);
    stream->returned = 0;
  }
  return (text_piece){stream->piece.items, stream->piece.count - 1, stream->matched != NULL,
                      stream->piece_controls.items, stream->piece_controls.count};
}

text_piece detokenizer_push(detokenizer *stream, int32_t token) {
  if (stream->matched) return release(stream, stream->returned);
  size_t from = stream->text.count;
  bool is_control = tokenizer_control_name(stream->vocabulary, token).size &&
                    tokenizer_bytes(stream->vocabulary, token).size;
  if (is_control) replace_partial(stream);
  size_t start = stream->text.count - stream->returned;
  add_token(stream, token);
  if (is_control) {
    ARRAY_PUSH(&stream->held_controls, (text_range){start, stream->text.count - stream->returned});
  }
  return release(stream, scan_for_stops(stream, from));
}

text_piece detokenizer_finish(detokenizer *stream) {
  if (stream->matched) return release(stream, stream->returned);
  size_t from = stream->text.count;
  replace_partial(stream);
  size_t end = scan_for_stops(stream, from);
  for (size_t i = 0; i < stream->stop_count; i++) stream->stops[i].matched = 0;
  return release(stream, stream->matched ? end : stream->text.count);
}

void detokenizer_ignore_stops(detokenizer *stream, bool ignores) {
  stream->ignores_stops = ignores;
}

span detokenizer_stop_string(const detokenizer *stream) {
  return stream->matched ? (span){stream->matched->bytes, stream->matched->size} : SPAN("");
}

bool detokenizer_is_within_character(const detokenizer *stream) {
  return stream->partial_size > 0;
}

// Only the prompt's last few bytes can be the start of a character.
static void read_prompt_end(detokenizer *stream, const int32_t *prompt, size_t count) {
  size_t first = count;
  for (size_t size = 0; first > 0 && size < sizeof stream->partial;) {
    size += tokenizer_bytes(stream->vocabulary, prompt[--first]).size;
  }
  for (size_t i = first; i < count; i++) add_token(stream, prompt[i]);
  stream->text.count = 0;
}

static status check_stop(const char *stop) {
  size_t size = strlen(stop);
  if (size && size <= MAX_STOP_STRING_BYTES) return utf8_check((span){stop, size});
  return failure(STATUS_INVALID_ARGUMENT, "it must have 1 to %d bytes", MAX_STOP_STRING_BYTES);
}

status detokenizer_create(const tokenizer *vocabulary, detokenizer_options options,
                          detokenizer **out_stream) {
  if (options.stop_count > MAX_STOP_STRINGS) {
    return failure(STATUS_INVALID_ARGUMENT, "there are more than %d stop strings",
                   MAX_STOP_STRINGS);
  }
  for (size_t i = 0; i < options.stop_count; i++) {
    TRY(with_context(check_stop(options.stops[i]), "stop string %zu", i));
  }
  detokenizer *stream = *out_stream = NEW(detokenizer);
  stream->vocabulary = vocabulary;
  stream->strip_space = vocabulary->strip_leading_space;
  stream->stop_count = options.stop_count;
  stream->stops = NEW_ARRAY(stop_string, options.stop_count);
  for (size_t i = 0; i < options.stop_count; i++) {
    stop_string_init(&stream->stops[i], (span){options.stops[i], strlen(options.stops[i])});
  }
  ARRAY_RESERVE(&stream->text, 1);
  read_prompt_end(stream, options.prompt, options.prompt_count);
  return ok();
}

void detokenizer_destroy(detokenizer *stream) {
  if (!stream) return;
  for (size_t i = 0; i < stream->stop_count; i++) stop_string_deinit(&stream->stops[i]);
  free(stream->stops);
  free(stream->text.items);
  free(stream->piece.items);
  free(stream->held_controls.items);
  free(stream->piece_controls.items);
  free(stream);
}
