// The CUDA backend of a build without CUDA.
#include "cuda/cuda.h"

int cuda_device_count(void) {
  return 0;
}

status cuda_backend_create(int device, backend **out) {
  *out = NULL;
  return failure(STATUS_FAILED_PRECONDITION, "GPU %d: this build of Sheaf has no CUDA", device);
}

size_t cuda_fetched_bytes(backend *device) {
  (void)device;
  return 0;
}

status cuda_describe_product(const matrix *weights, const router_block *router, int tokens,
                             cuda_choice *out) {
  (void)weights, (void)router, (void)tokens, (void)out;
  return failure(STATUS_FAILED_PRECONDITION, "this build of Sheaf has no CUDA, and so no plan");
}
