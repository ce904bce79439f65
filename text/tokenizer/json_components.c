#include "text/tokenizer/json_components.h"

#include "text/tokenizer/json_fields.h"

// Many times the largest vocabulary.
enum { MAX_TOKEN_ID = 1 << 22 };

#define GPT2_WORDS \
  "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

// The ranges are the numerals that Unicode 17 added, which `tokenizers` knows and PCRE2 does not.
#define DIGIT "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

typedef struct {
  tokenizer_spec *spec;
  bool decoder_has_bytes;  // the decoder's tokens may no longer be UTF-8
  bool decoder_has_fused;  // the decoder's tokens have become one string
} reader;

typedef status component_reader(const json_t *node, reader *read);

status read_token_id(const json_t *value, int32_t *out_id) {
  json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
  *out_id = (int32_t)id;
  if (id >= 0 && id <= MAX_TOKEN_ID) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "an id must be an integer from 0 to %d", MAX_TOKEN_ID);
}

static status add_stage(pipeline_spec *stages, stage_spec stage) {
  ARRAY_PUSH(stages, stage);
  return ok();
}

static pattern_spec pattern_field(const json_t *node) {
  const json_t *pattern = json_object_get(node, "pattern");
  bool is_regex = json_object_get(pattern, "Regex");
  return (pattern_spec){text_field(pattern, is_regex ? "Regex" : "String"), is_regex};
}

static stage_spec replace_stage(pattern_spec pattern, span replacement) {
  return (stage_spec){STAGE_REPLACE, pattern, .text = replacement};
}

static status read_normalizer(const json_t *node, reader *read) {
  pipeline_spec *stages = &read->spec->normalizer;
  if (field_is(node, "type", "NFC")) return add_stage(stages, (stage_spec){.kind = STAGE_NFC});
  if (field_is(node, "type", "Prepend")) {
    return add_stage(stages, (stage_spec){STAGE_PREPEND, .text = text_field(node, "prepend")});
  }
  if (field_is(node, "type", "Replace")) {
    return add_stage(stages, replace_stage(pattern_field(node), text_field(node, "content")));
  }
  return unsupported_field(node, "type");
}

static status read_split(const json_t *node, pipeline_spec *stages) {
  static const char *const names[] = {
      [SPLIT_ISOLATED] = "Isolated",
      [SPLIT_REMOVED] = "Removed",
      [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
      [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
      [SPLIT_CONTIGUOUS] = "Contiguous",
  };
  for (split_behavior behavior = 0; behavior < COUNT_OF(names); behavior++) {
    if (!field_is(node, "behavior", names[behavior])) continue;
    return add_stage(stages, (stage_spec){STAGE_SPLIT, pattern_field(node), .behavior = behavior,
                                          .invert = flag_field(node, "invert", false)});
  }
  return unsupported_field(node, "behavior");
}

static status read_digits(const json_t *node, pipeline_spec *stages) {
  bool individual = flag_field(node, "individual_digits", false);
  pattern_spec digits = {individual ? SPAN(DIGIT) : SPAN(DIGIT "+"), .is_regex = true};
  return add_stage(stages, (stage_spec){STAGE_SPLIT, .pattern = digits});
}

static status read_byte_level(const json_t *node, pipeline_spec *stages) {
  if (flag_field(node, "add_prefix_space", true)) {
    ARRAY_PUSH(stages, (stage_spec){STAGE_ENSURE_PREFIX, .text = SPAN(" ")});
  }
  if (flag_field(node, "use_regex", true)) {
    ARRAY_PUSH(stages, (stage_spec){STAGE_SPLIT, .pattern = {SPAN(GPT2_WORDS), .is_regex = true}});
  }
  return add_stage(stages, (stage_spec){.kind = STAGE_TO_BYTE_LETTERS});
}

static bool metaspace_prepends(const json_t *node) {
  return flag_field(node, "add_prefix_space", true) && !field_is(node, "prepend_scheme", "never");
}

static status read_metaspace(const json_t *node, pipeline_spec *stages) {
  span marker = text_field(node, "replacement");
  ARRAY_PUSH(stages, replace_stage((pattern_spec){.source = SPAN(" ")}, marker));
  if (metaspace_prepends(node)) {
    ARRAY_PUSH(stages, (stage_spec){STAGE_ENSURE_PREFIX, .text = marker,
                                    .only_at_start = field_is(node, "prepend_scheme", "first")});
  }
  if (!flag_field(node, "split", true)) return ok();
  return add_stage(
      stages, (stage_spec){STAGE_SPLIT, {.source = marker}, .behavior = SPLIT_MERGED_WITH_NEXT});
}

static status read_pre_tokenizer(const json_t *node, reader *read) {
  pipeline_spec *stages = &read->spec->pre_tokenizer;
  if (field_is(node, "type", "Split")) return read_split(node, stages);
  if (field_is(node, "type", "Digits")) return read_digits(node, stages);
  if (field_is(node, "type", "ByteLevel")) return read_byte_level(node, stages);
  if (field_is(node, "type", "Metaspace")) return read_metaspace(node, stages);
  return unsupported_field(node, "type");
}

static status read_template_token(const json_t *node, const json_t *item, token_array *out) {
  const char *name = text_field(json_object_get(item, "SpecialToken"), "id").bytes;
  const json_t *ids =
      json_object_get(json_object_get(json_object_get(node, "special_tokens"), name), "ids");
  if (!json_is_array(ids)) return failure(STATUS_INVALID_ARGUMENT, "\"%s\" has no ids", name);
  for (size_t i = 0; i < json_array_size(ids); i++) {
    int32_t id;
    TRY(read_token_id(json_array_get(ids, i), &id));
    ARRAY_PUSH(out, id);
  }
  return ok();
}

static status read_template(const json_t *node, tokenizer_spec *spec) {
  if (spec->prefix.count || spec->suffix.count) {
    return failure(STATUS_UNIMPLEMENTED, "a second template is not supported");
  }
  const json_t *items = json_object_get(node, "single");
  int texts = 0;
  for (size_t i = 0; i < json_array_size(items); i++) {
    const json_t *item = json_array_get(items, i);
    if (json_object_get(item, "Sequence")) {
      texts++;
    } else {
      TRY(read_template_token(node, item, texts ? &spec->suffix : &spec->prefix));
    }
  }
  if (texts == 1) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "the template must hold the text exactly once");
}

static status read_post_processor(const json_t *node, reader *read) {
  if (field_is(node, "type", "TemplateProcessing")) return read_template(node, read->spec);
  if (field_is(node, "type", "ByteLevel")) return ok();  // it only trims offsets
  return unsupported_field(node, "type");
}

static bool strips_one_leading_space(const json_t *node) {
  return field_is(node, "type", "Strip") && field_is(node, "content", " ") &&
         json_integer_value(json_object_get(node, "start")) == 1 &&
         json_integer_value(json_object_get(node, "stop")) == 0;
}

// A stream is decoded a token at a time, so the order must be: stages on a token's text, then one
// that yields its bytes, then at most the removal of the whole text's leading space.
static status read_decoder(const json_t *node, reader *read) {
  pipeline_spec *stages = &read->spec->decoder;
  if (field_is(node, "type", "Fuse")) {
    read->decoder_has_fused = true;
    return ok();
  }
  if (read->decoder_has_fused && strips_one_leading_space(node)) {
    read->spec->strip_leading_space = true;
    return ok();
  }
  if (read->decoder_has_fused || read->decoder_has_bytes) {
    return with_context(unsupported_field(node, "type"), "after tokens are joined");
  }
  if (field_is(node, "type", "Replace")) {
    return add_stage(stages, replace_stage(pattern_field(node), text_field(node, "content")));
  }
  if (field_is(node, "type", "Metaspace")) {
    read->spec->strip_leading_space = metaspace_prepends(node);
    pattern_spec marker = {.source = text_field(node, "replacement")};
    return add_stage(stages, replace_stage(marker, SPAN(" ")));
  }
  if (field_is(node, "type", "ByteFallback")) {
    read->decoder_has_bytes = true;
    return add_stage(stages, (stage_spec){.kind = STAGE_FROM_BYTE_TOKEN});
  }
  if (field_is(node, "type", "ByteLevel")) {
    read->decoder_has_fused = true;
    return add_stage(stages, (stage_spec){.kind = STAGE_FROM_BYTE_LETTERS});
  }
  return unsupported_field(node, "type");
}

typedef struct {
  const char *key;
  const char *sequence_key;  // where a "Sequence" of this kind lists its members
  component_reader *read_one;
} component_kind;

static status read_component(const json_t *node, const component_kind *kind, reader *read) {
  if (!field_is(node, "type", "Sequence")) return kind->read_one(node, read);
  const json_t *members = json_object_get(node, kind->sequence_key);
  if (!json_is_array(members)) {
    return failure(STATUS_INVALID_ARGUMENT, "a Sequence needs a list of %s", kind->sequence_key);
  }
  for (size_t i = 0; i < json_array_size(members); i++) {
    TRY(read_component(json_array_get(members, i), kind, read));
  }
  return ok();
}

status read_components(const json_t *root, tokenizer_spec *spec) {
  static const component_kind kinds[] = {
      {"normalizer", "normalizers", read_normalizer},
      {"pre_tokenizer", "pretokenizers", read_pre_tokenizer},
      {"post_processor", "processors", read_post_processor},
      {"decoder", "decoders", read_decoder},
  };
  reader read = {.spec = spec};
  for (size_t i = 0; i < COUNT_OF(kinds); i++) {
    const json_t *node = json_object_get(root, kinds[i].key);
    if (!node || json_is_null(node)) continue;
    TRY(with_context(read_component(node, &kinds[i], &read), "%s", kinds[i].key));
  }
  if (json_is_object(json_object_get(root, "decoder"))) return ok();
  // With no decoder, tokens are joined by spaces.
  spec->strip_leading_space = true;
  return add_stage(&spec->decoder, (stage_spec){STAGE_PREPEND, .text = SPAN(" ")});
}
