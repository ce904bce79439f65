// Linked with --wrap, so that the runtime reports a card from before Ampere.
#include <cuda_runtime.h>

extern "C" cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp *card, int) {
  *card = {"Tesla T4"};
  card->major = 7;
  card->minor = 5;
  return cudaSuccess;
}
