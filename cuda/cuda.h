// The CUDA backend: BF16 operands, FP32 sums. The same batch always gives the same bits.
#pragma once

#include "model/backend.h"

// As in its `backend`, for sizing without a GPU.
enum { CUDA_OPERAND_BYTES = 2, CUDA_STEP_TOKENS = 8192, CUDA_QUEUE_DEPTH = 2 };

// The GPUs that this process can see: 0 without a driver, or in a build without CUDA.
int cuda_device_count(void);

MUST_USE status cuda_backend_create(int device, backend **out);

// The bytes of offloaded experts that have crossed the bus, in the steps that have been waited for.
size_t cuda_fetched_bytes(backend *device);

// The kernels that an H100 or an H200 would run for a product, in words such as "stream 132". It
// needs no GPU. `router` is that of an expert bank or of its own scores, or else NULL.
typedef struct {
  char text[96];
} cuda_choice;
MUST_USE status cuda_describe_product(const matrix *weights, const router_block *router, int tokens,
                                      cuda_choice *out);
