// gRPC's reflection service, v1 and v1alpha, over the descriptors that the build embeds.
#pragma once

#include "rpc/call.h"

extern const method *const reflection_methods[];

service *reflection_create(loop *owner);
void reflection_destroy(service *base);
