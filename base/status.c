#include "base/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// Writes "formatted: cause", or only the first part if `cause` is NULL, cut to fit.
__attribute__((format(printf, 3, 0))) static status compose(status_code code, const char *cause,
                                                            const char *format, va_list arguments) {
  status result = {.code = code};
  int length = vsnprintf(result.message, sizeof result.message, format, arguments);
  if (cause && length >= 0 && length < STATUS_MESSAGE_BYTES) {
    int room = STATUS_MESSAGE_BYTES - length;
    snprintf(result.message + length, room, ": %.*s", room, cause);
  }
  return result;
}

status failure(status_code code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  status result = compose(code, NULL, format, arguments);
  va_end(arguments);
  return result;
}

static status_code code_of_errno(int number) {
  switch (number) {
    case ENOENT:
    case ENOTDIR:
      return STATUS_NOT_FOUND;
    case EACCES:
    case EPERM:
    case EROFS:
      return STATUS_PERMISSION_DENIED;
    case ENOMEM:
    case ENOSPC:
    case EMFILE:
      return STATUS_RESOURCE_EXHAUSTED;
    default:
      return STATUS_UNAVAILABLE;
  }
}

status failure_from_errno(const char *format, ...) {
  int number = errno;
  char cause[128];
  va_list arguments;
  va_start(arguments, format);
  status result =
      compose(code_of_errno(number), strerror_r(number, cause, sizeof cause), format, arguments);
  va_end(arguments);
  return result;
}

status with_context(status result, const char *format, ...) {
  if (result.code == STATUS_OK) return result;
  va_list arguments;
  va_start(arguments, format);
  status wrapped = compose(result.code, result.message, format, arguments);
  va_end(arguments);
  return wrapped;
}

const char *status_code_name(status_code code) {
  static const char *const names[] = {
      "OK",
      "CANCELLED",
      "UNKNOWN",
      "INVALID_ARGUMENT",
      "DEADLINE_EXCEEDED",
      "NOT_FOUND",
      "ALREADY_EXISTS",
      "PERMISSION_DENIED",
      "RESOURCE_EXHAUSTED",
      "FAILED_PRECONDITION",
      "ABORTED",
      "OUT_OF_RANGE",
      "UNIMPLEMENTED",
      "INTERNAL",
      "UNAVAILABLE",
      "DATA_LOSS",
      "UNAUTHENTICATED",
  };
  return code <= STATUS_UNAUTHENTICATED ? names[code] : "UNKNOWN";
}
