#include "base/log.h"

#include <ctype.h>
#include <jansson.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static bool as_json;

void log_use_json(void) {
  as_json = true;
}

static void put_printable(const char *text, FILE *out) {
  for (; *text; text++) fputc(iscntrl((unsigned char)*text) ? '?' : *text, out);
}

static void put_text(log_level level, const char *message, const log_field *fields, size_t count,
                     FILE *out) {
  static const char *const labels[] = {"", "warning: ", "error: "};
  fprintf(out, "sheaf: %s", labels[level]);
  put_printable(message, out);
  for (const log_field *each = fields; count--; each++) {
    if (!each->text) {
      fprintf(out, " %s=%.10g", each->name, each->number);
    } else if (*each->text) {
      fprintf(out, " %s=", each->name);
      put_printable(each->text, out);
    }
  }
}

// A path or a message that was cut short may not be UTF-8, which JSON must be.
static json_t *json_text(const char *text) {
  json_t *value = json_string(text);
  if (value) return value;
  value = json_string_nocheck(text);
  for (char *at = (char *)json_string_value(value); *at; at++) *at = isascii(*at) ? *at : '?';
  return value;
}

static json_t *json_time(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  char text[32];
  strftime(text, sizeof text, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
  return json_sprintf("%s.%03ldZ", text, now.tv_nsec / 1000000);
}

static void put_json(log_level level, const char *message, const log_field *fields, size_t count,
                     FILE *out) {
  static const char *const labels[] = {"info", "warning", "error"};
  json_t *line = json_pack("{so ss so}", "time", json_time(), "level", labels[level], "message",
                           json_text(message));
  for (const log_field *each = fields; count--; each++) {
    if (!each->text) {
      bool whole = each->number == floor(each->number);
      json_object_set_new(line, each->name,
                          whole ? json_integer((json_int_t)each->number) : json_real(each->number));
    } else if (*each->text) {
      json_object_set_new(line, each->name, json_text(each->text));
    }
  }
  json_dumpf(line, out, JSON_COMPACT | JSON_REAL_PRECISION(10));
  json_decref(line);
}

void log_event(log_level level, const char *message, const log_field *fields, size_t field_count) {
  char *line;
  size_t size_bytes;
  FILE *out = open_memstream(&line, &size_bytes);
  if (!out) abort();
  (as_json ? put_json : put_text)(level, message, fields, field_count, out);
  fputc('\n', out);
  fclose(out);
  fwrite(line, 1, size_bytes, stderr);  // in one piece, so that threads' lines do not mix
  free(line);
}

void log_line(log_level level, const char *format, ...) {
  char message[2 * STATUS_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  log_event(level, message, NULL, 0);
}
