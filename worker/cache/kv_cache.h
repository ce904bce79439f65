// The KV pages of all sequences, and the prefix cache that outlives them.
//
// A page's key is SHA-256 of the key before it, its own tokens and the media that start in it. The
// chain starts from the prompt's scope. So equal keys mean equal prompts from position 0 on.
//
// In a pool with a sliding window, a sequence holds only the pages that it still sees, and can
// resume only where a whole window is cached. The windows at a prompt's end, at a call's end and at
// every SNAPSHOT_TOKENS are snapshots (#), which are evicted later than the pages between them (.):
//
//     pages   . . . . # # # . . . . . # # # . . # # # . . . # # #
//                          4096            8192      prompt      end
//
// With recurrent layers a sequence can resume only at a snapshot of their state (state_table.h).
// If pages are free, one is taken:
//   - PROMPT_TAIL_TOKENS or a little more before a prompt's end. That is before a chat's generation
//     prompt, so it also serves a next turn whose template has dropped this one's reasoning;
//   - where a prompt diverges from the cached pages, as the next one may diverge there too;
//   - at every SNAPSHOT_TOKENS;
//   - at every REPLY_SNAPSHOT_TOKENS after the prompt, each in place of the one before.
//
// The host tier (host_tier.h) saves the pages of full attention, and snapshots. Of the periodic
// snapshots, at every SNAPSHOT_TOKENS, it saves only a prompt's last and any that a sequence has
// resumed from. All of them together would take more room than the prompt's pages.
#pragma once

#include "model/state/kv_plan.h"
#include "worker/cache/state_table.h"

enum { SNAPSHOT_TOKENS = 4096, PROMPT_TAIL_TOKENS = 16, REPLY_SNAPSHOT_TOKENS = 256 };

typedef struct {
  runner_capacity capacity;
  page_pool *pools[POOL_LIMIT];
  host_tier *tier;
} kv_cache;

// One sequence's pages.
typedef struct {
  scoped_prompt prompt;  // its tokens may be appended to in place

  // By the page's index in the sequence. It holds those from `first` up to `end`.
  int32_t *pages[POOL_LIMIT];
  int first[POOL_LIMIT];
  int end;
  int published;  // pages before this one have been published or found

  tier_user user;
  bool is_loading;   // the copies that `kv_cache_attach` needed have not all ended
  int loaded_pages;  // that it brought from the host tier, in all pools

  page_key *chain;  // the scope, then the key of each page
  int key_count;
  int page_limit;

  // With recurrent layers. The numbers are positions, or 0 for none.
  state_table state;
  int furthest;         // the furthest that its steps so far can reach
  int divergence;       // where its prompt diverges from the cached pages
  int latest_snapshot;  // the latest that it has resumed from, or has taken pages for
  int prompt_snapshot;  // the latest within its prompt that it has used or published
  int reply_snapshot;   // likewise, after its prompt
} page_table;

void kv_cache_init(kv_cache *self, const runner_capacity *capacity);
void kv_cache_deinit(kv_cache *self);

// The share of pages that sequences hold, in the fullest pool.
double kv_cache_usage(const kv_cache *self);

// The cache's capacity in tokens.
uint64_t kv_cache_tokens(const runner_capacity *capacity);

// A number of pages in each pool.
typedef struct {
  int pages[POOL_LIMIT];
} page_counts;

// Adds the further pages that a table will need while it computes its first `length` tokens.
void kv_cache_count_needed(const kv_cache *self, const page_table *table, int length,
                           page_counts *needed);

// Whether a sequence with an empty table could start: take up to `limit` tokens from the cache,
// compute the rest of `length`, and still leave `kept` pages free. Cached pages that other
// sequences hold cost it nothing.
bool kv_cache_has_room(const kv_cache *self, page_table *table, int limit, int length,
                       page_counts kept);

// An empty table for a sequence that will reach at most `length_limit` tokens.
void page_table_init(page_table *table, const scoped_prompt *prompt, int length_limit);
void page_table_deinit(page_table *table);

// What `kv_cache_attach` would return now.
int kv_cache_match(const kv_cache *self, page_table *table, int limit);

// Fills an empty table with the longest cached prefix of at most `limit` tokens in either tier,
// and returns its length.
int kv_cache_attach(kv_cache *self, page_table *table, int limit);

// Gives the table pages for the first `length` tokens. Takes none and returns false if it can't.
bool kv_cache_extend(kv_cache *self, page_table *table, int length);

// Sets `rows->states` for the table's next step: its recurrent state, and pages for the snapshots
// that the step may write. Does nothing for a model without recurrent layers.
void kv_cache_queue(kv_cache *self, page_table *table, step_sequence *rows);

// The steps that compute the first `length` tokens have ended: publishes the pages that they
// filled, and releases those that no later step sees.
void kv_cache_advance(kv_cache *self, page_table *table, int length);

// Empties a table that no step under way uses.
void kv_cache_detach(kv_cache *self, page_table *table);
