// Shows a download's progress on standard error: a bar on a terminal, else a line now and then.
//
// A tiny download shows nothing. Any thread may call `progress_add`.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
  pthread_mutex_t lock;
  const char *title;
  int64_t total_bytes, done_bytes;
  int64_t received_bytes;  // the part of `done_bytes` that counts towards the speed
  double started_s, shown_s;
  bool is_terminal;
} progress;

void progress_init(progress *bar, const char *title, int64_t total_bytes);

// `received` says that the bytes came over the network. Discarded ones are negative.
void progress_add(progress *bar, int64_t bytes, bool received);

void progress_deinit(progress *bar);
