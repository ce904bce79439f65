// The table of all options, and what is made from it: the parser and the help.
//
// A flag such as --max-queue wins over its variable, SHEAF_MAX_QUEUE, which wins over its default.
#pragma once

#include "cli/command.h"

// `argv[0]` is the command's name. `out` needs `settings_deinit` even after a failure.
MUST_USE status settings_parse(const command *chosen, int argc, char **argv, settings *out);
void settings_deinit(settings *self);

// Whether a flag or a variable set `field`, a member of `self`.
bool settings_has(const settings *self, const void *field);

void print_command_help(const command *chosen);
