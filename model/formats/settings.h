// A quantizer's settings: its `quantization_config`, or its file beside the config.
#pragma once

#include "checkpoint/checkpoint.h"

// Whether the text is there and matches one of these shell patterns, in any case.
#define IS_ONE_OF(text, ...) matches_any((const char *const[]){__VA_ARGS__, NULL}, text)
bool matches_any(const char *const *patterns, const char *text);

// The string under a key, or NULL.
const char *setting_text(const json_t *settings, const char *key);

// Refuses, by its name, a setting under which tensors mean something else than they seem to.
MUST_USE status settings_check(const document *settings);
