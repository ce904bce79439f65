// The latent operations that have no kernel yet.
#include "cuda/plan/planner.cuh"

extern "C" {
#include "model/ops/latent.h"
}

#define REFUSE(name)                                                                    \
  void plan_latent_##name(Planner &planner, const latent_##name##_op &) {               \
    planner.note(failure(STATUS_UNIMPLEMENTED, "latent attention has no GPU kernels")); \
  }
REFUSE(store)
REFUSE(index)
REFUSE(choose)
REFUSE(absorb)
REFUSE(attend)
REFUSE(expand)
