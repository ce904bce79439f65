// How much of the prompts a step may carry, so that the streams in it still get tokens on time, and
// a request that arrives meanwhile does not wait long.
//
// A step's time is modelled as linear in a few kinds of work, each with a price in seconds for a
// unit. The prices are learnt from the times of the steps that have run, so they suit any model and
// device. Pure arithmetic: the caller reads the clock.
#pragma once

#include "model/step/step.h"

enum {
  WORK_STEP,           // always 1: a step's fixed cost
  WORK_STREAMS,        // decode rows
  WORK_STREAM_KEYS,    // the keys that those rows attend to
  WORK_ANY_PROMPT,     // 1 or 0: even a short chunk of a prompt reads most of the experts
  WORK_PROMPT_TOKENS,  // prefill rows
  WORK_PROMPT_KEYS,    // the keys that those rows attend to
  WORK_PATCHES,        // of images, once for each layer of the tower
  WORK_PATCH_KEYS,     // the patches that those attend to
  WORK_KINDS,
};

// The amount of each kind of work in a step. It starts zeroed.
typedef struct {
  double amounts[WORK_KINDS];
} step_work;

void step_work_add(step_work *self, rows_kind kind, int position, int token_count);
void step_work_add_patches(step_work *self, double count, int image_patches);

typedef struct {
  double gap_seconds;
  int step_tokens;
  double prices[WORK_KINDS];                  // in seconds
  double covariance[WORK_KINDS][WORK_KINDS];  // of their logarithms
  double prompt_tokens;                       // that it has learnt from
} pace;

// `gap_seconds` is --token-gap: the time that prompts may stretch a step with streams to. With 0,
// no step has a limit of time.
void pace_init(pace *self, double gap_seconds, int step_tokens);

void pace_learn(pace *self, const step_work *work, double seconds);

// The tokens a second at which a prompt of usual length is computed, or 0 while that is a guess.
double pace_prefill_rate(const pace *self);

// Whether the next step should be planned only once this one has ended. That lets a request that
// arrives meanwhile into the very next, but leaves the device idle while the host plans. So the
// step must be long.
bool pace_runs_alone(const pace *self, const step_work *work);

// Whether a new short chat would wait too long for its first token, if that took `step_count` steps
// like this one, the last with the chat's prompt added.
bool pace_delays_short_chat(const pace *self, const step_work *work, int step_count);

// Whether a step with these streams would take much longer than a short chat's step without them.
bool pace_dwarfs_short_chat(const pace *self, const step_work *streams);

// What a step has left for prompts. It is spent once `tokens` is 0.
typedef struct {
  int tokens;
  double seconds;        // infinite in a step without streams
  double least_seconds;  // prompts get this much, however slow the streams are
  int owed_tokens;       // prompts get this many even after the seconds are spent
  double spent_seconds;  // so far, including the price of WORK_ANY_PROMPT
} prompt_budget;

// The budget of a step with these streams. However slow they are, prompts get a page of tokens.
prompt_budget pace_budget(const pace *self, const step_work *streams);

// Limits further prompts to as much time as the step's earlier ones take, since they delay those
// prompts' first tokens.
void pace_match_spent(const pace *self, prompt_budget *budget);

// Pays for as many of `wanted` tokens from `position` on as it can, and returns their number. If
// that is not all of them, the budget is now spent. A step's first prompt gets at least 1.
int pace_spend(const pace *self, prompt_budget *budget, int position, int wanted);

// Pays for exactly `count` tokens, even beyond the budget.
void pace_pay(const pace *self, prompt_budget *budget, int position, int count);

// Pays for as many of `wanted` pieces of an image's encoding as leave time for `reserved`, and
// returns their number. A step's first work gets at least 1.
int pace_spend_on_pieces(const pace *self, prompt_budget *budget, const step_work *reserved,
                         int piece_patches, int image_patches, int wanted);
