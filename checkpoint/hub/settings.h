// The HF_* environment variables, read once, with the meanings that `huggingface_hub` gives them.
#pragma once

#include <stdbool.h>

#include "base/status.h"

typedef struct {
  char *cache;
  char *endpoint;      // with no closing slash
  char *token;         // may be NULL
  status token_fault;  // why a token that was given could not be read
  const char *certificate_file, *certificate_folder;  // NULL for libcurl's own
  long request_timeout_s;                             // for a whole request to the API
  long stall_timeout_s;                               // for a download that receives nothing
  bool offline;
} hub_settings;

void hub_settings_init(hub_settings *settings);
void hub_settings_deinit(hub_settings *settings);
