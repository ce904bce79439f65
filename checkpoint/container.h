// What the readers of containers share. Each fills a checkpoint that is not yet indexed, and may
// leave it half built on failure.
#pragma once

#include <glob.h>

#include "checkpoint/checkpoint.h"

// Maps a file for as long as the checkpoint lives, and makes it part of the fingerprint.
MUST_USE status checkpoint_map(checkpoint *self, const char *path, mapped_file *out);

// The files of a folder whose names match a pattern, in order. Release them with `globfree`.
glob_t list_files(const char *folder, const char *pattern);

// Adds the tensors of some safetensors files.
MUST_USE status safetensors_read(checkpoint *self, char *const *paths, size_t count);

// Reads the configs, the tokenizer and the safetensors of a folder laid out as on Hugging Face.
MUST_USE status folder_read(checkpoint *self);

// Reads the keys and tensors of a GGUF file, and of the other parts if it is one of several.
MUST_USE status gguf_read(checkpoint *self, const char *path);

// Gives a GGUF checkpoint the config and the tensor keys that it would have on Hugging Face.
MUST_USE status gguf_translate(checkpoint *self);

// The same for an mmproj file, which holds a vision tower.
MUST_USE status gguf_translate_tower(checkpoint *self);

// The tensor with this name in its file, or NULL.
const tensor *gguf_find_stored(const checkpoint *self, const char *name);

// Helpers of `gguf_translate`. They return a tensor's Hugging Face name and the generation config,
// which the caller owns.
char *gguf_tensor_key(const char *architecture, const char *name);
json_t *gguf_generation(const json_t *keys);
