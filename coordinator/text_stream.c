#include "coordinator/text_stream.h"

#include "base/numbers.h"
#include "text/detokenizer.h"

typedef struct {
  call *incoming, *inner;
  detokenizer *detokenizer;
  ARRAY(uint8_t) text;  // of the reply in hand
  bool stopped;
} text_stream;

static void text_stream_free(text_stream *self) {
  detokenizer_destroy(self->detokenizer);
  free(self->text.items);
  free(self);
}

static void take(text_stream *self, text_piece piece) {
  ARRAY_APPEND(&self->text, piece.text, piece.size_bytes);
  self->stopped = piece.stopped;
}

static void on_reply(void *context, message *received) {
  text_stream *self = context;
  decode_reply reply = *(decode_reply *)received;
  self->text.count = 0;
  size_t used = 0;
  while (used < reply.n_tokens && !self->stopped) {
    take(self, detokenizer_push(self->detokenizer, reply.tokens[used++]));
  }
  if (reply.finish_reason && !self->stopped) take(self, detokenizer_finish(self->detokenizer));
  reply.text = (byte_string){.len = self->text.count, .data = self->text.items};
  if (self->stopped) {
    reply.n_tokens = used;
    reply.n_logprobs = MIN(reply.n_logprobs, used);
    reply.finish_reason = SHEAF__V1__FINISH_REASON__FINISH_REASON_STOP;
    call_cancel(self->inner, ok());
  }
  call_reply(self->incoming, &reply.base);
}

static void on_end(void *context, const status *result) {
  text_stream *self = context;
  call_finish(self->incoming, *result);
  text_stream_free(self);
}

static status check_stops(const decode_request *request) {
  if (request->n_stop > MAX_STOP_STRINGS) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "there are %zu stop strings, but at most %d are allowed", request->n_stop,
                   MAX_STOP_STRINGS);
  }
  for (size_t i = 0; i < request->n_stop; i++) {
    byte_string stop = request->stop[i];
    if (stop.len > 0 && memchr(stop.data, '\0', stop.len)) {
      return failure(STATUS_INVALID_ARGUMENT, "a stop string holds a NUL");
    }
  }
  return ok();
}

static status create_detokenizer(const tokenizer *vocabulary, const decode_request *request,
                                 detokenizer **out) {
  TRY(check_stops(request));
  char *stops[MAX_STOP_STRINGS];
  for (size_t i = 0; i < request->n_stop; i++) {
    stops[i] = duplicate(request->stop[i].data, request->stop[i].len);
  }
  detokenizer_options options = {
      .prompt = request->prompt->tokens->ids,
      .prompt_count = request->prompt->tokens->n_ids,
      .stops = (const char *const *)stops,
      .stop_count = request->n_stop,
  };
  status result = detokenizer_create(vocabulary, options, out);
  for (size_t i = 0; i < request->n_stop; i++) free(stops[i]);
  return result;
}

status text_stream_start(const tokenizer *vocabulary, service *below, call *incoming) {
  decode_request request = *(const decode_request *)call_request(incoming);
  detokenizer *stream;
  TRY(create_detokenizer(vocabulary, &request, &stream));
  request.n_stop = 0;

  text_stream *self = NEW(text_stream);
  self->incoming = incoming;
  self->detokenizer = stream;
  call_options options = {
      .method = &inference_decode,
      .request = &request.base,
      .parent = incoming,
      .on_reply = on_reply,
      .on_end = on_end,
      .context = self,
  };
  status result = call_start(below, &options, &self->inner);
  if (result.code != STATUS_OK) text_stream_free(self);
  return result;
}
