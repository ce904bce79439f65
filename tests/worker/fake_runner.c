#include "tests/worker/fake_runner.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "tests/support/check.h"

// Who last touched a page or a slot, and in which step.
typedef struct {
  uint64_t seed;
  uint64_t step;
} use;

typedef struct {
  uint64_t digests[PAGE_TOKENS];
  use written, read;
} fake_page;

typedef struct {
  use used;
  int32_t last_sampled;
  int generated;
} fake_slot;

struct fake_runner {
  runner_capacity capacity;
  uint64_t (*prefix_digest)(uint64_t seed, int length);
  fake_page *pages[POOL_LIMIT];
  fake_slot *slots;
  step_output *outputs[FAKE_DEPTH];
  uint64_t submitted, collected;
};

uint64_t fake_digest(uint64_t before, int32_t token) {
  uint64_t state = before + token;
  return before == 0 || token == FAKE_POISON ? 0 : random_bits(&state);
}

step_output fake_score(uint64_t digest, int32_t target) {
  return (step_output){digest ? target : TOKEN_FAILED, -(float)(digest % 4096)};
}

step_output fake_sample(uint64_t digest, uint64_t seed, int generated) {
  uint64_t state = digest + seed + generated;
  return fake_score(digest, random_below(&state, FAKE_VOCABULARY));
}

fake_runner *fake_runner_create(const runner_capacity *capacity,
                                uint64_t (*prefix_digest)(uint64_t seed, int length)) {
  fake_runner *self = NEW(fake_runner);
  self->capacity = *capacity;
  self->prefix_digest = prefix_digest;
  for (int pool = 0; pool < capacity->pool_count; pool++) {
    self->pages[pool] = NEW_ARRAY(fake_page, capacity->pools[pool].page_count);
  }
  self->slots = NEW_ARRAY(fake_slot, capacity->slots);
  for (int i = 0; i < FAKE_DEPTH; i++) {
    self->outputs[i] = NEW_ARRAY(step_output, capacity->step_tokens);
  }
  return self;
}

void fake_runner_destroy(fake_runner *self) {
  for (int pool = 0; pool < POOL_LIMIT; pool++) free(self->pages[pool]);
  for (int i = 0; i < FAKE_DEPTH; i++) free(self->outputs[i]);
  free(self->slots);
  free(self);
}

// No other sequence may have used it in a step that is still under way.
static void assert_settled(const fake_runner *self, use last, const step_sequence *row) {
  assert_true(last.seed == row->sampling.seed || last.step <= self->collected);
}

static fake_page *page_at(fake_runner *self, const step_sequence *row, int pool, int position) {
  int32_t page = row->pages[pool][position / PAGE_TOKENS];
  assert_true(page >= 0 && page < self->capacity.pools[pool].page_count);
  return &self->pages[pool][page];
}

static void check_reads(fake_runner *self, const step_sequence *row, int pool) {
  int first_page = first_page_seen(row->position, self->capacity.pools[pool].window);
  for (int start = first_page * PAGE_TOKENS; start < row->position; start += PAGE_TOKENS) {
    fake_page *page = page_at(self, row, pool, start);
    int last = MIN(PAGE_TOKENS, row->position - start) - 1;
    assert_true(page->digests[0] == self->prefix_digest(row->sampling.seed, start + 1));
    assert_true(page->digests[last] == self->prefix_digest(row->sampling.seed, start + last + 1));
    assert_settled(self, page->written, row);
    page->read = (use){row->sampling.seed, self->submitted};
  }
}

static void write_token(fake_runner *self, const step_sequence *row, int position,
                        uint64_t digest) {
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    fake_page *page = page_at(self, row, pool, position);
    if (position % PAGE_TOKENS == 0) {
      assert_true(MAX(page->written.step, page->read.step) <= self->collected);
    }
    page->digests[position % PAGE_TOKENS] = digest;
    page->written = (use){row->sampling.seed, self->submitted};
  }
}

static step_output sample_in(fake_slot *slot, const sampling *rules, uint64_t digest) {
  int generated = sampling_has_penalties(rules) ? slot->generated++ : 0;
  step_output output = fake_sample(digest, rules->seed, generated);
  slot->last_sampled = MAX(output.token, 0);
  return output;
}

static void run_row(fake_runner *self, const step_sequence *row, step_output *outputs) {
  assert_true(row->slot >= 0 && row->slot < self->capacity.slots);
  assert_true(row->token_count > 0 && row->position + row->token_count <= self->capacity.context);
  assert_true(row->first_output + row->output_count <= row->token_count);
  fake_slot *slot = &self->slots[row->slot];
  assert_settled(self, slot->used, row);
  assert_true(row->tokens || (row->token_count == 1 && slot->used.seed == row->sampling.seed));
  slot->used = (use){row->sampling.seed, self->submitted};
  for (int pool = 0; pool < self->capacity.pool_count; pool++) check_reads(self, row, pool);

  uint64_t digest = self->prefix_digest(row->sampling.seed, row->position);
  for (int i = 0; i < row->token_count; i++) {
    digest = fake_digest(digest, row->tokens ? row->tokens[i] : slot->last_sampled);
    write_token(self, row, row->position + i, digest);
    int output = i - row->first_output;
    if (output < 0 || output >= row->output_count) continue;
    outputs[output] = row->targets ? fake_score(digest, row->targets[output])
                                   : sample_in(slot, &row->sampling, digest);
  }
}

void fake_runner_submit(fake_runner *self, const step_plan *plan) {
  assert_true(self->submitted - self->collected < (uint64_t)self->capacity.queue_depth);
  for (int i = 0; i < plan->history_count; i++) {
    const slot_history *past = &plan->histories[i];
    self->slots[past->slot].generated = past->count - past->generated_from;
  }
  step_output *outputs = self->outputs[self->submitted++ % FAKE_DEPTH];
  int tokens = 0;
  for (int i = 0; i < plan->step.sequence_count; i++) {
    const step_sequence *row = &plan->step.sequences[i];
    tokens += row->token_count;
    assert_true(tokens <= self->capacity.step_tokens);
    run_row(self, row, outputs);
    outputs += row->output_count;
  }
  assert_true(tokens > 0);
}

const step_output *fake_runner_collect(fake_runner *self) {
  assert_true(self->collected < self->submitted);
  return self->outputs[self->collected++ % FAKE_DEPTH];
}
