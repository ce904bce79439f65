#include "collectives/collectives.h"

void collectives_abort(collectives *self, status cause) {
  if (atomic_exchange(&self->aborting, true)) return;
  self->cause = cause;
  self->aborted = true;
  self->kind->interrupt(self);
}

status collectives_health(const collectives *self) {
  if (!self->aborting) return ok();
  while (!self->aborted) continue;  // Another thread is copying the cause.
  return self->cause;
}
