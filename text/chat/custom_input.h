// Extracts the free text of a call to a custom tool (OpenAI's "type": "custom"). The model is shown
// such a tool as a function with one string parameter, CUSTOM_PARAMETER, so this takes that string
// out of the JSON arguments as they stream.
#pragma once

#include "text/chat/json_scanner.h"

#define CUSTOM_PARAMETER "input"

// Starts zeroed.
typedef struct {
  json_scanner scanner;
  enum { INPUT_AHEAD, INPUT_OPEN, INPUT_OVER } state;
  byte_array held;   // INPUT_AHEAD: all the text so far. INPUT_OPEN: an unfinished escape
  size_t key_start;  // where the latest key starts in `held`
} custom_input;

// Leaves it ready for another call, and holding no memory.
void custom_input_reset(custom_input *self);

void custom_input_add(custom_input *self, span arguments, byte_array *out);

// If the model never wrote that parameter, appends its only argument if that is a string, or else
// all that it wrote. Returns whether the input is complete.
bool custom_input_finish(custom_input *self, byte_array *out);
