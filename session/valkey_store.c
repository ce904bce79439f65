// Turns the store's operations into runs of valkey_store.lua, and reads its answers.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "session/prompt.h"
#include "session/store.h"
#include "session/valkey.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tokens are stored as they are in memory");

// A held session outlives this many missed renewals, however short its time to live.
enum { RENEWALS_SPARED = 30 };

extern const char valkey_store_script[];

typedef struct {
  session_store base;
  valkey *connection;
  session_limits limits;
} valkey_store;

typedef struct {
  const valkey_store *store;
  store_done *done;
  void *context;
} operation;

// What follows the id and the time to live.
typedef struct {
  int count;
  uint64_t numbers[4];
  const token_list *tokens;
  const session_images *images;  // with `tokens`
} arguments;

static status read_word(const valkey_store *self, const char *word) {
  if (!strcmp(word, "unknown")) return UNKNOWN_SESSION;
  if (!strcmp(word, "released")) return RELEASED;
  if (!strcmp(word, "superseded")) return SUPERSEDED;
  if (!strcmp(word, "outdated")) return OUTDATED;
  if (!strcmp(word, "full")) return TOO_MANY_SESSIONS(self->limits.count);
  return failure(STATUS_FAILED_PRECONDITION, "the session is in another version's format");
}

// A record of version 1 has no such field.
static status read_images(const redisReply *field, session_images **out) {
  *out = NULL;
  if (field->type == REDIS_REPLY_NIL) return ok();
  message *parsed;
  TRY(message_parse(&sheaf__v1__tokens__descriptor,
                    (byte_string){field->len, (uint8_t *)field->str}, &parsed));
  session_images *images = (session_images *)parsed;
  for (size_t i = 0; i < images->n_images; i++) {
    if (images->images[i]->digest.len == sizeof(sha256)) continue;
    message_free(parsed);
    return failure(STATUS_DATA_LOSS, "an image has no digest");
  }
  message_freeze(parsed);
  *out = images;
  return ok();
}

static status read_record(const redisReply *reply, opened_session *out) {
  redisReply *const *fields = reply->element;
  bool whole = reply->type == REDIS_REPLY_ARRAY && reply->elements == 5;
  for (size_t i = 0; whole && i < 4; i++) whole = fields[i]->type == REDIS_REPLY_STRING;
  session_images *images;
  if (!whole || fields[3]->len % sizeof(int32_t) != 0 ||
      read_images(fields[4], &images).code != STATUS_OK) {
    return failure(STATUS_DATA_LOSS, "the session's record is damaged");
  }
  size_t count = fields[3]->len / sizeof(int32_t);
  *out = (opened_session){
      .claim = {strtoull(fields[0]->str, NULL, 10), strtoull(fields[1]->str, NULL, 10)},
      .worker = strtoull(fields[2]->str, NULL, 10),
      .tokens = {duplicate(fields[3]->str, fields[3]->len), count, count},
      .images = images,
      .room_tokens = SIZE_MAX,
  };
  return ok();
}

static void on_answer(void *context, const status *sent, const redisReply *reply) {
  operation *self = context;
  opened_session opened;
  status result = *sent;
  if (reply && reply->type == REDIS_REPLY_INTEGER) {
    count_evicted_sessions(reply->integer);
  } else if (reply && reply->type == REDIS_REPLY_STRING) {
    result = read_word(self->store, reply->str);
  } else if (reply) {
    result = read_record(reply, &opened);
  }
  bool has_record = reply && reply->type == REDIS_REPLY_ARRAY && result.code == STATUS_OK;
  self->done(self->context, &result, has_record ? &opened : NULL);
  free(self);
}

static void run(session_store *base, const char *name, const session_key *key, bool held,
                arguments given, store_done *done, void *context) {
  valkey_store *self = (valkey_store *)base;
  char numbers[1 + COUNT_OF(given.numbers)][24];
  double life_seconds =
      MAX(self->limits.idle_seconds, held ? RENEWALS_SPARED * RENEWAL_SECONDS : 0);
  snprintf(numbers[0], sizeof numbers[0], "%.0f", ceil(1000 * life_seconds));

  const char *texts[] = {"EVAL", valkey_store_script, "0", name, key->tenant, key->id, numbers[0]};
  byte_string words[COUNT_OF(texts) + COUNT_OF(numbers) + 1];
  int count = 0;
  for (size_t i = 0; i < COUNT_OF(texts); i++) words[count++] = byte_string_of(texts[i]);
  for (int i = 0; i < given.count; i++) {
    snprintf(numbers[1 + i], sizeof numbers[0], "%" PRIu64, given.numbers[i]);
    words[count++] = byte_string_of(numbers[1 + i]);
  }
  if (given.tokens) {
    words[count++] =
        (byte_string){given.tokens->count * sizeof(int32_t), (uint8_t *)given.tokens->items};
  }
  byte_string packed =
      given.tokens && given.images ? message_pack(&given.images->base) : (byte_string){0};
  if (packed.len) words[count++] = packed;
  operation *started = NEW(operation);
  *started = (operation){self, done, context};
  valkey_send(self->connection, words, count, on_answer, started);
  free(packed.data);
}

static void open_session(session_store *base, const session_key *key, bool create, store_done *done,
                         void *context) {
  arguments given = {1, {((valkey_store *)base)->limits.count}, NULL, NULL};
  run(base, create ? "create" : "open", key, create, given, done, context);
}

static void write_session(session_store *base, const session_key *key, const session_change *change,
                          store_done *done, void *context) {
  session_claim claim = change->claim;
  uint64_t finished = change->stage == CALL_FINISHED ? claim.epoch : claim.basis;
  arguments given = {
      4, {claim.epoch, claim.basis, finished, change->worker}, change->tokens, change->images};
  run(base, "write", key, change->stage == CALL_RUNNING, given, done, context);
}

static void remove_session(session_store *base, const session_key *key, store_done *done,
                           void *context) {
  run(base, "remove", key, false, (arguments){0}, done, context);
}

static void destroy(session_store *base) {
  valkey_destroy(((valkey_store *)base)->connection);
  free(base);
}

status valkey_store_create(loop *owner, const valkey_options *options, session_limits limits,
                           session_store **out) {
  valkey *connection;
  TRY(valkey_create(owner, options, &connection));
  valkey_store *self = NEW(valkey_store);
  *self =
      (valkey_store){{open_session, write_session, remove_session, destroy}, connection, limits};
  *out = &self->base;
  return ok();
}
