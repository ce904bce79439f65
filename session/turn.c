#include "session/turn.h"

#include "base/metrics.h"
#include "base/numbers.h"
#include "session/checks.h"
#include "session/lease.h"
#include "session/request_fields.h"

LABELLED_COUNTER(tenant_tokens_total,
                 "Tokens of the calls that have ended: prompt, cached or generated.", "model",
                 "tenant", "kind");

enum { HELD_IMAGES_LIMIT_BYTES = 1 << 30 };

static const Sheaf__V1__Tokens NO_TOKENS = SHEAF__V1__TOKENS__INIT;

// The fields that Prefill and Decode have in common.
typedef struct {
  byte_string model, session_id;
  const Sheaf__V1__Prompt *prompt;
  bool has_offset;
  uint32_t offset;
} edit;

#define EDIT_OF(request)                                              \
  ((edit){(request)->model, (request)->session_id, (request)->prompt, \
          (request)->optional_offset_case != 0, (request)->offset})

typedef struct {
  turn_context *shared;
  call *incoming;
  bool decoding;
  edit asked;  // points into the request
  Sheaf__V1__Sampling sampling;
  lease *lease;  // NULL if no session is kept
  size_t kept;   // of the session's tokens
  tokenize_reply *tokenized;
  token_list tokens;  // the whole list, until it is saved
  session_images *images;
  const session_images *charged;  // the same, once they count against the limit on memory
  Sheaf__V1__Usage usage;
  bool replied;
  message *last_reply;  // while the session is being stored
  int waits;            // pending operations: that write, and the call below
  status result;
} turn;

static void count_tokens(const turn *self, const char *kind, size_t count) {
  const char *tenant = call_get_origin(self->incoming)->tenant;
  metric_add(SERIES(&tenant_tokens_total, self->shared->served.name, tenant, kind), (double)count);
}

static void end(turn *self, status result) {
  if (self->replied) {
    count_tokens(self, "prompt", self->usage.prompt_tokens);
    count_tokens(self, "cached", self->usage.cached_tokens);
    count_tokens(self, "generated", self->usage.completion_tokens);
  }
  turn_context *shared = self->shared;
  const call_origin *origin = call_get_origin(self->incoming);
  lease_destroy(self->lease);
  tally_add(&shared->keeper->streams, origin->tenant, -1);
  image_memory_release(&shared->keeper->image_files, origin->tenant, self->charged);
  shared->turn_count--;
  call_finish(self->incoming, result);
  message_free((message *)self->tokenized);
  message_free((message *)self->images);
  free(self->tokens.items);
  free(self);
}

static void end_if_failed(turn *self, status result) {
  if (result.code != STATUS_OK) end(self, result);
}

static void end_wait(void *context, const status *result) {
  turn *self = context;
  if (self->result.code == STATUS_OK) self->result = *result;
  if (--self->waits == 0) end(self, self->result);
}

// ---- Replies

static void on_stored(turn *self, const status *result) {
  if (result->code == STATUS_OK) call_reply(self->incoming, self->last_reply);
  message_free(self->last_reply);
  end_wait(self, result);
}

static void pass_on(turn *self, const message *reply, const int32_t *generated, size_t count,
                    bool last) {
  if (self->lease) {
    if (!self->replied) lease_save(self->lease, &self->tokens, self->images);
    lease_append(self->lease, generated, count, call_get_affinity(self->incoming)->worker);
  }
  self->replied = true;
  if (!self->lease || !last) {
    call_reply(self->incoming, reply);
    return;
  }
  self->last_reply = message_copy(reply);
  self->waits++;
  lease_finish(self->lease);
}

static void on_prefill_reply(void *context, message *received) {
  turn *self = context;
  prefill_reply reply = *(prefill_reply *)received;
  if (self->lease) reply.session_id = byte_string_of(lease_id(self->lease));
  reply.length = self->usage.prompt_tokens;
  self->usage.cached_tokens = reply.cached_tokens;
  pass_on(self, &reply.base, NULL, 0, true);
}

static void on_decode_reply(void *context, message *received) {
  turn *self = context;
  decode_reply reply = *(decode_reply *)received;
  bool last = reply.finish_reason != FINISH_REASON(UNSPECIFIED);
  if (reply.usage) {
    self->usage.cached_tokens = reply.usage->cached_tokens;
    self->usage.reasoning_tokens = reply.usage->reasoning_tokens;
  }
  self->usage.completion_tokens += reply.n_tokens;
  reply.length = self->usage.prompt_tokens + self->usage.completion_tokens;
  reply.seed = self->replied ? 0 : self->sampling.seed;
  bool wants_usage = last || (!self->replied && call_get_origin(self->incoming)->relayed);
  reply.usage = wants_usage ? &self->usage : NULL;
  pass_on(self, &reply.base, reply.tokens, reply.n_tokens, last);
}

// ---- The call below

static status call_below(turn *self, const message *request) {
  call_options options = {
      .method = call_method(self->incoming),
      .request = request,
      .parent = self->incoming,
      .on_reply = self->decoding ? on_decode_reply : on_prefill_reply,
      .on_end = end_wait,
      .context = self,
  };
  call *inner;
  TRY(call_start(self->shared->below, &options, &inner));
  if (self->lease) lease_hold(self->lease, inner);
  return ok();
}

static status check_room(const turn *self, size_t length) {
  if (!self->lease ||
      length + session_images_tokens(self->images) <= lease_found(self->lease)->room_tokens)
    return ok();
  return failure(STATUS_RESOURCE_EXHAUSTED,
                 "sessions may hold %zu tokens in all, and this tenant has its share: release one, "
                 "or retry later",
                 self->shared->keeper->limits.total_tokens);
}

static status prefill(turn *self, Sheaf__V1__Prompt *whole) {
  prefill_request request = *(const prefill_request *)call_request(self->incoming);
  request.session_id = (byte_string){0};
  request.optional_offset_case = SHEAF__V1__PREFILL_REQUEST__OPTIONAL_OFFSET__NOT_SET;
  request.prompt = whole;
  TRY(check_top_logprobs(&self->shared->served, request.logprobs, request.top_logprobs));
  TRY(check_cache_salt(request.cache_salt));
  TRY(complete_scoring(&request, self->kept, self->tokens.count));
  TRY(check_room(self, self->tokens.count));
  return call_below(self, &request.base);
}

// With no token to generate there is nothing to compute: pages are only a cache of the list.
static void decode_nothing(turn *self) {
  if (self->lease) lease_hold(self->lease, self->incoming);
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.finish_reason = FINISH_REASON(LENGTH);
  on_decode_reply(self, &reply.base);
  end_wait(self, &(status){.code = STATUS_OK});
}

static status decode(turn *self, Sheaf__V1__Prompt *whole) {
  decode_request request = *(const decode_request *)call_request(self->incoming);
  request.session_id = (byte_string){0};
  request.optional_offset_case = SHEAF__V1__DECODE_REQUEST__OPTIONAL_OFFSET__NOT_SET;
  request.prompt = whole;
  request.sampling = &self->sampling;
  if (self->tokenized && self->tokenized->reply_format) {
    request.reply_format = self->tokenized->reply_format;
  }
  TRY(check_decode_extras(&self->shared->served, &request));
  TRY(complete_budget(&self->shared->served, &request, self->tokens.count));
  TRY(check_room(self, self->tokens.count + (request.max_tokens > 0)));
  if (request.max_tokens > 0) return call_below(self, &request.base);
  decode_nothing(self);
  return ok();
}

// Tells a coordinator's router which worker last had the session, and how long a prefix it shares.
static void note_affinity(const turn *self, const opened_session *found) {
  media_list had = {0}, has = {0};
  list_media(found->images, &had);
  list_media(self->images, &has);
  scoped_prompt before = {.tokens = found->tokens.items, found->tokens.count, had.items, had.count};
  scoped_prompt now = {.tokens = self->tokens.items, self->tokens.count, has.items, has.count};
  *call_get_affinity(self->incoming) =
      (call_affinity){found->worker, prompt_common_length(&before, &now)};
  free(had.items);
  free(has.items);
}

// Goes on once the prompt's tokens are known.
static status run(turn *self, const Sheaf__V1__Tokens *added) {
  const served_model *served = &self->shared->served;
  TRY(check_prompt(served, self->kept, added->ids, added->n_ids));
  const opened_session *found = self->lease ? lease_found(self->lease) : NULL;
  if (found) ARRAY_APPEND(&self->tokens, found->tokens.items, self->kept);
  ARRAY_APPEND(&self->tokens, added->ids, added->n_ids);
  TRY(session_images_join(found ? found->images : NULL, self->kept, added, &self->images));
  self->usage.prompt_tokens = self->tokens.count;

  Sheaf__V1__Tokens list = self->images ? *self->images : NO_TOKENS;
  list.ids = self->tokens.items;
  list.n_ids = self->tokens.count;
  TRY(check_images(&served->images, &list));
  TRY(image_memory_charge(&self->shared->keeper->image_files, HELD_IMAGES_LIMIT_BYTES,
                          call_get_origin(self->incoming)->tenant, self->images));
  self->charged = self->images;
  if (found) note_affinity(self, found);
  Sheaf__V1__Prompt whole = SHEAF__V1__PROMPT__INIT;
  whole.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  whole.tokens = &list;
  return self->decoding ? decode(self, &whole) : prefill(self, &whole);
}

// ---- The prompt

// Whether to go on after a wait.
static status check_wanted(const turn *self, const status *awaited) {
  TRY(*awaited);
  return call_cancelled(self->incoming) ? failure(STATUS_CANCELLED, "cancelled") : ok();
}

static void on_tokens(void *context, message *received) {
  ((turn *)context)->tokenized = (tokenize_reply *)message_take(received);
}

static status run_tokenized(turn *self) {
  Sheaf__V1__Tokens added = NO_TOKENS;
  added.ids = self->tokenized->ids;
  added.n_ids = self->tokenized->n_ids;
  added.images = self->tokenized->images;
  added.n_images = self->tokenized->n_images;
  return run(self, &added);
}

static void on_tokenized(void *context, const status *tokenized) {
  turn *self = context;
  status result = check_wanted(self, tokenized);
  if (result.code == STATUS_OK) result = run_tokenized(self);
  end_if_failed(self, result);
}

static status tokenize(turn *self) {
  const Sheaf__V1__Prompt *prompt = self->asked.prompt;
  tokenize_request request = SHEAF__V1__TOKENIZE_REQUEST__INIT;
  if (prompt->kind_case == SHEAF__V1__PROMPT__KIND_TOKENS) request.tokens = prompt->tokens;
  if (prompt->kind_case == SHEAF__V1__PROMPT__KIND_TEXT) request.text = prompt->text;
  if (prompt->kind_case == SHEAF__V1__PROMPT__KIND_CHAT) request.chat = prompt->chat;
  request.return_image_data = true;
  request.continuation = self->kept > 0;
  call_options options = {
      .method = &inference_tokenize,
      .request = &request.base,
      .parent = self->incoming,
      .on_reply = on_tokens,
      .on_end = on_tokenized,
      .context = self,
  };
  return call_start(self->shared->below, &options, NULL);
}

// A client's digests are not trusted, as a wrong one would poison the prefix cache.
static bool must_measure_images(const turn *self) {
  const call_origin *origin = call_get_origin(self->incoming);
  return self->asked.prompt->tokens->n_images && !origin->relayed && !origin->is_local;
}

static status read_prompt(turn *self) {
  size_t length = self->lease ? lease_found(self->lease)->tokens.count : 0;
  self->kept = self->asked.has_offset ? self->asked.offset : length;
  if (self->kept > length) {
    return failure(STATUS_OUT_OF_RANGE, "offset is %zu, but the session has %zu tokens", self->kept,
                   length);
  }
  const Sheaf__V1__Prompt *prompt = self->asked.prompt;
  if (!prompt) return run(self, &NO_TOKENS);
  switch (prompt->kind_case) {
    case SHEAF__V1__PROMPT__KIND_TOKENS:
      return must_measure_images(self) ? tokenize(self) : run(self, prompt->tokens);
    case SHEAF__V1__PROMPT__KIND_TEXT:
      return prompt->text.len > 0 ? tokenize(self) : run(self, &NO_TOKENS);
    case SHEAF__V1__PROMPT__KIND_CHAT:
      if (self->asked.has_offset) {
        return failure(STATUS_INVALID_ARGUMENT,
                       "a chat replaces the session, so it takes no offset");
      }
      self->kept = 0;
      return tokenize(self);
    default:
      return failure(STATUS_INVALID_ARGUMENT,
                     "the prompt is empty: it needs tokens, text or a chat");
  }
}

// ---- The session

static void on_lease_done(void *context, const status *done) {
  turn *self = context;
  if (self->last_reply) {
    on_stored(self, done);
    return;
  }
  status result = check_wanted(self, done);
  end_if_failed(self, result.code == STATUS_OK ? read_prompt(self) : result);
}

static status open_session(turn *self) {
  byte_string id = self->asked.session_id;
  const served_model *served = &self->shared->served;
  bool is_new = id.len == 0;
  bool keeps_none = self->decoding || call_get_origin(self->incoming)->relayed ||
                    ((const prefill_request *)call_request(self->incoming))->no_session;
  if (is_new && keeps_none) return read_prompt(self);
  session_key key;
  if (is_new) {
    key = session_key_new(self->incoming, served->tokenizer_id);
  } else if (!session_key_of(self->incoming, id, &key) || !session_is_of(served, id)) {
    return UNKNOWN_SESSION;
  }
  self->lease = lease_create(self->shared->keeper, &key, on_lease_done, self);
  lease_open(self->lease, is_new);
  return ok();
}

static status begin(turn *self) {
  const served_model *served = &self->shared->served;
  const message *request = call_request(self->incoming);
  if (self->decoding) {
    self->asked = EDIT_OF((const decode_request *)request);
    TRY(complete_sampling(served, ((const decode_request *)request)->sampling, &self->sampling));
  } else {
    self->asked = EDIT_OF((const prefill_request *)request);
  }
  TRY(check_model_name(served, self->asked.model));
  return open_session(self);
}

status turn_start(turn_context *shared, call *incoming) {
  session_keeper *keeper = shared->keeper;
  const call_origin *origin = call_get_origin(incoming);
  if (!origin->relayed && tally_get(&keeper->streams, origin->tenant) >= keeper->limits.streams) {
    return failure(STATUS_RESOURCE_EXHAUSTED, "a tenant may have %zu calls open: retry in a second",
                   keeper->limits.streams);
  }
  tally_add(&keeper->streams, origin->tenant, 1);
  shared->turn_count++;
  turn *self = NEW(turn);
  self->shared = shared;
  self->incoming = incoming;
  self->decoding = call_method(incoming) == &inference_decode;
  self->waits = 1;
  sheaf__v1__usage__init(&self->usage);
  end_if_failed(self, begin(self));
  return ok();
}
