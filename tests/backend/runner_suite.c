#include <math.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "model/run/runner.h"
#include "tests/backend/random_model.h"
#include "tests/backend/suites.h"
#include "tests/support/check.h"

enum { STREAMS = 5, LENGTH = 150, TABLE_PAGES = DIVIDE_UP(LENGTH, PAGE_TOKENS), PROMPT = 70 };

static backend_factory *create_backend;
static bool batches_are_exact;

// A runner, with the little of a scheduler that these tests need. Stream i has slot i.
typedef struct {
  backend *device;
  random_weights *weights;
  runner *runner;
  const runner_capacity *capacity;
  int32_t tokens[STREAMS][LENGTH + 1];
  int32_t pages[STREAMS][POOL_LIMIT][TABLE_PAGES];
} rig;

static rig rig_create(void) {
  rig self = {.device = create_backend(), .weights = random_weights_create(11)};
  self.device->queue_depth = 2;  // on the CPU too
  runner_options options = {.slots = STREAMS, .step_tokens = STREAMS * LENGTH};
  assert_ok(runner_create(self.device, random_model(self.weights), &options, &self.runner));
  self.capacity = runner_get_capacity(self.runner);
  uint64_t seed = 3;
  for (int s = 0; s < STREAMS; s++) {
    for (int i = 0; i <= LENGTH; i++)
      self.tokens[s][i] = random_below(&seed, RANDOM_MODEL_VOCABULARY);
    // The streams' pages lie interleaved and backwards, and differently in each pool.
    for (int pool = 0; pool < self.capacity->pool_count; pool++) {
      assert_true(self.capacity->pools[pool].page_count > STREAMS * TABLE_PAGES);
      for (int i = 0; i < TABLE_PAGES; i++) {
        self.pages[s][pool][i] = (TABLE_PAGES - i) * STREAMS - (s + pool) % STREAMS;
      }
    }
  }
  return self;
}

static void rig_destroy(rig *self) {
  runner_destroy(self->runner);
  self->device->destroy(self->device);
  random_weights_destroy(self->weights);
}

static step_sequence chunk_of(const rig *self, int stream, int position, int count) {
  return (step_sequence){
      .slot = stream,
      .position = position,
      .token_count = count,
      .tokens = self->tokens[stream] + position,
      .pages = {self->pages[stream][0], self->pages[stream][1]},
  };
}

// Poisons every page, except those with keys that a stream's next token attends to.
static void spoil_free_pages(rig *self, const int positions[STREAMS]) {
  for (int pool = 0; pool < self->capacity->pool_count; pool++) {
    const pool_shape *shape = &self->capacity->pools[pool];
    bool *held = NEW_ARRAY(bool, shape->page_count);
    for (int s = 0; s < STREAMS; s++) {
      int end = DIVIDE_UP(positions[s], PAGE_TOKENS);
      for (int i = first_page_seen(positions[s], shape->window); i < end; i++) {
        held[self->pages[s][pool][i]] = true;
      }
    }
    for (int page = 0; page < shape->page_count; page++) {
      if (!held[page]) runner_spoil_page(self->runner, pool, page);
    }
    free(held);
  }
}

typedef struct {
  int together;  // streams in a step
  int least;     // the fewest tokens that each brings
  int most;      // and the most
  bool spoil;
} schedule;

typedef struct {
  step_output at[STREAMS][LENGTH];
} stream_outputs;

static const step_output *run_step(rig *self, const step *plan) {
  const step_output *outputs;
  runner_submit(self->runner, plan);
  assert_ok(runner_collect(self->runner, &outputs));
  return outputs;
}

static void score_step(rig *self, const step *plan, stream_outputs *scores) {
  const step_output *outputs = run_step(self, plan);
  for (const step_sequence *chunk = plan->sequences; chunk < plan->sequences + plan->sequence_count;
       chunk++) {
    for (int i = 0; i < chunk->output_count; i++) {
      assert_int_equal(outputs->token, chunk->targets[i]);
      scores->at[chunk->slot][chunk->position + i] = *outputs++;
    }
  }
}

static stream_outputs score_all(schedule how) {
  rig test = rig_create();
  stream_outputs scores;
  int positions[STREAMS] = {0};
  for (uint64_t seed = 5;;) {
    step_sequence chunks[STREAMS];
    step plan = {.sequences = chunks};
    if (how.spoil) spoil_free_pages(&test, positions);
    for (int s = 0; s < STREAMS && plan.sequence_count < how.together; s++) {
      int wanted = how.least + random_below(&seed, how.most - how.least + 1);
      step_sequence chunk = chunk_of(&test, s, positions[s], MIN(wanted, LENGTH - positions[s]));
      chunk.output_count = chunk.token_count;
      chunk.targets = chunk.tokens + 1;
      positions[s] += chunk.token_count;
      if (chunk.token_count) chunks[plan.sequence_count++] = chunk;
    }
    if (!plan.sequence_count) break;
    score_step(&test, &plan, &scores);
  }
  rig_destroy(&test);
  return scores;
}

// Rounding to BF16 moves a log-probability by about 0.03, and by much more where it tips a router.
static void assert_alike(const step_output *a, const step_output *b, int count) {
  if (batches_are_exact) assert_memory_equal(a, b, count * sizeof *a);
  int far = 0;
  for (int i = 0; i < count; i++) far += !(fabsf(a[i].logprob - b[i].logprob) < 0.15F);
  assert_int_in_range(far, 0, count / 10);
}

TEST(scores_ignore_batches_and_chunks) {
  stream_outputs alone = score_all((schedule){1, LENGTH, LENGTH, false});
  const schedule others[] = {
      {STREAMS, LENGTH, LENGTH, false}, {STREAMS, 1, 1, false}, {1, 1, 1, false},
      {STREAMS, 1, 3, false},           {3, 1, 100, false},
  };
  for (size_t i = 0; i < COUNT_OF(others); i++) {
    stream_outputs scores = score_all(others[i]);
    for (int s = 0; s < STREAMS; s++) assert_alike(alone.at[s], scores.at[s], LENGTH);
  }
}

TEST(free_pages_are_never_read) {
  const schedule cases[] = {{STREAMS, 1, 2, false}, {3, 1, 80, false}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    schedule spoiling = cases[i];
    spoiling.spoil = true;
    stream_outputs clean = score_all(cases[i]), spoiled = score_all(spoiling);
    assert_memory_equal(&clean, &spoiled, sizeof clean);
  }
}

TEST(a_spoiled_page_in_use_fails_its_stream_alone) {
  rig test = rig_create();
  step_sequence chunks[] = {chunk_of(&test, 0, 0, PROMPT), chunk_of(&test, 1, 0, PROMPT)};
  run_step(&test, &(step){2, .sequences = chunks});
  runner_spoil_page(test.runner, 0, test.pages[0][0][1]);
  for (int s = 0; s < 2; s++) {
    chunks[s] = chunk_of(&test, s, PROMPT, 1);
    chunks[s].output_count = 1;
    chunks[s].sampling = (sampling){.top_p = 1, .repetition_penalty = 1};
  }
  const step_output *outputs = run_step(&test, &(step){2, .sequences = chunks});
  assert_int_equal(outputs[0].token, TOKEN_FAILED);
  assert_true(outputs[1].token >= 0 && isfinite(outputs[1].logprob));
  rig_destroy(&test);
}

enum { MASKED_STREAM = 2 };

// Allows the tokens that are one more than `token`, modulo 32.
static void set_mask_after(rig *self, int32_t token) {
  uint32_t mask[MASK_WORDS(RANDOM_MODEL_VOCABULARY)];
  for (size_t i = 0; i < COUNT_OF(mask); i++) mask[i] = 1U << (token + 1) % 32;
  runner_set_mask(self->runner, MASKED_STREAM, mask);
}

// Samples what follows `position`. Stream 0 is greedy, and may not repeat itself.
static void submit_sampling(rig *self, int position, bool from_last_sampled, bool masks) {
  step_sequence chunks[STREAMS];
  int count = position < PROMPT ? PROMPT : 1;
  for (int s = 0; s < STREAMS; s++) {
    chunks[s] = chunk_of(self, s, position + 1 - count, count);
    if (from_last_sampled && count == 1) chunks[s].kind = ROWS_DECODE;
    chunks[s].first_output = count - 1;
    chunks[s].output_count = 1;
    chunks[s].masked = masks && s == MASKED_STREAM;
    chunks[s].sampling = (sampling){s, 0.4F * s, 20, 0.95F, 0, 1, .presence_penalty = s ? 0 : 100};
  }
  runner_submit(self->runner, &(step){STREAMS, .sequences = chunks});
}

static stream_outputs generate(bool queue_ahead, bool masks) {
  rig test = rig_create();
  stream_outputs samples = {0};
  runner_set_history(test.runner, 0, test.tokens[0], PROMPT, PROMPT);
  int depth = queue_ahead ? test.capacity->queue_depth : 1;
  for (int done = PROMPT - 1, next = done; done < LENGTH; done++) {
    set_mask_after(&test, test.tokens[MASKED_STREAM][done]);
    while (next < MIN(LENGTH, done + depth)) submit_sampling(&test, next++, queue_ahead, masks);
    const step_output *outputs;
    assert_ok(runner_collect(test.runner, &outputs));
    for (int s = 0; s < STREAMS; s++) {
      assert_int_in_range(outputs[s].token, 0, RANDOM_MODEL_VOCABULARY - 1);
      samples.at[s][done] = outputs[s];
      test.tokens[s][done + 1] = outputs[s].token;
    }
  }
  rig_destroy(&test);
  return samples;
}

TEST(queued_steps_continue_from_the_last_sample) {
  stream_outputs told = generate(false, false), queued = generate(true, false);
  assert_memory_equal(&told, &queued, sizeof told);
  bool seen[RANDOM_MODEL_VOCABULARY] = {0};
  for (int i = PROMPT - 1; i < LENGTH; i++) {
    assert_false(seen[queued.at[0][i].token]);
    seen[queued.at[0][i].token] = true;
  }
}

TEST(a_mask_may_be_set_after_its_step_is_queued) {
  stream_outputs told = generate(false, true), queued = generate(true, true);
  assert_memory_equal(&told, &queued, sizeof told);
  const step_output *masked = queued.at[MASKED_STREAM];
  for (int i = PROMPT; i < LENGTH; i++) {
    assert_int_equal(masked[i].token % 32, (masked[i - 1].token + 1) % 32);
  }
}

int run_runner_suite(backend_factory *create, bool exact) {
  create_backend = create;
  batches_are_exact = exact;
  const struct CMUnitTest runner_tests[] = {
      cmocka_unit_test(scores_ignore_batches_and_chunks),
      cmocka_unit_test(free_pages_are_never_read),
      cmocka_unit_test(a_spoiled_page_in_use_fails_its_stream_alone),
      cmocka_unit_test(queued_steps_continue_from_the_last_sample),
      cmocka_unit_test(a_mask_may_be_set_after_its_step_is_queued),
  };
  return cmocka_run_group_tests(runner_tests, NULL, NULL);
}
