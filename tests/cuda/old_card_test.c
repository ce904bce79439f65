// Needs no GPU: turing.cu stands in for the card.
#include "cuda/cuda.h"
#include "tests/support/check.h"

TEST(a_card_from_before_ampere_is_refused) {
  backend *device;
  assert_status(cuda_backend_create(0, &device), STATUS_FAILED_PRECONDITION,
                "the Tesla T4 has compute capability 7.5, and Sheaf needs 8.0 (Ampere) or later");
  assert_null(device);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_card_from_before_ampere_is_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
