// Sampling across ranks (model/vote.h), with one thread as each row's crew.
#include "model/vote.h"

#include "cpu/operations.h"

CREW int crew_index(void) {
  return 0;
}

CREW int crew_size(void) {
  return 1;
}

CREW void crew_sync(void) {}

CREW nominee crew_best(nominee own) {
  return own;
}

CREW uint64_t crew_sum(uint64_t own) {
  return own;
}

CREW void crew_add(uint64_t *shared, uint32_t amount) {
  *shared += amount;
}

static void run_row(const void *op, int row) {
  crew_memory memory;
  vote_row(op, row, &memory);
}

void cpu_vote(backend *device, const vote_op *op) {
  team_run(cpu_of(device)->team, op->sample.rows, run_row, op);
}
