// The free text of a custom tool's call. The model knows that tool as a function with one string,
// CUSTOM_PARAMETER, so this takes that string out of the JSON arguments as they stream.
#pragma once

#include "text/chat/json_scanner.h"

#define CUSTOM_PARAMETER "input"

// Starts zeroed.
typedef struct {
  json_scanner scanner;
  enum { INPUT_AHEAD, INPUT_OPEN, INPUT_OVER } state;
  byte_array held;  // ahead of the input, all so far; within it, escapes that are not yet whole
  size_t key_start;
} custom_input;

// Leaves it ready for another call, and holding no memory.
void custom_input_reset(custom_input *self);

void custom_input_add(custom_input *self, span arguments, byte_array *out);

// If the model wrote no such string, the input is its only other one, or else all that it wrote.
// Returns whether the input is whole.
bool custom_input_finish(custom_input *self, byte_array *out);
