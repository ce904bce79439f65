// Hosts whose GPUs can't be used, and hosts with none. Only a count of 0 leads to the CPU.
#include <errno.h>
#include <stdlib.h>

#include "cuda/cuda.h"
#include "tests/cuda/fake_driver.h"
#include "tests/support/check.h"

// From the runtime's driver_types.h.
enum { OLD_DRIVER = 35, UNAVAILABLE = 46, NO_DEVICE = 100, MISMATCH = 803 };
enum { PROHIBITED = 2, EXCLUSIVE_PROCESS = 3 };

static void check_host(fake_host host, int count, status_code code, const char *words) {
  the_host = host;
  assert_int_equal(cuda_device_count(), count);
  assert_status(cuda_select_device(0), code, words);
}

TEST(a_gpu_that_is_unusable_counts_and_says_why) {
  status_code unfit = STATUS_FAILED_PRECONDITION;
  check_host((fake_host){12040, .count_error = OLD_DRIVER}, 1, unfit,
             "supports CUDA 12.4, and Sheaf needs CUDA 13: driver 580 or later");
  check_host((fake_host){.count_error = OLD_DRIVER}, 1, unfit, "libcuda.so.1");
  check_host((fake_host){13000, .count_error = MISMATCH}, 1, unfit, "driver does not start");
  check_host((fake_host){13000, NO_DEVICE, .control_errno = EACCES}, 1, STATUS_PERMISSION_DENIED,
             "may not open /dev/nvidiactl");
  check_host((fake_host){13000, .major = 7}, 2, unfit,
             "compute capability 7.0, and Sheaf needs 8.0 (Ampere) or later");
  check_host((fake_host){13000, .major = 9, UNAVAILABLE, EXCLUSIVE_PROCESS}, 2, unfit,
             "EXCLUSIVE_PROCESS, and another process holds it");
  check_host((fake_host){13000, .major = 9, UNAVAILABLE, PROHIBITED}, 2, unfit, "PROHIBITED");
}

TEST(a_host_without_a_gpu_counts_none) {
  check_host((fake_host){0, OLD_DRIVER, .control_errno = ENOENT}, 0, STATUS_NOT_FOUND, "no NVIDIA");
  check_host((fake_host){12040, OLD_DRIVER, .control_errno = ENOENT}, 0, STATUS_NOT_FOUND,
             "no NVIDIA");
  check_host((fake_host){13000, .count_error = NO_DEVICE}, 0, STATUS_NOT_FOUND, "finds no GPU");
  setenv("CUDA_VISIBLE_DEVICES", "", true);
  check_host((fake_host){12040, .count_error = OLD_DRIVER}, 0, STATUS_NOT_FOUND, "hides");
  unsetenv("CUDA_VISIBLE_DEVICES");
}

TEST(a_usable_gpu_is_selected_by_its_number) {
  check_host((fake_host){13000, .major = 8}, 2, STATUS_OK, "");
  assert_status(cuda_select_device(2), STATUS_NOT_FOUND, "the last GPU is number 1");
}

int main(void) {
  unsetenv("CUDA_VISIBLE_DEVICES");
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_gpu_that_is_unusable_counts_and_says_why),
      cmocka_unit_test(a_host_without_a_gpu_counts_none),
      cmocka_unit_test(a_usable_gpu_is_selected_by_its_number),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
