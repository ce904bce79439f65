#include "cli/ranks.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/secret_file.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

enum { TOKEN_LEAST_BYTES = 16 };

// Without a GPU, "all" is GPU 0, which will fail and say why.
device_list ranks_list_devices(const settings *asked) {
  device_list list = asked->devices;
  if (!list.all) return list;
  int gpus = cuda_device_count();
  for (list.count = 0; list.count < MIN(MAX(gpus, 1), DEVICE_LIMIT); list.count++) {
    list.items[list.count] = list.count;
  }
  return list;
}

device_name device_name_of(int device) {
  device_name name = {"cpu"};
  if (device != DEVICE_CPU) snprintf(name.text, sizeof name.text, "%d", device);
  return name;
}

static int count_sharers(const settings *asked, const device_list *list, int index) {
  int sharers = 0;
  for (int i = 0; i < list->count; i++) sharers += list->items[i] == list->items[index];
  return MAX(MAX(sharers, asked->sharers), 1);
}

void ranks_set_environment(const settings *asked) {
  // NCCL would otherwise connect within the first step of each size, which must not take long.
  setenv("NCCL_RUNTIME_CONNECT", "0", false);
  if (!asked->ranks && !asked->join) setenv("NCCL_SOCKET_IFNAME", "lo", false);
  if (count_sharers(asked, &asked->devices, 0) == 1) return;

  // NCCL takes two ranks on one GPU only if they seem to be on different hosts.
  char host[32];
  snprintf(host, sizeof host, "sheaf-%d", getpid());
  setenv("NCCL_HOSTID", host, true);
  setenv("NCCL_IB_DISABLE", "1", false);
}

status ranks_make_device(const settings *asked, backend **out, int *sharers) {
  device_list list = ranks_list_devices(asked);
  *sharers = count_sharers(asked, &list, 0);
  int device = list.count ? list.items[0] : cuda_device_count() > 0 ? 0 : DEVICE_CPU;
  if (device == DEVICE_CPU) {
    *out = cpu_backend_create_among(*sharers);
    return ok();
  }
  status result = cuda_backend_create(device, out);
  if (list.count || result.code == STATUS_OK) return result;
  return failure(result.code, "%s; --devices cpu runs without it", result.message);
}

status ranks_read_token(const settings *asked, char **out) {
  if (!asked->rank_token) {
    return failure(STATUS_INVALID_ARGUMENT, "ranks that join by address need --rank-token");
  }
  char *token;
  TRY(with_context(secret_read_phrase(asked->rank_token, &token), "--rank-token"));
  if (strlen(token) >= TOKEN_LEAST_BYTES) {
    *out = token;
    return ok();
  }
  free(token);
  return failure(STATUS_INVALID_ARGUMENT, "%s: a token needs at least %d characters",
                 asked->rank_token, TOKEN_LEAST_BYTES);
}

static host_allowance host_allowance_of(const settings *asked) {
  int listed = ranks_list_devices(asked).count;
  return (host_allowance){settings_has(asked, &asked->host_kv), asked->host_kv,
                          MAX(MAX(listed, asked->host_ranks), 1)};
}

#define ADD_WORD(line, ...) ARRAY_PUSH(line, format_string(__VA_ARGS__))

static void add_model_options(rank_command_line *line, const settings *asked,
                              const model_files *files) {
  const checkpoint *draft = files->draft_checkpoint;
  ADD_WORD(line, "--draft=%s", draft ? draft->path : asked->draft);
  if (!files->tower) ADD_WORD(line, "--no-images");
  if (asked->image_tokens) ADD_WORD(line, "--image-tokens=%d", asked->image_tokens);
  if (asked->mmproj) ADD_WORD(line, "--mmproj=%s", asked->mmproj);
}

static void add_machine_options(rank_command_line *line, const settings *asked, int index) {
  device_list list = ranks_list_devices(asked);
  ADD_WORD(line, "--devices=%s", device_name_of(list.items[index]).text);
  ADD_WORD(line, "--sharers=%d", count_sharers(asked, &list, index));
  host_allowance host = host_allowance_of(asked);
  ADD_WORD(line, "--host-ranks=%d", host.ranks);
  if (host.size_bytes) {
    ADD_WORD(line, "--host-kv=%.6fMB", 1e-6 * host.size_bytes);
  } else if (host.is_given) {
    ADD_WORD(line, "--host-kv=0");
  }
}

rank_command_line rank_command_line_of(const settings *asked, int index, const model_files *files) {
  rank_command_line line = {0};
  ADD_WORD(&line, "sheaf");
  ADD_WORD(&line, "rank");
  ADD_WORD(&line, "--join=%s", asked->join ? asked->join : "-");
  ADD_WORD(&line, "--log-format=%s", asked->json_log ? "json" : "text");
  if (asked->join) {
    ADD_WORD(&line, "--drain-timeout=%.0f", ceil(asked->drain_timeout));
    ADD_WORD(&line, "--rank-token=%s", asked->rank_token);
  }
  add_machine_options(&line, asked, index);
  add_model_options(&line, asked, files);
  ADD_WORD(&line, "--");
  ADD_WORD(&line, "%s", files->checkpoint->path);
  ARRAY_PUSH(&line, NULL);
  return line;
}

void rank_command_line_deinit(rank_command_line *self) {
  for (size_t i = 0; i < self->count; i++) free(self->items[i]);
  free((void *)self->items);
}

static status open_port(const settings *asked, leader *first) {
  char *token = NULL;
  TRY(ranks_read_token(asked, &token));
  status result = leader_listen(first, asked->rank_listen, token);
  free(token);
  return with_context(result, "--rank-listen");
}

rank_parts rank_parts_of(const settings *asked, const model_files *files) {
  return (rank_parts){.source = files->checkpoint,
                      .model = &files->model->description,
                      .drafter = files->drafter,
                      .draft_source = files->draft_checkpoint,
                      .tower = files->tower,
                      .tower_source = files->tower_checkpoint,
                      .host = host_allowance_of(asked)};
}

status ranks_start(const settings *asked, const model_files *files, leader **out) {
  device_list list = ranks_list_devices(asked);
  int here = MAX(list.count, 1);
  int ranks = asked->ranks ? asked->ranks : here;
  if (ranks < here || ranks > RANK_COUNT_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "--ranks must be from %d, the number of --devices, to %d", here,
                   RANK_COUNT_LIMIT);
  }
  if (ranks == 1) return ok();
  *out = leader_create(ranks, asked->rank_timeout);
  if (ranks > here) TRY(open_port(asked, *out));
  for (int i = 1; i < here; i++) {
    rank_command_line line = rank_command_line_of(asked, i, files);
    status started = leader_start_child(*out, line.items);
    rank_command_line_deinit(&line);
    TRY(started);
  }
  return ok();
}
