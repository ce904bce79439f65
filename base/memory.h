// Heap memory and growable arrays.
//
// Sizes are checked where input enters, so running out of heap is not an error that callers
// handle: it ends the process with a message. Everything here is released with `free`.
#pragma once

#include <stddef.h>
#include <stdlib.h>

#include "base/status.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

// Zeroed memory for `count` items. Never NULL.
void *allocate(size_t count, size_t item_bytes) __attribute__((returns_nonnull));
#define NEW(type) ((type *)allocate(1, sizeof(type)))
#define NEW_ARRAY(type, count) ((type *)allocate(count, sizeof(type)))

// A copy of `size_bytes` bytes, followed by a NUL.
void *duplicate(const void *bytes, size_t size_bytes) __attribute__((returns_nonnull));

// A new string, formatted as by printf.
char *format_string(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));

// A growable array. A zeroed one is empty, and `free(array.items)` releases it.
#define ARRAY(type)  \
  struct {           \
    type *items;     \
    size_t count;    \
    size_t capacity; \
  }

// Makes room for `extra` more items.
#define ARRAY_RESERVE(array, extra)                                                       \
  ((array)->items =                                                                       \
       (__typeof__((array)->items))array_grow((void *)(array)->items, &(array)->capacity, \
                                              (array)->count + (extra), sizeof *(array)->items))

#define ARRAY_PUSH(array, ...) \
  (ARRAY_RESERVE(array, 1), (void)((array)->items[(array)->count++] = (__VA_ARGS__)))

#define ARRAY_APPEND(array, source, extra) \
  (ARRAY_RESERVE(array, extra),            \
   array_append((void *)(array)->items, &(array)->count, source, extra, sizeof *(array)->items))

// The macros' helpers.
void *array_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes)
    __attribute__((returns_nonnull));
void array_append(void *items, size_t *count, const void *source, size_t extra, size_t item_bytes);
