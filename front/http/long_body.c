// Gives the memory of long bodies back to the system without holding up the loop.
//
// malloc_trim would do that under the lock of the loop's heap: 50 ms for all that requests may
// hold. So a body arrives in large pieces, whose pages another thread releases before it frees
// them.
#include <sys/mman.h>
#include <unistd.h>

#include "front/http/internals.h"

enum { LEAST_PIECE_BYTES = UNCHARGED_BYTES, LARGEST_PIECE_BYTES = 1 << 20 };

// Pieces double as the body grows.
void long_body_make_room(struct evbuffer *body, size_t added_bytes) {
  size_t after = evbuffer_get_length(body), before = after - added_bytes;
  size_t piece = LEAST_PIECE_BYTES;
  while (piece < LARGEST_PIECE_BYTES && 2 * piece <= after) piece *= 2;
  if (before / piece != after / piece) evbuffer_expand(body, piece);
}

static void release_pages(struct evbuffer_iovec piece) {
  size_t page_bytes = getpagesize(), skipped = -(uintptr_t)piece.iov_base % page_bytes;
  if (piece.iov_len < LEAST_PIECE_BYTES / 2) return;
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

void long_body_drop(struct evbuffer *body, thread_pool *pool) {
  if (evbuffer_get_length(body) <= LEAST_PIECE_BYTES) {
    evbuffer_free(body);
  } else {
    thread_pool_post(pool, TASK_QUICK, "", long_body_free, body);
  }
}
