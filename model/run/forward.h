// The parts of a decoder's forward pass, in order. Each records operations on a pass.
#pragma once

#include "model/run/pass.h"

// Sets the residual stream to the embedding of the batch's tokens.
void forward_embedding(pass *p);

// Puts encoded images in the place of their tokens' embeddings.
void forward_images(pass *p);

// Walks the blocks of layers `first` to `end` - 1.
void forward_layer_range(pass *p, int first, int end);

// Walks the layers' blocks. Returns the residual stream under the final norm.
const operand *forward_layers(pass *p);

// The same for a pass that only `forward_outputs` reads. Where few rows have an output, as in a
// prompt, the others stop after the last block that stores state, and it returns NULL.
const operand *forward_layers_for_outputs(pass *p);

// Records the head and the sampling for the batch's outputs. With `refines`, it scans the head's
// 8-bit copy, and appends one more result, whose `token` is the number of rows refined.
void forward_outputs(pass *p, const operand *normalized, bool refines);
