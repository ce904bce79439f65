// A socket between rank 0 and another rank, which carries short messages called notes.
//
// Both ends are one build, so a note's body is a plain struct. Any thread may send, and one
// receives. Failures read as what the other end did, such as "has gone".
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

typedef enum {
  NOTE_GREETING,  // These three are the handshake of admission.h.
  NOTE_HELLO,
  NOTE_WELCOME,
  NOTE_READY,    // to rank 0: a `readiness` (rank_process.h)
  NOTE_COMMAND,  // from rank 0: a runner_command and its data
  NOTE_BEAT,     // a runner_progress
  NOTE_FAULT,    // a status: why the sender stops, or refuses
  NOTE_GOODBYE,  // from rank 0: it stops in good order
} note_kind;

typedef struct {
  uint32_t kind;
  uint32_t size_bytes;
  _Alignas(8) uint8_t body[];
} note;

typedef struct {
  const void *bytes;
  size_t size_bytes;
} note_piece;

#define PIECE(value) ((note_piece){&(value), sizeof(value)})
#define NO_PIECE ((note_piece){NULL, 0})

#define FOREIGN_NOTE failure(STATUS_INVALID_ARGUMENT, "does not speak as a rank of this build does")

typedef struct {
  int socket;
  double timeout_seconds;
  pthread_mutex_t sending;
} rank_link;

// Takes over a connected socket.
void link_init(rank_link *self, int socket);
void link_deinit(rank_link *self);

// Sets the time limit of each send and receive.
void link_set_timeout(rank_link *self, double seconds);

MUST_USE status link_send(rank_link *self, note_kind kind, note_piece body, note_piece more);

// Sends a short note unless that would mean waiting.
void link_offer(rank_link *self, note_kind kind, note_piece body);

// The caller frees the note. A NOTE_FAULT is returned as a failure with the sender's message, and
// sets `*reported`.
MUST_USE status link_receive(rank_link *self, size_t limit_bytes, note **out, bool *reported);

// A socket for a link to another host, at HOST:PORT.
MUST_USE status link_connect(const char *address, int *out_socket);
