// Each operation is one Lua script, and so atomic. docs/operations.md describes the records.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "session/store.h"
#include "session/valkey.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tokens are stored as they are in memory");

// A held session outlives this many missed renewals, however short its time to live.
enum { RENEWALS_SPARED = 30 };

// KEYS are the record and its tenant's index. ARGV starts with the id and the milliseconds to live.
// A script's answer is a word, or the record that it opened.
#define PRELUDE                                                                         \
  "local record, index, id, life = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])\n"      \
  "local time = redis.call('TIME')\n"                                                   \
  "local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"                           \
  "local function keep(span)\n"                                                         \
  "  redis.call('PEXPIRE', record, span)\n"                                             \
  "  redis.call('ZADD', index, now + span, id)\n"                                       \
  "  if redis.call('PTTL', index) < span then redis.call('PEXPIRE', index, span) end\n" \
  "end\n"                                                                               \
  "local version, epoch, finished =\n"                                                  \
  "  unpack(redis.call('HMGET', record, 'version', 'epoch', 'finished'))\n"             \
  "if version and version ~= '1' then return 'version' end\n"

// The first line has Valkey refuse a script, before it changes anything, when memory is full.
static const char CREATE[] =
    "#!lua\n" PRELUDE
    "redis.call('ZREMRANGEBYSCORE', index, '-inf', now)\n"
    "if redis.call('ZCARD', index) >= tonumber(ARGV[3]) then return 'full' end\n"
    "redis.call('HSET', record, 'version', 1, 'drawn', 1, 'epoch', 0, 'finished', 0,\n"
    "  'worker', 0, 'tokens', '')\n"
    "keep(life)\n"
    "return {'1', '0', '0', ''}";

static const char OPEN[] =
    "#!lua\n" PRELUDE
    "if not version then return 'unknown' end\n"
    "redis.call('HINCRBY', record, 'drawn', 1)\n"
    "keep(math.max(life, redis.call('PTTL', record)))\n"
    "return redis.call('HMGET', record, 'drawn', 'finished', 'worker', 'tokens')";

// Calls that are already running may finish past the cap on memory.
static const char WRITE[] =
    "#!lua flags=allow-oom\n" PRELUDE
    "if not version then return 'released' end\n"
    "if tonumber(ARGV[3]) < tonumber(epoch) then return 'superseded' end\n"
    "if ARGV[4] ~= finished then return 'outdated' end\n"
    "redis.call('HSET', record, 'epoch', ARGV[3], 'finished', ARGV[5])\n"
    "if ARGV[7] then redis.call('HSET', record, 'worker', ARGV[6], 'tokens', ARGV[7]) end\n"
    "keep(life)\n"
    "return 'done'";

static const char REMOVE[] =
    "#!lua flags=allow-oom\n"
    "redis.call('DEL', KEYS[1])\n"
    "redis.call('ZREM', KEYS[2], ARGV[1])\n"
    "return 'done'";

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
} arguments;

static status read_word(const valkey_store *self, const char *word) {
  if (!strcmp(word, "done")) return ok();
  if (!strcmp(word, "unknown")) return UNKNOWN_SESSION;
  if (!strcmp(word, "released")) return RELEASED;
  if (!strcmp(word, "superseded")) return SUPERSEDED;
  if (!strcmp(word, "outdated")) return OUTDATED;
  if (!strcmp(word, "full")) return TOO_MANY_SESSIONS(self->limits.count);
  return failure(STATUS_FAILED_PRECONDITION, "the session is in another version's format");
}

static status read_record(const redisReply *reply, opened_session *out) {
  redisReply *const *fields = reply->element;
  bool whole = reply->type == REDIS_REPLY_ARRAY && reply->elements == 4;
  for (size_t i = 0; whole && i < reply->elements; i++)
    whole = fields[i]->type == REDIS_REPLY_STRING;
  if (!whole || fields[3]->len % sizeof(int32_t) != 0) {
    return failure(STATUS_DATA_LOSS, "the session's record is damaged");
  }
  size_t count = fields[3]->len / sizeof(int32_t);
  *out = (opened_session){
      .claim = {strtoull(fields[0]->str, NULL, 10), strtoull(fields[1]->str, NULL, 10)},
      .worker = strtoull(fields[2]->str, NULL, 10),
      .tokens = {duplicate(fields[3]->str, fields[3]->len), count, count},
      .room_tokens = SIZE_MAX,
  };
  return ok();
}

static void on_answer(void *context, const status *sent, const redisReply *reply) {
  operation *self = context;
  opened_session opened;
  status result = *sent;
  bool is_word = reply && reply->type == REDIS_REPLY_STRING;
  if (reply) result = is_word ? read_word(self->store, reply->str) : read_record(reply, &opened);
  self->done(self->context, &result, reply && !is_word && !result.code ? &opened : NULL);
  free(self);
}

static void run(session_store *base, const char *script, const session_key *key, bool held,
                arguments given, store_done *done, void *context) {
  valkey_store *self = (valkey_store *)base;
  char record[sizeof *key + 16], index[sizeof *key + 16], numbers[1 + COUNT_OF(given.numbers)][24];
  snprintf(record, sizeof record, "sheaf:{%s}:%s", key->tenant, key->id);
  snprintf(index, sizeof index, "sheaf:{%s}:index", key->tenant);
  double life_seconds =
      MAX(self->limits.idle_seconds, held ? RENEWALS_SPARED * RENEWAL_SECONDS : 0);
  snprintf(numbers[0], sizeof numbers[0], "%.0f", ceil(1000 * life_seconds));

  const char *texts[] = {"EVAL", script, "2", record, index, key->id, numbers[0]};
  byte_string words[COUNT_OF(texts) + COUNT_OF(numbers)];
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
  operation *started = NEW(operation);
  *started = (operation){self, done, context};
  valkey_send(self->connection, words, count, on_answer, started);
}

static void open_session(session_store *base, const session_key *key, bool create, store_done *done,
                         void *context) {
  arguments given = {1, {((valkey_store *)base)->limits.count}, NULL};
  run(base, create ? CREATE : OPEN, key, create, given, done, context);
}

static void write_session(session_store *base, const session_key *key, const session_change *change,
                          store_done *done, void *context) {
  session_claim claim = change->claim;
  uint64_t finished = change->stage == CALL_FINISHED ? claim.epoch : claim.basis;
  arguments given = {4, {claim.epoch, claim.basis, finished, change->worker}, change->tokens};
  run(base, WRITE, key, change->stage == CALL_RUNNING, given, done, context);
}

static void remove_session(session_store *base, const session_key *key, store_done *done,
                           void *context) {
  run(base, REMOVE, key, false, (arguments){0}, done, context);
}

static void destroy(session_store *base) {
  valkey_destroy(((valkey_store *)base)->connection);
  free(base);
}

status valkey_store_create(loop *owner, const char *url, const char *authority,
                           session_limits limits, session_store **out) {
  valkey *connection;
  TRY(valkey_create(owner, url, authority, &connection));
  valkey_store *self = NEW(valkey_store);
  *self =
      (valkey_store){{open_session, write_session, remove_session, destroy}, connection, limits};
  *out = &self->base;
  return ok();
}
