// The CUDA backend: BF16 operands, FP32 sums. The same batch always gives the same bits.
#pragma once

#include "model/backend.h"

// The values of its `backend`'s fields of these names. Steps beyond 8,192 tokens prefill no faster
// on an H200.
enum { CUDA_OPERAND_BYTES = 2, CUDA_STEP_TOKENS = 8192, CUDA_QUEUE_DEPTH = 2 };

// What the choice of kernels depends on.
typedef struct {
  int multiprocessors;
  bool hopper;       // it runs the code for sm_90a, with TMA, `wgmma` and dependent launch
  int shared_bytes;  // the most for one block
} cuda_card;

static const cuda_card CUDA_HOPPER_CARD = {132, true, 227 << 10};  // an H100 or an H200

// The number of GPUs that this process has, usable or not. It is 1 if their driver does not start,
// and 0 in a build without CUDA.
int cuda_device_count(void);

// The first step of `cuda_backend_create`: makes a GPU the thread's, or says why it can't be used.
MUST_USE status cuda_select_device(int device);

MUST_USE status cuda_backend_create(int device, backend **out);

// A backend that takes memory and plans steps as such a card would, but reads no weights and
// computes nothing. It needs no GPU.
MUST_USE status cuda_simulated_backend_create(const cuda_card *card, size_t memory_bytes,
                                              backend **out);

// Whether a backend that `cuda_backend_create` made has products with FP8 inputs.
bool cuda_multiplies_fp8(backend *device);

// The bytes of offloaded experts that have crossed the bus, in the steps that have been waited for.
size_t cuda_fetched_bytes(backend *device);

// The kernels that an H100 or an H200 would run for a product, in words such as "stream 132": the
// kernel and its number of blocks. It needs no GPU. `routing` is NULL unless the matrix is an
// expert bank or, with `is_router`, a router.
typedef struct {
  char text[96];
} cuda_choice;
MUST_USE status cuda_describe_product(const matrix *weights, const routing_spec *routing,
                                      bool is_router, int tokens, cuda_choice *out);
