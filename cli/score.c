#include <math.h>

#include "base/byte_order_mark.h"
#include "base/file.h"
#include "cli/calls.h"
#include "cli/command.h"
#include "cli/one_shot.h"

// Far more text than any context holds.
enum { FILE_LIMIT_BYTES = 64 << 20 };

typedef ARRAY(uint8_t) file_text;

// Leaves out a byte-order mark and ends lines with LF, as Python reads a text file.
static void append_clean_text(file_text *text, const uint8_t *bytes, size_t count) {
  ARRAY_RESERVE(text, count + 1);
  for (size_t i = byte_order_mark_bytes(bytes, count); i < count; i++) {
    if (bytes[i] == '\r' && i + 1 < count && bytes[i + 1] == '\n') continue;
    text->items[text->count++] = bytes[i] == '\r' ? '\n' : bytes[i];
  }
}

static status read_file(const char *path, file_text *text) {
  mapped_file file;
  TRY(file_map(path, &file));
  bool fits = file.size_bytes <= FILE_LIMIT_BYTES;
  if (fits) append_clean_text(text, file.bytes, file.size_bytes);
  file_unmap(&file);
  if (fits) return ok();
  return failure(STATUS_OUT_OF_RANGE, "%s is over %d MiB, more than a context can hold", path,
                 FILE_LIMIT_BYTES >> 20);
}

static void print_scores(const prefill_reply *reply, bool as_json) {
  double sum = 0;
  for (size_t i = 0; i < reply->n_logprobs; i++) sum += reply->logprobs[i];
  double perplexity = exp(-sum / reply->n_logprobs);
  if (!as_json) {
    printf("perplexity %.4f over %zu tokens\n", perplexity, reply->n_logprobs);
    return;
  }
  json_t *logprobs = json_array();
  for (size_t i = 0; i < reply->n_logprobs; i++) {
    json_array_append_new(logprobs, json_real(reply->logprobs[i]));
  }
  print_json(json_pack("{s:o?, s:o}", "perplexity", json_real(perplexity), "logprobs", logprobs));
}

static status score_prompt(const settings *asked, one_shot *target) {
  prefill_request request = prefill_message(asked, &target->prompt);
  request.logprobs = true;
  message *received;
  TRY(call_unary(target->service, &inference_prefill, &request.base, &received));
  const prefill_reply *reply = (const prefill_reply *)received;
  status result = release_session(target->service, reply->session_id);
  if (reply->n_logprobs > 0) {
    print_scores(reply, asked->json);
  } else {
    result = failure(STATUS_INVALID_ARGUMENT, "a score needs at least two tokens");
  }
  message_free(received);
  return result;
}

static status run_score(const settings *asked) {
  file_text text = {0};
  if (asked->input) TRY(read_file(asked->input, &text));
  one_shot target;
  status result = one_shot_open(&target, asked, (byte_string){text.count, text.items}, 0);
  if (result.code == STATUS_OK) result = score_prompt(asked, &target);
  one_shot_close(&target);
  free(text.items);
  return result;
}

const command score_command = {
    .name = "score",
    .summary = "Print the perplexity of a text file",
    .input = "FILE",
    .example = EXAMPLE_MODEL " README.md",
    .groups = OPTIONS_LOADING | OPTIONS_CLIENT | OPTIONS_PROMPT,
    .run = run_score,
};
