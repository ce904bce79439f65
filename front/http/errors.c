#include "front/http/errors.h"

#include "text/span.h"

typedef struct {
  status_code status;
  unsigned http;
  const char *type, *code;
} error_kind;

static const error_kind *kind_of(status_code code) {
  static const error_kind kinds[] = {
      {STATUS_INVALID_ARGUMENT, 400, "invalid_request_error", NULL},
      {STATUS_FAILED_PRECONDITION, 400, "invalid_request_error", NULL},
      {STATUS_UNIMPLEMENTED, 400, "invalid_request_error", NULL},
      {STATUS_OUT_OF_RANGE, 400, "invalid_request_error", "context_length_exceeded"},
      {STATUS_UNAUTHENTICATED, 401, "authentication_error", "invalid_api_key"},
      {STATUS_PERMISSION_DENIED, 403, "permission_error", NULL},
      {STATUS_NOT_FOUND, 404, "invalid_request_error", "not_found"},
      {STATUS_RESOURCE_EXHAUSTED, 429, "rate_limit_error", "rate_limit_exceeded"},
      {STATUS_UNAVAILABLE, 503, "server_error", "unavailable"},
      {STATUS_DEADLINE_EXCEEDED, 504, "server_error", NULL},
      {STATUS_INTERNAL, 500, "server_error", NULL},
  };
  const error_kind *kind = kinds;
  while (kind->status != code && kind->status != STATUS_INTERNAL) kind++;
  return kind;
}

unsigned error_http_code(status_code code) {
  return kind_of(code)->http;
}

json_t *error_json(const status *reason) {
  // A message may quote a client's bytes, or be cut inside a character.
  status shown = *reason;
  if (utf8_check(span_of_text(shown.message)).code != STATUS_OK) {
    for (char *at = shown.message; *at; at++) *at = *at & 0x80 ? '?' : *at;
  }
  const error_kind *kind = kind_of(reason->code);
  return json_pack("{s{ss ss sn ss?}}", "error", "message", shown.message, "type", kind->type,
                   "param", "code", kind->code);
}
