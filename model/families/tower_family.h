// Helpers for describing a family's vision tower. The loader's config is the vision config.
#pragma once

#include "model/families/family.h"
#include "model/families/towers.h"

typedef struct {
  loader from;
  const model_description *text;
  const json_t *text_config;
  const image_processor *processor;
  bool converted;  // to GGUF, which lays some tensors out differently
  vision_tower *tower;
} tower_loader;

void describe_gemma4_tower(tower_loader *self);
void describe_gemma4_unified_tower(tower_loader *self);
void describe_qwen3_5_tower(tower_loader *self);

enum { TOWER_WIDTH_LIMIT = 1 << 14, TOWER_POSITION_LIMIT = 1 << 16 };

// Refuses a size that differs from the image processor's, and returns the processor's.
int tower_agreed_size(loader *from, const char *key, int absent, int processor_size);

layer_norm load_layer_norm(loader *from, const char *name, int length);

// Moves to layer `index`'s scope, after `root`, and returns the layer.
layer_description *enter_tower_layer(loader *from, const char *root, const char *list, int index);

// Bidirectional attention over an image, with 2D RoPE: half of the pairs rotate by each of a
// patch's coordinates.
attention_spec tower_attention(loader *from, int heads, int head_size, double theta,
                               bool rows_first);
