#include "cli/bench/conversation.h"

static void append_random(conversation *self, const load_plan *plan, int count) {
  for (int i = 0; i < count; i++) {
    ARRAY_PUSH(&self->tokens, draw_number(&self->random) % plan->vocabulary_size);
  }
}

void conversation_init(conversation *self, const load_plan *plan, int number) {
  *self = (conversation){0};
  srand48_r((long)plan->seed, &self->random);
  append_random(self, plan, plan->agents.shared_tokens);
  srand48_r(draw_number(&self->random) + number, &self->random);
  append_random(self, plan, plan->prompt_tokens);
}

void conversation_deinit(conversation *self) {
  free(self->tokens.items);
}

void conversation_begin_turn(conversation *self, const load_plan *plan) {
  append_random(self, plan, plan->agents.turn_tokens);
  self->turns++;
}

double conversation_draw_pause(conversation *self, const load_plan *plan) {
  return draw_wait_seconds(&self->random, plan->agents.pause_seconds);
}

int64_t conversation_final_length(const load_plan *plan) {
  const agent_plan *agents = &plan->agents;
  return (int64_t)agents->shared_tokens + plan->prompt_tokens +
         agents->turns * ((int64_t)agents->turn_tokens + plan->max_tokens);
}
