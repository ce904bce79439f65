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

  // `part` is 0 for keys and values. Otherwise this is that page, counted from 1, of a recurrent
  // state at `position`, and `digests` has the state's own and those of `pending` rows after it.
  int part, position, pending;
} fake_page;

// A block of host memory. Each of a page's blocks holds a whole copy of the page.
typedef struct {
  fake_page contents;
  uint64_t copy_number;
  int index;
} fake_block;

typedef struct {
  use used;
  int length;
  int32_t tokens[DECODE_ROW_LIMIT];
  int mask_count;
  int generated;
} fake_slot;

// A sequence of the newest step, whose samples are still to be drawn.
typedef struct {
  step_sequence rows;
  int position;  // of its first sample
  uint64_t digests[DECODE_ROW_LIMIT];
  step_output *outputs;
} undrawn_rows;

struct fake_runner {
  runner_capacity capacity;
  fake_hooks hooks;
  fake_page *pages[POOL_LIMIT];
  fake_slot *slots;
  step_output *outputs[FAKE_DEPTH];
  uint64_t submitted, collected;
  ARRAY(undrawn_rows) undrawn;
  int draft_count;

  fake_block *blocks;
  ARRAY(copy_batch) batches[DIRECTION_COUNT];
  copy_marks ended;
  copy_marks *copies[POOL_LIMIT];  // the last that touch each page
  uint64_t copy_count;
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

fake_runner *fake_runner_create(const runner_capacity *capacity, fake_hooks hooks) {
  fake_runner *self = NEW(fake_runner);
  self->capacity = *capacity;
  self->hooks = hooks;
  for (int pool = 0; pool < capacity->pool_count; pool++) {
    self->pages[pool] = NEW_ARRAY(fake_page, capacity->pools[pool].page_count);
    self->copies[pool] = NEW_ARRAY(copy_marks, capacity->pools[pool].page_count);
  }
  self->blocks = NEW_ARRAY(fake_block, capacity->host.block_count);
  self->slots = NEW_ARRAY(fake_slot, capacity->slots);
  for (int i = 0; i < FAKE_DEPTH; i++) {
    self->outputs[i] = NEW_ARRAY(step_output, capacity->step_tokens * DECODE_ROW_LIMIT);
  }
  return self;
}

void fake_runner_destroy(fake_runner *self) {
  for (int pool = 0; pool < POOL_LIMIT; pool++) free(self->pages[pool]);
  for (int i = 0; i < FAKE_DEPTH; i++) free(self->outputs[i]);
  for (int pool = 0; pool < POOL_LIMIT; pool++) free(self->copies[pool]);
  for (int i = 0; i < DIRECTION_COUNT; i++) {
    for (size_t at = 0; at < self->batches[i].count; at++) {
      free((void *)self->batches[i].items[at].words);
    }
    free(self->batches[i].items);
  }
  free(self->blocks);
  free(self->slots);
  free(self->undrawn.items);
  free(self);
}

// ---- Copies

void fake_runner_copy(fake_runner *self, const copy_batch *copies) {
  copy_direction direction = copies->direction;
  copy_batch kept = *copies;
  kept.words = duplicate(copies->words, copies->word_count * sizeof *copies->words);
  ARRAY_PUSH(&self->batches[direction], kept);
  for (const int32_t *words = kept.words; words < kept.words + kept.word_count;
       words += 2 + self->capacity.host.page_blocks[words[0]]) {
    const fake_page *page = &self->pages[words[0]][words[1]];
    assert_true(page->written.step <= self->collected);
    assert_true(direction == TO_HOST || page->read.step <= self->collected);
    self->copies[words[0]][words[1]].batches[direction] = self->batches[direction].count;
  }
}

// A batch's pages may be copied in any order, so this takes the last first.
static void copy_pages(fake_runner *self, const copy_batch *copies, int at) {
  if (at == copies->word_count) return;
  const int32_t *words = copies->words + at, *blocks = words + 2;
  int block_count = self->capacity.host.page_blocks[words[0]];
  copy_pages(self, copies, at + 2 + block_count);
  fake_page *page = &self->pages[words[0]][words[1]];
  self->copy_count++;
  for (int i = 0; i < block_count; i++) {
    assert_int_in_range(blocks[i], 0, self->capacity.host.block_count - 1);
    fake_block *block = &self->blocks[blocks[i]];
    if (copies->direction == TO_HOST) *block = (fake_block){*page, self->copy_count, i};
    assert_true(block->index == i && block->copy_number == self->blocks[blocks[0]].copy_number);
  }
  if (copies->direction == TO_DEVICE) *page = self->blocks[blocks[0]].contents;
}

bool fake_runner_end_copy(fake_runner *self, copy_direction direction) {
  uint64_t next = self->ended.batches[direction];
  if (next == self->batches[direction].count) return false;
  const copy_batch *copies = &self->batches[direction].items[next];
  if (!copy_marks_reached(copies->after, self->ended)) return false;
  copy_pages(self, copies, 0);
  self->ended.batches[direction]++;
  return true;
}

copy_marks fake_runner_ended_copies(const fake_runner *self) {
  return self->ended;
}

// Ends no more batches than it must.
static void await_copies(fake_runner *self, copy_marks wanted) {
  for (int i = 0; i < DIRECTION_COUNT; i++) {
    assert_true(wanted.batches[i] <= self->batches[i].count);
    while (self->ended.batches[i] < wanted.batches[i]) {
      assert_true(fake_runner_end_copy(self, i) || fake_runner_end_copy(self, !i));
    }
  }
}

// A page may be read while it is being saved.
static void assert_not_copied(const fake_runner *self, int pool, const fake_page *page,
                              bool writes) {
  copy_marks marks = self->copies[pool][page - self->pages[pool]];
  if (!writes) marks.batches[TO_HOST] = 0;
  assert_true(copy_marks_reached(marks, self->ended));
}

// ---- Steps

// No other sequence may have used it in a step that is still under way.
static void assert_settled(const fake_runner *self, use last, const step_sequence *row) {
  assert_true(last.seed == row->sampling.seed || last.step <= self->collected);
}

static fake_page *page_at(fake_runner *self, const step_sequence *row, int pool, int position) {
  int furthest = row->position + row->position_slack + row->token_count +
                 draft_reach(&self->capacity, self->draft_count);
  assert_true(position < furthest && furthest <= self->capacity.context);
  int32_t page = row->pages[pool][position / PAGE_TOKENS];
  assert_true(page >= 0 && page < self->capacity.pools[pool].page_count);
  return &self->pages[pool][page];
}

static void check_reads(fake_runner *self, const step_sequence *row, int pool, int position) {
  uint64_t seed = row->sampling.seed;
  int first_page = first_page_seen(position, self->capacity.pools[pool].window);
  for (int start = first_page * PAGE_TOKENS; start < position; start += PAGE_TOKENS) {
    fake_page *page = page_at(self, row, pool, start);
    int last = MIN(PAGE_TOKENS, position - start) - 1;
    assert_true(!page->part && page->digests[0] == self->hooks.prefix_digest(seed, start + 1));
    assert_true(page->digests[last] == self->hooks.prefix_digest(seed, start + last + 1));
    assert_settled(self, page->written, row);
    assert_not_copied(self, pool, page, false);
    page->read = (use){seed, self->submitted};
  }
}

static void write_token(fake_runner *self, const step_sequence *row, int position,
                        uint64_t digest) {
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    fake_page *page = page_at(self, row, pool, position);
    assert_settled(self, page->written, row);
    assert_settled(self, page->read, row);
    assert_not_copied(self, pool, page, true);
    page->part = 0;
    page->digests[position % PAGE_TOKENS] = digest;
    page->written = (use){row->sampling.seed, self->submitted};
  }
}

static fake_page *state_page(fake_runner *self, const step_sequence *row, int32_t page) {
  assert_int_in_range(page, 0, self->capacity.pools[self->capacity.state_pool].page_count - 1);
  fake_page *found = &self->pages[self->capacity.state_pool][page];
  assert_settled(self, found->written, row);
  return found;
}

static void write_state(fake_runner *self, const step_sequence *row, const int32_t *table,
                        fake_page state) {
  state.written = (use){row->sampling.seed, self->submitted};
  for (int i = 0; i < self->capacity.state_pages; i++) {
    fake_page *page = state_page(self, row, table[i]);
    assert_settled(self, page->read, row);
    assert_not_copied(self, self->capacity.state_pool, page, true);
    state.part = i + 1;
    *page = state;
  }
}

// Returns the position of the state, which must be able to reach `position`.
static int read_state(fake_runner *self, const step_sequence *row, int position) {
  int behind = 0;
  for (int i = 0; position && i < self->capacity.state_pages; i++) {
    fake_page *page = state_page(self, row, row->states.from[i]);
    assert_not_copied(self, self->capacity.state_pool, page, false);
    assert_int_equal(page->part, i + 1);
    behind = position - page->position;
    assert_int_in_range(behind, 0, page->pending);
    assert_true(page->digests[behind] == self->hooks.prefix_digest(row->sampling.seed, position));
    page->read = (use){row->sampling.seed, self->submitted};
  }
  return position - behind;
}

// As a delta net does, it leaves a few rows pending. `digests` are those at its rows' ends.
static void run_state(fake_runner *self, const step_sequence *row, int position,
                      const uint64_t *digests) {
  const step_states *states = &row->states;
  uint64_t seed = row->sampling.seed;
  bool defers = row->token_count <= DECODE_ROW_LIMIT;
  int from = read_state(self, row, position), to = defers ? position : position + row->token_count;
  for (int i = 0; i < states->snapshot_count; i++) {
    int at = states->positions[i];
    assert_int_equal(at % PAGE_TOKENS, 0);
    if (at <= from || at > to) continue;
    write_state(self, row, states->snapshots[i],
                (fake_page){{self->hooks.prefix_digest(seed, at)}, .position = at});
  }
  fake_page state = {{self->hooks.prefix_digest(seed, to)}, .position = to};
  for (; defers && state.pending < row->token_count; state.pending++) {
    state.digests[state.pending + 1] = digests[state.pending];
  }
  write_state(self, row, states->to, state);
}

static void draw_rows(fake_runner *self, const undrawn_rows *own) {
  const step_sequence *rows = &own->rows;
  const sampling *rules = &rows->sampling;
  fake_slot *slot = &self->slots[rows->slot];
  int count = 0,
      most = rows->masked ? MIN(slot->mask_count, rows->output_count) : rows->output_count;
  for (; count < most && (!count || slot->tokens[count] == slot->tokens[0]); count++) {
    self->hooks.check_sample(rows, count, own->position + count);
    int generated = sampling_has_penalties(rules) ? slot->generated++ : 0;
    own->outputs[count] = fake_sample(own->digests[count], rules->seed, generated);
    slot->tokens[0] = MAX(own->outputs[count].token, 0);
  }
  for (int i = count; i < rows->output_count; i++) own->outputs[i].token = TOKEN_REJECTED;
  slot->length = own->position - 1 + count;
  for (int i = 1; count && i <= self->draft_count; i++) {
    slot->tokens[i] = self->hooks.draft(rules->seed, slot->length + i);
    own->outputs[rows->output_count + i - 1].token = slot->tokens[i];
  }
}

static void draw(fake_runner *self) {
  while (self->undrawn.count) draw_rows(self, &self->undrawn.items[--self->undrawn.count]);
}

// Returns the number of its results.
static int run_row(fake_runner *self, const step_sequence *row, step_output *outputs) {
  assert_true(row->slot >= 0 && row->slot < self->capacity.slots && row->token_count > 0);
  assert_true(row->first_output + row->output_count <= row->token_count);
  fake_slot *slot = &self->slots[row->slot];
  assert_settled(self, slot->used, row);
  bool decodes = row->kind == ROWS_DECODE;
  assert_true(!decodes || slot->used.seed == row->sampling.seed);
  slot->used = (use){row->sampling.seed, self->submitted};
  int position = decodes ? slot->length : row->position;
  assert_int_in_range(position, row->position, row->position + row->position_slack);
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    check_reads(self, row, pool, position);
  }

  uint64_t digest = self->hooks.prefix_digest(row->sampling.seed, position);
  uint64_t first_digests[DECODE_ROW_LIMIT];
  undrawn_rows own = {*row, position + row->first_output + 1, .outputs = outputs};
  for (int i = 0; i < row->token_count; i++) {
    digest = fake_digest(digest, decodes ? slot->tokens[i] : row->tokens[i]);
    write_token(self, row, position + i, digest);
    if (i < DECODE_ROW_LIMIT) first_digests[i] = digest;
    int output = i - row->first_output;
    if (output < 0 || output >= row->output_count) continue;
    if (row->targets) {
      outputs[output] = fake_score(digest, row->targets[output]);
    } else {
      own.digests[output] = digest;
    }
  }
  for (int i = 0; i < draft_reach(&self->capacity, self->draft_count); i++) {
    write_token(self, row, position + row->token_count + i, 1);
  }
  if (self->capacity.state_pages) run_state(self, row, position, first_digests);
  if (row->targets || !row->output_count) return row->output_count;
  ARRAY_PUSH(&self->undrawn, own);
  return row->output_count + self->draft_count;
}

void fake_runner_set_mask_count(fake_runner *self, int slot, int count) {
  self->slots[slot].mask_count = count;
}

void fake_runner_submit(fake_runner *self, const step_plan *plan) {
  assert_true(self->submitted - self->collected < (uint64_t)self->capacity.queue_depth);
  for (int i = 0; i < plan->history_count; i++) {
    const slot_history *past = &plan->histories[i];
    self->slots[past->slot].generated = past->count - past->generated_from;
  }
  draw(self);
  await_copies(self, plan->step.awaits);
  self->draft_count = plan->step.draft_count;
  assert_int_in_range(self->draft_count, 0, self->capacity.draft_limit);
  int most = self->capacity.draft_sequences;
  assert_true(!self->draft_count || !most || plan->step.sequence_count <= most);
  step_output *outputs = self->outputs[self->submitted++ % FAKE_DEPTH];
  int tokens = 0, decode_rows = 0;
  for (int i = 0; i < plan->step.sequence_count; i++) {
    const step_sequence *row = &plan->step.sequences[i];
    tokens += row->token_count;
    assert_true(tokens <= self->capacity.step_tokens);
    if (row->kind == ROWS_DECODE) {
      assert_true(!decode_rows || decode_rows == row->token_count);
      decode_rows = row->token_count;
    }
    outputs += run_row(self, row, outputs);
  }
  assert_true(tokens > 0 && decode_rows <= 1 + self->capacity.draft_limit);
}

const step_output *fake_runner_collect(fake_runner *self) {
  assert_true(self->collected < self->submitted);
  if (self->collected + 1 == self->submitted) draw(self);
  return self->outputs[self->collected++ % FAKE_DEPTH];
}
