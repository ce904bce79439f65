// What the drafters that have weights share: how they load (load.c), and the parts of their passes
// (passes.c).
#pragma once

#include "model/drafters/drafters.h"
#include "model/families/family.h"
#include "model/head/narrow.h"
#include "model/run/forward.h"

enum { TAP_LIMIT = 16 };

// The start of each kind's own struct.
typedef struct {
  drafter base;
  drafter_source from;

  // Its `vocabulary` is its head's rows. A NULL embedding or head is the target's.
  model_description stored;  // owns what was loaded
  model_description model;   // the same, with the matrices that are placed
  ARRAY(matrix *) matrices;
  ARRAY(matrix *) rounded;
  sharder cutter;
  void *owned;        // NULL, or one more allocation of the kind's own, freed with the drafter
  vector *token_map;  // NULL: its head has a row for each of the target's tokens

  // NULL, or scores clusters of tokens. Only those of the best clusters may be drafted.
  matrix *centroids;
  vector *cluster_map;
  int kept_clusters;

  // A tap is a read of the target's residual stream, after `taps[i]` layers. Its norm may be NULL.
  int tap_count;
  int taps[TAP_LIMIT];
  vector *tap_norms[TAP_LIMIT];
  vector *joint_tap_norm;  // NULL, or one norm over all taps, concatenated

  // Of the step being recorded.
  void *tapped;  // the taps, concatenated: operands, or floats if there is a joint norm
  batch shifted_rows, rows, single_rows;
  draft_rows_op made;
} trained;

typedef struct {
  size_t size_bytes;  // of its struct

  // Whether the checkpoint holds one of this kind.
  bool (*matches)(const checkpoint *source);

  // Describes `self->stored`, and sets `self->base` but for its model.
  void (*describe)(trained *self, loader *from);

  // Calls `trained_round` for the matrices that load.c does not find in the layers or the head.
  void (*round)(trained *self);
} trained_kind;

// ---- Loading

// Refuses a size that differs from the target's.
void require_equal(loader *from, const char *key, int own, int targets);

// Flattens the config's sections, and reads the sizes of a drafter as wide as its target.
void trained_describe_sizes(trained *self, loader *from);

// Loads the final norm, and the drafter's own embedding and head if it has them.
void trained_describe_ends(trained *self, loader *from);

// Replaces the taps by those that a key lists, if the config has it, each plus `offset`.
void trained_read_taps(trained *self, loader *from, const char *key, int offset);

// A tensor of any shape, as a vector.
vector *load_flat(loader *from, const char *name, int length);

// Reads a tensor of `count` I32 or I64 values, which the caller frees. NULL if there is none.
int64_t *read_integers(loader *from, const char *name, int count);

// Replaces a matrix with a copy quantized as `how` says, unless it already has as few bits.
void trained_round(trained *self, matrix **weights, narrowing how);

// Takes a matrix off the list of those that are placed.
void trained_drop(trained *self, const matrix *weights);

// ---- Recording

// The `tap` function of every trained drafter (drafter.h).
void trained_tap(drafter *base, pass *target, int layers_done);

// Sets the pass's residual stream to `weights` times the taps. The pass has the target's rows.
void trained_project_taps(trained *self, pass *context, const matrix *weights);

// Each begins a pass, and records the operation that makes its rows. `trained_begin` has the rows
// of `draft_rows_op`, `trained_begin_single` one row for each of those sequences, and
// `trained_begin_shifted` the rows of `shift_rows_op`.
pass trained_begin(trained *self, const pass *target, draft_rows_op shape);
pass trained_begin_single(trained *self, const pass *own);
pass trained_begin_shifted(trained *self, const pass *target);

void trained_embed(const trained *self, const pass *target, const batch *rows, float *hidden);

// [N(embedding) ; state] for each of the pass's rows. Both are as wide as the target.
const operand *trained_join(const trained *self, const pass *target, pass *p,
                            const vector *embedding_norm, gather_part state);

// Copies rows that are as wide as the pass's residual stream.
void trained_gather(pass *p, gather_part from, float *to);

// Adds a block's result to the residual stream.
void trained_add(pass *p, add_norm_branch result);

// Records the head's product, and returns a `choose_draft_op` on its sums for the caller to finish.
choose_draft_op trained_score(trained *self, pass *own, const operand *normalized);

// Records the search for each row's floor: see `find_floors_op`.
const float *trained_find_floors(pass *own, const float *sums, int width, int count);

// Records the head and the choice of draft number `draft`, for a drafter with one row for each
// sequence. That row then takes the draft as its token.
void trained_choose_next(trained *self, pass *own, const operand *normalized, int draft);
