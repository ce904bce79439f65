// A turn: one Prefill or Decode call, from its request to its last reply. It lives on the loop.
//
//     open the session -> tokenize -> call below -> pass replies on -> store -> last reply
//
// A turn builds its whole list of tokens aside. It holds the session, and ends the turn before it,
// only once the layer below has taken the call, and it saves the list only at the first reply. So
// a call that is refused, or that fails before it has sent anything, changes no token.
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
