// Prompts with images, from a seed, on a model of the runner's image cache and tower.
#include "base/memory.h"
#include "tests/support/check.h"
#include "worker/scheduler/scheduler.h"

enum { CALLS = 40, IMAGES = 4, TOKEN_LIMIT = 150, CACHE_ROWS = 330, CONTEXT = 2048, STEP = 64 };

typedef struct {
  sequence *seq;  // NULL unless the scheduler has it
  int tenant;
  prompt_media media[IMAGES];
  int tokens_seen;
} caller;

typedef struct {
  uint64_t seed;
  runner_capacity capacity;
  scheduler *subject;
  caller callers[CALLS];
  int live_count;
  ARRAY(pixel_request) loads;
  int load_count;

  int rows[CACHE_ROWS];  // the mark of the image that each holds, or 0
  int encoding_mark, next_piece;
  double step_seconds[QUEUE_DEPTH_LIMIT];
  int under_way;
  double longest_with_streams;
} world;

// What its pixels say: whose image it is, and which.
static uint8_t mark_of(const caller *owner, int index) {
  return 1 + owner->tenant + 2 * owner->media[index].content.bytes[0];
}

static void begin(world *self, uint64_t seed, bool bidirectional, int pages, double gap_seconds) {
  *self = (world){.seed = seed};
  self->capacity = (runner_capacity){
      .slots = 6,
      .context = CONTEXT,
      .step_tokens = STEP + bidirectional * TOKEN_LIMIT,
      .queue_depth = 2,
      .pool_count = 1,
      .pools = {{.page_count = pages}},
      .images = {TOKEN_LIMIT, CACHE_ROWS, .token_patches = 400, .chunk_patches = 25600, .layers = 3,
                 .bidirectional = bidirectional}};
  self->subject =
      scheduler_create(&self->capacity, &(scheduler_options){.gap_seconds = gap_seconds});
}

static void end(world *self) {
  scheduler_destroy(self->subject);
  free(self->loads.items);
}

// `text` makes its first token, and so decides whether the prefix cache has the rest.
static void add(world *self, int index, int tenant, int text, const int *pictures, int count,
                int max_tokens) {
  static int32_t tokens[CONTEXT];
  caller *own = &self->callers[index];
  *own = (caller){.tenant = tenant};
  int length = tokens[0] = text;
  for (int i = 0; i < count; i++) {
    int rows = 1 + pictures[i] * 7 % 10, columns = 15 - pictures[i] % 15;
    own->media[i] = (prompt_media){length, rows * columns, {{pictures[i]}}, rows, columns};
    length += rows * columns + 1 + pictures[i] % 3;
  }
  const char *name = tenant ? "b" : "a";
  scoped_prompt prompt = {prompt_scope(&(scope_parts){"", "", .tenant = name}), tokens, length,
                          own->media, count};
  own->seq = scheduler_add(
      self->subject,
      &(sequence_request){own, name, .prompt = prompt, .max_tokens = max_tokens,
                          .rules.sampling = {.seed = index, .repetition_penalty = 1}});
  self->live_count++;
}

// Returns the seconds that they take.
static double run_pieces(world *self, const step_encoding *pieces) {
  int tokens = pieces->rows * pieces->columns;
  const image_capacity *capacity = &self->capacity.images;
  if (pieces->first_piece == 0) {
    self->encoding_mark = *pieces->pixels;
    self->next_piece = 0;
  }
  assert_int_equal(pieces->first_piece, self->next_piece);
  self->next_piece += pieces->piece_count;
  assert_int_in_range(self->next_piece, 1, image_piece_count(capacity, tokens));
  assert_int_in_range(pieces->cache_row, 0, CACHE_ROWS - tokens);
  for (int i = 0; self->next_piece == image_piece_count(capacity, tokens) && i < tokens; i++) {
    self->rows[pieces->cache_row + i] = self->encoding_mark * TOKEN_LIMIT + i;
  }
  double patches = tokens * capacity->token_patches;
  return pieces->piece_count * patches / image_chunk_count(capacity, tokens) *
         (1e-7 + 2e-11 * patches);
}

static void check_rows(const world *self, const step_sequence *row) {
  const caller *owner = &self->callers[row->sampling.seed];
  int end = row->position + row->token_count;
  for (int i = 0; i < row->image_count; i++) {
    const step_image *image = &row->images[i];
    int image_end = image->first + image->rows * image->columns;
    for (int at = MAX(image->first, row->position); at < MIN(image_end, end); at++) {
      int index = at - image->first;
      assert_int_equal(self->rows[image->cache_row + index],
                       mark_of(owner, i) * TOKEN_LIMIT + index);
      assert_true(!self->capacity.images.bidirectional || image_end <= end);
    }
  }
}

static bool queue_step(world *self) {
  const step_plan *plan = scheduler_plan(self->subject);
  const pixel_request *requests;
  int count = scheduler_take_pixel_requests(self->subject, &requests);
  ARRAY_APPEND(&self->loads, requests, count);
  self->load_count += count;
  if (!plan) return false;
  double seconds = 2e-3;
  int rows = 0;
  bool has_streams = false;
  for (int i = 0; i < plan->step.encoding_count; i++) {
    seconds += run_pieces(self, &plan->step.encodings[i]);
  }
  for (int i = 0; i < plan->step.sequence_count; i++) {
    check_rows(self, &plan->step.sequences[i]);
    rows += plan->step.sequences[i].token_count;
    has_streams |= plan->step.sequences[i].kind == ROWS_DECODE;
  }
  assert_true(rows <= self->capacity.step_tokens);
  seconds += 4e-5 * rows;
  if (has_streams) self->longest_with_streams = MAX(self->longest_with_streams, seconds);
  self->step_seconds[self->under_way++] = seconds;
  return true;
}

static void end_step(world *self) {
  static const step_output outputs[STEP];
  const sequence_report *reports;
  int count = scheduler_complete(self->subject, outputs, self->step_seconds[0], &reports);
  self->step_seconds[0] = self->step_seconds[--self->under_way];
  for (int i = 0; i < count; i++) {
    caller *owner = reports[i].owner;
    owner->tokens_seen += reports[i].output_count;
    if (reports[i].outcome == OUTCOME_RUNNING) continue;
    owner->seq = NULL;
    self->live_count--;
  }
}

// Ends a random load. It fails if its call has gone.
static void end_load(world *self) {
  int index = random_below(&self->seed, (int)self->loads.count);
  pixel_request request = self->loads.items[index];
  self->loads.items[index] = self->loads.items[--self->loads.count];
  const caller *owner = request.owner;
  uint8_t mark = mark_of(owner, request.index);
  scheduler_give_pixels(self->subject, &request.key, owner->seq ? duplicate(&mark, 1) : NULL);
}

static void tick(world *self) {
  while (queue_step(self)) continue;
  assert_true(self->under_way || self->loads.count || !self->live_count);
  bool ends_load = self->loads.count && (!self->under_way || random_below(&self->seed, 3) == 0);
  if (ends_load) end_load(self);
  if (self->under_way) end_step(self);
}

static void run_all(world *self) {
  for (int ticks = 0; self->live_count || self->under_way || self->loads.count; ticks++) {
    assert_true(ticks < 20000);
    tick(self);
  }
}

static uint64_t encoded(const world *self) {
  return scheduler_get_stats(self->subject).encoded_images;
}

TEST(an_image_is_decoded_and_encoded_once_for_each_tenant) {
  world self;
  begin(&self, 1, true, 200, 0.02);
  for (int i = 0; i < 3; i++) add(&self, i, 0, 1 + i, (int[]){3, 4, 3}, 3, 2);
  run_all(&self);
  assert_true(encoded(&self) == 2 && self.load_count == 2);
  add(&self, 3, 0, 9, (int[]){4}, 1, 2);
  run_all(&self);
  assert_int_equal(encoded(&self), 2);
  add(&self, 4, 1, 9, (int[]){4}, 1, 2);
  run_all(&self);
  assert_int_equal(encoded(&self), 3);
  end(&self);
}

TEST(images_that_the_prefix_cache_covers_are_not_asked_for) {
  world self;
  begin(&self, 1, false, 200, 0.02);
  const int pictures[] = {17, 31, 7, 1};  // more than the image cache holds
  add(&self, 0, 0, 1, pictures, 3, 1);
  run_all(&self);
  add(&self, 1, 0, 1, pictures, 4, 1);
  run_all(&self);
  assert_int_equal(self.load_count, 4);
  end(&self);
}

// The tower takes 0.23 s for it, in pieces of 0.026 s.
TEST(a_stream_keeps_its_pace_beside_a_large_image) {
  world self;
  begin(&self, 1, false, 200, 0.04);
  add(&self, 0, 0, 1, NULL, 0, 1000);
  tick(&self);
  add(&self, 1, 0, 2, (int[]){17}, 1, 1);
  while (self.callers[1].seq) tick(&self);
  assert_true(self.longest_with_streams < 0.04 && self.callers[0].tokens_seen > 8);
  end(&self);
}

TEST(every_row_gets_its_own_image_and_every_call_ends) {
  uint64_t preemptions = 0;
  for (uint64_t seed = 0; seed < 60; seed++) {
    world self;
    begin(&self, seed, seed % 2, seed % 3 ? 26 : 200, seed % 5 ? 0.03 : 0);
    for (int next = 0; next < CALLS; tick(&self)) {
      int event = random_below(&self.seed, 12), pictures[IMAGES];
      for (int i = 0; i < IMAGES; i++) pictures[i] = random_below(&self.seed, 20);
      caller *other = &self.callers[random_below(&self.seed, CALLS)];
      if (event < 2) {
        add(&self, next++, event, 1 + 30 * random_below(&self.seed, 2), pictures,
            random_below(&self.seed, IMAGES + 1), 1 + random_below(&self.seed, 150));
      } else if (event == 2 && other->seq) {
        scheduler_cancel(self.subject, other->seq);
        other->seq = NULL;
        self.live_count--;
      }
    }
    run_all(&self);
    preemptions += scheduler_get_stats(self.subject).preemptions;
    end(&self);
  }
  assert_true(preemptions > 20);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(an_image_is_decoded_and_encoded_once_for_each_tenant),
      cmocka_unit_test(images_that_the_prefix_cache_covers_are_not_asked_for),
      cmocka_unit_test(a_stream_keeps_its_pace_beside_a_large_image),
      cmocka_unit_test(every_row_gets_its_own_image_and_every_call_ends),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
