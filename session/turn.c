#include "session/turn.h"

#include "base/numbers.h"
#include "session/checks.h"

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
  uint64_t epoch;
  char session_id[SESSION_ID_BYTES + 1];  // set once the turn holds a session
  token_list from_text;
  token_list tokens;  // the whole list, until it is stored
  Sheaf__V1__Sampling sampling;
  Sheaf__V1__Usage usage;
  bool replied;
} turn;

static void turn_free(turn *self) {
  free(self->from_text.items);
  free(self->tokens.items);
  free(self);
}

// The session, unless the turn has none, or has lost it or let it go.
static session *held_session(const turn *self) {
  session *entry = session_find(self->shared->table, byte_string_of(self->session_id));
  return entry && entry->holder && entry->epoch == self->epoch ? entry : NULL;
}

// Comes before each reply. After the last, a newer call finds nothing to abort.
static void store(turn *self, const int32_t *generated, size_t count, bool last) {
  session_table *table = self->shared->table;
  session *entry = held_session(self);
  if (entry) {
    if (!self->replied) session_replace(table, entry, &self->tokens);
    session_append(table, entry, generated, count);
    if (last) session_let_go(table, entry);
  }
  self->replied = true;
}

static void on_prefill_reply(void *context, message *received) {
  turn *self = context;
  prefill_reply reply = *(prefill_reply *)received;
  store(self, NULL, 0, true);
  reply.session_id = byte_string_of(self->session_id);
  reply.length = self->usage.prompt_tokens;
  call_reply(self->incoming, &reply.base);
}

static void on_decode_reply(void *context, message *received) {
  turn *self = context;
  decode_reply reply = *(decode_reply *)received;
  bool last = reply.finish_reason != SHEAF__V1__FINISH_REASON__FINISH_REASON_UNSPECIFIED;
  if (reply.usage) self->usage.cached_tokens = reply.usage->cached_tokens;
  self->usage.completion_tokens += reply.n_tokens;
  reply.length = self->usage.prompt_tokens + self->usage.completion_tokens;
  reply.seed = self->replied ? 0 : self->sampling.seed;
  reply.usage = last ? &self->usage : NULL;
  store(self, reply.tokens, reply.n_tokens, last);
  call_reply(self->incoming, &reply.base);
}

static void on_end(void *context, const status *result) {
  turn *self = context;
  session *entry = held_session(self);
  if (entry) {
    session_let_go(self->shared->table, entry);
    if (entry->tokens.count == 0) session_remove(self->shared->table, entry);
  }
  call_finish(self->incoming, *result);
  turn_free(self);
}

// Finds the session that the request names, if any, and how many of its tokens stay.
static status find_session(const turn *self, session **entry, size_t *kept) {
  const edit *asked = &self->asked;
  *entry = session_find(self->shared->table, asked->session_id);
  if (asked->session_id.len > 0 && !*entry) {
    return failure(STATUS_NOT_FOUND, "unknown session: it may have expired or been released");
  }
  // A call can overtake an older one whose text is being tokenized.
  if (*entry && (*entry)->epoch > self->epoch) return failure(STATUS_ABORTED, SUPERSEDED);
  size_t length = *entry ? (*entry)->tokens.count : 0;
  *kept = asked->has_offset ? asked->offset : length;
  if (*kept <= length) return ok();
  return failure(STATUS_OUT_OF_RANGE, "offset is %zu, but the session has %zu tokens", *kept,
                 length);
}

static void hold(turn *self, session *entry, call *holder) {
  session_hold(self->shared->table, entry, holder, self->epoch);
  memcpy(self->session_id, entry->id, sizeof self->session_id);
}

static status call_below(turn *self, const message *request, call **out) {
  call_options options = {
      .method = call_method(self->incoming),
      .request = request,
      .parent = self->incoming,
      .on_reply = self->decoding ? on_decode_reply : on_prefill_reply,
      .on_end = on_end,
      .context = self,
  };
  return call_start(self->shared->below, &options, out);
}

static status prefill(turn *self, session *entry, Sheaf__V1__Prompt *whole, size_t kept) {
  prefill_request request = *(const prefill_request *)call_request(self->incoming);
  request.session_id = (byte_string){0};
  request.optional_offset_case = SHEAF__V1__PREFILL_REQUEST__OPTIONAL_OFFSET__NOT_SET;
  request.prompt = whole;
  TRY(complete_scoring(&request, kept, self->tokens.count));
  TRY(session_check_room(self->shared->table, entry, self->tokens.count));
  call *inner;
  TRY(call_below(self, &request.base, &inner));
  hold(self, entry ? entry : session_add(self->shared->table), inner);
  return ok();
}

// With no token to generate there is nothing to compute: pages are only a cache of the list.
static void decode_nothing(turn *self, session *entry) {
  if (entry) hold(self, entry, self->incoming);
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.finish_reason = SHEAF__V1__FINISH_REASON__FINISH_REASON_LENGTH;
  on_decode_reply(self, &reply.base);
  on_end(self, &(status){.code = STATUS_OK});
}

static status decode(turn *self, session *entry, Sheaf__V1__Prompt *whole) {
  decode_request request = *(const decode_request *)call_request(self->incoming);
  uint32_t room = self->shared->served.context_length - self->tokens.count;
  request.max_tokens = request.optional_max_tokens_case ? MIN(request.max_tokens, room) : room;
  request.optional_max_tokens_case = SHEAF__V1__DECODE_REQUEST__OPTIONAL_MAX_TOKENS_MAX_TOKENS;
  request.session_id = (byte_string){0};
  request.optional_offset_case = SHEAF__V1__DECODE_REQUEST__OPTIONAL_OFFSET__NOT_SET;
  request.prompt = whole;
  request.sampling = &self->sampling;
  bool generates = request.max_tokens > 0;
  if (entry) TRY(session_check_room(self->shared->table, entry, self->tokens.count + generates));
  if (!generates) {
    decode_nothing(self, entry);
    return ok();
  }
  call *inner;
  TRY(call_below(self, &request.base, &inner));
  if (entry) hold(self, entry, inner);
  return ok();
}

// Goes on once the prompt's tokens are known.
static status run(turn *self, const int32_t *ids, size_t count) {
  session *entry;
  size_t kept = 0;
  TRY(find_session(self, &entry, &kept));
  TRY(check_prompt(&self->shared->served, kept, ids, count));
  if (entry) ARRAY_APPEND(&self->tokens, entry->tokens.items, kept);
  ARRAY_APPEND(&self->tokens, ids, count);
  self->usage.prompt_tokens = self->tokens.count;

  Sheaf__V1__Tokens list = SHEAF__V1__TOKENS__INIT;
  list.ids = self->tokens.items;
  list.n_ids = self->tokens.count;
  Sheaf__V1__Prompt whole = SHEAF__V1__PROMPT__INIT;
  whole.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  whole.tokens = &list;
  return self->decoding ? decode(self, entry, &whole) : prefill(self, entry, &whole, kept);
}

static void on_tokens(void *context, message *received) {
  const tokenize_reply *reply = (tokenize_reply *)received;
  ARRAY_APPEND(&((turn *)context)->from_text, reply->ids, reply->n_ids);
}

static void on_tokenized(void *context, const status *tokenized) {
  turn *self = context;
  status result = *tokenized;
  if (result.code == STATUS_OK) result = run(self, self->from_text.items, self->from_text.count);
  if (result.code != STATUS_OK) on_end(self, &result);
}

static status tokenize(turn *self, byte_string text) {
  session *entry;
  size_t kept = 0;
  TRY(find_session(self, &entry, &kept));
  tokenize_request request = SHEAF__V1__TOKENIZE_REQUEST__INIT;
  request.text = text;
  request.continuation = kept > 0;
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

  const Sheaf__V1__Prompt *prompt = self->asked.prompt;
  if (!prompt) return run(self, NULL, 0);
  switch (prompt->kind_case) {
    case SHEAF__V1__PROMPT__KIND_TOKENS:
      return run(self, prompt->tokens->ids, prompt->tokens->n_ids);
    case SHEAF__V1__PROMPT__KIND_TEXT:
      return prompt->text.len > 0 ? tokenize(self, prompt->text) : run(self, NULL, 0);
    default:
      return failure(STATUS_INVALID_ARGUMENT, "the prompt is empty: it needs tokens or text");
  }
}

status turn_start(turn_context *shared, call *incoming) {
  turn *self = NEW(turn);
  self->shared = shared;
  self->incoming = incoming;
  self->decoding = call_method(incoming) == &inference_decode;
  self->epoch = ++shared->last_epoch;
  sheaf__v1__usage__init(&self->usage);
  status result = begin(self);
  if (result.code != STATUS_OK) turn_free(self);
  return result;
}
