// The CPU backend: FP32 throughout, threaded and vectorized, and the reference for every GPU
// kernel. A sequence's results do not depend on what else is in its batch.
#pragma once

#include "model/backend.h"

backend *cpu_backend_create(void);
