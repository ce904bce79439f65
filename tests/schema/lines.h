// The drivers' input and output: a JSON value on each line.
#pragma once

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

// NULL at the end.
static inline json_t *read_line(void) {
  char *line = NULL;
  size_t capacity = 0;
  json_t *value =
      getline(&line, &capacity, stdin) > 0 ? json_loads(line, JSON_ALLOW_NUL, NULL) : NULL;
  free(line);
  return value;
}

// Releases the value.
static inline void write_line(json_t *value) {
  json_dumpf(value, stdout, JSON_COMPACT);
  putchar('\n');
  fflush(stdout);
  json_decref(value);
}
