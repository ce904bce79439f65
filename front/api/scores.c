#include "front/api/scores.h"

#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "front/api/json_writer.h"
#include "front/text/spans.h"

enum { PAGE_BYTES = 28 << 10 };  // so that the token that fills one seldom doubles it

// The four lists of a completion's `logprobs`. A chat uses only the first, for whole entries.
enum { TOKENS, LOGPROBS, TOP_LOGPROBS, OFFSETS, LIST_COUNT };

// The items of each list for some tokens, without brackets.
struct score_page {
  byte_array lists[LIST_COUNT];
  ARRAY(uint32_t) token_ends;  // in the first list
};

typedef struct {
  int32_t id;
  float logprob;
  const byte_string *text;  // NULL without a tokenizer
} scored_token;

static size_t page_bytes(const score_page *page) {
  size_t size_bytes = 0;
  for (int i = 0; i < LIST_COUNT; i++) size_bytes += page->lists[i].count;
  return size_bytes;
}

typedef void token_writer(score_lists *self, byte_array *lists, const decode_reply *reply,
                          size_t position);

static void add_tokens(score_lists *self, const decode_reply *reply, token_writer *write) {
  for (size_t i = 0; i < reply->n_tokens; i++) {
    if (!self->pages.count || page_bytes(&self->pages.items[self->pages.count - 1]) > PAGE_BYTES) {
      ARRAY_PUSH(&self->pages, (score_page){0});
    }
    score_page *page = &self->pages.items[self->pages.count - 1];
    self->size_bytes -= page_bytes(page);
    write(self, page->lists, reply, i);
    ARRAY_PUSH(&page->token_ends, page->lists[TOKENS].count);
    self->size_bytes += page_bytes(page);
  }
}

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

static void write_chat_token(score_lists *self, byte_array *lists, const decode_reply *reply,
                             size_t position) {
  (void)self;
  byte_array *out = &lists[TOKENS];
  begin_entry(out, token_at(reply, position, 0));
  put_json(out, ",'top_logprobs':[");
  for (size_t rank = 1; rank <= top_count(reply); rank++) {
    begin_entry(out, token_at(reply, position, rank));
    put_json(out, "}");
  }
  put_json(out, "]}");
}

void add_chat_scores(score_lists *self, const decode_reply *reply) {
  add_tokens(self, reply, write_chat_token);
}

static bool have_same_name(scored_token left, scored_token right) {
  return left.text && right.text
             ? spans_equal(span_of_bytes(*left.text), span_of_bytes(*right.text))
             : left.id == right.id;
}

// The likeliest tokens and then the actual one, as an object with no key twice.
static void write_top_logprobs(byte_array *out, const decode_reply *reply, size_t position) {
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

static void write_completion_token(score_lists *self, byte_array *lists, const decode_reply *reply,
                                   size_t position) {
  scored_token token = token_at(reply, position, 0);
  put_json(&lists[TOKENS], ",");
  write_name(&lists[TOKENS], token);
  put_json(&lists[LOGPROBS], ",");
  write_score(&lists[LOGPROBS], token);
  if (isnan(token.logprob)) {
    put_json(&lists[TOP_LOGPROBS], ",null");
  } else {
    write_top_logprobs(&lists[TOP_LOGPROBS], reply, position);
  }
  put_json(&lists[OFFSETS], ",%z", self->characters);
  if (token.text) self->characters += character_count(span_of_bytes(*token.text));
}

void add_completion_scores(score_lists *self, const decode_reply *reply) {
  add_tokens(self, reply, write_completion_token);
}

// Accepts NULL.
static void write_items(byte_array *out, const score_lists *self, int list) {
  for (size_t i = 0; self && i < self->pages.count; i++) {
    put_json(out, ",%r", span_of(&self->pages.items[i].lists[list]));
  }
}

void write_chat_scores(byte_array *out, const score_lists *self) {
  put_json(out, "{'content':[");
  write_items(out, self, TOKENS);
  put_json(out, "]}");
}

void write_completion_scores(byte_array *out, const score_lists *before, const score_lists *self) {
  static const char *const keys[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
  put_json(out, "{");
  for (int list = 0; list < LIST_COUNT; list++) {
    put_json(out, ",%s:[", keys[list]);
    write_items(out, before, list);
    write_items(out, self, list);
    put_json(out, "]");
  }
  put_json(out, "}");
}

static void page_deinit(score_page *page) {
  for (int list = 0; list < LIST_COUNT; list++) free(page->lists[list].items);
  free(page->token_ends.items);
}

static span entry_at(const score_page *page, size_t index) {
  size_t start = index ? page->token_ends.items[index - 1] + strlen(",") : 0;
  return span_slice(span_of(&page->lists[TOKENS]), start, page->token_ends.items[index]);
}

void take_chat_entries(byte_array *out, score_lists *self, size_t first, size_t end) {
  size_t spent = 0;
  for (; spent < self->pages.count; spent++) {
    score_page *page = &self->pages.items[spent];
    size_t page_start = self->taken_tokens, page_end = page_start + page->token_ends.count;
    for (size_t token = MAX(first, page_start); token < MIN(end, page_end); token++) {
      put_json(out, ",%r", entry_at(page, token - page_start));
    }
    if (page_end > end) break;
    self->taken_tokens = page_end;
    self->size_bytes -= page_bytes(page);
    page_deinit(page);
  }
  if (!spent) return;
  self->pages.count -= spent;
  memmove(self->pages.items, self->pages.items + spent, self->pages.count * sizeof(score_page));
}

void score_lists_clear(score_lists *self) {
  for (size_t i = 0; i < self->pages.count; i++) page_deinit(&self->pages.items[i]);
  free(self->pages.items);
  *self = (score_lists){.characters = self->characters};
}
