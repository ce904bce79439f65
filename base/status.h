// The result of every call that can fail: a code, and a message that names the cause.
//
// A status is a plain value. It owns nothing, so it may be copied, dropped or sent to another
// thread. Bad input gets a status; a broken invariant gets an assertion.
#pragma once

#include <stdbool.h>

// The numbers are gRPC's, so a status crosses the wire unchanged.
typedef enum {
  STATUS_OK = 0,
  STATUS_CANCELLED = 1,
  STATUS_UNKNOWN = 2,
  STATUS_INVALID_ARGUMENT = 3,
  STATUS_DEADLINE_EXCEEDED = 4,
  STATUS_NOT_FOUND = 5,
  STATUS_ALREADY_EXISTS = 6,
  STATUS_PERMISSION_DENIED = 7,
  STATUS_RESOURCE_EXHAUSTED = 8,
  STATUS_FAILED_PRECONDITION = 9,
  STATUS_ABORTED = 10,
  STATUS_OUT_OF_RANGE = 11,
  STATUS_UNIMPLEMENTED = 12,
  STATUS_INTERNAL = 13,
  STATUS_UNAVAILABLE = 14,
  STATUS_DATA_LOSS = 15,
  STATUS_UNAUTHENTICATED = 16,
} status_code;

enum { STATUS_MESSAGE_BYTES = 764 };

typedef struct {
  status_code code;
  char message[STATUS_MESSAGE_BYTES];
} status;

#define MUST_USE __attribute__((warn_unused_result))
#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

// Returns from the calling function if `call` fails.
#define TRY(call)                              \
  do {                                         \
    status tried = (call);                     \
    if (tried.code != STATUS_OK) return tried; \
  } while (0)

static inline status ok(void) {
  status result;
  result.code = STATUS_OK;
  result.message[0] = '\0';
  return result;
}

// A failure. Messages start in lower case and end without a full stop, so that they chain.
MUST_USE status failure(status_code code, const char *format, ...) PRINTF_LIKE(2);

// A failure whose code and closing words come from `errno`.
MUST_USE status failure_from_errno(const char *format, ...) PRINTF_LIKE(1);

// Puts "context: " before a failure's message. Success passes through.
MUST_USE status with_context(status result, const char *format, ...) PRINTF_LIKE(2);

// gRPC's name for a code, such as "NOT_FOUND".
const char *status_code_name(status_code code);
