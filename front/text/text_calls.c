#include "front/text/text_calls.h"

#include "front/text/chat_prompt.h"
#include "front/text/image_tokens.h"
#include "front/text/spans.h"
#include "text/tokenizer/detokenizer.h"

// More than any context, and than the scores that one reply can hold.
enum { DETOKENIZE_LIMIT = 2 << 20 };

status answer_tokenize(const language *lang, const image_processor *images, call *incoming) {
  const tokenize_request *request = (const tokenize_request *)call_request(incoming);
  if (request->chat && request->text.len) {
    return failure(STATUS_INVALID_ARGUMENT, "there is both a text and a chat");
  }
  if (request->tokens && (request->chat || request->text.len)) {
    return failure(STATUS_INVALID_ARGUMENT, "there are tokens beside a text or a chat");
  }
  if (request->tokens) return measure_images(images, incoming);
  if (request->chat) return tokenize_chat(lang, images, incoming);
  span text = span_of_bytes(request->text);
  encode_options options = {.add_special = !request->continuation, .parse_special = true};
  token_array tokens = {0};
  status result = tokenizer_encode(lang->vocabulary, text.bytes, text.size, options, &tokens);
  if (result.code == STATUS_OK) {
    tokenize_reply reply = SHEAF__V1__TOKENIZE_RESPONSE__INIT;
    reply.ids = tokens.items;
    reply.n_ids = tokens.count;
    call_reply(incoming, &reply.base);
  }
  free(tokens.items);
  return result;
}

byte_string token_text(const tokenizer *vocabulary, int32_t token) {
  span text = tokenizer_control_name(vocabulary, token);
  if (!text.size) text = tokenizer_bytes(vocabulary, token);
  return bytes_of_span(text);
}

static void append_piece(byte_array *text, text_piece piece) {
  ARRAY_APPEND(text, piece.text, piece.size_bytes);
}

// A model's vocabulary may be padded past its tokenizer's. It can draw those ids, which have no
// text.
static status detokenize(const tokenizer *vocabulary, const int32_t *ids, size_t count,
                         byte_array *out) {
  detokenizer *stream;
  TRY(detokenizer_create(vocabulary, (detokenizer_options){0}, &stream));
  size_t done = 0;
  for (; done < count && ids[done] >= 0; done++) {
    span name = tokenizer_control_name(vocabulary, ids[done]);
    append_piece(out, name.size ? detokenizer_finish(stream) : detokenizer_push(stream, ids[done]));
    append_span(out, name);
  }
  append_piece(out, detokenizer_finish(stream));
  detokenizer_destroy(stream);
  if (done == count) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "token %d is negative", ids[done]);
}

status answer_detokenize(const language *lang, call *incoming) {
  const detokenize_request *request = (const detokenize_request *)call_request(incoming);
  if (request->n_ids + request->n_single_ids > DETOKENIZE_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT, "there are more than %d tokens", DETOKENIZE_LIMIT);
  }
  byte_array text = {0};
  status result = detokenize(lang->vocabulary, request->ids, request->n_ids, &text);
  detokenize_reply reply = SHEAF__V1__DETOKENIZE_RESPONSE__INIT;
  reply.text = bytes_of_span(span_of(&text));
  reply.token_texts = NEW_ARRAY(byte_string, request->n_single_ids);
  for (size_t i = 0; i < request->n_single_ids; i++) {
    reply.token_texts[reply.n_token_texts++] = token_text(lang->vocabulary, request->single_ids[i]);
  }
  if (result.code == STATUS_OK) call_reply(incoming, &reply.base);
  free(reply.token_texts);
  free(text.items);
  return result;
}
