// Turns a Decode's tokens into events. They pass through the detokenizer, which watches for stop
// strings, and for a chat through the reply parser. A plain completion has only deltas, in no
// block.
#pragma once

#include "rpc/inference.h"
#include "text/chat/reply_parser.h"
#include "text/language.h"
#include "text/tokenizer/detokenizer.h"

typedef struct {
  const decode_request *request;
  const tokenizer *vocabulary;
  detokenizer *detokenizer;
  reply_parser *parser;  // NULL unless the reply is to a chat
  reply_tool *tools;
  reply_events events;

  // From the request's `generation_start` on.
  size_t token_count, reasoning_tokens;
  size_t undecided_tokens;  // the last ones, which may be a marker of reasoning
  token_array unshown;      // the last ones, whose text is in no event yet
  size_t shown_tokens;      // all before those
} reply_reader;

// It borrows both, and must not move. A bad stop string is INVALID_ARGUMENT. It needs its
// `deinit` even then.
MUST_USE status reply_reader_init(reply_reader *self, const language *lang,
                                  const decode_request *request);
void reply_reader_deinit(reply_reader *self);

// `is_end` says that the token ended the reply. It then adds no text if it is a control token, or
// if it is the end token that a grammar allowed.
void reply_reader_take(reply_reader *self, int32_t token, bool is_end);

// `is_cut` says that the model did not choose to end here.
void reply_reader_finish(reply_reader *self, bool is_cut);

// Whether a stop string, or the only call that is allowed, has ended the reply.
bool reply_reader_has_ended(const reply_reader *self);

bool reply_reader_has_called(const reply_reader *self);

// For a resumed call, after taking the tokens that were already sent: drops their events. Those of
// a tool call that is still open are kept, so that it is sent again from its start.
void reply_reader_forget(reply_reader *self);
