#include "coordinator/text_front.h"

#include <stdatomic.h>

#include "coordinator/text_stream.h"

enum { SHORT_TEXT_BYTES = 64 << 10, LANE_LIMIT_BYTES = 128 << 20 };

// A thread that tokenizes, and the text that waits for it.
typedef struct {
  loop *thread;
  atomic_size_t waiting_bytes;
} lane;

typedef struct {
  service base;
  const tokenizer *vocabulary;
  service *below;
  lane short_texts, long_texts;  // so that a usual prompt never waits behind megabytes
} text_front;

typedef struct {
  const tokenizer *vocabulary;
  lane *lane;
  call *incoming;
} tokenize_job;

static status encode(const tokenizer *vocabulary, call *incoming) {
  if (call_cancelled(incoming)) return ok();
  const tokenize_request *request = (const tokenize_request *)call_request(incoming);
  const char *text = request->text.len > 0 ? (const char *)request->text.data : "";
  encode_options options = {.add_special = !request->continuation, .parse_special = true};
  token_array tokens = {0};
  status result = tokenizer_encode(vocabulary, text, request->text.len, options, &tokens);
  if (result.code == STATUS_OK) {
    tokenize_reply reply = SHEAF__V1__TOKENIZE_RESPONSE__INIT;
    reply.ids = tokens.items;
    reply.n_ids = tokens.count;
    call_reply(incoming, &reply.base);
  }
  free(tokens.items);
  return result;
}

static size_t text_bytes(const call *incoming) {
  return ((const tokenize_request *)call_request(incoming))->text.len;
}

static void run_job(void *context) {
  tokenize_job *job = context;
  status result = encode(job->vocabulary, job->incoming);
  job->lane->waiting_bytes -= text_bytes(job->incoming);
  call_finish(job->incoming, result);
  free(job);
}

static status tokenize(text_front *self, call *incoming) {
  size_t size_bytes = text_bytes(incoming);
  lane *chosen = size_bytes <= SHORT_TEXT_BYTES ? &self->short_texts : &self->long_texts;
  if (chosen->waiting_bytes > LANE_LIMIT_BYTES) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "too much text waits to be tokenized: retry in a few seconds");
  }
  chosen->waiting_bytes += size_bytes;
  tokenize_job *job = NEW(tokenize_job);
  *job = (tokenize_job){self->vocabulary, chosen, incoming};
  loop_post(chosen->thread, run_job, job);
  return ok();
}

static status refuse(const char *what) {
  return failure(STATUS_FAILED_PRECONDITION,
                 "this server has no tokenizer, so it takes token ids and no %s", what);
}

static status start(service *base, call *incoming) {
  text_front *self = (text_front *)base;
  if (call_method(incoming) == &inference_tokenize) {
    return self->vocabulary ? tokenize(self, incoming) : refuse("text");
  }
  if (call_method(incoming) == &inference_decode) {
    if (self->vocabulary) return text_stream_start(self->vocabulary, self->below, incoming);
    if (((const decode_request *)call_request(incoming))->n_stop > 0) return refuse("stop strings");
  }
  return call_forward(incoming, self->below);
}

service *text_front_create(const language *speech, service *below) {
  text_front *self = NEW(text_front);
  self->base = (service){.loop = below->loop, .start = start};
  self->vocabulary = speech ? speech->vocabulary : NULL;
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
