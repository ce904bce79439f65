// Limits how many requests a gRPC server reads at once. It lives on the loop.
//
// gRPC does not say how much of an unfinished request it has buffered, so that memory is bounded by
// handing out turns to read. Calls without one wait, held back by HTTP/2's flow control.
//
// - A lone tenant may have all the turns.
// - A tenant that has none gets one at once, even past the limit.
// - A free turn goes to the tenant that has the fewest.
// - A slow read loses its turn to a waiting call of its own tenant, or of one with fewer turns.
#pragma once

#include <stdbool.h>
#include <sys/queue.h>

#include "base/loop.h"

typedef struct uploads uploads;
typedef struct uploader uploader;

// Starts zeroed, but for its first three fields.
typedef struct upload {
  loop_task *on_turn;     // it may read now
  loop_task *on_overdue;  // it has lost its turn, and must stop reading
  void *context;
  uploader *tenant;  // NULL unless it waits or reads
  bool has_turn;
  double turn_since;
  TAILQ_ENTRY(upload) link;
} upload;

uploads *uploads_create(loop *owner, int turns, double slow_seconds);

// From another thread, once no upload waits or reads.
void uploads_destroy(uploads *self);

// `on_turn` may run within this.
void uploads_join(uploads *self, upload *added, const char *tenant);

// Ends its wait or its turn, if it has either.
void uploads_leave(uploads *self, upload *removed);
