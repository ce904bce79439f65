#include "front/text/text_front.h"

#include <pthread.h>

#include "base/thread_pool.h"
#include "front/text/text_calls.h"
#include "front/text/text_stream.h"
#include "session/images.h"
#include "session/tally.h"

enum { SHORT_TEXT_BYTES = 64 << 10, SHORT_IMAGE_BYTES = 2 << 20, SHORT_CHAT_MESSAGES = 256 };

// Once this much text waits for one kind of thread, only a tenant with none there may add more.
enum { WAITING_LIMIT_BYTES = 128 << 20 };

typedef struct {
  size_t total_bytes;
  tally tenant_bytes;
} waiting_text;

typedef struct {
  service base;
  const language *lang;
  const image_processor *images;
  service *below;
  thread_pool *threads;
  pthread_mutex_t lock;
  waiting_text waiting[TASK_KINDS];  // under the lock
} text_front;

typedef struct {
  text_front *front;
  call *incoming;
  waiting_text *waiting;
  int size_bytes;
} text_job;

static bool try_to_wait(const text_job *job) {
  const char *tenant = call_get_origin(job->incoming)->tenant;
  waiting_text *waiting = job->waiting;
  pthread_mutex_lock(&job->front->lock);
  bool fits =
      waiting->total_bytes <= WAITING_LIMIT_BYTES || !tally_get(&waiting->tenant_bytes, tenant);
  if (fits) {
    waiting->total_bytes += job->size_bytes;
    tally_add(&waiting->tenant_bytes, tenant, job->size_bytes);
  }
  pthread_mutex_unlock(&job->front->lock);
  return fits;
}

static status answer(const text_front *self, call *incoming) {
  if (call_cancelled(incoming)) return ok();
  return call_method(incoming) == &inference_tokenize
             ? answer_tokenize(self->lang, self->images, incoming)
             : answer_detokenize(self->lang, incoming);
}

static void run_job(void *context) {
  text_job *job = context;
  text_front *self = job->front;
  status result = answer(self, job->incoming);
  pthread_mutex_lock(&self->lock);
  job->waiting->total_bytes -= job->size_bytes;
  tally_add(&job->waiting->tenant_bytes, call_get_origin(job->incoming)->tenant, -job->size_bytes);
  pthread_mutex_unlock(&self->lock);
  call_finish(job->incoming, result);
  free(job);
}

// Some templates take time with the square of the number of messages.
static bool has_many_messages(const call *incoming) {
  if (call_method(incoming) != &inference_tokenize) return false;
  const Sheaf__V1__Chat *chat = ((const tokenize_request *)call_request(incoming))->chat;
  return chat && chat->n_messages > SHORT_CHAT_MESSAGES;
}

static status queue_job(text_front *self, call *incoming) {
  size_t size_bytes = protobuf_c_message_get_packed_size(call_request(incoming));
  image_totals images = images_of_request(call_request(incoming));
  TRY(check_image_totals(self->images, images));
  bool is_short = size_bytes - images.size_bytes <= SHORT_TEXT_BYTES &&
                  images.size_bytes <= SHORT_IMAGE_BYTES && !has_many_messages(incoming);
  task_kind kind = is_short ? TASK_QUICK : TASK_SLOW;
  text_job job = {self, incoming, &self->waiting[kind], (int)size_bytes + 1};
  if (!try_to_wait(&job)) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "too much text waits to be tokenized: retry in a few seconds");
  }
  thread_pool_post(self->threads, kind, call_get_origin(incoming)->tenant, run_job,
                   duplicate(&job, sizeof job));
  return ok();
}

static status refuse(const char *what) {
  return failure(STATUS_FAILED_PRECONDITION,
                 "this server has no tokenizer, so it takes token ids and no %s", what);
}

static status start(service *base, call *incoming) {
  text_front *self = (text_front *)base;
  const method *called = call_method(incoming);
  if (called == &inference_tokenize || called == &inference_detokenize) {
    bool has_tokens =
        called == &inference_tokenize && ((const tokenize_request *)call_request(incoming))->tokens;
    return self->lang || has_tokens ? queue_job(self, incoming) : refuse("text");
  }
  if (called == &inference_decode) {
    if (self->lang) return text_stream_start(self->lang, self->below, incoming);
    const decode_request *request = (const decode_request *)call_request(incoming);
    if (request->n_stop > 0) return refuse("stop strings");
    if (request->constraint) return refuse("constraint");
  }
  return call_forward(incoming, self->below);
}

service *text_front_create(const language *lang, const image_processor *images, service *below) {
  text_front *self = NEW(text_front);
  self->base = (service){.loop = below->loop, .start = start};
  self->lang = lang;
  self->images = images;
  self->below = below;
  self->threads = thread_pool_create("tokenizer");
  pthread_mutex_init(&self->lock, NULL);
  return &self->base;
}

void text_front_destroy(service *base) {
  if (!base) return;
  text_front *self = (text_front *)base;
  thread_pool_destroy(self->threads);
  loop_settle(base->loop);
  for (int kind = 0; kind < TASK_KINDS; kind++) tally_deinit(&self->waiting[kind].tenant_bytes);
  pthread_mutex_destroy(&self->lock);
  free(self);
}
