#include "base/thread_pool.h"

#include <semaphore.h>
#include <stdatomic.h>

#include "tests/support/check.h"

// More than a pool has threads.
enum { TASKS = 100 };

static sem_t gate, passed;
static atomic_int finished;

static void wait_at_gate(void *context) {
  (void)context;
  sem_wait(&gate);
  finished++;
}

static void pass(void *context) {
  (void)context;
  sem_post(&passed);
}

TEST(tasks_that_block_hold_up_no_other_tenant_or_kind_and_all_run_in_the_end) {
  sem_init(&gate, 0, 0);
  sem_init(&passed, 0, 0);
  thread_pool *pool = thread_pool_create("test");
  for (int i = 0; i < TASKS; i++) thread_pool_post(pool, TASK_SLOW, "hog", wait_at_gate, NULL);
  for (int i = 0; i < TASKS; i++) {
    thread_pool_post(pool, TASK_SLOW, "other", pass, NULL);
    thread_pool_post(pool, TASK_QUICK, "hog", pass, NULL);
  }
  for (int i = 0; i < 2 * TASKS; i++) sem_wait(&passed);
  assert_int_equal(finished, 0);
  for (int i = 0; i < TASKS; i++) sem_post(&gate);
  thread_pool_destroy(pool);
  assert_int_equal(finished, TASKS);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(tasks_that_block_hold_up_no_other_tenant_or_kind_and_all_run_in_the_end),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
