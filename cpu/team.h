// Threads that share out the items of a loop. One thread calls a team, and works in it too.
//
// A loop ends when its items are done, whichever threads turned up. An OpenMP loop waits, spinning,
// for every thread: on a busy machine that costs a time slice, hundreds of times for each token.
#pragma once

typedef struct team team;

team *team_create(int threads);
void team_destroy(team *self);

typedef void team_task(const void *context, int item);

// Runs `task` for each item below `count`, in any order.
void team_run(team *self, int count, team_task *task, const void *context);
