// Holds a call's tokens to its grammar.
//
// A guide's state is a function of the grammar and the tokens generated, so a stream that moves to
// another worker goes on where it was. Guides are made on threads of their own, since a new
// grammar can take seconds, and then belong to the engine's.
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
} guide_options;

guide_maker *guide_maker_create(const guide_options *options);

// First makes the guides that it owes.
void guide_maker_destroy(guide_maker *self);

bool call_needs_guide(const call *incoming);

// `done` runs on one of the maker's threads, and gets NULL with a failure.
typedef void guide_callback(void *context, guide *made, const status *result);
void guide_make(guide_maker *maker, const call *incoming, guide_callback *done, void *context);

// Accepts NULL.
void guide_destroy(guide *self);

// The tokens that may come next, as `runner_set_mask` takes them. The address never changes.
const uint32_t *guide_mask(const guide *self);

MUST_USE status guide_advance(guide *self, int32_t token);
