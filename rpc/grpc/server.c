#include "rpc/grpc/server.h"

#include <grpc/compression.h>
#include <semaphore.h>

#include "base/address.h"
#include "base/memory.h"
#include "base/metrics.h"
#include "rpc/cluster.h"
#include "rpc/grpc/health.h"
#include "rpc/grpc/reflection.h"
#include "rpc/grpc/server_call.h"
#include "rpc/grpc/server_guard.h"
#include "rpc/inference.h"

COUNTER(grpc_calls_total, "gRPC calls received.");
GAUGE(grpc_calls_open, "gRPC calls in progress.");

enum {
  REQUEST_LIMIT_BYTES = TEXT_LIMIT_BYTES + IMAGES_LIMIT_BYTES,
  UPLOAD_TURNS = 32,
  UPLOADS_PER_STALL = 12,  // an upload is slow after this fraction of the stall timeout
  UNREAD_REPLY_LIMIT_BYTES = 512 << 20,
  OPEN_CALL_LIMIT = 16384,
  ACCEPTOR_COUNT = 32,  // a burst of calls is taken this many at a time
};

// Past this limit gRPC ends calls itself, regardless of tenant. So it is set above all that the
// uploads and the open calls' 64 KiB windows can hold.
static const size_t BUFFER_LIMIT_BYTES = (size_t)4 << 30;

// One pending `grpc_server_request_call`, which is renewed as each call arrives.
typedef struct {
  server *owner;
  completion arrived;
  grpc_call *rpc;
  grpc_call_details details;
  grpc_metadata_array headers;
} acceptor;

struct server {
  loop *loop, *helper;
  wire *wire;
  grpc_server *grpc;
  service *inference, *health, *reflection;
  server_guard guard;
  int port;
  double stall_seconds;
  acceptor acceptors[ACCEPTOR_COUNT];
  server_limits limits;

  double drain_seconds;
  loop_timer *drain;  // set once the server is stopping
  completion shut_down;
  int holds;  // acceptors, calls and gRPC's shutdown: `stopped` is posted after the last
  sem_t stopped;
};

static void release_hold(void *context) {
  server *self = context;
  if (--self->holds > 0) return;
  loop_timer_destroy(self->drain);
  sem_post(&self->stopped);
}

static void on_call_gone(void *context) {
  server *self = context;
  metric_add(&grpc_calls_open, -1);
  release_hold(self);
}

static status route(const server *self, acceptor *arrival, server_call_options *options) {
  status identified =
      server_guard_identify(&self->guard, arrival->rpc, &arrival->headers, &options->origin);
  const struct {
    const method *const *methods;
    service *callee;
  } routes[] = {
      {inference_methods, self->inference},
      {cluster_methods, self->inference},
      {health_methods, self->health},
      {reflection_methods, self->reflection},
  };
  for (size_t i = 0; i < COUNT_OF(routes); i++) {
    for (const method *const *each = routes[i].methods; *each; each++) {
      if (!byte_string_equals(slice_bytes(&arrival->details.method), (*each)->path)) continue;
      options->method = *each;
      options->callee = routes[i].callee;
      options->recorded = routes[i].methods == inference_methods;
      if (options->callee != self->inference) return ok();
      TRY(identified);
      if (routes[i].methods != cluster_methods) return ok();
      return server_guard_check_coordinator(&self->guard, &options->origin);
    }
  }
  return failure(STATUS_UNIMPLEMENTED, "no such method");
}

static void serve(server *self, acceptor *arrival) {
  server_call_options options = {
      .loop = self->loop,
      .helper = self->helper,
      .rpc = arrival->rpc,
      .limits = &self->limits,
      .deadline = deadline_from_wire(arrival->details.deadline),
      .stall_seconds = self->stall_seconds,
      .on_gone = on_call_gone,
      .context = self,
  };
  options.refusal = route(self, arrival, &options);
  self->holds++;
  metric_add(&grpc_calls_open, 1);
  metric_add(&grpc_calls_total, 1);
  server_call_start(&options);
}

static void accept_next(acceptor *self) {
  grpc_completion_queue *queue = wire_queue(self->owner->wire);
  grpc_call_details_init(&self->details);
  grpc_metadata_array_init(&self->headers);
  grpc_server_request_call(self->owner->grpc, &self->rpc, &self->details, &self->headers, queue,
                           queue, wire_tag(&self->arrived));
}

static void on_arrival(void *context) {
  acceptor *self = context;
  if (self->arrived.succeeded) serve(self->owner, self);
  grpc_call_details_destroy(&self->details);
  grpc_metadata_array_destroy(&self->headers);
  if (self->owner->drain) {
    release_hold(self->owner);
  } else {
    accept_next(self);
  }
}

static void start_accepting(void *context) {
  server *self = context;
  self->holds = ACCEPTOR_COUNT + 1;
  for (acceptor *each = self->acceptors; each < self->acceptors + ACCEPTOR_COUNT; each++) {
    each->owner = self;
    each->arrived = (completion){.task = on_arrival, .context = each};
    accept_next(each);
  }
}

static grpc_server *create_grpc_server(void) {
  grpc_resource_quota *buffers = grpc_resource_quota_create("sheaf");
  grpc_resource_quota_resize(buffers, BUFFER_LIMIT_BYTES);
  grpc_arg arguments[] = {
      KEEPALIVE_ARGS,
      INTEGER_ARG(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
      INTEGER_ARG(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000),
      INTEGER_ARG(GRPC_ARG_ALLOW_REUSEPORT, 0),
      INTEGER_ARG(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, REQUEST_LIMIT_BYTES),
      // Otherwise the window of a call that is not being read grows to megabytes.
      INTEGER_ARG(GRPC_ARG_HTTP2_BDP_PROBE, 0),
      // A compressed request could unpack to a thousand times the limit.
      INTEGER_ARG(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE),
      // By default gRPC drops calls at random once 1,000 wait to be accepted.
      INTEGER_ARG("grpc.server.max_pending_requests", OPEN_CALL_LIMIT),
      INTEGER_ARG("grpc.server.max_pending_requests_hard_limit", OPEN_CALL_LIMIT),
      {.type = GRPC_ARG_POINTER,
       .key = GRPC_ARG_RESOURCE_QUOTA,
       .value.pointer = {buffers, grpc_resource_quota_arg_vtable()}},
  };
  grpc_server *created =
      grpc_server_create(&(grpc_channel_args){COUNT_OF(arguments), arguments}, NULL);
  grpc_resource_quota_unref(buffers);
  return created;
}

// Returns the port, or 0.
static int listen_on(server *self, const listen_address *where) {
  char *address = address_text(where);
  grpc_server_credentials *credentials = server_guard_credentials(&self->guard);
  int port = grpc_server_add_http2_port(self->grpc, address, credentials);
  grpc_server_credentials_release(credentials);
  free(address);
  return port;
}

static void server_free(server *self) {
  grpc_server_destroy(self->grpc);
  loop_destroy(self->helper);
  wire_destroy(self->wire);
  uploads_destroy(self->limits.uploads);
  health_destroy(self->health);
  reflection_destroy(self->reflection);
  server_guard_deinit(&self->guard);
  sem_destroy(&self->stopped);
  free(self);
}

status server_create(const server_options *options, service *inference, server **out) {
  listen_address where;
  TRY(listen_address_parse(options->address, &where));
  server *self = NEW(server);
  self->loop = inference->loop;
  self->helper = loop_create();
  self->inference = inference;
  self->health = health_create(self->loop);
  self->reflection = reflection_create(self->loop);
  self->stall_seconds = options->stall_seconds;
  self->limits = (server_limits){
      .calls.limit = OPEN_CALL_LIMIT,
      .reply_bytes.limit = UNREAD_REPLY_LIMIT_BYTES,
      .uploads = uploads_create(self->loop, UPLOAD_TURNS, self->stall_seconds / UPLOADS_PER_STALL),
  };
  server_guard_init(&self->guard, options->guard, options->is_worker);
  sem_init(&self->stopped, 0, 0);
  self->wire = wire_create(self->loop);
  self->grpc = create_grpc_server();
  grpc_server_register_completion_queue(self->grpc, wire_queue(self->wire), NULL);
  self->port = listen_on(self, &where);
  if (self->port == 0) {
    server_free(self);
    return failure(STATUS_UNAVAILABLE,
                   "cannot listen on %s: it is in use, or not open to this user and host",
                   options->address);
  }
  grpc_server_start(self->grpc);
  loop_invoke(self->loop, start_accepting, self);
  *out = self;
  return ok();
}

int server_port(const server *self) {
  return self->port;
}

void server_set_healthy(server *self, bool healthy) {
  health_set(self->health, healthy ? HEALTH_SERVING : HEALTH_NOT_SERVING);
}

static void end_calls(void *context) {
  server *self = context;
  grpc_server_cancel_all_calls(self->grpc);
}

static void start_draining(void *context) {
  server *self = context;
  self->drain = loop_timer_create(self->loop, end_calls, self);
  loop_timer_start(self->drain, self->drain_seconds);
  self->shut_down = (completion){.task = release_hold, .context = self};
  grpc_server_shutdown_and_notify(self->grpc, wire_queue(self->wire), wire_tag(&self->shut_down));
}

void server_destroy(server *self, double drain_seconds) {
  if (!self) return;
  health_set(self->health, HEALTH_CLOSED);
  self->drain_seconds = drain_seconds;
  loop_post(self->loop, start_draining, self);
  await_post(&self->stopped);
  server_free(self);
}
