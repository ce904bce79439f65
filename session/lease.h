// One call's use of a session. It lives on the loop.
//
//     open -> hold -> save, append, append ... -> finish
//
// Tokens reach the store when the call ends, well or not, and before another call of this process
// opens the session. So a token costs no write, yet this process never shows an older list than the
// one that it has reported. Meanwhile the lease is renewed, which is how it learns of a newer call
// in another process.
#pragma once

#include "session/keeper.h"

typedef struct lease lease;

// The key of a tenant's session. Returns false for an id that no server would give.
bool session_key_of(const call *incoming, byte_string id, session_key *out);

session_key session_key_new(const call *incoming, uint32_t tokenizer_id);

// `on_done` tells the end of `lease_open` and of `lease_finish`, maybe before they return.
lease *lease_create(session_keeper *keeper, const session_key *key,
                    void (*on_done)(void *context, const status *result), void *context);

// Not while `on_done` is due. Stores what an unfinished call has saved, and removes a new session
// that it never finished. Accepts NULL.
void lease_destroy(lease *self);

void lease_open(lease *self, bool create);

// These are known once it is open.
const opened_session *lease_found(const lease *self);
const char *lease_id(const lease *self);

// Ends the session's running call with ABORTED. `holder` ends so if a newer call does the same.
void lease_hold(lease *self, call *holder);

// Takes over the list that is to replace the session's, and copies its images.
void lease_save(lease *self, token_list *tokens, const session_images *images);
void lease_append(lease *self, const int32_t *tokens, size_t count, uint64_t worker);

// From here on, a newer call finds nothing to abort.
void lease_finish(lease *self);

// Ends the call that holds a session in this process, if one does.
void lease_revoke(session_keeper *keeper, const session_key *key, status reason);
