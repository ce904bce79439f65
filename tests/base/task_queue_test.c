#include "base/task_queue.h"

#include "base/memory.h"
#include "tests/support/check.h"

static task_queue queue;

static void add(const char *tenant, void *context) {
  task_queue_add(&queue, tenant, (queued_task){.context = context});
}

static void *take(void) {
  queued_task next = {0};
  return task_queue_take(&queue, &next) ? next.context : NULL;
}

TEST(a_single_task_passes_another_tenants_thousand) {
  int crowd, single;
  task_queue_init(&queue);
  for (int i = 0; i < 1000; i++) add("ann", &crowd);
  add("bob", &single);
  assert_ptr_equal(take(), &crowd);
  assert_ptr_equal(take(), &single);
  for (int i = 1; i < 1000; i++) assert_ptr_equal(take(), &crowd);
  assert_null(take());
}

typedef struct {
  const char *tenant;
  bool was_taken;
} record;

static void check_taken(record *records, record *taken) {
  assert_false(taken->was_taken);
  taken->was_taken = true;
  for (const record *earlier = records; earlier < taken; earlier++) {
    if (!*taken->tenant || earlier->tenant == taken->tenant) assert_true(earlier->was_taken);
  }
}

TEST(each_task_runs_once_and_after_those_that_it_must_follow) {
  static const char *const tenants[] = {"", "ann", "ann", "bob", "cy"};
  for (uint64_t seed = 1; seed <= 50; seed++) {
    record records[200] = {0};
    uint64_t random = seed;
    task_queue_init(&queue);
    for (record *each = records; each < records + COUNT_OF(records); each++) {
      each->tenant = tenants[random_below(&random, COUNT_OF(tenants))];
      add(each->tenant, each);
      while (queue.count && random_below(&random, 5) < 2) check_taken(records, take());
    }
    while (queue.count) check_taken(records, take());
    for (size_t i = 0; i < COUNT_OF(records); i++) assert_true(records[i].was_taken);
    assert_null(take());
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_single_task_passes_another_tenants_thousand),
      cmocka_unit_test(each_task_runs_once_and_after_those_that_it_must_follow),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
