#include "front/api/errors.h"

#include "front/api/json_writer.h"
#include "front/http/exchange.h"

typedef struct {
  int http_status;
  const char *openai_type, *openai_code, *anthropic_type;
} error_kind;

static const error_kind *kind_of(const status *reason) {
  static const error_kind kinds[] = {
      {400, "invalid_request_error", NULL, "invalid_request_error"},
      {401, "authentication_error", "invalid_api_key", "authentication_error"},
      {403, "permission_error", NULL, "permission_error"},
      {404, "invalid_request_error", "not_found", "not_found_error"},
      {429, "rate_limit_error", "rate_limit_exceeded", "rate_limit_error"},
      {503, "server_error", "unavailable", "overloaded_error"},
      {504, "server_error", NULL, "timeout_error"},
      {0, "server_error", NULL, "api_error"},
  };
  const error_kind *kind = kinds;
  while (kind->http_status && kind->http_status != http_status_of(reason->code)) kind++;
  return kind;
}

// A message may quote a client's bytes, or be cut inside a character.
status printable(const status *reason) {
  status shown = *reason;
  if (utf8_check(span_of_text(shown.message)).code != STATUS_OK) {
    for (char *at = shown.message; *at; at++) *at = *at & 0x80 ? '?' : *at;
  }
  return shown;
}

void write_openai_error(byte_array *out, const status *reason) {
  const error_kind *kind = kind_of(reason);
  status shown = printable(reason);
  put_json(out, "{'error':{'message':%s,'type':%s,'param':null,'code':%s}}", shown.message,
           kind->openai_type,
           reason->code == STATUS_OUT_OF_RANGE ? "context_length_exceeded" : kind->openai_code);
}

void write_anthropic_error(byte_array *out, const status *reason) {
  status shown = printable(reason);
  // Agents look for these words, and then shorten their history.
  if (reason->code == STATUS_OUT_OF_RANGE) shown = with_context(shown, "prompt is too long");
  put_json(out, "{'type':'error','error':{'type':%s,'message':%s", kind_of(reason)->anthropic_type,
           shown.message);
  if (strcmp(reason->message, THREAD_REFUSAL) == 0) {
    put_json(out, ",'details':{'error_code':'thread_unsupported_request'}");
  }
  put_json(out, "}}");
}
