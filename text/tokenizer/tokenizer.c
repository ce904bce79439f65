// Builds a tokenizer from its spec.
#include "text/tokenizer/tokenizer.h"

#include "text/tokenizer/tokenizer_parts.h"

void tokenizer_spec_deinit(tokenizer_spec *spec) {
  free(spec->bpe.tokens.items);
  free(spec->bpe.merges.items);
  free(spec->added_tokens.items);
  free(spec->normalizer.items);
  free(spec->pre_tokenizer.items);
  free(spec->decoder.items);
  free(spec->prefix.items);
  free(spec->suffix.items);
}

typedef struct {
  tokenizer *built;
  matcher search;
  pipeline decoder;
  pipeline_run decoding;     // appends to `built->decoded_bytes`
  pipeline_run normalizing;  // appends to `normalized`
  byte_array normalized;
  ARRAY(char *) normalized_texts;
} builder;

static void collect(void *bytes, piece part) {
  append_span(bytes, part.text);
}

static byte_range decode(builder *build, span token) {
  size_t start = build->built->decoded_bytes.count;
  pipeline_feed(&build->decoding, (piece){.text = token});
  return (byte_range){start, build->built->decoded_bytes.count};
}

// The result lasts as long as the builder.
static span normalize(builder *build, span text) {
  build->normalized.count = 0;
  pipeline_feed(&build->normalizing, (piece){text, .at_start = true});
  char *copy = duplicate(build->normalized.items, build->normalized.count);
  ARRAY_PUSH(&build->normalized_texts, copy);
  return (span){copy, build->normalized.count};
}

static bool is_enclosed(span text, span open, span close) {
  return text.size > open.size + close.size && !memcmp(text.bytes, open.bytes, open.size) &&
         !memcmp(text.bytes + text.size - close.size, close.bytes, close.size);
}

// Whether the text is <NAME> or </NAME>, for one of `names`, each of which is between spaces.
static bool is_tag_among(span text, const char *names) {
  if (!is_enclosed(text, SPAN("<"), SPAN(">"))) return false;
  span name = span_slice(text, text.bytes[1] == '/' ? 2 : 1, text.size - 1);
  char *spaced = format_string(" %.*s ", SPAN_FORMAT(name));
  bool is_listed = strstr(names, spaced);
  free(spaced);
  return is_listed;
}

// Gemma 3 has added tokens for these tags. They are ordinary text, not control tokens.
#define HTML_TAGS                                                                                \
  " a b bbox blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li " \
  "s span strong sub sup table tbody td tfoot th thead tr u ul "

// A `normalized` token is usually a word that a fine-tune has added. But DeepSeek's roles,
// reasoning and tool calls have that flag too, so they are known by their spelling.
static bool is_control(added_token_spec spec) {
  span text = spec.text;
  if (spec.special || is_tag_among(text, " think ") || is_enclosed(text, SPAN("<|"), SPAN("|>")) ||
      is_enclosed(text, SPAN("<｜"), SPAN("｜>")) || is_enclosed(text, SPAN("｜"), SPAN("｜"))) {
    return true;
  }
  return !spec.normalized && is_enclosed(text, SPAN("<"), SPAN(">")) &&
         !is_tag_among(text, HTML_TAGS);
}

static void add_control(tokenizer *self, added_token token) {
  size_t start = self->decoded_bytes.count;
  append_span(&self->decoded_bytes, token.spec.text);
  self->control_names[token.id] = (byte_range){start, self->decoded_bytes.count};
  // Which bytes are foreign is known only before normalization, so a normalized control token also
  // gets a copy that is searched for in the raw text.
  token.only_guarded = true;
  if (token.spec.normalized) ARRAY_PUSH(&self->raw_tokens.tokens, token);
}

static void add_token(builder *build, added_token_spec spec) {
  tokenizer *self = build->built;
  added_token token = {spec, bpe_find(self->model, spec.text), .is_control = is_control(spec)};
  if (token.id == NONE) {
    token.id = tokenizer_size(self);
    ARRAY_PUSH(&self->decoded, (byte_range){0});
  }
  if (token.is_control) add_control(self, token);
  if (spec.normalized) token.spec.text = normalize(build, spec.text);
  self->decoded.items[token.id] = spec.special ? (byte_range){0} : decode(build, token.spec.text);
  added_tokens *set = spec.normalized ? &self->normalized_tokens : &self->raw_tokens;
  ARRAY_PUSH(&set->tokens, token);
}

static status copy_template(const tokenizer *self, const token_array *ids, token_array *out) {
  for (size_t i = 0; i < ids->count; i++) {
    if (ids->items[i] >= tokenizer_size(self)) {
      return failure(STATUS_INVALID_ARGUMENT, "the template's token %d is not in the vocabulary",
                     ids->items[i]);
    }
    ARRAY_PUSH(out, ids->items[i]);
  }
  return ok();
}

static status replace_template(const tokenizer *self, span token, token_array *ids) {
  if (!token.size) return ok();
  int32_t id = tokenizer_find(self, token);
  if (id == NONE) {
    return failure(STATUS_INVALID_ARGUMENT, "\"%.*s\" is not in the vocabulary",
                   SPAN_FORMAT(token));
  }
  ids->count = 0;
  ARRAY_PUSH(ids, id);
  return ok();
}

static status build_parts(builder *build, const tokenizer_spec *spec) {
  tokenizer *self = build->built;
  self->strip_leading_space = spec->strip_leading_space;
  self->byte_fallback = spec->bpe.byte_fallback;
  TRY(with_context(pipeline_init(&self->normalizer, &spec->normalizer), "normalizer"));
  TRY(with_context(pipeline_init(&self->pre_tokenizer, &spec->pre_tokenizer), "pre_tokenizer"));
  TRY(with_context(pipeline_init(&build->decoder, &spec->decoder), "decoder"));
  TRY(with_context(bpe_create(&spec->bpe, &self->model), "model"));
  for (size_t id = 0; id < spec->bpe.tokens.count; id++) {
    ARRAY_PUSH(&self->decoded, decode(build, spec->bpe.tokens.items[id]));
  }
  self->control_names = NEW_ARRAY(byte_range, spec->bpe.tokens.count + spec->added_tokens.count);
  for (size_t i = 0; i < spec->added_tokens.count; i++) {
    if (spec->added_tokens.items[i].text.size) add_token(build, spec->added_tokens.items[i]);
  }
  TRY(added_tokens_init(&self->raw_tokens));
  TRY(added_tokens_init(&self->normalized_tokens));
  TRY(copy_template(self, &spec->prefix, &self->prefix));
  TRY(copy_template(self, &spec->suffix, &self->suffix));
  TRY(replace_template(self, spec->first_token, &self->prefix));
  TRY(replace_template(self, spec->last_token, &self->suffix));
  return matcher_status(&build->search);
}

static void builder_deinit(builder *build) {
  for (size_t i = 0; i < build->normalized_texts.count; i++) free(build->normalized_texts.items[i]);
  free(build->normalized_texts.items);
  free(build->normalized.items);
  pipeline_run_deinit(&build->normalizing);
  pipeline_run_deinit(&build->decoding);
  pipeline_deinit(&build->decoder);
  matcher_deinit(&build->search);
}

status tokenizer_create(const tokenizer_spec *spec, tokenizer **out_tokenizer) {
  tokenizer *self = NEW(tokenizer);
  builder build = {
      .built = self,
      .decoding = {&build.decoder, &build.search, collect, .context = &self->decoded_bytes},
      .normalizing = {&self->normalizer, &build.search, collect, .context = &build.normalized},
  };
  matcher_init(&build.search);
  status result = build_parts(&build, spec);
  builder_deinit(&build);
  if (result.code == STATUS_OK) {
    *out_tokenizer = self;
  } else {
    tokenizer_destroy(self);
  }
  return result;
}

void tokenizer_destroy(tokenizer *self) {
  if (!self) return;
  added_tokens_deinit(&self->raw_tokens);
  pipeline_deinit(&self->normalizer);
  added_tokens_deinit(&self->normalized_tokens);
  pipeline_deinit(&self->pre_tokenizer);
  bpe_destroy(self->model);
  free(self->prefix.items);
  free(self->suffix.items);
  free(self->decoded.items);
  free(self->control_names);
  free(self->decoded_bytes.items);
  free(self);
}

int32_t tokenizer_size(const tokenizer *self) {
  return (int32_t)self->decoded.count;
}

static span text_in(const tokenizer *self, const byte_range *ranges, int32_t id) {
  if (id < 0 || id >= tokenizer_size(self) || ranges[id].start == ranges[id].end) return SPAN("");
  return span_slice(span_of(&self->decoded_bytes), ranges[id].start, ranges[id].end);
}

span tokenizer_bytes(const tokenizer *self, int32_t id) {
  return text_in(self, self->decoded.items, id);
}

span tokenizer_control_name(const tokenizer *self, int32_t id) {
  return text_in(self, self->control_names, id);
}

static int32_t find_control(const tokenizer *self, span name) {
  for (size_t i = 0; i < self->raw_tokens.tokens.count; i++) {
    int32_t id = self->raw_tokens.tokens.items[i].id;
    if (name.size && spans_equal(tokenizer_control_name(self, id), name)) return id;
  }
  return NONE;
}

bool tokenizer_has_control(const tokenizer *self, span name) {
  return find_control(self, name) != NONE;
}

int32_t tokenizer_find(const tokenizer *self, span text) {
  int32_t id = bpe_find(self->model, text);
  return id == NONE ? find_control(self, text) : id;
}
