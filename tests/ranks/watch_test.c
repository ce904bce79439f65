#include "worker/ranks/watch.h"

#include <dlfcn.h>
#include <sys/socket.h>

#include "base/memory.h"
#include "tests/support/check.h"

enum { PATIENCE_SECONDS = 60 };

static status await_failure(watch *lookout) {
  assert_null(watch_next_note(lookout, PATIENCE_SECONDS));
  status cause = watch_health(lookout);
  watch_destroy(lookout);
  return cause;
}

TEST(a_note_of_the_wrong_size_or_kind_fails_the_watch) {
  static const uint8_t zeros[sizeof(runner_command) + 1];
  const struct {
    int rank;
    note_kind kind;
    size_t size_bytes;
  } cases[] = {
      {0, NOTE_BEAT, 1},    {0, NOTE_READY, 0},
      {0, NOTE_GOODBYE, 0}, {0, NOTE_COMMAND, sizeof(runner_command)},
      {1, NOTE_COMMAND, 1}, {1, NOTE_COMMAND, sizeof(runner_command) + 1},
      {1, NOTE_HELLO, 0},
  };
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    int sockets[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    contact other = {.rank = 1 - cases[i].rank};
    rank_link far_end;
    link_init(&other.link, sockets[0]);
    link_init(&far_end, sockets[1]);
    assert_ok(
        link_send(&far_end, cases[i].kind, (note_piece){zeros, cases[i].size_bytes}, NO_PIECE));
    watch *lookout = watch_create(cases[i].rank, PATIENCE_SECONDS);
    watch_add_contact(lookout, &other);
    assert_status(await_failure(lookout), STATUS_INVALID_ARGUMENT, "does not speak as a rank");
    link_deinit(&other.link);
    link_deinit(&far_end);
  }
}

TEST(a_failure_in_nccls_own_threads_fails_the_watch) {
  assert_non_null(dlopen("tests/ranks/fake_nccl.so", RTLD_NOW));
  collectives *peers;
  assert_ok(nccl_collectives.join(&(ticket){0}, 0, 2, &peers));
  assert_non_null(peers->window);
  watch *lookout = watch_create(0, PATIENCE_SECONDS);
  watch_set_peers(lookout, peers);
  assert_status(await_failure(lookout), STATUS_INTERNAL, "NCCL: remote error");
  peers->kind->destroy(peers);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_note_of_the_wrong_size_or_kind_fails_the_watch),
      cmocka_unit_test(a_failure_in_nccls_own_threads_fails_the_watch),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
