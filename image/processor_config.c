// Reads an image processor from a folder's configs as transformers does, or from an mmproj file's
// keys as llama.cpp does.
#include <string.h>

#include "base/numbers.h"
#include "image/processor.h"

enum { PIL_BICUBIC = 3 };

// Keeps the first fault, so that a run of reads needs one check.
typedef struct {
  image_processor *out;
  int token_limit;
  status fault;
} reader;

static void refuse(reader *self, const char *key, const char *what) {
  if (self->fault.code != STATUS_OK) return;
  self->fault = failure(STATUS_UNIMPLEMENTED, "%s %s", key, what);
}

static const json_t *value_of(const json_t *object, const char *key) {
  const json_t *value = json_object_get(object, key);
  return json_is_null(value) ? NULL : value;
}

static int read_integer(reader *self, const json_t *object, const char *key, int otherwise,
                        int least, int most) {
  const json_t *value = value_of(object, key);
  json_int_t number = json_integer_value(value);
  if (json_is_integer(value) && number >= least && number <= most) return (int)number;
  if (value) refuse(self, key, "is out of range");
  return otherwise;
}

static bool read_flag(const json_t *object, const char *key, bool otherwise) {
  const json_t *value = json_object_get(object, key);
  return value ? json_is_true(value) : otherwise;
}

// A list of three numbers, or one for all colours.
static double read_channel(reader *self, const json_t *object, const char *key, int channel,
                           double otherwise) {
  const json_t *value = value_of(object, key);
  if (json_array_size(value) == 3) value = json_array_get(value, channel);
  if (value && !json_is_number(value)) refuse(self, key, "must be a number, or three");
  return json_is_number(value) ? json_number_value(value) : otherwise;
}

// ---- What both kinds of checkpoint have

static void set_channel(reader *self, int channel, double rescale, double mean, double deviation) {
  if (deviation == 0) refuse(self, "image_std", "is 0");
  self->out->scale[channel] = (float)(rescale / deviation);
  self->out->offset[channel] = (float)(-mean / deviation);
}

static int pixels_in(reader *self, int tokens) {
  int side = image_token_side(self->out);
  if ((int64_t)tokens * side * side <= IMAGE_PIXEL_LIMIT) return tokens * side * side;
  refuse(self, "the number of tokens for an image", "is too large");
  return 0;
}

static void set_gemma_budget(reader *self, int tokens) {
  if (self->token_limit) tokens = self->token_limit;
  if (tokens != 70 && tokens != 140 && tokens != 280 && tokens != 560 && tokens != 1120) {
    refuse(self, "the number of tokens for an image", "must be 70, 140, 280, 560 or 1120");
  }
  self->out->sizing = SIZING_FILL;
  self->out->max_pixels = pixels_in(self, tokens);
}

static void set_qwen_bounds(reader *self, int min_pixels, int max_pixels) {
  image_processor *out = self->out;
  out->sizing = SIZING_ROUND;
  out->max_pixels = self->token_limit ? pixels_in(self, self->token_limit) : max_pixels;
  out->min_pixels = MIN(min_pixels, out->max_pixels);
  out->open = out->close = -1;
  if (!image_token_limit(out)) refuse(self, "the most pixels", "are less than one token's");
}

static int read_pixels(reader *self, const json_t *object, const char *key, int otherwise) {
  return read_integer(self, object, key, otherwise, 1, IMAGE_PIXEL_LIMIT);
}

// ---- A folder. The defaults are those of transformers' classes.

static int32_t read_token(reader *self, const json_t *config, const char *key, int otherwise) {
  return read_integer(self, config, key, otherwise, 0, INT32_MAX);
}

static void read_values(reader *self, const json_t *keys, bool is_qwen) {
  static const double clip_mean[] = {0.48145466, 0.4578275, 0.40821073},
                      clip_deviation[] = {0.26862954, 0.26130258, 0.27577711};
  bool normalizes = read_flag(keys, "do_normalize", is_qwen);
  double rescale = read_flag(keys, "do_rescale", true)
                       ? read_channel(self, keys, "rescale_factor", 0, 1. / 255)
                       : 1;
  for (int i = 0; i < 3; i++) {
    double mean = read_channel(self, keys, "image_mean", i, is_qwen ? clip_mean[i] : 0);
    double deviation = read_channel(self, keys, "image_std", i, is_qwen ? clip_deviation[i] : 1);
    set_channel(self, i, rescale, normalizes ? mean : 0, normalizes ? deviation : 1);
  }
}

static void read_gemma(reader *self, const json_t *config, const json_t *keys) {
  image_processor *out = self->out;
  out->patch_side = read_integer(self, keys, "patch_size", 16, 1, PATCH_SIDE_LIMIT);
  out->merge_side = read_integer(self, keys, "pooling_kernel_size", 3, 1, MERGE_SIDE_LIMIT);
  set_gemma_budget(self, read_integer(self, keys, "max_soft_tokens", 280, 1, INT32_MAX));
  out->placeholder = read_token(self, config, "image_token_id", 258880);
  out->open = read_token(self, config, "boi_token_id", 255999);
  out->close = read_token(self, config, "eoi_token_id", 258882);
}

static void read_qwen(reader *self, const json_t *config, const json_t *keys) {
  image_processor *out = self->out;
  out->patch_side = read_integer(self, keys, "patch_size", 14, 1, PATCH_SIDE_LIMIT);
  out->merge_side = read_integer(self, keys, "merge_size", 2, 1, MERGE_SIDE_LIMIT);
  const json_t *size = json_object_get(keys, "size");
  int least = read_pixels(self, size, "shortest_edge", 56 * 56);
  int most = read_pixels(self, size, "longest_edge", 28 * 28 * 1280);
  set_qwen_bounds(self, read_pixels(self, keys, "min_pixels", least),
                  read_pixels(self, keys, "max_pixels", most));
  out->placeholder = read_token(self, config, "image_token_id", 248056);
}

// Leaves `out` alone if the folder has no such file.
static status read_json(const checkpoint *model, const char *name, json_t **out) {
  char *path = format_string("%s/%s", model->path, name);
  mapped_file file = {0};
  status result = file_map(path, &file);
  free(path);
  if (result.code == STATUS_NOT_FOUND) return ok();
  TRY(result);
  result = with_context(json_parse_object(file.bytes, file.size_bytes, out), "%s", name);
  file_unmap(&file);
  return result;
}

static status find_config(const checkpoint *model, json_t **out) {
  json_t *of_all = NULL;
  TRY(read_json(model, "processor_config.json", &of_all));
  *out = json_incref(json_object_get(of_all, "image_processor"));
  json_decref(of_all);
  if (!*out) TRY(read_json(model, "preprocessor_config.json", out));
  if (*out) return ok();
  return failure(
      STATUS_NOT_FOUND,
      "neither processor_config.json nor preprocessor_config.json describes an image processor");
}

static bool is_one_of(const json_t *value, const char *first, const char *second) {
  const char *text = json_string_value(value);
  return text && (!strcmp(text, first) || !strcmp(text, second));
}

static status read_folder(reader *self, const checkpoint *model) {
  const json_t *config = model->config.keys, *type = json_object_get(config, "model_type");
  bool is_qwen = is_one_of(type, "qwen3_5", "qwen3_5_moe");
  if (!is_qwen && !is_one_of(type, "gemma4", "gemma4_unified")) return ok();
  if (!value_of(config, "vision_config")) return ok();
  json_t *keys;
  TRY(find_config(model, &keys));
  (is_qwen ? read_qwen : read_gemma)(self, config, keys);
  read_values(self, keys, is_qwen);
  if (!read_flag(keys, "do_resize", true)) refuse(self, "do_resize", "must be true");
  if (read_integer(self, keys, "resample", PIL_BICUBIC, 0, INT32_MAX) != PIL_BICUBIC) {
    refuse(self, "resample", "must be 3, which is bicubic");
  }
  json_decref(keys);
  return self->fault;
}

// ---- An mmproj file. The defaults are llama.cpp's.

static int32_t find_token(reader *self, const checkpoint *model, const char *text) {
  const json_t *tokens = json_object_get(model->gguf.keys, "tokenizer.ggml.tokens");
  for (size_t id = json_array_size(tokens); id-- > 0;) {
    const char *each = json_string_value(json_array_get(tokens, id));
    if (each && !strcmp(each, text)) return (int32_t)id;
  }
  refuse(self, text, "is not among the model's tokens");
  return -1;
}

static status read_mmproj(reader *self, const checkpoint *model, const json_t *keys) {
  image_processor *out = self->out;
  const json_t *type = json_object_get(keys, "clip.vision.projector_type");
  if (!type) type = json_object_get(keys, "clip.projector_type");
  const char *name = json_is_string(type) ? json_string_value(type) : "";
  out->patch_side = read_integer(self, keys, "clip.vision.patch_size", 16, 1, PATCH_SIDE_LIMIT);
  if (is_one_of(type, "gemma4v", "gemma4uv")) {
    out->merge_side =
        read_integer(self, keys, "clip.vision.projector.scale_factor", 3, 1, MERGE_SIDE_LIMIT);
    set_gemma_budget(self, 280);
    out->placeholder = find_token(self, model, "<|image|>");
    out->open = find_token(self, model, "<|image>");
    out->close = find_token(self, model, "<image|>");
  } else if (!strcmp(name, "qwen3vl_merger")) {
    out->merge_side =
        read_integer(self, keys, "clip.vision.spatial_merge_size", 2, 1, MERGE_SIDE_LIMIT);
    set_qwen_bounds(self,
                    read_pixels(self, keys, "clip.vision.image_min_pixels", pixels_in(self, 8)),
                    read_pixels(self, keys, "clip.vision.image_max_pixels", pixels_in(self, 4096)));
    out->placeholder = find_token(self, model, "<|image_pad|>");
  } else {
    return failure(STATUS_UNIMPLEMENTED, "the projector \"%.40s\" is not supported", name);
  }
  for (int i = 0; i < 3; i++) {
    set_channel(self, i, 1. / 255, read_channel(self, keys, "clip.vision.image_mean", i, 0),
                read_channel(self, keys, "clip.vision.image_std", i, 1));
  }
  return self->fault;
}

status image_processor_read(const checkpoint *model, const checkpoint *mmproj, int token_limit,
                            image_processor *out) {
  *out = (image_processor){0};
  reader self = {.out = out, .token_limit = token_limit};
  status result = mmproj ? read_mmproj(&self, model, mmproj->gguf.keys) : read_folder(&self, model);
  if (result.code != STATUS_OK) *out = (image_processor){0};
  return with_context(result, "%s", mmproj ? mmproj->path : model->path);
}
