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
  return gguf_part_of(name).number == 1 && !strstr(name, "mmproj");
}
