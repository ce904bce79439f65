// A call's exclusive hold on a session. It lives on the loop.
//
//     open -> hold -> save, append, append ... -> finish
//
// Tokens are written to the store only when the call ends, even with an error, or just before
// another call of this process opens the session. So streaming costs no write for each token, and
// yet a later call here never sees fewer tokens than were sent. Meanwhile the lease is renewed
// every second, and a renewal fails if a newer call in another process has taken the session.
#pragma once

#include "session/keeper.h"

typedef struct lease lease;

// The key of a tenant's session. Returns false for an id that no server would give.
bool session_key_of(const call *incoming, byte_string id, session_key *out);

session_key session_key_new(const call *incoming, uint32_t tokenizer_id);

// `on_done` reports the results of `lease_open` and `lease_finish`, maybe before they return.
lease *lease_create(session_keeper *keeper, const session_key *key,
                    void (*on_done)(void *context, const status *result), void *context);

// Not while an `on_done` is pending. If the call did not finish, this stores the tokens that it has
// saved, or removes the session if the call created it. Accepts NULL.
void lease_destroy(lease *self);

void lease_open(lease *self, bool create);

// These are known once it is open.
const opened_session *lease_found(const lease *self);
const char *lease_id(const lease *self);

// Takes the session: its running call, if any, ends with ABORTED. So does `holder`, if a newer call
// takes the session in turn.
void lease_hold(lease *self, call *holder);

// Takes over the list that is to replace the session's, and copies its images.
void lease_save(lease *self, token_list *tokens, const session_images *images);
void lease_append(lease *self, const int32_t *tokens, size_t count, uint64_t worker);

// Stores the tokens and gives up the hold, so a newer call no longer aborts this one.
void lease_finish(lease *self);

// Ends the call that holds a session in this process, if one does.
void lease_revoke(session_keeper *keeper, const session_key *key, status reason);
