// A load of Decode calls. In a closed loop, each stream starts a call as soon as its last one ends.
// In an open one, calls arrive as a Poisson process, however the server fares.
// An agent is a stream that pauses between its calls, and sends its whole conversation in each.
//
// Prompts are random tokens, so only an agent's hit the prefix cache. Times are measured at the
// client.
#pragma once

#include "cli/settings.h"
#include "rpc/inference.h"

typedef struct {
  int turns;  // of each agent; 0: the load has no agents
  int shared_tokens, turn_tokens;
  double pause_seconds;  // on average
} agent_plan;

typedef struct {
  int streams;  // 0: an open loop
  double rate;  // of an open loop, in calls a second
  int requests;
  int prompt_tokens, max_tokens;
  double patience_seconds;  // if set, the load ends once 1% of first tokens take longer
  agent_plan agents;
  byte_string model;
  uint32_t vocabulary_size;
  uint64_t seed;  // of the prompts and the samples
} load_plan;

typedef ARRAY(double) sample_list;

typedef struct {
  sample_list first_token_seconds;     // for each call
  sample_list between_tokens_seconds;  // for each token after a call's first reply
  sample_list stream_rates;            // for each call, tokens a second after its first reply
  double seconds;
  double prefill_seconds;  // while any call was waiting for its first token
  double steady_seconds;   // while none was, and nearly all the streams of a closed loop ran
  int64_t steady_tokens;
  int64_t prompt_tokens;
  int64_t cached_tokens;
  int64_t generated_tokens;
} load_result;

// Takes the sampling from `asked`, and logs its progress. The first failure of a call ends it.
// `out` needs `load_result_deinit` either way.
MUST_USE status load_run(service *callee, const settings *asked, load_plan plan, load_result *out);
void load_result_deinit(load_result *self);
