#include "model/step/batch.h"

#include <assert.h>
#include <string.h>

#include "base/numbers.h"
#include "model/head/refine.h"

// The offset of each array, in bytes.
typedef struct {
  size_t outputs;
  size_t output_rows;
  size_t tokens;
  size_t sequences;
  size_t query_blocks;
  size_t pages;
} layout;

static layout lay_out(const batch *counts) {
  layout at = {0};
  at.output_rows = at.outputs + counts->output_count * sizeof(batch_output);
  at.tokens = at.output_rows + counts->output_count * sizeof(int32_t);
  at.sequences = at.tokens + counts->token_count * sizeof(batch_token);
  at.query_blocks = at.sequences + counts->sequence_count * sizeof(batch_sequence);
  at.pages = at.query_blocks + counts->query_block_count * sizeof(query_block);
  return at;
}

size_t batch_bytes_limit(const runner_capacity *capacity) {
  int rows = capacity->step_tokens;
  batch most = {.token_count = rows,
                .query_block_count = rows,
                .sequence_count = capacity->slots,
                .output_count = rows};
  // The page tables of recurrent states are as long as the neediest rank's. A rank with twice this
  // one's delta heads and half its KV heads needs four times as many pages.
  size_t pages = (size_t)DIVIDE_UP(capacity->context, PAGE_TOKENS) * capacity->pool_count +
                 4 * (size_t)capacity->state_pages * (2 + SNAPSHOT_LIMIT);
  return lay_out(&most).pages + pages * capacity->slots * sizeof(int32_t);
}

void batch_locate(batch *work, uint8_t *device) {
  layout at = lay_out(work);
  work->outputs = (batch_output *)(device + at.outputs);
  work->output_rows = (const int32_t *)(device + at.output_rows);
  work->tokens = (batch_token *)(device + at.tokens);
  work->sequences = (const batch_sequence *)(device + at.sequences);
  work->query_blocks = (const query_block *)(device + at.query_blocks);
  work->pages = (const int32_t *)(device + at.pages);
}

static int filters_of(const step_sequence *from, int vocabulary) {
  const sampling *rules = &from->sampling;
  if (!from->output_count || from->targets || rules->temperature == 0) return 0;
  return (rules->top_k > 0) * FILTER_TOP_K | (rules->top_p < 1) * FILTER_TOP_P |
         uses_top_p_alone(rules, vocabulary) * FILTER_TOP_P_ALONE;
}

static bool needs_all_logits(const step_sequence *from, int vocabulary) {
  return from->output_count && (from->targets || from->top_count || !from->ignores_logprob ||
                                !can_certify(&from->sampling, vocabulary));
}

static int image_end(const step_image *image) {
  return image->first + image->rows * image->columns;
}

static bool has_image_rows(const step_sequence *from) {
  bool found = false;
  for (int i = 0; i < from->image_count; i++) {
    found |= from->images[i].first < from->position + from->token_count &&
             image_end(&from->images[i]) > from->position;
  }
  return found;
}

static batch count(const step *plan, const runner_capacity *capacity) {
  int vocabulary = capacity->vocabulary;
  batch counts = {.sequence_count = plan->sequence_count};
  bool alike = true;
  for (const step_sequence *from = plan->sequences; from < plan->sequences + plan->sequence_count;
       from++) {
    int tokens = from->token_count;
    counts.token_count += tokens;
    counts.decode_count += tokens == 1;
    counts.query_block_count += tokens == 1 ? 0 : DIVIDE_UP(tokens, QUERY_BLOCK_TOKENS);
    counts.longest_query_block = MAX(counts.longest_query_block, MIN(tokens, QUERY_BLOCK_TOKENS));
    if (tokens > 1) counts.longest_context = MAX(counts.longest_context, from->position + tokens);
    counts.output_count += from->output_count;
    counts.filters |= filters_of(from, vocabulary);
    counts.needs_all_logits |= needs_all_logits(from, vocabulary);
    counts.masked |= from->masked && from->output_count;
    counts.has_images |= has_image_rows(from);
    alike &= tokens == plan->sequences->token_count && tokens <= DECODE_ROW_LIMIT;
  }
  counts.sees_ahead = counts.has_images && capacity->images.bidirectional;
  counts.outputs_follow_rows = alike && counts.output_count == counts.token_count;
  counts.repeats = counts.outputs_follow_rows && !counts.has_images;
  if (counts.repeats) counts.longest_context = 0;
  return counts;
}

// Where the next item of each array goes.
typedef struct {
  batch_token *tokens;
  int next_decode;
  int next_prefill;
  batch_sequence *sequences;
  int sequence_count;
  query_block *query_rows;
  batch_output *outputs;
  int32_t *output_rows;
  int output_count;
  int32_t *pages;
  int page_count;
  int result_count;
  int draft_count;
} packer;

// Appends a page table, and returns its offset in `pages`.
static int pack_table(packer *to, const int32_t *pages, int count) {
  memcpy(to->pages + to->page_count, pages, count * sizeof *pages);
  to->page_count += count;
  return to->page_count - count;
}

// Copies the part of each page table that the sequence's rows may see.
static void pack_pages(packer *to, const step_sequence *from, const runner_capacity *capacity,
                       int32_t table[POOL_LIMIT]) {
  int furthest = from->position + from->position_slack + from->token_count +
                 draft_reach(capacity, to->draft_count);
  assert(furthest <= capacity->context);
  for (int pool = 0; pool < capacity->pool_count; pool++) {
    int first = first_page_seen(from->position, capacity->pools[pool].window);
    int end = DIVIDE_UP(furthest, PAGE_TOKENS);
    table[pool] = pack_table(to, from->pages[pool] + first, end - first) - first;
  }
}

static batch_states pack_states(packer *to, const step_states *from, int page_count) {
  batch_states states = {0};
  if (!page_count) return states;
  states.to = pack_table(to, from->to, page_count);
  states.from = from->from == from->to ? states.to : pack_table(to, from->from, page_count);
  for (int i = 0; i < from->snapshot_count; i++) {
    states.positions[i] = from->positions[i];
    states.snapshots[i] = pack_table(to, from->snapshots[i], page_count);
  }
  return states;
}

static void pack_outputs(packer *to, const step_sequence *from, const runner_capacity *capacity,
                         int first_row) {
  int adjustments = sampling_has_penalties(&from->sampling) * ADJUST_PENALTIES |
                    from->biased * ADJUST_BIASES | from->masked * ADJUST_MASK;
  for (int i = 0; i < from->output_count; i++, to->output_count++) {
    int drafts_before = from->targets ? 0 : i;
    to->output_rows[to->output_count] = first_row + from->first_output + i;
    to->outputs[to->output_count] = (batch_output){
        .sampling = from->sampling,
        .slot = from->slot,
        .position = from->position + from->first_output + i + 1,
        .target = from->targets ? from->targets[i] : SAMPLE,
        .adjustments = from->targets ? 0 : adjustments,
        .result = to->result_count,
        .top_count = from->top_count,
        .mask_row = mask_row_of(capacity, from->slot, drafts_before),
        .drafts_before = drafts_before,
        .ignores_logprob = from->ignores_logprob,
    };
    to->result_count += 1 + from->top_count;
  }
}

// For multimodal RoPE, an image takes as many positions as its longer side has tokens.
static void pack_images(const step_sequence *from, const image_capacity *capacity,
                        batch_token *rows) {
  int shift = 0, done = 0, end = from->position + from->token_count;
  for (int i = 0; i < from->image_count && from->images[i].first < end; i++) {
    const step_image *image = &from->images[i];
    for (; from->position + done < image->first; done++) rows[done].rope_shift = shift;
    for (; from->position + done < MIN(image_end(image), end); done++) {
      batch_token *row = &rows[done];
      int index = row->position - image->first;
      row->id = capacity->row_token;
      row->rope_shift = shift - index;
      row->grid_row = index / image->columns;
      row->grid_column = index % image->columns;
      row->keys_ahead = image_end(image) - 1 - row->position;
      row->image_row = 1 + image->cache_row + index;
    }
    assert(!capacity->bidirectional || image_end(image) <= end);
    shift += MAX(image->rows, image->columns) - image->rows * image->columns;
  }
  for (; done < from->token_count; done++) rows[done].rope_shift = shift;
}

static void pack_sequence(packer *to, const step_sequence *from, const runner_capacity *capacity) {
  rows_kind kind = from->kind;
  int sample_count = from->targets ? 0 : from->output_count;
  assert(from->slot < capacity->slots && sample_count <= 1 + capacity->draft_limit);
  assert(kind == ROWS_DECODE ? sample_count == from->token_count : sample_count <= 1);
  int *next_row = from->token_count == 1 ? &to->next_decode : &to->next_prefill;
  int first_output = to->output_count;
  batch_token token = {.slot = from->slot, .sequence = to->sequence_count++};
  pack_pages(to, from, capacity, token.table);
  pack_outputs(to, from, capacity, *next_row);
  batch_states states = pack_states(to, &from->states, capacity->state_pages);
  to->sequences[token.sequence] =
      (batch_sequence){kind,         from->slot,   *next_row,        from->token_count,
                       first_output, sample_count, to->result_count, from->next_token,
                       states};
  if (sample_count) to->result_count += to->draft_count;
  for (int i = 0; i < from->token_count; i++, ++*next_row) {
    token.id = kind == ROWS_PREFILL ? from->tokens[i] : 0;
    token.position = from->position + i;
    to->tokens[*next_row] = token;
    if (from->token_count > 1 && i % QUERY_BLOCK_TOKENS == 0) {
      *to->query_rows++ = (query_block){*next_row, MIN(QUERY_BLOCK_TOKENS, from->token_count - i)};
    }
  }
  if (from->image_count) {
    pack_images(from, &capacity->images, to->tokens + *next_row - from->token_count);
  }
}

size_t batch_pack(const step *plan, const runner_capacity *capacity, uint8_t *host, uint8_t *device,
                  batch *out) {
  *out = count(plan, capacity);
  assert(out->token_count > 0 && out->token_count <= capacity->step_tokens);
  batch_locate(out, device);

  layout at = lay_out(out);
  packer to = {
      .tokens = (batch_token *)(host + at.tokens),
      .next_prefill = out->decode_count,
      .sequences = (batch_sequence *)(host + at.sequences),
      .query_rows = (query_block *)(host + at.query_blocks),
      .outputs = (batch_output *)(host + at.outputs),
      .output_rows = (int32_t *)(host + at.output_rows),
      .pages = (int32_t *)(host + at.pages),
      .draft_count = plan->draft_count,
  };
  for (int i = 0; i < plan->sequence_count; i++) pack_sequence(&to, &plan->sequences[i], capacity);
  out->result_count = to.result_count;
  return at.pages + to.page_count * sizeof(int32_t);
}
