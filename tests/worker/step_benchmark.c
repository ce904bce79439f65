// The scheduler's time for one decode step, by the number of streams and their length.
#include <stdio.h>

#include "base/clock.h"
#include "base/memory.h"
#include "worker/scheduler.h"

enum { STEPS = 4096, STEP_TOKENS = 4096 };

// Keeps the queue full, and returns how many sequences the step that ended had news for.
static int run_step(scheduler *subject) {
  static const step_output outputs[STEP_TOKENS];
  const sequence_report *reports;
  while (scheduler_plan(subject)) continue;
  return scheduler_complete(subject, outputs, &reports);
}

static double seconds_per_step(int streams, int length) {
  int max_tokens = 4 * STEPS;
  int pages = streams * (length + max_tokens) / PAGE_TOKENS + 1024;
  runner_capacity capacity = {
      .slots = streams,
      .context = length + max_tokens,
      .step_tokens = STEP_TOKENS,
      .queue_depth = 2,
      .pool_count = 2,
      .pools = {{.page_count = pages}, {.window = 1024, .page_count = pages}},
  };
  scheduler *subject = scheduler_create(&capacity, NULL, 0);
  int32_t *tokens = NEW_ARRAY(int32_t, length);
  for (tokens[0] = 0; tokens[0] < streams; tokens[0]++) {
    scheduler_add(subject, &(sequence_request){subject, "", tokens, length, 0, max_tokens,
                                               .sampling = {.repetition_penalty = 1}});
  }
  while (run_step(subject) < streams) continue;
  double start = clock_seconds();
  for (int i = 0; i < STEPS; i++) run_step(subject);
  double seconds = (clock_seconds() - start) / STEPS;
  scheduler_destroy(subject);
  free(tokens);
  return seconds;
}

int main(void) {
  static const int cases[][2] = {{1, 1024}, {1, 131072}, {64, 1024}, {1024, 1024}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    printf("%4d streams at %6d tokens: %7.2f us a step\n", cases[i][0], cases[i][1],
           1e6 * seconds_per_step(cases[i][0], cases[i][1]));
  }
  return 0;
}
