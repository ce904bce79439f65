// The CUDA backend of a build without CUDA.
#include "cuda/cuda.h"

int cuda_device_count(void) {
  return 0;
}

status cuda_backend_create(int device, backend **out) {
  *out = NULL;
  return failure(STATUS_FAILED_PRECONDITION, "GPU %d: this build of Sheaf has no CUDA", device);
}

status cuda_simulated_backend_create(const cuda_card *card, size_t memory_bytes, backend **out) {
  (void)card, (void)memory_bytes;
  *out = NULL;
  return failure(STATUS_FAILED_PRECONDITION, "this build of Sheaf has no CUDA");
}

size_t cuda_fetched_bytes(backend *device) {
  (void)device;
  return 0;
}

status cuda_describe_product(const matrix *weights, const routing_spec *routing, bool is_router,
                             int tokens, cuda_choice *out) {
  (void)weights, (void)routing, (void)is_router, (void)tokens, (void)out;
  return failure(STATUS_FAILED_PRECONDITION, "this build of Sheaf has no CUDA, and so no plan");
}
