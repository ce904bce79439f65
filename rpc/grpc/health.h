// The grpc.health.v1.Health service. The whole server and its Inference service share one state.
//
// Call these from a thread other than the loop.
#pragma once

#include "rpc/call.h"

typedef enum {
  HEALTH_NOT_SERVING,
  HEALTH_SERVING,
  HEALTH_CLOSED,  // also ends every Watch, which would otherwise hold up a drain
} health_state;

extern const method *const health_methods[];

// Starts as not serving.
service *health_create(loop *owner);
void health_destroy(service *self);

void health_set(service *self, health_state state);
