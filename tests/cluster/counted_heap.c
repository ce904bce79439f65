// Linked into a copy of `sheaf`, this adds a metric for the allocator's own count of live bytes.
#include <malloc.h>

#include "base/metrics.h"

GAUGE(heap_bytes, "Bytes that have been allocated and not freed.");

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's and the sanitizer's names.
size_t __sanitizer_get_current_allocated_bytes(void);
char *__real_metrics_text(void);
char *__wrap_metrics_text(void);

char *__wrap_metrics_text(void) {
#ifdef __SANITIZE_ADDRESS__
  metric_set(&heap_bytes, __sanitizer_get_current_allocated_bytes());
#else
  struct mallinfo heap = mallinfo();
  metric_set(&heap_bytes, heap.uordblks + heap.hblkhd);
#endif
  return __real_metrics_text();
}
// NOLINTEND(bugprone-reserved-identifier)
