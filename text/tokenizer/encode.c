// Chains the parts of a tokenizer, each feeding its pieces of text to the next.
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_parts.h"

// Far beyond any context, and low enough for BPE to number a word's symbols in 32 bits.
enum { MAX_TEXT_BYTES = 256 << 20 };

static void to_pipeline(void *run, piece part) {
  pipeline_feed(run, part);
}

static void to_added_tokens(void *run, piece part) {
  added_tokens_feed(run, part);
}

static void to_bpe(void *run, piece part) {
  bpe_encode(run, part.text);
}

static status encode_text(const tokenizer *self, span text, encode_options options,
                          token_array *tokens) {
  bool special = options.parse_special;
  matcher search;
  matcher_init(&search);
  // Text flows from the last of these to the first.
  bpe_run merge = {.model = self->model, .tokens = tokens};
  pipeline_run split = {&self->pre_tokenizer, &search, to_bpe, .context = &merge};
  added_tokens_run late = {&self->normalized_tokens,
                           special,
                           &search,
                           tokens,
                           to_pipeline,
                           &split,
                           .finds_no_controls = options.foreign != NULL};
  pipeline_run normalize = {&self->normalizer, &search, to_added_tokens, .context = &late};
  added_tokens_run early = {
      &self->raw_tokens,         special, &search, tokens, to_pipeline, &normalize,
      .foreign = options.foreign};
  added_tokens_feed(&early, (piece){text, .at_start = true});

  status result = matcher_status(&search);
  pipeline_run_deinit(&normalize);
  pipeline_run_deinit(&split);
  bpe_run_deinit(&merge);
  matcher_deinit(&search);
  return result;
}

status tokenizer_encode(const tokenizer *self, const char *text, size_t size_bytes,
                        encode_options options, token_array *tokens) {
  if (size_bytes > MAX_TEXT_BYTES) {
    return failure(STATUS_OUT_OF_RANGE, "the text is longer than %d MiB", MAX_TEXT_BYTES >> 20);
  }
  span whole = {text, size_bytes};
  TRY(utf8_check(whole));
  size_t count_before = tokens->count;
  if (options.add_special) ARRAY_APPEND(tokens, self->prefix.items, self->prefix.count);
  status result = encode_text(self, whole, options, tokens);
  if (options.add_special) ARRAY_APPEND(tokens, self->suffix.items, self->suffix.count);
  if (result.code != STATUS_OK) tokens->count = count_before;
  return result;
}
