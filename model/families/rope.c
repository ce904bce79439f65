// Rotary frequencies. Each step is rounded to FP32 where transformers rounds it, since an error in
// a frequency grows with the position.

#include <math.h>
#include <string.h>

#include "model/families/family.h"

static void divide_all(vector *frequencies, double factor) {
  for (int i = 0; i < frequencies->length; i++) frequencies->values[i] /= (float)factor;
}

// Older configs have rope_scaling, which overrules rope_parameters unless it is empty.
const char *rope_key(loader *from) {
  const json_t *older = config_get(from, "rope_scaling");
  bool is_empty = !older || (json_is_object(older) && !json_object_size(older));
  return is_empty ? "rope_parameters" : "rope_scaling";
}

// As in transformers, this one key at the top of the config overrides that in the RoPE parameters.
int rope_original_context(loader *from) {
  const char *key = "original_max_position_embeddings";
  const json_t *parameters = from->section;
  if (json_is_number(json_object_get(from->config, key)) &&
      parameters == config_get(from, rope_key(from))) {
    from->section = NULL;
  }
  int context = config_size_or(from, key, CONTEXT_LIMIT,
                               config_size(from, "max_position_embeddings", CONTEXT_LIMIT));
  from->section = parameters;
  return context;
}

static void scale_linearly(loader *from, rope_spec *rope) {
  divide_all(rope->frequencies, config_number(from, "factor"));
}

// Only the pairs of the highest frequencies rotate.
static void scale_proportionally(loader *from, rope_spec *rope) {
  double turning = floor(config_number_or(from, "partial_rotary_factor", 1) * rope->size / 2);
  for (int i = 0; i < rope->frequencies->length; i++) {
    if (i >= turning) rope->frequencies->values[i] = 0;
  }
  divide_all(rope->frequencies, config_number_or(from, "factor", 1));
}

// Long wavelengths are stretched, short ones are kept, and those between are blended.
static void scale_as_llama3(loader *from, rope_spec *rope) {
  float factor = (float)config_number(from, "factor");
  double low = config_number(from, "low_freq_factor");
  double high = config_number(from, "high_freq_factor");
  double context = rope_original_context(from);
  for (int i = 0; i < rope->frequencies->length; i++) {
    float *frequency = &rope->frequencies->values[i];
    float wavelength = 1 / *frequency * (float)(2 * M_PI);
    if (wavelength > (float)(context / low)) {
      *frequency /= factor;
    } else if (wavelength >= (float)(context / high) && high > low) {
      float kept = (1 / wavelength * (float)context - (float)low) / (float)(high - low);
      *frequency = (1 - kept) * *frequency / factor + kept * *frequency;
    }
  }
}

static float period(double theta, int pair, int head_size) {
  double base = (float)theta;
  double exponent = (float)(2 * pair) / (float)head_size;
  return (float)pow(base, exponent);
}

static double yarn_magnitude(double factor, double weight) {
  return factor > 1 ? 0.1 * weight * log(factor) + 1 : 1;
}

static double yarn_rope_scale(loader *from, double factor) {
  double weight = json_number_value(config_get(from, "mscale"));
  double all_weight = json_number_value(config_get(from, "mscale_all_dim"));
  return config_number_or(from, "attention_factor",
                          weight && all_weight
                              ? yarn_magnitude(factor, weight) / yarn_magnitude(factor, all_weight)
                              : yarn_magnitude(factor, 1));
}

// Pairs that turn often within the original context are kept, and those that turn seldom are
// stretched.
static void scale_as_yarn(loader *from, rope_spec *rope) {
  double context = rope_original_context(from);
  double factor = config_number_or(from, "factor", from->model->context / context);
  double theta = config_number(from, "rope_theta");
  int size = rope->size;
  double low =
      size * log(context / (config_number_or(from, "beta_fast", 32) * 2 * M_PI)) / (2 * log(theta));
  double high =
      size * log(context / (config_number_or(from, "beta_slow", 1) * 2 * M_PI)) / (2 * log(theta));
  bool truncate = !config_get(from, "truncate") || config_flag(from, "truncate");
  low = fmax(truncate ? floor(low) : low, 0);
  high = fmin(truncate ? ceil(high) : high, size - 1);
  if (low == high) high += 0.001;

  for (int i = 0; i < rope->frequencies->length; i++) {
    float kept = 1 - fminf(fmaxf(((float)i - (float)low) / (float)(high - low), 0), 1);
    float stretched = 1 / ((float)factor * period(theta, i, size));
    rope->frequencies->values[i] = stretched * (1 - kept) + rope->frequencies->values[i] * kept;
  }
  rope->scale = (float)yarn_rope_scale(from, factor);
  from->model->context = (int)fmin(fmax(from->model->context, factor * context), CONTEXT_LIMIT);
}

static const struct {
  const char *type;
  void (*scale)(loader *from, rope_spec *rope);
} scalings[] = {
    {"default", NULL},
    // It changes nothing within the context.
    {"dynamic", NULL},
    {"linear", scale_linearly},
    {"llama3", scale_as_llama3},
    {"proportional", scale_proportionally},
    {"yarn", scale_as_yarn},
};

static const char *scaling_type(loader *from) {
  return config_text_or(from, "rope_type", config_text_or(from, "type", "default"));
}

static void apply_scaling(loader *from, rope_spec *rope) {
  const char *type = scaling_type(from);
  if (!strcmp(type, "proportional") == from->partial_rope &&
      config_number_or(from, "partial_rotary_factor", 1) != 1) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "partial_rotary_factor",
                  "is not supported with %s RoPE", type);
  }
  for (size_t i = 0; i < COUNT_OF(scalings); i++) {
    if (strcmp(type, scalings[i].type) != 0) continue;
    if (scalings[i].scale) scalings[i].scale(from, rope);
    return;
  }
  config_refuse(from, STATUS_UNIMPLEMENTED, "rope_type", "is %s, which is not supported", type);
}

// GGUF folds a scaling into one divisor for each frequency.
static void apply_divisors(loader *from, vector *frequencies) {
  const json_t *divisors = config_get(from, "frequency_divisors");
  if (!divisors) return;
  if (json_array_size(divisors) != (size_t)frequencies->length) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "rope_freqs.weight",
                  "must be %d finite F32 values", frequencies->length);
    return;
  }
  for (int i = 0; i < frequencies->length; i++) {
    frequencies->values[i] /= (float)json_number_value(json_array_get(divisors, i));
  }
}

// Newer configs may keep a set of parameters for each kind of layer.
static const json_t *find_parameters(loader *from, bool slides) {
  const char *key = rope_key(from);
  const json_t *all = config_get(from, key);
  if (all && !json_is_object(all))
    config_refuse(from, STATUS_INVALID_ARGUMENT, key, "must be an object");
  const json_t *own = json_object_get(all, slides ? "sliding_attention" : "full_attention");
  if (!json_is_object(own) &&
      (json_object_get(all, "sliding_attention") || json_object_get(all, "full_attention"))) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, key, "must cover each kind of layer");
  }
  return own ? own : all;
}

// Catches a newer config to which rope_scaling was added by hand. transformers then ignores the
// model's own theta and takes the family's default, which ruins the replies.
static void check_theta(loader *from, double theta) {
  const json_t *own = json_object_get(config_get(from, "rope_parameters"), "rope_theta");
  if (!json_is_number(own) || json_number_value(own) == theta) return;
  if (json_object_get(from->section, "rope_theta")) return;
  config_refuse(from, STATUS_INVALID_ARGUMENT, "rope_scaling",
                "hides the rope_theta of rope_parameters: move its keys into rope_parameters");
}

static int count_turning(loader *from, int head_size) {
  double size = floor(head_size * config_number(from, "partial_rotary_factor"));
  if (size >= 2 && size <= head_size && (int)size % 2 == 0) return (int)size;
  config_refuse(from, STATUS_INVALID_ARGUMENT, "partial_rotary_factor",
                "must leave an even number from 2 to %d of each head", head_size);
  return head_size;
}

rope_spec describe_rope(loader *from, int head_size, bool slides) {
  rope_spec rope = {.size = head_size};
  const json_t *outer = from->section;
  from->section = find_parameters(from, slides);
  if (from->partial_rope) rope.size = count_turning(from, head_size);
  double theta = config_number(from, "rope_theta");
  check_theta(from, theta);
  rope.scale = 1;
  rope.frequencies = new_vector(from, rope.size / 2);
  float *values = rope.frequencies->values;
  for (int i = 0; i < rope.size / 2; i++) values[i] = 1 / period(theta, i, rope.size);
  apply_scaling(from, &rope);
  apply_divisors(from, rope.frequencies);
  from->section = outer;

  bool finite = isfinite(rope.scale);
  for (int i = 0; i < rope.size / 2; i++) finite &= isfinite(values[i]) != 0;
  if (!finite)
    config_refuse(from, STATUS_INVALID_ARGUMENT, "rope_parameters",
                  "give a rotation that is not finite");
  return rope;
}

double rope_score_factor(loader *from) {
  const json_t *outer = from->section;
  from->section = find_parameters(from, false);
  double weight = json_number_value(config_get(from, "mscale_all_dim")), magnitude = 1;
  if (weight && strcmp(scaling_type(from), "default") != 0) {
    magnitude = yarn_magnitude(config_number(from, "factor"), weight);
  }
  from->section = outer;
  return magnitude * magnitude;
}
