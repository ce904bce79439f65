// Takes the chunks of a request's body from the connection's input before evhttp sees them.
//
// evhttp would copy them into small blocks, in a request that can't be reached until it is whole.
// They could then not be freed when the request is refused, nor off the loop (see long_body.c).
// So evhttp gets only the head, the last chunk and the trailers.
#include <string.h>

#include "base/numbers.h"
#include "front/http/internals.h"

enum { LINE_LIMIT_BYTES = 1024, SIZE_DIGIT_LIMIT = 15 };

// A chunk's size with its extensions, or the line end after its data. False if it is not all there.
static bool take_line(chunked_body *self, struct evbuffer *input) {
  char line[LINE_LIMIT_BYTES];
  size_t size_bytes = evbuffer_copyout(input, line, LINE_LIMIT_BYTES);
  char *end = memchr(line, '\n', size_bytes);
  if (!end) {
    if (size_bytes == LINE_LIMIT_BYTES) self->state = CHUNKS_MALFORMED;
    return false;
  }
  size_t line_bytes = end + 1 - line;
  if (end > line && end[-1] == '\r') end--;
  *end = '\0';
  if (end > line) {
    size_t digits = strspn(line, "0123456789abcdefABCDEF");
    const char *rest = line + digits + strspn(line + digits, " \t");
    if (!digits || digits > SIZE_DIGIT_LIMIT || (rest != end && *rest != ';')) {
      self->state = CHUNKS_MALFORMED;
      return false;
    }
    self->awaited_bytes = strtoull(line, NULL, 16);
    if (!self->awaited_bytes) self->state = CHUNKS_ENDED;
  }
  evbuffer_drain(input, line_bytes);
  return true;
}

// It copies, since moving would keep the input's small blocks.
static bool take_data(chunked_body *self, struct evbuffer *input) {
  size_t size_bytes = MIN(self->awaited_bytes, evbuffer_get_length(input));
  if (!size_bytes) return false;
  struct evbuffer_iovec room;
  evbuffer_reserve_space(self->data, (ev_ssize_t)size_bytes, &room, 1);
  room.iov_len = evbuffer_remove(input, room.iov_base, size_bytes);
  evbuffer_commit_space(self->data, &room, 1);
  long_body_make_room(self->data, size_bytes);
  self->awaited_bytes -= size_bytes;
  return true;
}

void chunks_begin(chunked_body *self) {
  *self = (chunked_body){CHUNKS_OPEN, .data = evbuffer_new()};
}

void chunks_take(chunked_body *self, struct evbuffer *input, size_t head_bytes) {
  struct evbuffer *for_evhttp = evbuffer_new();
  evbuffer_remove_buffer(input, for_evhttp, head_bytes);
  for (bool took = true; took && self->state == CHUNKS_OPEN;) {
    took = self->awaited_bytes ? take_data(self, input) : take_line(self, input);
  }
  if (self->state == CHUNKS_ENDED) evbuffer_add_printf(for_evhttp, "0\r\n");
  evbuffer_prepend_buffer(input, for_evhttp);
  evbuffer_free(for_evhttp);
}

void chunks_end(chunked_body *self, struct evbuffer *body) {
  if (!self->data) return;
  evbuffer_prepend_buffer(body, self->data);
  evbuffer_free(self->data);
  *self = (chunked_body){0};
}
