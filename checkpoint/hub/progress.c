#include "checkpoint/hub/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"

enum { BAR_CELLS = 24, LEAST_SHOWN_BYTES = 100000 };
static const double REDRAW_S = 0.1, LOG_EVERY_S = 5;

static bool is_shown(const progress *bar) {
  return bar->total_bytes >= LEAST_SHOWN_BYTES;
}

static void show(progress *bar) {
  bar->shown_s = clock_seconds();
  double fraction = (double)bar->done_bytes / (double)bar->total_bytes;
  double bytes_per_s = (double)bar->received_bytes / MAX(bar->shown_s - bar->started_s, 1e-3);
  char figures[128];
  snprintf(figures, sizeof figures, "%.0f%%, %.1f of %.1f MB, %.1f MB/s", 100 * fraction,
           (double)bar->done_bytes / 1e6, (double)bar->total_bytes / 1e6, bytes_per_s / 1e6);
  if (!bar->is_terminal) {
    log_info("%s: %s", bar->title, figures);
    return;
  }
  char cells[BAR_CELLS + 1] = "";
  for (int i = 0; i < BAR_CELLS; i++) cells[i] = i + 1 <= fraction * BAR_CELLS ? '#' : '-';
  // The cursor returns to the start, so that a line of the log replaces the bar.
  fprintf(stderr, "\033[K[%s] %s\r", cells, figures);
}

void progress_init(progress *bar, const char *title, int64_t total_bytes) {
  double now = clock_seconds();
  *bar = (progress){.lock = PTHREAD_MUTEX_INITIALIZER,
                    .title = title,
                    .total_bytes = total_bytes,
                    .started_s = now,
                    .shown_s = now,
                    .is_terminal = isatty(STDERR_FILENO)};
  if (is_shown(bar)) log_info("downloading %s (%.1f MB)", title, (double)total_bytes / 1e6);
}

void progress_add(progress *bar, int64_t bytes, bool received) {
  pthread_mutex_lock(&bar->lock);
  bar->done_bytes += bytes;
  if (received) bar->received_bytes += bytes;
  double interval_s = bar->is_terminal ? REDRAW_S : LOG_EVERY_S;
  if (is_shown(bar) && clock_seconds() - bar->shown_s >= interval_s) show(bar);
  pthread_mutex_unlock(&bar->lock);
}

void progress_deinit(progress *bar) {
  if (is_shown(bar)) {
    show(bar);
    if (bar->is_terminal) fputc('\n', stderr);
  }
  pthread_mutex_destroy(&bar->lock);
}
