// The images of a session's list of tokens, and what makes them valid for a model.
//
// They are kept as a sheaf.v1.Tokens that has no ids, or NULL if there is none. Copies share the
// files (rpc/message.h).
#pragma once

#include "image/processor.h"
#include "rpc/inference.h"

typedef Sheaf__V1__Tokens session_images;

// Accepts NULL.
session_images *session_images_copy(const session_images *self);

// The room that they take in a store, counted in tokens. Accepts NULL.
size_t session_images_tokens(const session_images *self);

// The images of `before`, which may be NULL, that lie in its first `kept` tokens, then those of
// `appended` with their positions shifted. `*out` starts NULL, and needs freeing even after a
// failure.
MUST_USE status session_images_join(const session_images *before, size_t kept,
                                    const Sheaf__V1__Tokens *appended, session_images **out);

// Refuses images that the model does not take, or that are past a limit.
MUST_USE status check_image_totals(const image_processor *processor, image_totals totals);

// Also refuses images that do not lie, in order, over runs of placeholders.
MUST_USE status check_images(const image_processor *processor, const Sheaf__V1__Tokens *whole);

// The error for an image, from a session or an earlier Tokenize, that another processor has sized.
#define IMAGE_MISFIT               \
  failure(STATUS_INVALID_ARGUMENT, \
          "it was sized for other settings of the model: send the chat again")
