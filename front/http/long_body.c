// Gives the memory of long bodies back to the system without holding up the loop.
//
// malloc_trim would do that under the lock of the loop's heap: 50 ms for all that requests may
// hold. So a body arrives in large pieces, whose pages another thread releases before it frees
// them.
#include <sys/mman.h>
#include <unistd.h>

#include "front/http/internals.h"

enum { PIECE_BYTES = 1 << 20 };

void long_body_make_room(struct evbuffer *input, const struct evbuffer_cb_info *change) {
  size_t before = change->orig_size, after = before + change->n_added;
  if (before / PIECE_BYTES != after / PIECE_BYTES) evbuffer_expand(input, PIECE_BYTES);
}

static void release_pages(struct evbuffer_iovec piece) {
  size_t page_bytes = getpagesize(), skipped = -(uintptr_t)piece.iov_base % page_bytes;
  if (piece.iov_len < PIECE_BYTES / 2) return;
  size_t size_bytes = (piece.iov_len - skipped) / page_bytes * page_bytes;
  madvise((char *)piece.iov_base + skipped, size_bytes, MADV_DONTNEED);
}

void long_body_free(void *body) {
  int count = evbuffer_peek(body, -1, NULL, NULL, 0);
  struct evbuffer_iovec *pieces = NEW_ARRAY(struct evbuffer_iovec, count);
  evbuffer_peek(body, -1, NULL, pieces, count);
  for (int i = 0; i < count; i++) release_pages(pieces[i]);
  free(pieces);
  evbuffer_free(body);
}

void long_body_drop(struct evbuffer *input, thread_pool *pool) {
  if (evbuffer_get_length(input) < PIECE_BYTES) return;
  struct evbuffer *dropped = evbuffer_new();
  evbuffer_add_buffer(dropped, input);
  thread_pool_post(pool, TASK_QUICK, "", long_body_free, dropped);
}
