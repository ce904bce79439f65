// The log: one line for each event, on standard error, as text or JSON. Any thread may call it.
//
// Control characters in a message are written as '?', so that no input can forge a line.
#pragma once

#include <stddef.h>

#include "base/status.h"

typedef enum { LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR } log_level;

// Before other threads start.
void log_use_json(void);

void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

typedef struct {
  const char *name;
  const char *text;  // NULL: the value is `number`; empty: the field is left out
  double number;
} log_field;

// A line with named values after its message.
void log_event(log_level level, const char *message, const log_field *fields, size_t field_count);
