// The CUDA backend: BF16 operands, FP32 sums. The same batch always gives the same bits.
#pragma once

#include "model/backend.h"

// The GPUs that this process can see: 0 without a driver, or in a build without CUDA.
int cuda_device_count(void);

MUST_USE status cuda_backend_create(int device, backend **out);

// The bytes of offloaded experts that have crossed the bus, in the steps that have been waited for.
size_t cuda_fetched_bytes(backend *device);
