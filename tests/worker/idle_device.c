// Linked into a copy of `sheaf`, this turns the CPU backend into a GPU that costs the host nothing:
// it computes no step, samples at random within masks, and takes as long as a fast GPU would.
#include <math.h>
#include <time.h>

#include "base/clock.h"
#include "model/backend.h"
#include "model/sampling/formulas.h"

static const double STEP_SECONDS = 1.08e-3, TOKEN_SECONDS = 18.5e-6;

static double busy_until, events[EVENT_LIMIT];

static void begin_step(const embed_op *op) {
  busy_until = fmax(busy_until, clock_seconds());
  busy_until += STEP_SECONDS + TOKEN_SECONDS * op->batch->token_count;
}

// The first token that the mask allows, searching from `token` on and wrapping around.
static int32_t next_allowed(const sample_op *op, const batch_output *row, int32_t token) {
  const uint32_t *mask = op->slots.masks + (size_t)row->mask_row * MASK_WORDS(op->vocabulary);
  for (int left = op->vocabulary; left > 0; left--, token = (token + 1) % op->vocabulary) {
    if (mask[token / 32] >> token % 32 & 1) return token;
  }
  return TOKEN_FAILED;
}

static void sample_any(const sample_op *op) {
  for (const batch_output *row = op->outputs; row < op->outputs + op->rows; row++) {
    int32_t token = (int32_t)(scramble(row->sampling.seed + row->position) % op->vocabulary);
    if (row->adjustments & ADJUST_MASK) token = next_allowed(op, row, token);
    op->results[row->result] = (step_output){token, 0};
  }
}

static void record_event(backend *device, int event) {
  (void)device;
  events[event] = busy_until;
}

static status await_event(backend *device, int event) {
  (void)device;
  struct timespec until = {(time_t)events[event], (long)(1e9 * fmod(events[event], 1))};
  clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
  return ok();
}

static void (*run_for_real)(backend *device, const any_op *ops, int count, uint64_t graph_key);

static void run(backend *device, const any_op *ops, int count, uint64_t graph_key) {
  for (const any_op *op = ops; op < ops + count; op++) {
    if (op->kind == OP_EMBED) begin_step(&op->embed);
    if (op->kind == OP_SAMPLE) sample_any(&op->sample);
    if (op->kind == OP_PREPARE || op->kind == OP_COMMIT) run_for_real(device, op, 1, graph_key);
  }
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
backend *__real_cpu_backend_create_among(int sharers);
backend *__wrap_cpu_backend_create_among(int sharers);

backend *__wrap_cpu_backend_create_among(int sharers) {
  backend *device = __real_cpu_backend_create_among(sharers);
  device->queue_depth = 2;
  device->step_tokens = 8192;
  run_for_real = device->run;
  device->run = run;
  device->record_event = record_event;
  device->wait = await_event;
  return device;
}
// NOLINTEND(bugprone-reserved-identifier)
