// What the server, its connections and its exchanges know of each other.
#pragma once

#include <event2/buffer.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/map.h"
#include "base/thread_pool.h"
#include "front/http/origins.h"
#include "front/http/server.h"
#include "front/http/tls.h"
#include "rpc/inference.h"
#include "rpc/quota.h"

enum {
  CONNECTION_LIMIT = 16384,
  HEAD_LIMIT_BYTES = 32 << 10,
  BODY_LIMIT_BYTES = TEXT_LIMIT_BYTES + IMAGES_LIMIT_BYTES,
  REQUEST_LIMIT_BYTES = 256 << 20,  // a request's body and what its route holds for the response
  ALL_REQUESTS_LIMIT_BYTES = 512 << 20,
  // A request this small is never refused for memory: the limit on connections bounds their total.
  UNCHARGED_BYTES = 32 << 10,
};

// HTTP's codes that libevent has no name for.
enum {
  HTTP_UNAUTHORIZED = 401,
  HTTP_FORBIDDEN = 403,
  HTTP_REQUEST_TIMEOUT = 408,
  HTTP_TOO_MANY_REQUESTS = 429,
  HTTP_CLIENT_CLOSED_REQUEST = 499,  // nginx's, seen only in the log
  HTTP_GATEWAY_TIMEOUT = 504,
};

struct http_server {
  http_options options;
  origin_policy origins;
  service *inference;
  int port;
  struct evhttp *http;
  struct evconnlistener *listener;  // which `http` owns
  loop_timer *tick;
  tls_keys keys;
  struct ev_token_bucket_cfg *tls_pace;
  thread_pool *pool;
  quota memory;
  bool trim_is_due;      // a large request has ended since the last tick
  map connections;       // by their `handle`
  int connection_count;  // with those that are not yet in the map
  struct evbuffer *scratch;
  LIST_HEAD(, exchange) exchanges;
  atomic_int exchange_count, working_count;
  atomic_bool healthy, draining;
  double drained_at;
};

typedef struct {
  enum { CHUNKS_NONE, CHUNKS_OPEN, CHUNKS_ENDED, CHUNKS_MALFORMED } state;
  struct evbuffer *data;
  size_t awaited_bytes;  // of the current chunk
} chunked_body;

typedef struct {
  http_server *server;
  struct bufferevent *socket;
  struct evbuffer_cb_entry *input_watch;
  struct evhttp_connection *handle;
  loop_timer *timeout;  // runs while waiting for the client to send or to read
  char *client_chain;   // NULL until its first request
  enum { CONNECTION_RECEIVING, CONNECTION_ANSWERING, CONNECTION_CLOSING } state;

  // Of the current request.
  double started_at;
  size_t received_bytes;
  byte_array head;  // a copy, since evhttp shows a request only once all its body has come
  bool has_head;
  chunked_body chunks;
  exchange *current;  // NULL until the request is whole or long
} connection;

struct exchange {
  http_server *server;
  connection *peer;                // NULL once the connection is done with it
  struct evhttp_request *request;  // NULL until it is whole, and once the connection is done
  bool is_working;                 // a route has it
  LIST_ENTRY(exchange) link;

  call_origin origin;
  double arrival;
  const http_route *route;
  char *path_rest;
  char *web_origin;  // of a page that may read the response
  char *model;
  size_t body_bytes, held_bytes;
  quota_holder charge;

  ARRAY(call *) calls;
  status refusal;      // once set, no call starts
  int refusal_status;  // 0: that of its code
  bool is_streaming, is_backed_up;
};

// ---- connection.c

// evhttp's callbacks, whose context is the server.
struct bufferevent *connection_open(struct event_base *base, void *context);
void connection_dispatch(struct evhttp_request *request, void *server);

// Call it after queueing the last bytes of a response.
void connection_await_output(connection *self);

// Sends the exchange's refusal for a request that is still arriving, and then closes.
void connection_refuse(connection *self);

// ---- long_body.c

// Call it whenever a body has grown.
void long_body_make_room(struct evbuffer *body, size_t added_bytes);

// Frees an evbuffer. Not on the loop.
void long_body_free(void *body);

// Frees an evbuffer, in the pool if it is long.
void long_body_drop(struct evbuffer *body, thread_pool *pool);

// ---- chunks.c

void chunks_begin(chunked_body *self);

// Takes the chunks that follow the first `head_bytes` of the input. The state must be CHUNKS_OPEN.
void chunks_take(chunked_body *self, struct evbuffer *input, size_t head_bytes);

// Moves what was taken, if anything, to the front of `body`.
void chunks_end(chunked_body *self, struct evbuffer *body);

// ---- admission.c

// Finds the request's route and its tenant, or sets its refusal. `path` is decoded.
void exchange_admit(exchange *request, const char *verb, const char *path,
                    const struct evkeyvalq *headers);

// Answers /health, a preflight or a refused request at once, and hands any other to its route.
void exchange_serve(exchange *request, const char *verb, const char *path);

// ---- exchange.c

exchange *exchange_create(connection *peer);

// Sets a refusal whose HTTP status does not follow from its code.
void exchange_refuse(exchange *self, int http_status, status reason);

// Charges the request for this much body in all.
void exchange_set_body_bytes(exchange *self, size_t size_bytes);

// Hands the body to the route.
void exchange_start(exchange *self);

// Counts the refused request, and gives its response's status, headers and body.
int exchange_write_refusal(exchange *self, struct evkeyvalq *headers, byte_array *body);

// Sends a whole response.
void exchange_respond(exchange *self, int http_status, byte_array *body);

// The client has this much of the response still to take.
void exchange_note_backlog(exchange *self, size_t size_bytes);

// The connection is done with it.
void exchange_detach(exchange *self);
