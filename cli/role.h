// What stands behind a server's ports: a model, or a coordinator. The main thread calls it.
#pragma once

#include "cli/settings.h"
#include "session/keeper.h"

typedef enum {
  ROLE_STARTING,
  ROLE_READY,
  ROLE_STALLED,  // /livez fails too, until it recovers
  ROLE_LOST,     // the process ends with an error
} role_health;

typedef struct role role;

struct role {
  bool is_worker;
  bool takes_text;  // known once it has started
  // Sets `top` to the service that answers the ports' calls. It may take long, and `stop` is called
  // even if it fails.
  status (*start)(role *self, const settings *asked, session_keeper *keeper, service **top);
  role_health (*check)(role *self);
  // Optional: whether a role that is ready has anything to pass calls on to.
  bool (*can_answer)(role *self);
  // Optional: the process is stopping, but its ports are still open.
  void (*drain)(role *self);
  // Once every call has ended.
  void (*stop)(role *self);
};
