// What the server, its connections and its exchanges know of each other.
#pragma once

#include <microhttpd.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "front/http/endpoints.h"
#include "front/http/server.h"
#include "front/http/tls.h"
#include "text/span.h"

struct http_server {
  http_options options;
  service *inference;
  int port;
  struct MHD_Daemon *daemon;
  struct event *activity;
  loop_timer *wake_up;
  tls_keys keys;
  loop *short_bodies, *long_bodies;  // so that a usual request never waits behind megabytes
  size_t body_bytes;                 // of all exchanges
  LIST_HEAD(, exchange) exchanges;
  atomic_int exchange_count, working_count;
  atomic_bool healthy, draining;
  double drained_at;
};

typedef struct {
  http_server *server;
  struct MHD_Connection *handle;
  int socket;
  loop_timer *patience;   // runs while the peer owes bytes
  struct event *hang_up;  // MHD does not watch a connection that waits for its response
  tls_credentials *credentials;
  exchange *current;
} connection;

struct exchange {
  http_server *server;
  connection *peer;  // NULL once MHD is done with it
  bool is_working;   // an endpoint has it
  LIST_ENTRY(exchange) link;

  call_origin origin;
  const endpoint *endpoint;
  char *path_rest;
  double started_at;
  byte_array body;
  size_t received_bytes;
  loop *helper;
  void *task;
  body_writer *write;

  ARRAY(call *) calls;
  status refusal;  // once set, no call starts

  unsigned code;  // 0 until the response is known
  byte_array unsent;
  size_t sent_bytes;  // of `unsent`
  bool is_stream, is_suspended, is_backed_up;
};

// MHD's callbacks.
void connection_changed(void *server, struct MHD_Connection *handle, void **context,
                        enum MHD_ConnectionNotificationCode change);
void *request_begun(void *unused, const char *uri, struct MHD_Connection *handle);
enum MHD_Result request_advanced(void *unused, struct MHD_Connection *handle, const char *path,
                                 const char *verb, const char *version, const char *data,
                                 size_t *size_bytes, void **context);
void request_ended(void *unused, struct MHD_Connection *handle, void **context,
                   enum MHD_RequestTerminationCode cause);

exchange *exchange_create(connection *peer);

// Hands the body to the endpoint.
void exchange_dispatch(exchange *self);

// Sets the response of an exchange that no endpoint has. A `code` of 0 is the reason's own.
void exchange_refuse(exchange *self, unsigned code, status reason);

// Gives MHD the response, or has it wait for one.
enum MHD_Result exchange_respond(exchange *self);

// The connection is done with it.
void exchange_detach(exchange *self);
