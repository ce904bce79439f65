// Steps that commit fewer rows than they ran, a second pass, and copies of state.
#include <math.h>

#include "base/numbers.h"
#include "model/blocks/attention.h"
#include "model/run/drafter.h"
#include "model/run/forward.h"
#include "model/run/runner.h"
#include "tests/backend/random_model.h"
#include "tests/backend/run_op.h"
#include "tests/backend/suites.h"
#include "tests/support/check.h"

enum { STREAMS = 3, DRAFTS = 3, ROWS = 1 + DRAFTS, PROMPT = 29, NEW_TOKENS = 70, DEPTH = 2 };
enum { LENGTH = PROMPT + NEW_TOKENS + (DEPTH + 1) * ROWS, PAGES = DIVIDE_UP(LENGTH, PAGE_TOKENS) };

static backend_factory *create_backend;
static bool batches_are_exact;

typedef struct {
  drafter base;
  backend *device;
  random_weights *weights;
  model_description *target;
  runner *runner;
  int32_t *planned;  // on the device, [STREAMS][DRAFTS]: the drafts that it will make
  float *shown;      // on the device: the residual stream of its own model
  int32_t prompt[PROMPT];
  int32_t pages[STREAMS][PAGES];
} rig;

static void record_drafts(drafter *base, const pass *target, int count) {
  rig *self = (rig *)base;
  pass own = pass_begin(target->shared, base->model ? base->model : target->model, target->work);
  if (base->model) {
    forward_embedding(&own);
    forward_layers(&own);
    size_t size_bytes = sizeof(float) * own.rows * own.model->hidden;
    pass_record(&own, op_copy((copy_op){self->shown, own.hidden, size_bytes}));
  }
  for (int slot = 0; count && slot < STREAMS; slot++) {
    pass_record(&own, op_copy((copy_op){&target->shared->slots.cursors[slot].tokens[1],
                                        self->planned + slot * DRAFTS, count * sizeof(int32_t)}));
  }
}

static void rig_init(rig *self) {
  *self = (rig){{NULL, DRAFTS, .record = record_drafts},
                create_backend(),
                .weights = random_weights_create(11)};
  self->device->queue_depth = DEPTH;
  self->target = random_model(self->weights);
  uint64_t seed = 3;
  for (int i = 0; i < PROMPT; i++) self->prompt[i] = random_below(&seed, RANDOM_MODEL_VOCABULARY);
  for (int i = 0; i < STREAMS * PAGES; i++) self->pages[i % STREAMS][i / STREAMS] = i;
}

static void rig_start(rig *self) {
  backend *device = self->device;
  runner_options options = {.slots = STREAMS, .context = LENGTH, .step_tokens = STREAMS * PROMPT};
  size_t shown_bytes = sizeof(float) * options.step_tokens * self->target->hidden;
  assert_ok(device->allocate(device, sizeof(int32_t[STREAMS][DRAFTS]), (void **)&self->planned));
  assert_ok(device->allocate(device, shown_bytes, (void **)&self->shown));
  assert_ok(runner_create_with(device, self->target, &(runner_parts){.drafter = &self->base},
                               &options, &self->runner));
}

static void rig_deinit(rig *self) {
  runner_destroy(self->runner);
  self->device->destroy(self->device);
  random_weights_destroy(self->weights);
}

// Stream 0 is greedy and has penalties. The others sample, and stream 2 does so under a mask.
static step_sequence rows_of(const rig *self, int stream, int position, int count) {
  const int32_t *pages = self->pages[stream];
  return (step_sequence){
      .slot = stream,
      .position = position,
      .token_count = count,
      .kind = ROWS_DECODE,
      .pages = {pages, pages, pages, pages},
      .output_count = count,
      .sampling = {stream, 0.5F * stream, 20, 0.95F, 0, 1, .frequency_penalty = stream ? 0 : 3},
      .masked = stream == 2,
  };
}

static step_sequence prompt_of(const rig *self, int stream, int position, int count) {
  step_sequence rows = rows_of(self, stream, position, count);
  rows.kind = ROWS_PREFILL;
  rows.tokens = self->prompt + position;
  rows.first_output = count - 1;
  rows.output_count = 1;
  return rows;
}

typedef struct {
  int lengths[STREAMS];
  step_output tokens[STREAMS][LENGTH];
  int steps;
} transcript;

// The token at position p must be p modulo 4, so each row needs a mask of its own.
static void set_masks(rig *self, int first_position) {
  uint32_t masks[ROWS][MASK_WORDS(RANDOM_MODEL_VOCABULARY)];
  for (int row = 0; row < ROWS; row++) {
    for (size_t i = 0; i < COUNT_OF(masks[0]); i++)
      masks[row][i] = 0x11111111U << (first_position + row) % 4;
  }
  runner_set_masks(self->runner, 2, masks[0], ROWS);
}

static void collect(rig *self, int rows, int drafts, transcript *out) {
  const step_output *outputs;
  set_masks(self, PROMPT + out->lengths[2]);
  assert_ok(runner_collect(self->runner, &outputs));
  for (int s = 0; s < STREAMS; s++, outputs += rows + drafts) {
    for (int i = 0; i < rows; i++) {
      if (outputs[i].token == TOKEN_REJECTED) continue;
      assert_true(i == 0 || outputs[i - 1].token != TOKEN_REJECTED);
      out->tokens[s][out->lengths[s]++] = outputs[i];
    }
  }
  out->steps++;
}

// How many of a step's drafts are right. For stream 1 all of them always are.
static int right_drafts(int stream, int step_number) {
  return stream == 1 ? DRAFTS : (step_number + stream) % ROWS;
}

// Drafts come from `known`, and the host stays a step ahead, with only bounds on the lengths.
static transcript generate(const transcript *known) {
  rig test;
  rig_init(&test);
  rig_start(&test);
  runner_set_history(test.runner, 0, test.prompt, PROMPT, PROMPT);
  transcript out = {0};
  int rows = known ? ROWS : 1, planned_lengths[STREAMS] = {1, 1, 1};
  for (int number = 0; planned_lengths[1] < NEW_TOKENS; number++) {
    step_sequence sequences[STREAMS];
    int32_t drafts[STREAMS][DRAFTS] = {0};
    for (int s = 0; s < STREAMS; s++) {
      sequences[s] = number ? rows_of(&test, s, PROMPT + out.lengths[s], rows)
                            : prompt_of(&test, s, 0, PROMPT);
      sequences[s].position_slack = number > 1 ? rows - 1 : 0;
      if (number) planned_lengths[s] += 1 + (known ? right_drafts(s, number) : 0);
      for (int i = 0; known && i < DRAFTS; i++) {
        int32_t right = known->tokens[s][planned_lengths[s] + i].token;
        drafts[s][i] = i == right_drafts(s, number + 1) ? !right : right;
      }
    }
    set_masks(&test, PROMPT + out.lengths[2]);  // Submitting makes the step before it draw.
    runner_submit(test.runner, &(step){STREAMS, sequences, .draft_count = rows - 1});
    test.device->upload(test.device, test.planned, drafts, sizeof drafts);
    if (number) collect(&test, number > 1 ? rows : 1, rows - 1, &out);
  }
  collect(&test, rows, rows - 1, &out);
  rig_deinit(&test);
  return out;
}

TEST(drafts_change_no_token) {
  transcript plain = generate(NULL), drafted = generate(&plain);
  for (int s = 0; s < STREAMS; s++) {
    int length = MIN(drafted.lengths[s], NEW_TOKENS), same = 0;
    while (same < length && plain.tokens[s][same].token == drafted.tokens[s][same].token) same++;
    assert_true(same >= 12);  // Rounding that differs with the batch may part them later.
    if (!batches_are_exact) continue;
    assert_memory_equal(plain.tokens[s], drafted.tokens[s], length * sizeof(step_output));
    int expected = 1;
    for (int number = 1; number < drafted.steps; number++) expected += 1 + right_drafts(s, number);
    if (s != 1) assert_int_equal(drafted.lengths[s], expected);
  }
  for (int i = 0; i < drafted.lengths[2]; i++) {
    assert_int_equal(drafted.tokens[2][i].token % 4, (PROMPT + i) % 4);
  }
  assert_true(drafted.lengths[0] > drafted.steps + 3);
}

// Returns how many of a step's rows are accepted, and appends their tokens.
static int run_masked(rig *self, int mask_count, transcript *out) {
  uint32_t masks[ROWS][MASK_WORDS(RANDOM_MODEL_VOCABULARY)] = {{1}, {1}, {1}, {1}};
  int length = out->lengths[2];
  step_sequence rows =
      length ? rows_of(self, 2, PROMPT + length - 1, ROWS) : prompt_of(self, 2, 0, PROMPT);
  const step_output *outputs;
  runner_submit(self->runner, &(step){.sequence_count = 1, &rows});
  runner_set_masks(self->runner, 2, masks[0], mask_count);
  assert_ok(runner_collect(self->runner, &outputs));
  for (int i = 0; i < rows.output_count && outputs[i].token != TOKEN_REJECTED; i++) {
    out->tokens[2][out->lengths[2]++] = outputs[i];
  }
  return out->lengths[2] - length;
}

// The masks allow only token 0, which is also every draft of a new cursor.
TEST(rows_without_a_mask_commit_nothing) {
  const int mask_counts[2][5] = {{1, 4, 4}, {1, 0, 2, 0, 4}};
  transcript made[2] = {0};
  for (int run = 0; run < 2; run++) {
    rig test;
    rig_init(&test);
    rig_start(&test);
    for (int i = 0; i < 5; i++) {
      assert_int_equal(run_masked(&test, mask_counts[run][i], &made[run]), mask_counts[run][i]);
    }
    rig_deinit(&test);
  }
  for (int i = 0; i < made[1].lengths[2]; i++) {
    float error = made[0].tokens[2][i].logprob - made[1].tokens[2][i].logprob;
    assert_true(fabsf(error) <= (batches_are_exact ? 0 : 0.3F));
  }
}

// The target's first block, as a model of its own. It stores the same keys and values anew, or has
// only the queries, and reads the target's.
static model_description *copy_first_block(rig *self, bool shares_kv) {
  model_description *model = random_weights_hold(self->weights, 1, sizeof *model);
  attention_block *own = random_weights_hold(self->weights, 1, sizeof *own);
  *model = *self->target;
  *own = *(attention_block *)self->target->layers->blocks[0];
  model->layers = random_weights_hold(self->weights, model->layer_count = 1, sizeof *model->layers);
  *model->layers = (layer_description){1, {&own->base}};
  model->vector_count = model->matrix_count = 0;
  if (!shares_kv) {
    own->base.state = model->state_count++;
    return model;
  }
  matrix *queries = random_weights_hold(self->weights, 1, sizeof *queries);
  *queries = *own->qkv;
  queries->part_count = 1;
  queries->rows = queries->parts->rows;
  own->qkv = queries;
  own->spec.shares_kv = true;
  model->matrices = &own->qkv;
  model->matrix_count = 1;
  return model;
}

static float *run_second_pass(bool shares_kv, size_t *page_bytes, int *count) {
  rig test;
  rig_init(&test);
  test.base.model = copy_first_block(&test, shares_kv);
  rig_start(&test);
  *page_bytes = runner_get_capacity(test.runner)->pools[0].page_bytes;
  int hidden = test.target->hidden;
  float *shown = NEW_ARRAY(float, *count = PROMPT * hidden);
  const int chunks[] = {20, 1, 1, 7};
  for (int i = 0, position = 0; position < PROMPT; position += chunks[i++]) {
    step_sequence rows = prompt_of(&test, 1, position, chunks[i]);
    const step_output *outputs;
    runner_submit(test.runner, &(step){.sequence_count = 1, &rows});
    assert_ok(runner_collect(test.runner, &outputs));
    test.device->download(test.device, shown + position * hidden, test.shown,
                          sizeof(float) * chunks[i] * hidden);
  }
  finish_queued(test.device);
  rig_deinit(&test);
  return shown;
}

TEST(a_second_pass_has_its_own_state_or_reads_the_targets) {
  size_t own_page_bytes, shared_page_bytes;
  int count;
  float *own = run_second_pass(false, &own_page_bytes, &count);
  float *shared = run_second_pass(true, &shared_page_bytes, &count);
  assert_true(own_page_bytes > shared_page_bytes);
  for (int i = 0; i < count; i++)
    assert_true(fabsf(own[i] - shared[i]) <= (batches_are_exact ? 0 : 0.02F));
  free(own);
  free(shared);
}

static float score_end_of_prompt(rig *self, int stream, copy_marks awaits) {
  const step_output *outputs;
  step_sequence end = prompt_of(self, stream, PROMPT - 5, 5);
  end.targets = self->prompt;
  runner_submit(self->runner, &(step){1, &end, .awaits = awaits});
  assert_ok(runner_collect(self->runner, &outputs));
  return outputs->logprob;
}

// Stream 0 computes most of a prompt, and stream 1 goes on from its page, by way of host memory.
TEST(a_copied_page_continues_its_sequence) {
  rig test;
  rig_init(&test);
  rig_start(&test);
  assert_ok(runner_open_host_tier(test.runner, 8 << 20));
  const runner_capacity *capacity = runner_get_capacity(test.runner);
  for (int pool = 0; pool < capacity->pool_count; pool++) {
    runner_spoil_page(test.runner, pool, test.pages[1][0]);
  }
  const step_output *outputs;
  step_sequence start = prompt_of(&test, 0, 0, PROMPT - 5);
  runner_submit(test.runner, &(step){.sequence_count = 1, &start});
  assert_ok(runner_collect(test.runner, &outputs));
  copy_marks queued = {0};
  for (int direction = TO_HOST; direction <= TO_DEVICE; direction++) {
    ARRAY(int32_t) words = {0};
    for (int pool = 0, block = 0; pool < capacity->pool_count; pool++) {
      ARRAY_PUSH(&words, pool);
      ARRAY_PUSH(&words, test.pages[direction == TO_DEVICE][0]);
      for (int i = 0; i < capacity->host.page_blocks[pool]; i++) ARRAY_PUSH(&words, block++);
    }
    runner_copy_pages(test.runner, &(copy_batch){direction, queued, words.count, words.items});
    queued.batches[direction]++;
    free(words.items);
  }
  float copied = score_end_of_prompt(&test, 1, queued);
  assert_true(isfinite(copied) && copied == score_end_of_prompt(&test, 0, queued));
  rig_deinit(&test);
}

int run_draft_suite(backend_factory *create, bool exact) {
  create_backend = create;
  batches_are_exact = exact;
  const struct CMUnitTest draft_tests[] = {
      cmocka_unit_test(drafts_change_no_token),
      cmocka_unit_test(rows_without_a_mask_commit_nothing),
      cmocka_unit_test(a_second_pass_has_its_own_state_or_reads_the_targets),
      cmocka_unit_test(a_copied_page_continues_its_sequence),
  };
  return cmocka_run_group_tests(draft_tests, NULL, NULL);
}
