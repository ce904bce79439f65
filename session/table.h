// The sessions of one process, by id, with their expiry and their caps. It lives on the loop.
//
// A session that a call holds never expires; an idle one does, some time after its last call.
#pragma once

#include <sys/queue.h>

#include "base/memory.h"
#include "rpc/call.h"
#include "session/sessions.h"

typedef ARRAY(int32_t) token_list;

// 128 random bits, in hexadecimal.
enum { SESSION_ID_BYTES = 32 };

#define SUPERSEDED "a newer call has taken over the session"

typedef struct session {
  char id[SESSION_ID_BYTES + 1];
  token_list tokens;  // empty only until the call that started it stores its prompt
  uint64_t epoch;     // of the newest call that has held it
  call *holder;       // or NULL
  double idle_since;
  TAILQ_ENTRY(session) idle;
} session;

typedef struct session_table session_table;

session_table *session_table_create(loop *owner, session_limits limits);
void session_table_destroy(session_table *self);

// The session, or NULL.
session *session_find(const session_table *self, byte_string id);

// Whether `existing`, or a new session if that is NULL, may come to have `length` tokens.
MUST_USE status session_check_room(const session_table *self, const session *existing,
                                   size_t length);

// A new, empty and idle session.
session *session_add(session_table *self);

// These end the holder, if there is one, with ABORTED.
void session_remove(session_table *self, session *entry);
void session_hold(session_table *self, session *entry, call *holder, uint64_t epoch);

// The holder is done with it.
void session_let_go(session_table *self, session *entry);

// Takes over the list.
void session_replace(session_table *self, session *entry, token_list *tokens);
void session_append(session_table *self, session *entry, const int32_t *tokens, size_t count);
