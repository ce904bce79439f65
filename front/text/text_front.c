#include "front/text/text_front.h"

#include <stdatomic.h>

#include "front/text/text_calls.h"
#include "front/text/text_stream.h"

enum { SHORT_TEXT_BYTES = 64 << 10, SHORT_CHAT_MESSAGES = 256, LANE_LIMIT_BYTES = 128 << 20 };

// A thread that tokenizes, and the text that waits for it.
typedef struct {
  loop *thread;
  atomic_size_t waiting_bytes;
} lane;

typedef struct {
  service base;
  const language *lang;
  service *below;
  lane short_texts, long_texts;  // so that a usual prompt never waits behind megabytes
} text_front;

typedef struct {
  const language *lang;
  lane *lane;
  call *incoming;
  size_t size_bytes;
} text_job;

static void run_job(void *context) {
  text_job *job = context;
  bool tokenizes = call_method(job->incoming) == &inference_tokenize;
  status result = call_cancelled(job->incoming)
                      ? ok()
                      : (tokenizes ? answer_tokenize : answer_detokenize)(job->lang, job->incoming);
  job->lane->waiting_bytes -= job->size_bytes;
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
  bool is_short = size_bytes <= SHORT_TEXT_BYTES && !has_many_messages(incoming);
  lane *chosen = is_short ? &self->short_texts : &self->long_texts;
  if (chosen->waiting_bytes > LANE_LIMIT_BYTES) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "too much text waits to be tokenized: retry in a few seconds");
  }
  chosen->waiting_bytes += size_bytes;
  text_job *job = NEW(text_job);
  *job = (text_job){self->lang, chosen, incoming, size_bytes};
  loop_post(chosen->thread, run_job, job);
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
    return self->lang ? queue_job(self, incoming) : refuse("text");
  }
  if (called == &inference_decode) {
    if (self->lang) return text_stream_start(self->lang, self->below, incoming);
    if (((const decode_request *)call_request(incoming))->n_stop > 0) return refuse("stop strings");
  }
  return call_forward(incoming, self->below);
}

service *text_front_create(const language *lang, service *below) {
  text_front *self = NEW(text_front);
  self->base = (service){.loop = below->loop, .start = start};
  self->lang = lang;
  self->below = below;
  self->short_texts.thread = loop_create();
  self->long_texts.thread = loop_create();
  return &self->base;
}

void text_front_destroy(service *base) {
  if (!base) return;
  text_front *self = (text_front *)base;
  loop_destroy(self->short_texts.thread);
  loop_destroy(self->long_texts.thread);
  loop_settle(base->loop);
  free(self);
}
