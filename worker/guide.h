// A guide makes the token masks that keep one call within its grammar. A guide maker has what all
// guides share: the grammar compiler and a thread pool.
//
// A guide's state is a function of the grammar and the tokens generated, so a stream that moves to
// another worker goes on where it was. A compile or a mask can take seconds, so both are done on
// the thread pool. While a guide is at work, only `guide_mask` may be called on it.
#pragma once

#include "rpc/inference.h"
#include "text/language.h"

typedef struct guide guide;
typedef struct guide_maker guide_maker;

// What these point to must outlive the maker.
typedef struct {
  const language *lang;           // NULL: it is read from the files, when it is first needed
  const named_files *text_files;  // may be NULL
  int vocabulary_size;
  const int32_t *end_tokens;
  int end_token_count;
  const int32_t *suppressed_tokens;  // which no grammar allows
  int suppressed_count;
} guide_options;

guide_maker *guide_maker_create(const guide_options *options);

// Waits for the work that is queued.
void guide_maker_destroy(guide_maker *self);

bool call_needs_guide(const call *incoming);

// Runs on one of the maker's threads, whenever the guide has a new mask or has failed.
typedef void guide_callback(void *context, const status *result);

// The call must outlive the guide, whose work stops soon after the call is cancelled.
guide *guide_create(guide_maker *maker, const call *incoming, guide_callback *done, void *context);

// Accepts NULL.
void guide_destroy(guide *self);

// Both return at once, and the callback follows. `start` compiles the grammar and makes the first
// mask. `advance` makes the mask that follows `tokens`, and one more after each draft that the
// grammar allows. It copies both lists.
void guide_start(guide *self);
void guide_advance(guide *self, const int32_t *tokens, int count, const int32_t *drafts,
                   int draft_count);

// The tokens that may come next, as `runner_set_masks` takes them. The address never changes.
const uint32_t *guide_mask(const guide *self);
int guide_mask_count(const guide *self);
