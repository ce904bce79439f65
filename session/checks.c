#include "session/checks.h"

#include <float.h>

#include "base/numbers.h"
#include "base/random.h"
#include "model/step/step.h"
#include "session/request_fields.h"

enum { BIAS_LIMIT = 4096, STOP_TOKEN_LIMIT = 1024 };
enum { GRAMMAR_LIMIT_BYTES = 1 << 20, SALT_LIMIT_BYTES = 1024 };

status check_model_name(const served_model *served, byte_string name) {
  if (name.len == 0 || byte_string_equals(name, served->name)) return ok();
  if (byte_string_equals(name, served->fingerprint)) return ok();
  return failure(STATUS_NOT_FOUND, "unknown model: this server has \"%s\"", served->name);
}

status check_prompt(const served_model *served, size_t kept, const int32_t *ids, size_t count) {
  if (kept + count == 0) return failure(STATUS_INVALID_ARGUMENT, "the prompt is empty");
  TRY(check_context(kept + count, served->context_length));
  for (size_t i = 0; i < count; i++) {
    if ((uint32_t)ids[i] < served->vocabulary_size) continue;
    return failure(STATUS_INVALID_ARGUMENT,
                   "token %d, at index %zu of the prompt, is outside the vocabulary of %u", ids[i],
                   i, served->vocabulary_size);
  }
  return ok();
}

// NaN is in no range.
static status check_range(const char *name, double value, double least, double most,
                          const char *range) {
  if (value >= least && value <= most) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "%s is %g, but must be %s", name, value, range);
}

static status check_sampling(const Sheaf__V1__Sampling *rules) {
  TRY(check_range("temperature", rules->temperature, 0, FLT_MAX, "finite and at least 0"));
  TRY(check_range("top_k", rules->top_k, 0, INT32_MAX, "at least 0"));
  TRY(check_range("top_p", rules->top_p, 0, 1, "from 0 to 1"));
  TRY(check_range("min_p", rules->min_p, 0, 1, "from 0 to 1"));
  TRY(check_range("repetition_penalty", rules->repetition_penalty, FLT_MIN, FLT_MAX,
                  "finite and above 0"));
  TRY(check_range("presence_penalty", rules->presence_penalty, -2, 2, "from -2 to 2"));
  return check_range("frequency_penalty", rules->frequency_penalty, -2, 2, "from -2 to 2");
}

#define SET_DEFAULT(rules, field, FIELD, value) \
  if (!(rules)->optional_##field##_case) SET_OPTIONAL(rules, SAMPLING, field, FIELD, value);

#define SET_FROM_DEFAULTS(field, FIELD, rules, defaults) \
  SET_DEFAULT(rules, field, FIELD, (defaults)->field)

status complete_sampling(const served_model *served, const Sheaf__V1__Sampling *given,
                         Sheaf__V1__Sampling *out) {
  *out = given ? *given : (Sheaf__V1__Sampling)SHEAF__V1__SAMPLING__INIT;
  EACH_SAMPLING_DEFAULT(SET_FROM_DEFAULTS, out, &served->default_sampling)
  // 53 bits survive a reader that takes every JSON number as a double.
  SET_DEFAULT(out, seed, SEED, secret_bits() >> 11)
  TRY(check_sampling(out));

  // Below this a draw is greedy in all but name, and dividing a logit by it could overflow.
  const float least_temperature = 1e-6F;
  if (out->temperature < least_temperature) out->temperature = 0;
  if (out->top_p < FLT_MIN) {  // keeps only the likeliest token
    out->temperature = 0;
    out->top_p = 1;
  }
  if ((uint32_t)out->top_k >= served->vocabulary_size) out->top_k = 0;
  return ok();
}

status complete_budget(const served_model *served, decode_request *request, size_t length) {
  if (request->generated_from > length) {
    return failure(STATUS_OUT_OF_RANGE, "generated_from is %u, but there are only %zu tokens",
                   request->generated_from, length);
  }
  size_t generated = length - generation_start(request);
  bool given = request->optional_max_tokens_case;
  if (given && request->min_tokens > generated + request->max_tokens) {
    return failure(STATUS_INVALID_ARGUMENT, "min_tokens is %u, but max_tokens allows only %zu",
                   request->min_tokens, generated + request->max_tokens);
  }
  uint32_t room = served->context_length - length;
  uint32_t max_tokens = given ? MIN(request->max_tokens, room) : room;
  SET_OPTIONAL(request, DECODE_REQUEST, max_tokens, MAX_TOKENS, max_tokens);
  request->min_tokens = MIN(request->min_tokens, generated + request->max_tokens);
  return ok();
}

status check_cache_salt(byte_string salt) {
  return check_range("the size of cache_salt", salt.len, 0, SALT_LIMIT_BYTES, "at most 1024 bytes");
}

status complete_scoring(prefill_request *request, size_t kept, size_t length) {
  size_t most_scores = scored_token_limit(request->top_logprobs);
  bool given = request->optional_logprobs_from_case;
  if (!request->logprobs) {
    return given ? failure(STATUS_INVALID_ARGUMENT, "logprobs_from needs logprobs") : ok();
  }
  size_t from = MAX(given ? request->logprobs_from : kept, 1);
  if (from > length) {
    return failure(STATUS_OUT_OF_RANGE, "logprobs_from is %zu, but there are only %zu tokens", from,
                   length);
  }
  if (length - from > most_scores) {
    return failure(STATUS_OUT_OF_RANGE,
                   "%zu log-probabilities would pass the 4 MiB of a reply: send at most %zu tokens "
                   "in each Prefill",
                   length - from, most_scores);
  }
  SET_OPTIONAL(request, PREFILL_REQUEST, logprobs_from, LOGPROBS_FROM, (uint32_t)from);
  return ok();
}

status check_top_logprobs(const served_model *served, bool logprobs, uint32_t top_count) {
  if (top_count && !logprobs)
    return failure(STATUS_INVALID_ARGUMENT, "top_logprobs needs logprobs");
  return check_range("top_logprobs", top_count, 0,
                     MIN((uint32_t)TOP_LIMIT, served->vocabulary_size), "from 0 to 20");
}

static status check_biases(const served_model *served, const Sheaf__V1__Sampling *rules) {
  TRY(check_range("the size of logit_bias", rules->n_logit_bias, 0, BIAS_LIMIT, "at most 4096"));
  for (size_t i = 0; i < rules->n_logit_bias; i++) {
    const Sheaf__V1__Sampling__LogitBiasEntry *entry = rules->logit_bias[i];
    TRY(check_range("a token of logit_bias", entry->key, 0, served->vocabulary_size - 1,
                    "in the vocabulary"));
    TRY(check_range("a logit_bias", entry->value, -100, 100, "from -100 to 100"));
  }
  return ok();
}

static status check_stop_tokens(const served_model *served, const decode_request *request) {
  TRY(check_range("the size of stop_token_ids", request->n_stop_token_ids, 0, STOP_TOKEN_LIMIT,
                  "at most 1024"));
  for (size_t i = 0; i < request->n_stop_token_ids; i++) {
    TRY(check_range("a token of stop_token_ids", request->stop_token_ids[i], 0,
                    served->vocabulary_size - 1, "in the vocabulary"));
  }
  return ok();
}

status check_decode_extras(const served_model *served, const decode_request *request) {
  TRY(check_top_logprobs(served, request->logprobs, request->top_logprobs));
  TRY(check_biases(served, request->sampling));
  TRY(check_stop_tokens(served, request));
  TRY(check_cache_salt(request->cache_salt));
  size_t grammar_bytes = request->reply_format ? request->reply_format->grammar.len : 0;
  if (request->constraint) {
    grammar_bytes += protobuf_c_message_get_packed_size(&request->constraint->base);
  }
  if (grammar_bytes && request->ignore_eos) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "ignore_eos cannot go with structured output or a required tool");
  }
  return check_range("the size of the grammar", grammar_bytes, 0, GRAMMAR_LIMIT_BYTES,
                     "at most 1 MiB");
}
