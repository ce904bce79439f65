// What a GGUF file's name says: which part of a split model it is, or that it is a companion file,
// such as a vision tower.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Of a name such as "model-00002-of-00003.gguf". Any other is part 1 of 1.
typedef struct {
  int stem_length;  // of what the names of all the parts begin with: "model"
  int number;
  int count;
} gguf_part;

gguf_part gguf_part_of(const char *name);

// The name of another part of the same model. The caller frees it.
char *gguf_part_name(const char *name, int number);

// Whether the file is a whole language model or the first part of one.
bool gguf_starts_model(const char *name);

// Picks the vision tower's file among `names`: BF16, else F16, else F32, else any. NULL if there is
// none, or if the towers' names differ in more than the type.
const char *gguf_choose_tower(const char *const *names, size_t count);
