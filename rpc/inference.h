// The methods of sheaf.v1.Inference, for calls (rpc/call.h) through a stack of services:
//
//     gRPC server or command -> sessions -> text front -> engine
//                    command -> gRPC client
//
// Below the sessions, calls are stateless, complete and valid:
//
//   - `session_id` is empty, `offset` is unset, and `prompt.tokens` is the whole list: at least one
//     token, each in the vocabulary, within the context. Each of its `images` has every field
//     set, and lies over `rows` times `columns` placeholders.
//   - Prefill: with `logprobs`, `logprobs_from` is set, from 1 to the list's length. The one reply
//     has `cached_tokens` and the scores from that position on.
//   - Decode: `sampling` has every field set and in range. `max_tokens` is set, at least 1, and
//     fits the context. `generated_from`, if set, is within the list. Replies have `tokens` and, if
//     asked, `logprobs`. The last has `finish_reason` and `usage.cached_tokens`; a first reply
//     should have the latter too, since a stop string may end the call early.
//
// The sessions fill in the rest of each reply. The text front answers Tokenize and Detokenize, and
// handles `stop` and `text`, so an engine sees only Prefill and Decode.
#pragma once

#include "proto/sheaf/v1/inference.pb-c.h"
#include "rpc/call.h"

typedef Sheaf__V1__PrefillRequest prefill_request;
typedef Sheaf__V1__PrefillResponse prefill_reply;
typedef Sheaf__V1__DecodeRequest decode_request;
typedef Sheaf__V1__DecodeResponse decode_reply;
typedef Sheaf__V1__PromptImage prompt_image;
typedef Sheaf__V1__ReplyEvent reply_event;
typedef Sheaf__V1__ReleaseRequest release_request;
typedef Sheaf__V1__ReleaseResponse release_reply;
typedef Sheaf__V1__ListModelsRequest list_models_request;
typedef Sheaf__V1__ListModelsResponse list_models_reply;
typedef Sheaf__V1__TokenizeRequest tokenize_request;
typedef Sheaf__V1__TokenizeResponse tokenize_reply;
typedef Sheaf__V1__DetokenizeRequest detokenize_request;
typedef Sheaf__V1__DetokenizeResponse detokenize_reply;

// Short names for the generated enums: FINISH_REASON(EOS), EVENT(DELTA), BLOCK(TEXT).
#define FINISH_REASON(NAME) SHEAF__V1__FINISH_REASON__FINISH_REASON_##NAME
#define EVENT(NAME) SHEAF__V1__EVENT_TYPE__EVENT_TYPE_##NAME
#define BLOCK(NAME) SHEAF__V1__BLOCK_TYPE__BLOCK_TYPE_##NAME

#define FINISHED(reply, REASON) ((reply)->finish_reason == FINISH_REASON(REASON))

// Sets an optional field, which the .proto file declares as the only member of a `oneof`.
#define SET_OPTIONAL(message, TYPE, field, FIELD, value)                                 \
  ((message)->optional_##field##_case = SHEAF__V1__##TYPE##__OPTIONAL_##FIELD##_##FIELD, \
   (message)->field = (value))

extern const method inference_prefill, inference_decode, inference_release, inference_list_models,
    inference_tokenize, inference_detokenize;

// All of them, then NULL.
extern const method *const inference_methods[];

// Below the sessions: the position of the first token that counts as generated.
static inline size_t generation_start(const decode_request *request) {
  return request->optional_generated_from_case ? request->generated_from
                                               : request->prompt->tokens->n_ids;
}

// What a resumed request's `prompt` points to.
typedef struct {
  Sheaf__V1__Prompt prompt;
  Sheaf__V1__Tokens tokens;
} resumed_prompt;

// Below the sessions: changes a shallow copy of a request so that it goes on after the tokens that
// it has generated so far. `ids` holds its prompt and then those. It borrows `ids` and `storage`.
void resume_decode(decode_request *request, int32_t *ids, size_t count, resumed_prompt *storage);

// Refuses a list of tokens that is longer than the context.
MUST_USE status check_context(size_t length, uint32_t context_length);

// The most tokens that one Prefill scores: their reply must fit the 4 MiB that stock clients
// accept.
size_t scored_token_limit(uint32_t top_logprobs);

// A request may hold both. A million tokens of text take about a quarter of the first.
enum { TEXT_LIMIT_BYTES = 16 << 20, IMAGES_LIMIT_BYTES = 48 << 20 };
enum { IMAGE_COUNT_LIMIT = 512 };

typedef struct {
  size_t count, size_bytes;
} image_totals;

// Each counts images and their bytes. The first three accept NULL, and the last any type of
// request.
image_totals images_of_tokens(const Sheaf__V1__Tokens *tokens);
image_totals images_of_chat(const Sheaf__V1__Chat *chat);
image_totals images_of_prompt(const Sheaf__V1__Prompt *prompt);
image_totals images_of_request(const message *request);

static inline bool part_is_image(const Sheaf__V1__ContentPart *part) {
  return part->kind_case == SHEAF__V1__CONTENT_PART__KIND_IMAGE;
}
