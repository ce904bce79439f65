#include "front/api/scores.h"

#include <math.h>
#include <stdio.h>

#include "front/api/json_writer.h"

typedef struct {
  int32_t id;
  float logprob;
  const byte_string *text;  // NULL without a tokenizer
} scored_token;

static size_t top_count(const decode_reply *reply) {
  return reply->n_top_tokens / reply->n_tokens;
}

// Rank 0 is the token at `position`, and the likeliest follow.
static scored_token token_at(const decode_reply *reply, size_t position, size_t rank) {
  size_t top = position * top_count(reply) + rank - 1, text = top + position + 1;
  return (scored_token){rank ? reply->top_tokens[top] : reply->tokens[position],
                        rank ? reply->top_logprobs[top] : reply->logprobs[position],
                        text < reply->n_token_texts ? &reply->token_texts[text] : NULL};
}

static void write_name(byte_array *out, scored_token token) {
  if (!token.text) {
    put_json(out, "'token_id:%u'", (unsigned)token.id);
  } else if (utf8_check(span_of_bytes(*token.text)).code == STATUS_OK) {
    put_json(out, "%b", *token.text);
  } else {
    put_json(out, "'bytes:");
    for (size_t i = 0; i < token.text->len; i++) {
      char escape[sizeof "\\\\x00"];
      ARRAY_APPEND(out, escape, snprintf(escape, sizeof escape, "\\\\x%02x", token.text->data[i]));
    }
    put_json(out, "'");
  }
}

// JSON has no infinity.
static void write_score(byte_array *out, scored_token token) {
  put_json(out, isnan(token.logprob) ? "null" : "%f", fmax(token.logprob, -9999));
}

// Leaves the object open.
static void begin_entry(byte_array *out, scored_token token) {
  put_json(out, ",{'token':");
  write_name(out, token);
  put_json(out, ",'logprob':");
  write_score(out, token);
  put_json(out, token.text ? ",'bytes':[" : ",'bytes':null");
  if (!token.text) return;
  for (size_t i = 0; i < token.text->len; i++) put_json(out, ",%u", (unsigned)token.text->data[i]);
  put_json(out, "]");
}

void add_chat_scores(score_lists *self, const decode_reply *reply) {
  byte_array *out = &self->entries;
  for (size_t i = 0; i < reply->n_tokens; i++) {
    begin_entry(out, token_at(reply, i, 0));
    put_json(out, ",'top_logprobs':[");
    for (size_t rank = 1; rank <= top_count(reply); rank++) {
      begin_entry(out, token_at(reply, i, rank));
      put_json(out, "}");
    }
    put_json(out, "]}");
  }
}

static bool have_same_name(scored_token left, scored_token right) {
  return left.text && right.text
             ? spans_equal(span_of_bytes(*left.text), span_of_bytes(*right.text))
             : left.id == right.id;
}

// The likeliest tokens, and then the one that came, each name once.
static void write_rivals(byte_array *out, const decode_reply *reply, size_t position) {
  size_t count = top_count(reply) + 1;
  put_json(out, ",{");
  for (size_t rank = 1; rank <= count; rank++) {
    scored_token token = token_at(reply, position, rank % count);
    size_t twin = 1;
    while (twin < rank && !have_same_name(token, token_at(reply, position, twin))) twin++;
    if (twin < rank) continue;
    put_json(out, ",");
    write_name(out, token);
    put_json(out, ":");
    write_score(out, token);
  }
  put_json(out, "}");
}

void add_completion_scores(score_lists *self, const decode_reply *reply) {
  for (size_t i = 0; i < reply->n_tokens; i++) {
    scored_token token = token_at(reply, i, 0);
    put_json(&self->tokens, ",");
    write_name(&self->tokens, token);
    put_json(&self->logprobs, ",");
    write_score(&self->logprobs, token);
    isnan(token.logprob) ? put_json(&self->top, ",null") : write_rivals(&self->top, reply, i);
    put_json(&self->offsets, ",%z", self->characters);
    for (size_t at = 0; token.text && at < token.text->len; at++) {
      self->characters += (token.text->data[at] & 0xC0) != 0x80;
    }
  }
}

void write_chat_scores(byte_array *out, const score_lists *self) {
  put_json(out, "{'content':[%r]}", span_of(&self->entries));
}

static void write_list(byte_array *out, const char *key, const byte_array *before,
                       const byte_array *items) {
  put_json(out, items->count ? ",%s:[%r,%r]" : ",%s:[%r]", key, span_of(before), span_of(items));
}

void write_completion_scores(byte_array *out, const score_lists *before, const score_lists *self) {
  static const score_lists none;
  if (!before) before = &none;
  put_json(out, "{");
  write_list(out, "tokens", &before->tokens, &self->tokens);
  write_list(out, "token_logprobs", &before->logprobs, &self->logprobs);
  write_list(out, "top_logprobs", &before->top, &self->top);
  write_list(out, "text_offset", &before->offsets, &self->offsets);
  put_json(out, "}");
}

size_t score_lists_bytes(const score_lists *self) {
  return self->entries.count + self->tokens.count + self->logprobs.count + self->top.count +
         self->offsets.count;
}

void score_lists_clear(score_lists *self) {
  free(self->entries.items);
  free(self->tokens.items);
  free(self->logprobs.items);
  free(self->top.items);
  free(self->offsets.items);
  *self = (score_lists){.characters = self->characters};
}
