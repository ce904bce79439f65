// Finding GPUs, and saying why one that is there can't be used.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cuda/plan/planner.cuh"

namespace {

// The device file of a host or a container that has been given a GPU, and its like under WSL.
constexpr char kControlFile[] = "/dev/nvidiactl";
constexpr char kWslFile[] = "/dev/dxg";

bool gpus_are_hidden() {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && (!*visible || *visible == '-');
}

// NOT_FOUND means that the process has no GPU. Any other failure means that it has one that can't
// be used.
status count_devices(int *count) {
  cudaError_t error = cudaGetDeviceCount(count);
  if (error == cudaSuccess) return ok();
  if (gpus_are_hidden()) return failure(STATUS_NOT_FOUND, "CUDA_VISIBLE_DEVICES hides all GPUs");
  int version = 0;  // 0 without the driver's library
  cudaDriverGetVersion(&version);
  if (access(kControlFile, R_OK | W_OK) != 0) {
    if (errno != ENOENT) {
      return failure(STATUS_PERMISSION_DENIED, "this user may not open %s: %s", kControlFile,
                     strerror(errno));
    }
    if (!version || access(kWslFile, F_OK) != 0) {
      return failure(STATUS_NOT_FOUND, "no NVIDIA driver runs here, or the container has no GPU");
    }
  }
  if (error == cudaErrorNoDevice) return failure(STATUS_NOT_FOUND, "the driver finds no GPU");
  if (error != cudaErrorInsufficientDriver) {
    return failure(STATUS_FAILED_PRECONDITION, "NVIDIA's driver does not start: %s",
                   cudaGetErrorString(error));
  }
  if (!version) {
    return failure(STATUS_FAILED_PRECONDITION, "the driver's library, libcuda.so.1, is missing");
  }
  return failure(
      STATUS_FAILED_PRECONDITION,
      "NVIDIA's driver supports CUDA %d.%d, and Sheaf needs CUDA 13: driver 580 or later",
      version / 1000, version % 1000 / 10);
}

}  // namespace

int cuda_device_count() {
  int count = 0;
  status_code code = count_devices(&count).code;
  return code == STATUS_OK ? count : code == STATUS_NOT_FOUND ? 0 : 1;
}

status cuda_select_device(int device) {
  int count = 0;
  TRY(count_devices(&count));
  if (device >= count) return failure(STATUS_NOT_FOUND, "the last GPU is number %d", count - 1);
  cudaDeviceProp card;
  TRY(cuda_status(cudaGetDeviceProperties(&card, device), "finding it"));
  if (card.major < 8) {
    return failure(STATUS_FAILED_PRECONDITION,
                   "the %s has compute capability %d.%d, and Sheaf needs 8.0 (Ampere) or later",
                   card.name, card.major, card.minor);
  }
  cudaError_t error = cudaSetDevice(device);
  if (error != cudaErrorDevicesUnavailable) return cuda_status(error, "starting it");
  int mode = cudaComputeModeDefault;
  cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, device);
  return failure(STATUS_FAILED_PRECONDITION, "the %s %s", card.name,
                 mode == cudaComputeModeDefault      ? "is busy or unavailable"
                 : mode == cudaComputeModeProhibited ? "has the compute mode PROHIBITED"
                                                     : "has the compute mode EXCLUSIVE_PROCESS, "
                                                       "and another process holds it");
}
