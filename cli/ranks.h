// From the options to devices, and to the ranks that run on them.
#pragma once

#include "cli/model_files.h"
#include "worker/ranks/ranks.h"

// The devices that were asked for, with "all" spelled out.
device_list ranks_list_devices(const settings *asked);

// A device's name, as --devices takes it.
typedef struct {
  char text[16];
} device_name;
device_name device_name_of(int device);

// Sets the variables that NCCL needs. Call it before the program has a second thread.
void ranks_set_environment(const settings *asked);

// Makes the first of the devices that were asked for, and says how many ranks use that one.
MUST_USE status ranks_make_device(const settings *asked, backend **out, int *sharers);

// Starts the other ranks. `out` is NULL if there are none, and else needs destroying even after a
// failure.
MUST_USE status ranks_start(const settings *asked, const model_files *files, leader **out);

// Fills in all but the device and its sharers.
rank_parts rank_parts_of(const settings *asked, const model_files *files);

// The arguments of a `sheaf rank`, ended by NULL.
typedef ARRAY(char *) rank_command_line;

// The command line of the rank for the device at `index` in --devices. It gets this command's
// --join, or else joins its parent process.
rank_command_line rank_command_line_of(const settings *asked, int index, const model_files *files);
void rank_command_line_deinit(rank_command_line *self);

// Reads --rank-token. The caller frees it.
MUST_USE status ranks_read_token(const settings *asked, char **out);
