#include <string.h>

#include "cli/command.h"
#include "cli/model_files.h"
#include "cli/ranks.h"

static status check_options(const settings *asked) {
  if (!asked->join) return failure(STATUS_INVALID_ARGUMENT, "--join is missing");
  if (!asked->devices.all && asked->devices.count <= 1) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "a rank has one device; start one for each");
}

static status open_and_follow(const settings *asked, char **token, model_files *files) {
  const char *address = strcmp(asked->join, "-") == 0 ? NULL : asked->join;
  if (address) TRY(ranks_read_token(asked, token));
  TRY(model_files_open(asked, files));
  rank_parts parts = rank_parts_of(files);
  TRY(ranks_make_device(asked, &parts.device, &parts.sharers));
  return follow(&parts, address, *token);
}

static status run_rank(const settings *asked) {
  char *token = NULL;
  model_files files = {0};
  status result = open_and_follow(asked, &token, &files);
  model_files_close(&files);
  free(token);
  return result;
}

const command rank_command = {
    .name = "rank",
    .summary = "Run a share of a model for a worker on another host",
    .example = "/models/qwen3 --devices 0 --join first-host:50052 --rank-token token.txt",
    .groups = OPTIONS_RANK,
    .check = check_options,
    .run = run_rank,
};
