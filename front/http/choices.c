#include "front/http/choices.h"

#include <math.h>
#include <stdio.h>

#include "text/span.h"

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

static json_t *token_name(scored_token token) {
  if (!token.text) return json_sprintf("token_id:%d", token.id);
  span text = {(const char *)token.text->data, token.text->len};
  if (utf8_check(text).code == STATUS_OK) return json_of_text(*token.text);
  char *escaped = allocate(text.size + 1, sizeof "\\x00");
  for (size_t i = 0; i < text.size; i++) sprintf(escaped + 4 * i, "\\x%02x", token.text->data[i]);
  json_t *name = json_sprintf("bytes:%s", escaped);
  free(escaped);
  return name;
}

// JSON has no infinity, and a prompt's first token has no score.
static json_t *score_json(scored_token token) {
  return isnan(token.logprob) ? json_null() : json_real(fmaxf(token.logprob, -9999));
}

static json_t *chat_token(scored_token token) {
  json_t *bytes = token.text ? json_array() : NULL;
  for (size_t i = 0; token.text && i < token.text->len; i++) {
    json_array_append_new(bytes, json_integer(token.text->data[i]));
  }
  return json_pack("{so so so?}", "token", token_name(token), "logprob", score_json(token), "bytes",
                   bytes);
}

static json_t *chat_logprobs(const decode_reply *reply) {
  json_t *content = json_array();
  for (size_t i = 0; i < reply->n_tokens; i++) {
    json_t *entry = chat_token(token_at(reply, i, 0)), *top = json_array();
    for (size_t rank = 1; rank <= top_count(reply); rank++) {
      json_array_append_new(top, chat_token(token_at(reply, i, rank)));
    }
    json_object_set_new(entry, "top_logprobs", top);
    json_array_append_new(content, entry);
  }
  return json_pack("{so}", "content", content);
}

// The likeliest tokens, and the one that came.
static json_t *rivals(const decode_reply *reply, size_t position) {
  if (isnan(reply->logprobs[position])) return json_null();
  json_t *scores = json_object();
  for (size_t rank = 1; rank <= top_count(reply) + 1; rank++) {
    scored_token token = token_at(reply, position, rank % (top_count(reply) + 1));
    json_t *name = token_name(token);
    if (!json_object_getn(scores, json_string_value(name), json_string_length(name))) {
      json_object_setn_new(scores, json_string_value(name), json_string_length(name),
                           score_json(token));
    }
    json_decref(name);
  }
  return scores;
}

static json_t *completion_logprobs(const decode_reply *reply, size_t *characters) {
  json_t *names = json_array(), *scores = json_array(), *tops = json_array(),
         *offsets = json_array();
  for (size_t i = 0; i < reply->n_tokens; i++) {
    scored_token token = token_at(reply, i, 0);
    json_array_append_new(names, token_name(token));
    json_array_append_new(scores, score_json(token));
    json_array_append_new(tops, rivals(reply, i));
    json_array_append_new(offsets, json_integer((json_int_t)*characters));
    for (size_t at = 0; token.text && at < token.text->len; at++) {
      *characters += (token.text->data[at] & 0xC0) != 0x80;
    }
  }
  return json_pack("{so so so so}", "tokens", names, "token_logprobs", scores, "top_logprobs", tops,
                   "text_offset", offsets);
}

static json_t *calls_json(const decode_reply *reply, choice_progress *progress, bool numbered) {
  json_t *calls = reply->n_tool_calls ? json_array() : NULL;
  for (size_t i = 0; i < reply->n_tool_calls; i++) {
    const Sheaf__V1__ToolCall *made = reply->tool_calls[i];
    json_t *index = numbered ? json_integer((json_int_t)progress->tool_calls++) : NULL;
    json_array_append_new(
        calls, json_pack("{so* so ss s{so so}}", "index", index, "id", json_of_text(made->id),
                         "type", "function", "function", "name", json_of_text(made->name),
                         "arguments", json_of_text(made->arguments)));
  }
  return calls;
}

// Clients differ in which name they know reasoning by.
static json_t *message_json(const decode_reply *reply, choice_progress *progress, bool is_delta) {
  bool is_first = progress->chunks == 0;
  json_t *reasoning = reply->reasoning.len ? json_of_text(reply->reasoning) : NULL;
  json_t *content = reply->text.len || (is_first && !reply->n_tool_calls)
                        ? json_of_text(reply->text)
                    : is_first ? json_null()
                               : NULL;
  return json_pack("{ss* so* sO* so* so*}", "role", is_first ? "assistant" : NULL, "content",
                   content, "reasoning", reasoning, "reasoning_content", reasoning, "tool_calls",
                   calls_json(reply, progress, is_delta));
}

json_t *choice_json(const completion_request *asked, choice_progress *progress,
                    const decode_reply *reply) {
  static const char *const reasons[] = {
      [SHEAF__V1__FINISH_REASON__FINISH_REASON_EOS] = "stop",
      [SHEAF__V1__FINISH_REASON__FINISH_REASON_STOP] = "stop",
      [SHEAF__V1__FINISH_REASON__FINISH_REASON_LENGTH] = "length",
      [SHEAF__V1__FINISH_REASON__FINISH_REASON_TOOL_CALLS] = "tool_calls",
  };
  json_t *logprobs = !asked->request->logprobs ? NULL
                     : asked->is_chat          ? chat_logprobs(reply)
                                               : completion_logprobs(reply, &progress->characters);
  const char *key = !asked->is_chat ? "text" : asked->stream ? "delta" : "message";
  json_t *said =
      asked->is_chat ? message_json(reply, progress, asked->stream) : json_of_text(reply->text);
  progress->chunks++;
  return json_pack(
      "{sI so so? ss?}", "index", (json_int_t)progress->index, key, said, "logprobs", logprobs,
      "finish_reason",
      (size_t)reply->finish_reason < COUNT_OF(reasons) ? reasons[reply->finish_reason] : "stop");
}
