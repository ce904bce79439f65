// A checkpoint on disk: named tensors and config keys, whatever the container.
//
// Every container presents Hugging Face's tensor names and config. Opening maps the files and
// checks their structure, and reads no weights. An open checkpoint is immutable, so any thread may
// use it. All that it points to stays valid until it is closed.
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/map.h"
#include "base/memory.h"
#include "checkpoint/tensor.h"

// A JSON object, and the path of the file that it came from. Both are NULL if there is none.
typedef struct {
  json_t *keys;
  const char *file;
} document;

// The values of a GGUF file's "tokenizer.ggml.token_type".
enum { GGUF_TOKEN_NORMAL = 1, GGUF_TOKEN_UNKNOWN, GGUF_TOKEN_CONTROL, GGUF_TOKEN_USER_DEFINED };

typedef struct {
  char *path;
  document config;
  document generation;    // generation_config.json
  document quantization;  // the quantizer's settings, from the config or from a file beside it
  document gguf;          // all of a GGUF file's keys, such as "tokenizer.ggml.tokens"
  mapped_file tokenizer;  // tokenizer.json; its `bytes` are NULL if there is none
  ARRAY(tensor) tensors;

  map tensors_by_key;
  ARRAY(mapped_file) files;
} checkpoint;

// `path` is a folder of safetensors, a GGUF file (any part of a split one), or a folder that holds
// one GGUF model. A failure names the file, and the tensor or key.
MUST_USE status checkpoint_open(const char *path, checkpoint **out);

// Opens an mmproj file, which holds the vision tower of a GGUF model.
MUST_USE status checkpoint_open_tower(const char *path, checkpoint **out);

// The path of the mmproj file beside a GGUF model, or at the top of its snapshot in the hub's
// cache, which the caller frees. It is NULL if there is none. Fails if those of several models are
// there.
MUST_USE status checkpoint_find_tower(const checkpoint *model, char **out_path);

// Accepts NULL.
void checkpoint_close(checkpoint *self);

// The tensor with this Hugging Face name, or NULL.
const tensor *checkpoint_find(const checkpoint *self, const char *key);
