// The memory that images take in the calls under way.
#include "session/image_memory.h"

#include "base/memory.h"
#include "tests/support/check.h"

enum { FILE_BYTES = 10000, LIMIT_BYTES = 4 * FILE_BYTES };

static session_images *one_image(void) {
  static uint8_t file[FILE_BYTES];
  prompt_image image = SHEAF__V1__PROMPT_IMAGE__INIT, *listed = &image;
  image.data = (byte_string){sizeof file, file};
  session_images images = SHEAF__V1__TOKENS__INIT;
  images.images = &listed;
  images.n_images = 1;
  session_images *made = session_images_copy(&images);
  message_freeze(&made->base);
  return made;
}

TEST(copies_share_a_file_which_is_counted_once_and_outlives_the_first) {
  image_memory memory = {0};
  session_images *first = one_image(), *copy = session_images_copy(first);
  assert_ok(image_memory_charge(&memory, FILE_BYTES, "ann", first));
  assert_ok(image_memory_charge(&memory, FILE_BYTES, "ann", copy));
  image_memory_release(&memory, "ann", first);
  message_free(&first->base);
  assert_int_equal(memory.total_bytes, FILE_BYTES);
  assert_int_equal(copy->images[0]->data.data[FILE_BYTES - 1], 0);
  image_memory_release(&memory, "ann", copy);
  message_free(&copy->base);
  assert_int_equal(memory.total_bytes, 0);
  image_memory_deinit(&memory);
}

TEST(one_tenant_may_fill_it_and_another_still_gets_its_share) {
  const char *tenants[] = {"ann", "ann", "ann", "ann", "ann", "bob", "bob", "bob", "ann"};
  const bool is_taken[] = {true, true, true, true, false, true, true, false, false};
  session_images *images[COUNT_OF(tenants)];
  image_memory memory = {0};
  for (size_t i = 0; i < COUNT_OF(tenants); i++) {
    images[i] = one_image();
    status result = image_memory_charge(&memory, LIMIT_BYTES, tenants[i], images[i]);
    assert_int_equal(result.code, is_taken[i] ? STATUS_OK : STATUS_RESOURCE_EXHAUSTED);
  }
  for (size_t i = 0; i < COUNT_OF(tenants); i++) {
    if (is_taken[i]) image_memory_release(&memory, tenants[i], images[i]);
    message_free(&images[i]->base);
  }
  assert_int_equal(memory.total_bytes, 0);
  image_memory_deinit(&memory);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(copies_share_a_file_which_is_counted_once_and_outlives_the_first),
      cmocka_unit_test(one_tenant_may_fill_it_and_another_still_gets_its_share),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
