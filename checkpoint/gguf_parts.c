#include "checkpoint/gguf_parts.h"

#include <fnmatch.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

gguf_part gguf_part_of(const char *name) {
  const char *end = name + strlen(name);
  if (fnmatch("*-" NUMBER "-of-" NUMBER ".gguf", name, 0) != 0) {
    if (fnmatch("*.gguf", name, 0) == 0) end -= strlen(".gguf");
    return (gguf_part){(int)(end - name), 1, 1};
  }
  const char *tail = end - strlen("-00002-of-00003.gguf");
  return (gguf_part){
      .stem_length = (int)(tail - name),
      .number = (int)strtol(tail + strlen("-"), NULL, 10),
      .count = MAX(1, (int)strtol(tail + strlen("-00002-of-"), NULL, 10)),
  };
}

char *gguf_part_name(const char *name, int number) {
  gguf_part part = gguf_part_of(name);
  if (part.count == 1) return format_string("%s", name);
  return format_string("%.*s-%05d-of-%05d.gguf", part.stem_length, name, number, part.count);
}

bool gguf_starts_model(const char *name) {
  // A vision tower, and the drafters of speculative decoding.
  static const char *const companions[] = {"mmproj", "mtp-", "eagle3-", "dflash-", "dspark-"};
  for (size_t i = 0; i < COUNT_OF(companions); i++) {
    if (strstr(basename(name), companions[i])) return false;
  }
  // An importance matrix. A model that was made with one may say so too, beside its tensors' type.
  if (strstr(basename(name), "imatrix") && fnmatch("*[qQ][1-8]_*", basename(name), 0) != 0) {
    return false;
  }
  return gguf_part_of(name).number == 1;
}

// The length of a name before its last word, which is its type.
static int length_before_type(const char *name) {
  int length = gguf_part_of(name).stem_length;
  while (length && !strchr("-.", name[length - 1])) length--;
  return length;
}

static size_t type_rank(const char *name) {
  static const char *const best_first[] = {"bf16.gguf", "f16.gguf", "f32.gguf"};
  size_t rank = 0;
  while (rank < COUNT_OF(best_first) &&
         strcasecmp(name + length_before_type(name), best_first[rank]) != 0) {
    rank++;
  }
  return rank;
}

const char *gguf_choose_tower(const char *const *names, size_t count) {
  const char *best = NULL;
  for (const char *const *name = names; name < names + count; name++) {
    if (fnmatch("*mmproj*.gguf", basename(*name), 0) != 0) continue;
    int length = length_before_type(*name);
    if (best && (length != length_before_type(best) || strncmp(*name, best, length) != 0)) {
      return NULL;
    }
    if (!best || type_rank(*name) < type_rank(best)) best = *name;
  }
  return best;
}
