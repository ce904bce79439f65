#include "rpc/grpc/client.h"

#include <grpc/credentials.h>
#include <semaphore.h>

#include "base/address.h"
#include "base/log.h"
#include "base/memory.h"
#include "rpc/auth/pem.h"
#include "rpc/grpc/client_call.h"

// Room for the largest tokenizer, and for the ids of the longest text that a server takes.
enum { RECEIVE_LIMIT_BYTES = 160 << 20 };

enum { API_KEY, AUTHORITY, CERTIFICATE, PRIVATE_KEY, FILE_COUNT };

struct dialer {
  loop *loop;
  wire *wire;
  bool relays;  // its clients are a coordinator's, and send each call's tenant
  secret_file files[FILE_COUNT];
  char *authorization;  // or NULL
  grpc_channel_credentials *credentials;
  size_t opened_count;
  sem_t client_gone;  // posted once for each opened client, as it is freed
};

typedef struct {
  service base;
  dialer *dialer;
  grpc_channel *channel;
  int holds;  // its owner's, and one for each call
} client;

static status adopt_key(dialer *self) {
  const secret_file *file = &self->files[API_KEY];
  if (!file->path) return ok();
  char *key;
  TRY(file->result);
  TRY(secret_parse_value(file->path, file->text, &key));
  free(self->authorization);
  self->authorization = format_string("Bearer %s", key);
  free(key);
  return ok();
}

static status adopt_tls(dialer *self) {
  const secret_file *files = self->files;
  TRY(pem_check_authority(&files[AUTHORITY]));
  TRY(pem_check_pair(&files[CERTIFICATE], &files[PRIVATE_KEY]));
  grpc_channel_credentials_release(self->credentials);
  grpc_ssl_pem_key_cert_pair pair = {files[PRIVATE_KEY].text, files[CERTIFICATE].text};
  self->credentials = files[AUTHORITY].path
                          ? grpc_ssl_credentials_create_ex(
                                files[AUTHORITY].text, pair.cert_chain ? &pair : NULL, NULL, NULL)
                          : grpc_insecure_credentials_create();
  return ok();
}

static void refresh(dialer *self, int first_file, int end_file, status (*adopt)(dialer *)) {
  bool replaced = false;
  for (int i = first_file; i < end_file; i++) replaced |= secret_file_refresh(&self->files[i]);
  if (!replaced) return;
  status result = adopt(self);
  if (result.code != STATUS_OK) log_warning("%s; the old one stays in force", result.message);
}

static status load(dialer *self) {
  if (self->files[CERTIFICATE].path && !self->files[AUTHORITY].path) {
    return failure(STATUS_INVALID_ARGUMENT, "--tls-client-cert needs --tls-ca");
  }
  for (int i = 0; i < FILE_COUNT; i++) TRY(secret_file_read(&self->files[i]));
  TRY(adopt_key(self));
  return adopt_tls(self);
}

status dialer_create(loop *owner, const client_options *options, dialer **out) {
  dialer *self = NEW(dialer);
  *self = (dialer){.loop = owner, .wire = wire_create(owner), .relays = true};
  sem_init(&self->client_gone, 0, 0);
  self->files[API_KEY].path = options->api_key;
  self->files[AUTHORITY].path = options->authority;
  self->files[CERTIFICATE].path = options->certificate;
  self->files[PRIVATE_KEY].path = options->private_key;
  status result = load(self);
  if (result.code == STATUS_OK) {
    *out = self;
  } else {
    dialer_destroy(self);
  }
  return result;
}

void dialer_destroy(dialer *self) {
  if (!self) return;
  for (size_t i = 0; i < self->opened_count; i++) await_post(&self->client_gone);
  grpc_channel_credentials_release(self->credentials);
  wire_destroy(self->wire);
  for (int i = 0; i < FILE_COUNT; i++) secret_file_deinit(&self->files[i]);
  sem_destroy(&self->client_gone);
  free(self->authorization);
  free(self);
}

static void release_hold(void *context) {
  client *self = context;
  if (--self->holds > 0) return;
  grpc_channel_destroy(self->channel);
  sem_post(&self->dialer->client_gone);
  free(self);
}

static status start(service *base, call *incoming) {
  client *self = (client *)base;
  refresh(self->dialer, API_KEY, API_KEY + 1, adopt_key);
  self->holds++;
  client_call_options options = {
      .channel = self->channel,
      .loop = base->loop,
      .wire = self->dialer->wire,
      .authorization = self->dialer->authorization,
      .relays = self->dialer->relays,
      .on_gone = release_hold,
      .context = self,
  };
  client_call_start(&options, incoming);
  return ok();
}

// Such an address must bypass any HTTP proxy, whose loopback is not this host's. The wildcard
// addresses reach this host too.
static bool is_this_host(const char *address) {
  listen_address where;
  if (address_split(address, &where).code != STATUS_OK) return host_is_loopback(address);
  return host_is_loopback(where.host) || !strcmp(where.host, "0.0.0.0") ||
         !strcmp(where.host, "::");
}

service *dialer_open(dialer *self, const char *address, const char *host_name) {
  refresh(self, AUTHORITY, FILE_COUNT, adopt_tls);
  grpc_arg arguments[] = {
      KEEPALIVE_ARGS,
      INTEGER_ARG(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, RECEIVE_LIMIT_BYTES),
      INTEGER_ARG(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000),
      INTEGER_ARG(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
      INTEGER_ARG(GRPC_ARG_ENABLE_HTTP_PROXY, !self->relays && !is_this_host(address)),
      INTEGER_ARG(GRPC_ARG_ENABLE_RETRIES, !self->relays),
      {.type = GRPC_ARG_STRING,
       .key = GRPC_SSL_TARGET_NAME_OVERRIDE_ARG,
       .value.string = (char *)host_name},
  };
  bool renamed = host_name && self->files[AUTHORITY].path;
  grpc_channel_args given = {COUNT_OF(arguments) - !renamed, arguments};
  self->opened_count++;
  client *opened = NEW(client);
  *opened = (client){
      .base = {.loop = self->loop, .start = start, .changed = client_call_changed},
      .dialer = self,
      .channel = grpc_channel_create(address, self->credentials, &given),
      .holds = 1,
  };
  return &opened->base;
}

void dialer_close(service *base) {
  release_hold(base);
}

status client_connect(loop *owner, const char *address, const client_options *options,
                      service **out) {
  dialer *own;
  TRY(dialer_create(owner, options, &own));
  own->relays = false;
  *out = dialer_open(own, address, NULL);
  return ok();
}

void client_destroy(service *base) {
  if (!base) return;
  dialer *own = ((client *)base)->dialer;
  loop_invoke(own->loop, release_hold, base);
  dialer_destroy(own);
}
