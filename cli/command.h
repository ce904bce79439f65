// A subcommand of `sheaf`. Each is a file of its own, and main.c lists them.
#pragma once

#include "base/status.h"
#include "cli/settings.h"

// Options come in groups, and a command takes whole groups. An option may be in several.
enum {
  OPTIONS_MEMORY = 1 << 0,
  OPTIONS_MODEL = 1 << 1,
  OPTIONS_BATCHING = 1 << 2,
  OPTIONS_SERVER = 1 << 3,
  OPTIONS_CLIENT = 1 << 4,
  OPTIONS_PROMPT = 1 << 5,
  OPTIONS_SAMPLING = 1 << 6,
  OPTIONS_GENERATE = 1 << 7,
  OPTIONS_BENCH = 1 << 8,
  OPTIONS_HTTP = 1 << 9,
  OPTIONS_TEMPLATE = 1 << 10,
  OPTIONS_CHAT = 1 << 11,
  OPTIONS_ENGINE = 1 << 12,
  OPTIONS_STORE = 1 << 13,
  OPTIONS_COORDINATOR = 1 << 14,
  OPTIONS_STATUS = 1 << 15,
  OPTIONS_RANK = 1 << 16,
  OPTIONS_INSPECT = 1 << 17,

  OPTIONS_CALLING = OPTIONS_CLIENT | OPTIONS_COORDINATOR | OPTIONS_STATUS,
  OPTIONS_LOADING = OPTIONS_MEMORY | OPTIONS_MODEL,
};

struct command {
  const char *name;
  const char *summary;
  const char *input;    // with OPTIONS_PROMPT, the name of the operand after MODEL
  const char *example;  // the arguments of the example in its help
  unsigned groups;
  status (*check)(const settings *asked);  // optional: whether its options go together
  status (*run)(const settings *asked);
};

extern const command serve_command, worker_command, coordinator_command, status_command,
    chat_command, generate_command, score_command, bench_command, inspect_command, rank_command;

#define EXAMPLE_MODEL "HuggingFaceTB/SmolLM2-135M-Instruct"
