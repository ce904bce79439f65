#include "worker/scheduler/image_planner.h"

#include "model/weights/weights.h"

void image_planner_init(image_planner *self, const image_capacity *capacity) {
  *self = (image_planner){.capacity = *capacity};
  image_cache_init(&self->cache, capacity->cache_rows);
}

void image_planner_deinit(image_planner *self) {
  image_planner_begin_step(self);
  image_cache_deinit(&self->cache);
  free(self->requests.items);
  free(self->encodings.items);
}

void image_planner_begin_step(image_planner *self) {
  for (size_t i = 0; i < self->encodings.count; i++) free((void *)self->encodings.items[i].pixels);
  self->encodings.count = 0;
  self->work = (step_work){0};
  self->cache.round++;
}

// ---- The images that a prompt is about to need

static image_key key_of(const sequence *seq, int index) {
  const prompt_media *media = &seq->media[index];
  return (image_key){seq->table.prompt.scope, media->content, media->rows, media->columns};
}

static int end_of(const sequence *seq, int index) {
  return seq->media[index].first + seq->media[index].count;
}

// The images that overlap the sequence's next `tokens` tokens.
static index_range images_within(const sequence *seq, int tokens) {
  int count = seq->table.prompt.media_count, first = 0;
  while (first < count && end_of(seq, first) <= seq->queued) first++;
  int end = first;
  while (end < count && seq->media[end].first < seq->queued + tokens) end++;
  return (index_range){first, end - first};
}

// A prompt keeps no image after the first that the cache lacks. So whatever it keeps it can use
// without more room, and prompts can't deadlock over the cache.
void image_planner_keep(image_planner *self, const sequence *running, int step_tokens) {
  if (!sequence_prompt_tokens_ready(running)) return;
  index_range near = images_within(running, step_tokens);
  for (int i = near.first; i < near.first + near.count; i++) {
    image_key key = key_of(running, i);
    if (!image_cache_keep(&self->cache, &key)) return;
  }
}

void image_planner_drop_unkept(image_planner *self) {
  if (!self->encoding || self->encoding->kept_in == self->cache.round) return;
  image_cache_remove(&self->cache, self->encoding);
  self->encoding = NULL;
}

static void ask_for_pixels(image_planner *self, const sequence *seq, index_range near) {
  for (int i = near.first; i < near.first + near.count; i++) {
    image_key key = key_of(seq, i);
    if (image_cache_keep(&self->cache, &key)) continue;
    if (!image_cache_add(&self->cache, &key)) return;
    ARRAY_PUSH(&self->requests, (pixel_request){seq->owner, i, key});
  }
}

void image_planner_give_pixels(image_planner *self, const image_key *key, uint8_t *pixels) {
  cached_image *image = image_cache_find(&self->cache, key);
  if (!image || image->pixels || image->queued_pieces) {
    free(pixels);
  } else if (pixels) {
    image->pixels = pixels;
  } else {
    image_cache_remove(&self->cache, image);
  }
}

// ---- Encoding

static int pieces_left(const image_planner *self, const cached_image *image) {
  return image_piece_count(&self->capacity, image->key.rows * image->key.columns) -
         image->queued_pieces;
}

// Queues as many of the image's pieces as there is time for beside `rows_before`, and returns
// whether that completes it. Whatever the prices say, a step takes at most the patches of one full
// chunk through all the tower's layers, just as `step_tokens` bounds its rows.
static bool encode(image_planner *self, const pace *prices, prompt_budget *budget,
                   const step_work *rows_before, cached_image *image) {
  const image_capacity *capacity = &self->capacity;
  int tokens = image->key.rows * image->key.columns, patches = tokens * capacity->token_patches;
  int piece_patches = DIVIDE_UP(patches, image_chunk_count(capacity, tokens));
  double room =
      (double)capacity->chunk_patches * capacity->layers - self->work.amounts[WORK_PATCHES];
  int wanted = MIN(pieces_left(self, image), (int)(room / piece_patches));
  int count = pace_spend_on_pieces(prices, budget, rows_before, piece_patches, patches, wanted);
  if (!count) return false;
  ARRAY_PUSH(&self->encodings,
             (step_encoding){image->key.rows, image->key.columns, image->first_row,
                             image->queued_pieces, count, image->pixels});
  step_work_add_patches(&self->work, (double)count * piece_patches, patches);
  image->pixels = NULL;
  image->queued_pieces += count;
  self->encoding = pieces_left(self, image) ? image : NULL;
  self->encoded_images += !self->encoding;
  return !self->encoding;
}

// Encodes the images that the prompt is about to reach. Returns how many of its tokens come before
// the first that is still not encoded.
static int encode_in_order(image_planner *self, const pace *prices, prompt_budget *budget,
                           sequence *seq, bool *ran_out) {
  index_range near = images_within(seq, budget->tokens);
  for (int i = near.first; i < near.first + near.count; i++) {
    int before = MAX(seq->media[i].first - seq->queued, 0);
    image_key key = key_of(seq, i);
    cached_image *image = image_cache_find(&self->cache, &key);
    if (!image || (!image->pixels && !image->queued_pieces)) return before;
    step_work rows = {0};
    if (before) step_work_add(&rows, ROWS_PREFILL, seq->queued, before);
    while (pieces_left(self, image)) {
      *ran_out = !encode(self, prices, budget, &rows, self->encoding ? self->encoding : image);
      if (*ran_out) return before;
    }
    seq->images[i].cache_row = image->first_row;
  }
  return sequence_prompt_tokens_ready(seq);
}

// With bidirectional attention a chunk can't end inside an image, so it is cut back to the image's
// start. If that leaves nothing, it takes the whole image as the step's first work, or else waits
// for a later step.
static int keep_images_whole(const sequence *seq, int count, bool is_first) {
  index_range near = images_within(seq, count);
  int last = near.first + near.count - 1;
  if (!count || !near.count || end_of(seq, last) <= seq->queued + count) return count;
  int before = seq->media[last].first - seq->queued;
  return before > 0 ? before : is_first ? end_of(seq, last) - seq->queued : 0;
}

int image_planner_spend(image_planner *self, const pace *prices, prompt_budget *budget,
                        sequence *next) {
  ask_for_pixels(self, next, images_within(next, prices->step_tokens));
  bool ran_out = false;
  int ready = encode_in_order(self, prices, budget, next, &ran_out);
  prompt_budget trial = *budget;
  int count = ready ? pace_spend(prices, &trial, next->queued, ready) : 0;
  if (self->capacity.bidirectional) count = keep_images_whole(next, count, !budget->spent_seconds);
  if (count) pace_pay(prices, budget, next->queued, count);
  if (ran_out || count < ready) budget->tokens = 0;
  return count;
}
