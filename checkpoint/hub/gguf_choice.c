#include "checkpoint/hub/gguf_choice.h"

#include <fnmatch.h>
#include <string.h>

#include "base/memory.h"
#include "checkpoint/gguf_parts.h"
#include "checkpoint/hub/repository.h"

typedef ARRAY(char) text_buffer;

static size_t stem_length(const char *name) {
  return gguf_part_of(name).stem_length;
}

static bool is_first_part(const char *name) {
  return fnmatch("*.gguf", name, 0) == 0 && gguf_part_of(name).number == 1 && is_safe_name(name);
}

static bool is_model(const char *name) {
  return is_first_part(name) && gguf_starts_model(name);
}

static bool ends_with_words(const char *name, const char *words) {
  size_t stem = stem_length(name), size = strlen(words);
  if (size > stem || strncasecmp(name + stem - size, words, size) != 0) return false;
  return size == stem || strchr("-_./", name[stem - size - 1]);
}

// A name's last word, such as "Q4_K_M", is enough to choose by, and keeps a long list short.
static void append_choice(text_buffer *list, const char *name, bool whole) {
  size_t end = whole ? strlen(name) : stem_length(name), start = whole ? 0 : end;
  while (start > 0 && !strchr("-./", name[start - 1])) start--;
  if (list->count) ARRAY_APPEND(list, ", ", 2);
  ARRAY_APPEND(list, name + start, end - start);
}

static status refuse(json_t *files, const char *wanted, size_t matches) {
  text_buffer list = {0};
  bool narrowed = wanted && matches > 0;
  const char *name;
  json_t *unused;
  json_object_foreach(files, name, unused) {
    if (!is_model(name) || (narrowed && !ends_with_words(name, wanted))) continue;
    append_choice(&list, name, narrowed);
  }
  ARRAY_PUSH(&list, '\0');
  status result = failure(matches ? STATUS_INVALID_ARGUMENT : STATUS_NOT_FOUND,
                          "%s: write ID:FILE, where FILE is one of %s",
                          matches ? "several GGUF files fit" : "no GGUF file fits", list.items);
  free(list.items);
  return result;
}

static void add_parts(const char *first, json_t *names) {
  for (int number = 1; number <= gguf_part_of(first).count; number++) {
    char *name = gguf_part_name(first, number);
    json_object_set_new(names, name, json_null());
    free(name);
  }
}

status choose_gguf(json_t *files, const char *wanted, json_t *names) {
  if (wanted && json_object_get(files, wanted) && is_first_part(wanted)) {
    add_parts(wanted, names);
    return ok();
  }
  if (!has_gguf(files)) return failure(STATUS_NOT_FOUND, "there is no GGUF file to choose");
  const char *name, *chosen = NULL;
  size_t matches = 0;
  json_t *unused;
  json_object_foreach(files, name, unused) {
    if (!is_model(name) || (wanted && !ends_with_words(name, wanted))) continue;
    chosen = name;
    matches++;
  }
  if (matches != 1) return refuse(files, wanted, matches);
  add_parts(chosen, names);
  return ok();
}

void choose_gguf_tower(json_t *files, json_t *names) {
  ARRAY(const char *) all = {0};
  const char *name;
  json_t *unused;
  json_object_foreach(files, name, unused) {
    if (is_first_part(name)) ARRAY_PUSH(&all, name);
  }
  const char *chosen = gguf_choose_tower(all.items, all.count);
  if (chosen) add_parts(chosen, names);
  free((void *)all.items);
}

bool has_gguf(json_t *files) {
  const char *name;
  json_t *unused;
  json_object_foreach(files, name, unused) {
    if (is_model(name)) return true;
  }
  return false;
}
