// Linked with --wrap, in place of these functions.
#include <cuda_runtime.h>
#include <errno.h>
#include <string.h>

extern "C" {
#include "tests/cuda/fake_driver.h"

fake_host the_host;

int __real_access(const char *path, int mode);

int __wrap_access(const char *path, int mode) {
  if (strncmp(path, "/dev/", 5) != 0) return __real_access(path, mode);
  errno = strcmp(path, "/dev/nvidiactl") == 0 ? the_host.control_errno : ENOENT;
  return errno ? -1 : 0;
}

cudaError_t __wrap_cudaDriverGetVersion(int *version) {
  *version = the_host.driver_version;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceCount(int *count) {
  if (!the_host.count_error) *count = 2;
  return cudaError_t(the_host.count_error);
}

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp *card, int) {
  *card = {"card"};
  card->major = the_host.major;
  return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int) {
  return cudaError_t(the_host.select_error);
}

cudaError_t __wrap_cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
  *value = the_host.compute_mode;
  return cudaSuccess;
}
}
