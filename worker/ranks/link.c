#include "worker/ranks/link.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/socket.h"

enum { CONNECT_SECONDS = 5 };

static void limit_waits(int socket, double seconds) {
  struct timeval limit = {(time_t)seconds, (suseconds_t)(1e6 * (seconds - (time_t)seconds)) | 1};
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

void link_init(rank_link *self, int socket) {
  *self = (rank_link){.socket = socket, .sending = PTHREAD_MUTEX_INITIALIZER};
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

void link_deinit(rank_link *self) {
  close(self->socket);
}

void link_set_timeout(rank_link *self, double seconds) {
  self->timeout_seconds = seconds;
  limit_waits(self->socket, seconds);
}

static status transfer(rank_link *self, bool sends, note_piece piece) {
  uint8_t *at = (uint8_t *)piece.bytes;
  double deadline = clock_seconds() + self->timeout_seconds;
  for (size_t left = piece.size_bytes; left > 0;) {
    ssize_t moved = sends ? send(self->socket, at, left, MSG_NOSIGNAL)
                          : recv(self->socket, at, left, MSG_WAITALL);
    if (moved < 0 && errno == EINTR) continue;
    if (moved == 0 || (moved < 0 && errno != EAGAIN)) {
      return failure(STATUS_UNAVAILABLE, "has gone");
    }
    if (moved < 0 || ((size_t)moved < left && clock_seconds() > deadline)) {
      return failure(STATUS_UNAVAILABLE, "has not answered for %g s", self->timeout_seconds);
    }
    at += moved;
    left -= moved;
  }
  return ok();
}

static status send_whole(rank_link *self, note_kind kind, note_piece body, note_piece more) {
  note head = {kind, body.size_bytes + more.size_bytes};
  ARRAY(uint8_t) bytes = {0};
  ARRAY_APPEND(&bytes, &head, sizeof head);
  if (body.bytes) ARRAY_APPEND(&bytes, body.bytes, body.size_bytes);
  if (more.bytes) ARRAY_APPEND(&bytes, more.bytes, more.size_bytes);
  status result = transfer(self, true, (note_piece){bytes.items, bytes.count});
  free(bytes.items);
  return result;
}

status link_send(rank_link *self, note_kind kind, note_piece body, note_piece more) {
  pthread_mutex_lock(&self->sending);
  status result = send_whole(self, kind, body, more);
  pthread_mutex_unlock(&self->sending);
  return result;
}

void link_offer(rank_link *self, note_kind kind, note_piece body) {
  if (pthread_mutex_trylock(&self->sending) != 0) return;
  bool has_room = poll(&(struct pollfd){self->socket, POLLOUT, 0}, 1, 0) > 0;
  if (has_room) send_whole(self, kind, body, NO_PIECE);
  pthread_mutex_unlock(&self->sending);
}

static status read_fault(const note *fault) {
  status sent = {0};
  if (fault->size_bytes == sizeof sent) memcpy(&sent, fault->body, sizeof sent - 1);
  return failure(STATUS_UNAVAILABLE, "%s", sent.message);
}

status link_receive(rank_link *self, size_t limit_bytes, note **out, bool *reported) {
  note head;
  *reported = false;
  TRY(transfer(self, false, PIECE(head)));
  if (head.kind > NOTE_GOODBYE || head.size_bytes > limit_bytes) return FOREIGN_NOTE;
  note *received = allocate(1, sizeof head + head.size_bytes);
  *received = head;
  status result = transfer(self, false, (note_piece){received->body, head.size_bytes});
  *reported = result.code == STATUS_OK && head.kind == NOTE_FAULT;
  if (*reported) result = read_fault(received);
  if (result.code == STATUS_OK) {
    *out = received;
  } else {
    free(received);
  }
  return result;
}

status link_connect(const char *address, int *out_socket) {
  socket_address peer = {0};
  TRY(socket_address_parse(address, &peer));
  int made = socket(peer.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (made < 0) return failure_from_errno("%s", address);
  limit_waits(made, CONNECT_SECONDS);
  if (connect(made, &peer.any, peer.size_bytes) != 0) {
    status result = failure_from_errno("%s", address);
    close(made);
    return result;
  }
  *out_socket = made;
  return ok();
}
