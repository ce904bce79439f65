// A call made from the test's thread, which can wait for each reply in turn.
#pragma once

#include "rpc/inference.h"

typedef struct probe probe;

// `request` is any message of the method's type. A deadline of 0 is none.
probe *probe_start(service *callee, const method *called, const void *request, double deadline);

// Waits for the next reply, which lasts until `probe_end`. NULL if the call ended without one.
const void *probe_next(probe *self);

void probe_pause(probe *self, bool paused);
void probe_cancel(probe *self);

// Waits for the call's end, and frees the probe.
MUST_USE status probe_end(probe *self);

// A request's prompt. It borrows its input, and must not move.
typedef struct {
  Sheaf__V1__Prompt prompt;
  Sheaf__V1__Tokens tokens;
} prompt_storage;

Sheaf__V1__Prompt *prompt_of_tokens(prompt_storage *storage, const int32_t *ids, size_t count);
Sheaf__V1__Prompt *prompt_of_text(prompt_storage *storage, byte_string text);

// Prompts that last until the end of the enclosing block.
#define TOKEN_PROMPT(...) prompt_of_tokens(&(prompt_storage){0}, __VA_ARGS__)
#define TEXT_PROMPT(text) prompt_of_text(&(prompt_storage){0}, text)

// A string literal, with any NULs in it.
#define BYTES(literal) ((byte_string){sizeof(literal) - 1, (uint8_t *)(literal)})

void assert_ids(const int32_t *ids, size_t count, const int32_t *expected, size_t expected_count);

// Fails unless a Prefill or Decode call has these tokens as its prompt.
void assert_prompt(const call *taken, const int32_t *expected, size_t expected_count);
