// How tenants share a full store.
#include <stdio.h>

#include "base/numbers.h"
#include "session/store.h"
#include "tests/support/check.h"

enum { TOTAL_TOKENS = 6000, LONGEST = 100, TENANT_COUNT = 4, CALL_COUNT = 800 };

typedef struct {
  int tenant;
  size_t length;  // 0: it is not in the store
} record;

static session_store *store;
static record records[CALL_COUNT];
static int record_count;

static session_key key_of(int index) {
  session_key key = {0};
  snprintf(key.tenant, sizeof key.tenant, "%d", records[index].tenant);
  snprintf(key.id, sizeof key.id, "%d", index);
  return key;
}

static void keep_opened(void *context, const status *result, opened_session *opened) {
  (void)result;
  if (!opened) return;
  *(opened_session *)context = *opened;
  free(opened->tokens.items);
}

// One call on a new session. Returns whether there was room.
static bool add(int tenant, size_t length) {
  static int32_t ids[LONGEST];
  records[record_count] = (record){tenant, 0};
  session_key key = key_of(record_count);
  opened_session opened = {0};
  store->open(store, &key, true, keep_opened, &opened);
  if (length > opened.room_tokens) {
    store->remove(store, &key, keep_opened, NULL);
    return false;
  }
  session_change change = {opened.claim, CALL_FINISHED, &(token_list){ids, length, length}, 0,
                           NULL};
  store->write(store, &key, &change, keep_opened, NULL);
  records[record_count++].length = length;
  return true;
}

// Opens the sessions in the order of their age, which leaves that as it was.
static void measure(size_t held[TENANT_COUNT]) {
  memset(held, 0, TENANT_COUNT * sizeof *held);
  for (int i = 0; i < record_count; i++) {
    if (!records[i].length) continue;
    session_key key = key_of(i);
    opened_session opened = {0};
    store->open(store, &key, false, keep_opened, &opened);
    held[records[i].tenant] += records[i].length = opened.tokens.count;
  }
}

// The store lives on a loop, and cmocka on this thread, so the results are checked afterwards.
typedef struct {
  size_t alone, peak, last[TENANT_COUNT];
  int unfair_refusals, unfair_losses;
} outcome;

static void contend(void *context) {
  outcome *found = context;
  while (add(0, LONGEST)) found->alone += LONGEST;
  uint64_t seed = 1;
  size_t before[TENANT_COUNT], *after = found->last;
  measure(after);
  for (int step = record_count; step < CALL_COUNT; step++) {
    // The last tenant asks for little.
    int tenant =
        random_below(&seed, after[TENANT_COUNT - 1] < 300 ? TENANT_COUNT : TENANT_COUNT - 1);
    size_t length = 1 + random_below(&seed, LONGEST), share = TOTAL_TOKENS / TENANT_COUNT, sum = 0;
    memcpy(before, after, sizeof before);
    found->unfair_refusals += !add(tenant, length) && before[tenant] + length <= share;
    measure(after);
    for (int i = 0; i < TENANT_COUNT; i++) {
      found->unfair_losses += after[i] < before[i] && (before[i] <= share || i == tenant);
      sum += after[i];
    }
    found->peak = MAX(found->peak, sum);
  }
}

TEST(a_lone_tenant_may_fill_it_and_others_still_get_their_share) {
  loop *owner = loop_create();
  session_limits limits = DEFAULT_SESSION_LIMITS;
  limits.total_tokens = TOTAL_TOKENS;
  store = memory_store_create(owner, limits);
  outcome found = {0};
  loop_invoke(owner, contend, &found);
  store->destroy(store);
  loop_destroy(owner);

  assert_int_equal(found.alone, TOTAL_TOKENS);
  assert_int_equal(found.peak, TOTAL_TOKENS);
  assert_int_equal(found.unfair_refusals, 0);
  assert_int_equal(found.unfair_losses, 0);
  size_t level = (TOTAL_TOKENS - found.last[TENANT_COUNT - 1]) / (TENANT_COUNT - 1);
  for (int i = 0; i < TENANT_COUNT - 1; i++) {
    assert_uint_in_range(found.last[i], level - 2 * LONGEST, level + 2 * LONGEST);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_lone_tenant_may_fill_it_and_others_still_get_their_share),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
