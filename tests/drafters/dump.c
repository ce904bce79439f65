// dump DEVICE TARGET DRAFTER TOKEN...
//
// Runs a prompt and some decode steps with a drafter's weights as they are stored. For each step
// that drafts, it prints a line of JSON: all tokens so far, the drafts, and the scores behind them.
#include <stdio.h>

#include "base/numbers.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "model/drafters/drafters.h"
#include "model/model.h"
#include "model/run/runner.h"
#include "model/step/drafts.h"
#include "tests/support/check.h"

enum { DRAFTS = 3, CONTEXT = 8 * PAGE_TOKENS, PAGES = CONTEXT / PAGE_TOKENS, FAVOURITE = 9 };

// The sequence of interest comes second, after a prompt that takes no drafts.
enum { SEQUENCES = 2, OTHER_TOKENS = 3 };

static void (*run_for_real)(backend *device, const any_op *ops, int count, uint64_t graph_key);
static json_t *scores;

static float *fetch(backend *device, const float *from, size_t count) {
  float *values = NEW_ARRAY(float, count);
  device->download(device, values, from, count * sizeof *values);
  device->record_event(device, EVENT_LIMIT - 1);
  assert_ok(device->wait(device, EVENT_LIMIT - 1));
  return values;
}

static void note_scores(backend *device, const choose_draft_op *op) {
  size_t width = op->width;
  float *addends = op->addends ? fetch(device, op->addends + width, width) : NULL;
  for (int i = 0; i < op->drafts_each; i++) {
    float *sums = fetch(device, op->sums + (op->rows_each + op->first_row + i) * width, width);
    json_t *row = json_array();
    for (size_t j = 0; j < width; j++) {
      float logit = finish_logit(sums[j], op->logit_scale, op->logit_cap);
      json_array_append_new(row, json_real(logit + (addends ? addends[j] : 0)));
    }
    json_array_append_new(scores, row);
    free(sums);
  }
  free(addends);
}

static void run_and_watch(backend *device, const any_op *ops, int count, uint64_t graph_key) {
  (void)graph_key;
  for (int first = 0, end = 1; end <= count; end++) {
    const any_op *last = &ops[end - 1];
    if (end < count && last->kind != OP_CHOOSE_DRAFT) continue;
    run_for_real(device, ops + first, end - first, NO_GRAPH);
    if (last->kind == OP_CHOOSE_DRAFT) note_scores(device, &last->choose_draft);
    first = end;
  }
}

typedef struct {
  runner *runner;
  int32_t pages[POOL_LIMIT][SEQUENCES][PAGES];
  int32_t *states;
  int32_t tokens[CONTEXT];
  int length, computed;
} rig;

static step_sequence rows_of(rig *self, int slot, int position, int count) {
  step_sequence rows = {slot,
                        position,
                        .token_count = count,
                        .tokens = self->tokens + position,
                        .next_token = self->tokens[position + count],
                        .sampling = {.top_p = 1, .repetition_penalty = 1}};
  for (int pool = 0; pool < POOL_LIMIT; pool++) rows.pages[pool] = self->pages[pool][slot];
  rows.states.from = rows.states.to =
      self->states + slot * runner_get_capacity(self->runner)->state_pages;
  return rows;
}

static json_t *list_tokens(const int32_t *tokens, int count) {
  json_t *list = json_array();
  for (int i = 0; i < count; i++) json_array_append_new(list, json_integer(tokens[i]));
  return list;
}

// Under the bias, drafts and samples are all one token, so that the next step accepts them.
static void run_step(rig *self, rows_kind kind, int count, bool biased) {
  step_sequence rows[] = {rows_of(self, 0, 0, OTHER_TOKENS),
                          rows_of(self, 1, self->computed, count)};
  rows[1].kind = kind;
  rows[1].biased = biased;
  rows[1].output_count = kind == ROWS_DECODE ? count : self->computed + count == self->length;
  rows[1].first_output = rows[1].output_count ? count - rows[1].output_count : 0;
  json_array_clear(scores);
  runner_submit(self->runner, &(step){SEQUENCES, rows, .draft_count = DRAFTS});
  const step_output *outputs;
  assert_ok(runner_collect(self->runner, &outputs));
  self->computed += count;
  if (!rows[1].output_count) return;
  for (int i = 0; i < rows[1].output_count && outputs[i].token >= 0; i++) {
    self->tokens[self->length++] = outputs[i].token;
  }
  self->computed = self->length - 1;
  int32_t drafts[DRAFTS];
  for (int i = 0; i < DRAFTS; i++) drafts[i] = outputs[rows[1].output_count + i].token;
  json_t *line =
      json_pack("{so so sO sb}", "tokens", list_tokens(self->tokens, self->length), "drafts",
                list_tokens(drafts, DRAFTS), "scores", scores, "biased", biased);
  json_dumpf(line, stdout, JSON_REAL_PRECISION(7));
  putchar('\n');
  json_decref(line);
}

// Each pool has a page table of its own, as a drafter that mixed them up would otherwise pass.
static void lay_out_pages(rig *self) {
  enum { USED = SEQUENCES * PAGES };
  for (int pool = 0; pool < POOL_LIMIT; pool++) {
    for (int i = 0; i < USED; i++) self->pages[pool][i / PAGES][i % PAGES] = (i + 5 * pool) % USED;
  }
  int count = SEQUENCES * runner_get_capacity(self->runner)->state_pages;
  self->states = NEW_ARRAY(int32_t, count + 1);
  for (int i = 0; i < count; i++) self->states[i] = USED + i;
}

static void run_steps(rig *self) {
  lay_out_pages(self);
  runner_set_biases(self->runner, 1, &(token_bias){FAVOURITE, 1000}, 1);
  run_step(self, ROWS_PREFILL, 20, false);
  run_step(self, ROWS_PREFILL, 1, false);
  run_step(self, ROWS_PREFILL, self->length - self->computed, false);
  for (int i = 0; i < 4; i++) run_step(self, ROWS_DECODE, 1 + DRAFTS, i == 1 || i == 2);
  run_step(self, ROWS_DECODE, 1, false);
  free(self->states);
}

int main(int argc, char **argv) {
  rig test = {0};
  for (int i = 4; i < argc; i++) test.tokens[test.length++] = (int32_t)strtol(argv[i], NULL, 10);
  backend *device = NULL;
  if (!strcmp(argv[1], "cpu")) device = cpu_backend_create_among(1);
  if (!device) assert_ok(cuda_backend_create(0, &device));
  run_for_real = device->run;
  device->run = run_and_watch;
  checkpoint *sources[2];
  for (int i = 0; i < 2; i++) assert_ok(checkpoint_open(argv[2 + i], &sources[i]));
  model *target;
  assert_ok(model_open(sources[0], &target));
  drafter *guesser;
  assert_ok(drafter_open((drafter_source){sources[1], &target->description, true}, &guesser));
  runner_options options = {.slots = SEQUENCES, .context = CONTEXT, .step_tokens = CONTEXT};
  assert_ok(runner_create_with(device, &target->description, &(runner_parts){.drafter = guesser},
                               &options, &test.runner));
  scores = json_array();
  run_steps(&test);
  json_decref(scores);
  runner_destroy(test.runner);
  device->destroy(device);
  drafter_destroy(guesser);
  model_close(target);
  for (int i = 0; i < 2; i++) checkpoint_close(sources[i]);
  return 0;
}
