#include "text/tokenizer/vocabulary_files.h"

#include "base/byte_order_mark.h"
#include "checkpoint/checkpoint.h"
#include "text/tokenizer/gguf_tokenizer.h"

static json_t *list_merges(span text) {
  json_t *merges = json_array();
  for (size_t start = byte_order_mark_bytes(text.bytes, text.size), end; start < text.size;
       start = end + 1) {
    for (end = start; end < text.size && text.bytes[end] != '\n' && text.bytes[end] != '\r';) end++;
    span line = span_slice(text, start, end);
    while (line.size && line.bytes[line.size - 1] == ' ') line.size--;
    if (!line.size || span_find(line, "#version") == line.bytes) continue;
    json_array_append_new(merges, json_stringn(line.bytes, line.size));
  }
  return merges;
}

status convert_vocabulary_and_merges(span vocabulary, span merges, json_t **out) {
  TRY(with_context(utf8_check(merges), "merges.txt"));
  if (!merges.size) return failure(STATUS_INVALID_ARGUMENT, "merges.txt is empty");
  json_t *ids;
  TRY(with_context(json_parse_object(vocabulary.bytes, vocabulary.size, &ids), "vocab.json"));
  *out = json_pack("{s{so so}}", "model", "vocab", ids, "merges", list_merges(merges));
  return ok();
}

// A field of a protobuf message. The numbers below are those of sentencepiece_model.proto.
typedef struct {
  uint64_t number, integer;
  span bytes;  // of any but a varint
} field;

enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, TRAINER_KIND = 3, KIND_BPE = 2 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };

static bool take_varint(span *rest, uint64_t *out) {
  *out = 0;
  for (size_t i = 0; i < rest->size && i < 10; i++) {
    *out |= (uint64_t)(rest->bytes[i] & 0x7f) << (7 * i);
    if (rest->bytes[i] & 0x80) continue;
    *rest = span_slice(*rest, i + 1, rest->size);
    return true;
  }
  return false;
}

// At the end of the message, or at damage, returns false and leaves `rest` alone.
static bool take_field(span *rest, field *out) {
  enum { VARINT = 0, FIXED64 = 1, SIZED = 2, FIXED32 = 5 };
  span left = *rest;
  uint64_t tag, size = 0;
  if (!take_varint(&left, &tag)) return false;
  *out = (field){.number = tag >> 3};
  int form = (int)(tag & 7);
  if (form == FIXED64 || form == FIXED32) {
    size = form == FIXED64 ? 8 : 4;
  } else if (form > SIZED || !take_varint(&left, form == VARINT ? &out->integer : &size)) {
    return false;
  }
  if (size > left.size) return false;
  out->bytes = span_slice(left, 0, size);
  *rest = span_slice(left, size, left.size);
  return true;
}

static bool add_piece(span piece, json_t *tokens, json_t *scores, json_t *types) {
  span text = SPAN("");
  float score = 0;
  json_int_t type = GGUF_TOKEN_NORMAL;
  for (field next; take_field(&piece, &next);) {
    if (next.number == PIECE_TEXT) text = next.bytes;
    if (next.number == PIECE_TYPE) type = (json_int_t)next.integer;
    if (next.number == PIECE_SCORE && next.bytes.size == sizeof score) {
      memcpy(&score, next.bytes.bytes, sizeof score);
    }
  }
  return !piece.size && json_array_size(tokens) < JSON_VALUE_LIMIT &&
         !json_array_append_new(tokens, json_stringn(text.bytes, text.size)) &&
         !json_array_append_new(scores, json_real(score)) &&
         !json_array_append_new(types, json_integer(type));
}

static bool is_bpe(span trainer) {
  for (field next; take_field(&trainer, &next);) {
    if (next.number == TRAINER_KIND) return next.integer == KIND_BPE;
  }
  return false;
}

// GGUF's "llama" tokenizer is SentencePiece's lists under other names, with the same token types.
status convert_sentencepiece(span model, json_t **out) {
  json_t *tokens = json_array(), *scores = json_array(), *types = json_array();
  json_t *keys = json_pack("{ss sb so so so}", "tokenizer.ggml.model", "llama",
                           "tokenizer.ggml.add_bos_token", 0, "tokenizer.ggml.tokens", tokens,
                           "tokenizer.ggml.scores", scores, "tokenizer.ggml.token_type", types);
  bool sound = true, bpe = false;
  for (field next; sound && take_field(&model, &next);) {
    if (next.number == MODEL_PIECE) sound = add_piece(next.bytes, tokens, scores, types);
    if (next.number == MODEL_TRAINER) bpe = is_bpe(next.bytes);
  }
  status result =
      sound && bpe && !model.size
          ? gguf_tokenizer_json(keys, out)
          : failure(STATUS_UNIMPLEMENTED,
                    "tokenizer.model is not a whole SentencePiece model of the BPE kind");
  json_decref(keys);
  return result;
}
