// Runs the checks with a process for each rank: on the CPU over shared memory, or with the argument
// "gpu" on GPU 0 over NCCL. A second argument picks the tests by a pattern.
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "tests/ranks/checks.h"
#include "tests/support/check.h"

static bool on_gpu;

typedef struct {
  atomic_bool ready;
  ticket group;
} notice;

static backend *create_backend(void) {
  if (!on_gpu) return cpu_backend_create_with(cpu_best_level(), 1);
  backend *device;
  assert_ok(cuda_backend_create(0, &device));
  return device;
}

static void be_rank(int rank, int ranks, notice *board) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setenv("CMOCKA_TEST_ABORT", "1", true);
  setenv("NCCL_HOSTID", (char[]){'a' + rank, '\0'}, true);
  setenv("NCCL_SOCKET_IFNAME", "lo", true);
  setenv("NCCL_IB_DISABLE", "1", true);
  signal(SIGABRT, SIG_DFL);
  const collectives_kind *kind = on_gpu ? &nccl_collectives : &shared_memory_collectives;
  if (rank == 0) {
    assert_ok(kind->make_ticket(&board->group));
    board->ready = true;
  }
  while (!board->ready) usleep(1000);
  rank_rig rig = {.create_backend = create_backend};
  assert_ok(kind->join(&board->group, rank, ranks, &rig.peers));
  check_collectives(&rig);
  if (ranks <= 4) check_sampling(&rig);  // More would add only time.
  check_model(&rig);
  check_abort(&rig);
  kind->destroy(rig.peers);
  _exit(EXIT_SUCCESS);
}

// A rank that fails would leave the others waiting, so it ends them all.
static void run_ranks(int ranks) {
  notice *board =
      mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pid_t children[ranks];
  fflush(NULL);
  for (int rank = 0; rank < ranks; rank++) {
    children[rank] = fork();
    if (children[rank] == 0) be_rank(rank, ranks, board);
  }
  int failures = 0;
  for (pid_t ended, outcome; (ended = wait(&outcome)) > 0;) {
    failures += outcome != 0;
    for (int rank = 0; rank < ranks; rank++) {
      if (children[rank] == ended) children[rank] = 0;
      if (children[rank] && failures) kill(children[rank], SIGKILL);
    }
  }
  munmap(board, sizeof *board);
  assert_int_equal(failures, 0);
}

TEST(two_ranks) {
  run_ranks(2);
}

TEST(three_ranks) {
  run_ranks(3);
}

TEST(four_ranks) {
  run_ranks(4);
}

// Each has one expert, and attention and the dense block are whole on all.
TEST(eight_ranks) {
  run_ranks(8);
}

// The experts are whole on all too.
TEST(nine_ranks) {
  run_ranks(9);
}

int main(int argc, char **argv) {
  on_gpu = argc > 1 && strcmp(argv[1], "gpu") == 0;
  if (argc > 2) cmocka_set_test_filter(argv[2]);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(two_ranks),   cmocka_unit_test(three_ranks), cmocka_unit_test(four_ranks),
      cmocka_unit_test(eight_ranks), cmocka_unit_test(nine_ranks),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
