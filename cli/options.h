// The table of all options, and the help that is made from it.
#pragma once

#include "cli/command.h"
#include "cli/values.h"

typedef struct {
  unsigned group;  // the OPTIONS_ bits of the groups that it is in
  const char *name;
  const char *placeholder;  // NULL for a switch
  size_t offset;            // of its field in `settings`
  value_reader *read;
  const char *fallback;  // the default; NULL: the field stays 0, which `help` explains
  const char *help;
} option_spec;

extern const option_spec option_specs[];
extern const int option_count;

// Whether its first operand is MODEL.
bool takes_model(const command *chosen);

void print_command_help(const command *chosen);
