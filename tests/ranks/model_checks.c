// A small model's shares, against the whole on one backend.
#include <math.h>

#include "base/numbers.h"
#include "collectives/collectives.h"
#include "model/run/runner.h"
#include "tests/backend/random_model.h"
#include "tests/backend/suites.h"
#include "tests/ranks/checks.h"
#include "tests/support/check.h"

enum { STREAMS = 3, PROMPT = 70, LENGTH = 82, PAGES = DIVIDE_UP(LENGTH, PAGE_TOKENS) };

typedef struct {
  int count;
  step_output outputs[STREAMS * LENGTH];
} transcript;

// The prompt is scored. Later steps have one stream or all, and sample.
static void run_step(runner *model, int position, int tokens, int streams, transcript *out) {
  int32_t text[STREAMS][LENGTH + 1], pages[STREAMS][PAGES];
  step_sequence chunks[STREAMS];
  uint64_t seed = 9;
  for (int s = 0; s < streams; s++) {
    for (int i = 0; i <= LENGTH; i++) text[s][i] = random_below(&seed, RANDOM_MODEL_VOCABULARY);
    for (int i = 0; i < PAGES; i++) pages[s][i] = i * STREAMS + s;
    chunks[s] = (step_sequence){
        .slot = s,
        .position = position,
        .token_count = tokens,
        .tokens = text[s] + position,
        .pages = {pages[s], pages[s]},
        .output_count = tokens,
        .targets = tokens > 1 ? text[s] + position + 1 : NULL,
        .sampling = {s, 0.8F, position % 2 * 20, position % 3 ? 1 : 0.9F, 0, 1, 0, 0},
    };
  }
  const step_output *outputs;
  runner_submit(model, &(step){streams, .sequences = chunks});
  assert_ok(runner_collect(model, &outputs));
  for (int i = 0; i < streams * tokens; i++) out->outputs[out->count++] = outputs[i];
}

static transcript run_model(const rank_rig *rig, collectives *peers, bool *in_fp32) {
  backend *device = rig->create_backend();
  random_weights *weights = random_weights_create(11);
  runner_options options = {.slots = STREAMS, .step_tokens = STREAMS * PROMPT};
  runner *model;
  assert_ok(runner_create_with(device, random_model(weights), &(runner_parts){.peers = peers},
                               &options, &model));
  transcript made = {0};
  run_step(model, 0, PROMPT, STREAMS, &made);
  for (int position = PROMPT; position < LENGTH; position++) {
    run_step(model, position, 1, position < PROMPT + 4 ? STREAMS : 1, &made);
  }
  *in_fp32 = device->operand_bytes == sizeof(float);
  runner_destroy(model);
  device->destroy(device);
  random_weights_destroy(weights);
  return made;
}

// Rounding to BF16 moves a log-probability by about 0.03, and by much more where it tips a router.
static void compare(const transcript *whole, const transcript *shared, int first, int end,
                    bool in_fp32) {
  int far = 0;
  for (int i = first; i < end; i++) {
    step_output a = whole->outputs[i], b = shared->outputs[i];
    far += a.token != b.token || !(fabsf(a.logprob - b.logprob) < (in_fp32 ? 1e-4F : 0.15F));
  }
  assert_int_in_range(far, 0, in_fp32 ? 0 : (end - first) / 10 + 1);
}

void check_model(const rank_rig *rig) {
  bool in_fp32;
  transcript whole = run_model(rig, NULL, &in_fp32), shared = run_model(rig, rig->peers, &in_fp32);
  compare(&whole, &shared, 0, STREAMS * PROMPT, in_fp32);
  compare(&whole, &shared, STREAMS * PROMPT, whole.count, in_fp32);
  check_refined_head(rig->create_backend, rig->peers);
}
