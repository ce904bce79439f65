#include "base/log.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

void log_line(log_level level, const char *format, ...) {
  static const char *const labels[] = {"", "warning: ", "error: "};
  char message[2 * STATUS_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  for (char *at = message; *at; at++) {
    if (iscntrl((unsigned char)*at)) *at = '?';
  }
  fprintf(stderr, "sheaf: %s%s\n", labels[level], message);
}
