#include "base/map.h"

#include "tests/support/check.h"

TEST(behaves_like_an_array_indexed_by_key) {
  enum { KEYS = 300 };
  int keys[KEYS];
  void *expected[KEYS] = {0};
  for (int i = 0; i < KEYS; i++) keys[i] = i;
  map entries = {0};
  uint64_t seed = 1;
  for (int round = 0; round < 50000; round++) {
    int key = random_below(&seed, KEYS);
    assert_ptr_equal(map_get(&entries, &key, sizeof key), expected[key]);
    void *value = random_below(&seed, 2) ? &keys[random_below(&seed, KEYS)] : NULL;
    void *old = value ? map_put(&entries, &keys[key], sizeof key, value)
                      : map_remove(&entries, &key, sizeof key);
    assert_ptr_equal(old, expected[key]);
    expected[key] = value;
  }
  size_t count = 0;
  for (int i = 0; i < KEYS; i++) count += expected[i] != NULL;
  assert_int_equal(entries.count, count);
  map_deinit(&entries);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(behaves_like_an_array_indexed_by_key)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
