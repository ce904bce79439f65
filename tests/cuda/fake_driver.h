// What the CUDA runtime and the device files seem to say, in a test that links fake_driver.cu.
#pragma once

typedef struct {
  int driver_version;  // 0: no library
  int count_error;     // of cudaGetDeviceCount, which otherwise finds two cards
  int control_errno;   // for /dev/nvidiactl
  int major;
  int select_error;  // of cudaSetDevice
  int compute_mode;
} fake_host;

extern fake_host the_host;
