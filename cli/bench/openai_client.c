#include "cli/bench/openai_client.h"

#include <curl/curl.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cli/bench/openai_messages.h"

enum { REPLY_TEXT_LIMIT_BYTES = 16 << 20, CONNECT_SECONDS = 10, SILENCE_SECONDS = 600 };

typedef struct {
  service base;
  openai_options options;
  struct curl_slist *headers;
  CURLM *transfers;
  pthread_t thread;
  atomic_bool stopping;
  pthread_mutex_t lock;
  ARRAY(call *) arrivals;
} openai_client;

typedef struct {
  call *call;
  CURL *handle;
  byte_array text;  // that has arrived and has not been read
  completion_stream stream;
  status result;
} transfer;

static long http_code(const transfer *self) {
  long code = 0;
  curl_easy_getinfo(self->handle, CURLINFO_RESPONSE_CODE, &code);
  return code;
}

static bool is_stream(const transfer *self) {
  return call_method(self->call) == &inference_decode && http_code(self) == 200;
}

static void read_lines(transfer *self) {
  span rest = span_of(&self->text);
  for (const char *end; self->result.code == STATUS_OK && (end = span_find(rest, "\n"));) {
    size_t size = end - rest.bytes;
    self->result = read_event_line(&self->stream, self->call, span_slice(rest, 0, size));
    rest = span_slice(rest, size + 1, rest.size);
  }
  memmove(self->text.items, rest.bytes, rest.size);
  self->text.count = rest.size;
}

static size_t on_bytes(char *bytes, size_t size, size_t count, void *context) {
  transfer *self = context;
  append_span(&self->text, (span){bytes, size * count});
  if (count && is_stream(self) && memchr(bytes, '\n', size * count)) read_lines(self);
  bool goes_on = self->result.code == STATUS_OK && self->text.count <= REPLY_TEXT_LIMIT_BYTES &&
                 !call_cancelled(self->call);
  return goes_on ? size * count : CURL_WRITEFUNC_ERROR;
}

static char *url_of(const char *base, const char *path) {
  int length = (int)strlen(base);
  while (length && base[length - 1] == '/') length--;
  if (length >= 3 && strncmp(base + length - 3, "/v1", 3) == 0) length -= 3;
  return format_string("%.*s/v1/%s", length, base, path);
}

static void set_pem(CURL *handle, CURLoption option, const char *text) {
  if (!text) return;
  curl_easy_setopt(handle, option,
                   (&(struct curl_blob){(char *)text, strlen(text), CURL_BLOB_NOCOPY}));
}

static void set_access(CURL *handle, const openai_options *options) {
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http,https");
  if (options->api_key) {
    curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, options->api_key);
  }
  const char *usual = getenv("SSL_CERT_FILE");
  if (usual) curl_easy_setopt(handle, CURLOPT_CAINFO, usual);  // The blob below overrides it.
  set_pem(handle, CURLOPT_CAINFO_BLOB, options->authority);
  set_pem(handle, CURLOPT_SSLCERT_BLOB, options->certificate);
  set_pem(handle, CURLOPT_SSLKEY_BLOB, options->private_key);
}

static void begin_transfer(openai_client *self, call *incoming) {
  transfer *made = NEW(transfer);
  CURL *handle = made->handle = curl_easy_init();
  if (!handle) abort();
  made->call = incoming;
  bool decodes = call_method(incoming) == &inference_decode;
  char *url = url_of(self->options.url, decodes ? "completions" : "models");
  char *body = decodes ? completion_body((const decode_request *)call_request(incoming)) : NULL;
  curl_easy_setopt(handle, CURLOPT_URL, url);
  if (body) curl_easy_setopt(handle, CURLOPT_COPYPOSTFIELDS, body);
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, self->headers);
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_PROXY, "");  // A proxy's latency would be measured too.
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, (long)SILENCE_SECONDS);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_bytes);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, made);
  curl_easy_setopt(handle, CURLOPT_PRIVATE, made);
  set_access(handle, &self->options);
  curl_multi_add_handle(self->transfers, handle);
  free(body);
  free(url);
}

static status conclude(transfer *self, CURLcode code) {
  TRY(self->result);
  if (code != CURLE_OK) {
    return failure(STATUS_UNAVAILABLE, "the server at --url: %s", curl_easy_strerror(code));
  }
  if (http_code(self) != 200) {
    status_code kind = http_code(self) == 429 ? STATUS_RESOURCE_EXHAUSTED : STATUS_UNKNOWN;
    return failure(kind, "the server answered HTTP %ld: %.*s", http_code(self),
                   (int)self->text.count, self->text.count ? self->text.items : "");
  }
  return is_stream(self) ? end_events(&self->stream, self->call)
                         : read_model_list(self->call, span_of(&self->text));
}

static void end_transfers(openai_client *self) {
  int left;
  for (CURLMsg *news; (news = curl_multi_info_read(self->transfers, &left));) {
    transfer *ended;
    curl_easy_getinfo(news->easy_handle, CURLINFO_PRIVATE, &ended);
    call_finish(ended->call, conclude(ended, news->data.result));
    curl_multi_remove_handle(self->transfers, ended->handle);
    curl_easy_cleanup(ended->handle);
    free(ended->text.items);
    free(ended);
  }
}

static void *run(void *context) {
  openai_client *self = context;
  for (int running = 0; !self->stopping || running;) {
    curl_multi_poll(self->transfers, NULL, 0, 1000, NULL);
    pthread_mutex_lock(&self->lock);
    for (size_t i = 0; i < self->arrivals.count; i++) begin_transfer(self, self->arrivals.items[i]);
    self->arrivals.count = 0;
    pthread_mutex_unlock(&self->lock);
    curl_multi_perform(self->transfers, &running);
    end_transfers(self);
  }
  return NULL;
}

static status start(service *base, call *incoming) {
  openai_client *self = (openai_client *)base;
  pthread_mutex_lock(&self->lock);
  ARRAY_PUSH(&self->arrivals, incoming);
  pthread_mutex_unlock(&self->lock);
  curl_multi_wakeup(self->transfers);
  return ok();
}

service *openai_client_create(loop *owner, const openai_options *options) {
  openai_client *self = NEW(openai_client);
  self->base = (service){.loop = owner, .start = start};
  self->options = *options;
  self->transfers = curl_multi_init();
  self->headers = curl_slist_append(NULL, "Content-Type: application/json");
  pthread_mutex_init(&self->lock, NULL);
  pthread_create(&self->thread, NULL, run, self);
  return &self->base;
}

void openai_client_destroy(service *base) {
  openai_client *self = (openai_client *)base;
  loop_settle(base->loop);
  self->stopping = true;
  curl_multi_wakeup(self->transfers);
  pthread_join(self->thread, NULL);
  curl_multi_cleanup(self->transfers);
  curl_slist_free_all(self->headers);
  pthread_mutex_destroy(&self->lock);
  free(self->arrivals.items);
  free(self);
}
