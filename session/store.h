// Where sessions are kept between calls: in this process, or in Valkey for several to share.
//
// Epochs are fencing tokens. Each call that opens a session gets a higher one, and its first write
// makes that the session's current epoch. A write with a lower one then fails. So a call that was
// overtaken or paused, in any process, can't undo a newer one.
//
// One tenant may fill a store. Other tenants then get room by evicting the longest idle sessions of
// the tenant that holds the most, whose own calls are refused. So a tenant that holds no more than
// an equal share is never refused and loses nothing.
//
// A store lives on the loop. Its operations take effect in order, and each ends with one call of
// `done`, which may come before the operation returns.
#pragma once

#include "base/memory.h"
#include "rpc/call.h"
#include "session/images.h"

typedef ARRAY(int32_t) token_list;

// In hexadecimal: the model's tokenizer id, then 128 random bits.
enum { TOKENIZER_ID_BYTES = 8, SESSION_ID_BYTES = TOKENIZER_ID_BYTES + 32 };

// Padded with zeros, so that it can be compared whole.
typedef struct {
  char tenant[NAME_LIMIT_BYTES + 1];
  char id[SESSION_ID_BYTES + 1];
} session_key;

typedef struct {
  uint64_t epoch;
  // The epoch of the last finished call, as of the opening. A write fails if another call has
  // finished since, as the tokens that this one read are then out of date.
  uint64_t basis;
} session_claim;

typedef struct {
  session_claim claim;
  token_list tokens;
  session_images *images;
  uint64_t worker;     // the instance that last computed it, or 0
  size_t room_tokens;  // the most tokens that it may grow to
} opened_session;

typedef enum {
  CALL_RUNNING,  // the session does not expire, if such writes come every RENEWAL_SECONDS
  CALL_BROKEN,   // it has failed or was cancelled
  CALL_FINISHED,
} call_stage;

#define RENEWAL_SECONDS 1.0

typedef struct {
  session_claim claim;
  call_stage stage;
  const token_list *tokens;  // the whole list; NULL keeps the tokens, worker and images
  uint64_t worker;
  const session_images *images;
} session_change;

// Only an `open` that succeeds has `opened`, whose tokens and images are the callback's to free.
typedef void store_done(void *context, const status *result, opened_session *opened);

typedef struct session_store session_store;

struct session_store {
  // With `create`, the key is new, and the session starts empty and held.
  void (*open)(session_store *self, const session_key *key, bool create, store_done *done,
               void *context);
  void (*write)(session_store *self, const session_key *key, const session_change *change,
                store_done *done, void *context);
  void (*remove)(session_store *self, const session_key *key, store_done *done, void *context);
  // From another thread. Waits for the operations under way.
  void (*destroy)(session_store *self);
};

typedef struct {
  double idle_seconds;  // a session expires this long after its last call
  size_t count;         // of one tenant's sessions
  size_t total_tokens;  // of all sessions in memory, where four bytes of an image count as one
  size_t streams;       // of one tenant, in this process
} session_limits;

#define DEFAULT_SESSION_LIMITS \
  ((session_limits){           \
      .idle_seconds = 3600, .count = 100000, .total_tokens = 1 << 28, .streams = 4096})

session_store *memory_store_create(loop *owner, session_limits limits);

// The paths may be NULL, and must outlive the store, which reads a changed file for its next
// connection.
typedef struct {
  const char *url;            // valkey[s]://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]
  const char *authority;      // of a valkeys:// server's certificate; NULL: the system's
  const char *password_file;  // replaces the URL's password
} valkey_options;

// It connects when it is needed, and while it can't, operations fail with UNAVAILABLE.
MUST_USE status valkey_store_create(loop *owner, const valkey_options *options,
                                    session_limits limits, session_store **out);

// For the stores: counts the sessions that were evicted.
void count_evicted_sessions(size_t count);

// What both stores say.
#define UNKNOWN_SESSION \
  failure(STATUS_NOT_FOUND, "unknown session: it may have expired, or been released or evicted")
#define RELEASED failure(STATUS_ABORTED, "the session was released")
#define SUPERSEDED failure(STATUS_ABORTED, "a newer call has taken over the session")
#define OUTDATED \
  failure(STATUS_ABORTED, "another call on the session finished after this one began")
#define TOO_MANY_SESSIONS(count)     \
  failure(STATUS_RESOURCE_EXHAUSTED, \
          "a tenant may keep %zu sessions: release one, or retry later", count)
