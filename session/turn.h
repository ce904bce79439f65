// A turn: one Prefill or Decode call, from its request to its last reply. It lives on the loop.
//
//     open the session -> tokenize -> call below -> pass replies on -> store -> last reply
//
// A turn builds its new list of tokens in a copy. It takes the session, which aborts the previous
// turn, only once the layer below has accepted the call. It saves the list only at the first reply.
// So a call that is refused, or that fails before it has sent anything, changes no token.
#pragma once

#include "session/sessions.h"

// What all turns share.
typedef struct {
  served_model served;
  session_keeper *keeper;
  service *below;
  int turn_count;
} turn_context;

MUST_USE status turn_start(turn_context *shared, call *incoming);
