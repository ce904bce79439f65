// The tokens of one agent's session: a prefix that all share, a prompt of its own, and then each
// turn's input and reply. All but the replies follow from the seed.
#pragma once

#include "cli/bench/draws.h"
#include "cli/bench/load.h"

typedef struct {
  ARRAY(int32_t) tokens;
  generator random;
  int turns;  // that have begun
} conversation;

void conversation_init(conversation *self, const load_plan *plan, int number);
void conversation_deinit(conversation *self);

// Appends the next turn's input.
void conversation_begin_turn(conversation *self, const load_plan *plan);

// How long a tool takes before that turn.
double conversation_draw_pause(conversation *self, const load_plan *plan);

// The length of a session after its last turn.
int64_t conversation_final_length(const load_plan *plan);
