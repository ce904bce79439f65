// What the command line and the SHEAF_ variables say. Strings point into argv or the environment.
//
// A flag such as --max-queue wins over its variable, SHEAF_MAX_QUEUE, which wins over its default.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/memory.h"
#include "base/status.h"

enum { DEVICE_CPU = -1 };  // others are GPUs
enum { DEVICE_LIMIT = 64 };

typedef struct {
  bool all;   // every GPU
  int count;  // 0: the first GPU, or else the CPU
  int items[DEVICE_LIMIT];
} device_list;

typedef ARRAY(int32_t) id_list;
typedef __uint128_t option_set;  // a bit for each option
enum { OPTION_LIMIT = 8 * sizeof(option_set) };

typedef struct {
  const char *model;  // NULL with `server` or `url`
  const char *input;  // the operand after MODEL; NULL with `prompt_ids`
  bool help;

  device_list devices;
  int head;  // a head_plan
  const char *name;
  int context;
  bool fp8_cache;
  int activations;  // an activation_option
  size_t gpu_memory;
  int step_tokens;
  const char *draft;
  int draft_tokens;
  bool no_images;
  int image_tokens;
  const char *mmproj;

  size_t expert_memory;
  int ranks, sharers, host_ranks;
  const char *rank_listen, *rank_token, *join;
  double rank_timeout;

  int kv_tokens;
  size_t host_kv;
  int max_streams;
  double token_gap;
  int max_queue;

  const char *listen;
  const char *admin;
  const char *http;
  const char *allowed_hosts, *allowed_origins;
  const char *chat_template;
  const char *generation;  // JSON
  bool no_auth;
  double session_ttl;
  double drain_timeout;
  double stall_timeout;
  double step_timeout;
  bool json_log;
  const char *api_keys, *tls_cert, *tls_key, *tls_client_ca;
  int tenant_sessions, tenant_streams;
  const char *store, *store_password_file, *store_ca;

  const char *workers;
  double worker_timeout, failover_timeout, drain_delay;
  const char *api_key_file, *tls_ca, *tls_client_cert, *tls_client_key;

  const char *server;
  const char *remote_model;
  bool json;
  bool plan;
  id_list prompt_ids;
  bool ignore_eos;

  int max_tokens;
  double temperature;
  int top_k;
  double top_p;
  double min_p;
  double repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
  uint64_t seed;

  int streams;
  int prompt_tokens;
  int requests;
  bool prefilled;
  int agents, turns, turn_tokens, shared_tokens;
  double pause;
  double rate, duration;
  int first_token_ms, between_tokens_ms;
  const char *url;
  bool over_http;
  double forced_gain;

  const char *system;
  const char *image;
  const char *reasoning_effort;

  option_set given;  // the options that a flag or a variable set
} settings;

typedef struct command command;

// `argv[0]` is the command's name. `out` needs `settings_deinit` even after a failure.
MUST_USE status settings_parse(const command *chosen, int argc, char **argv, settings *out);
void settings_deinit(settings *self);

// Whether a flag or a variable set `field`, a member of `self`.
bool settings_has(const settings *self, const void *field);
