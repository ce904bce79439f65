// The tensors of the gated delta net and of Mamba-2. Each producer groups and orders their rows in
// its own way.

#include <math.h>

#include "model/families/family.h"

// Far above the 128 of all published models.
enum { DELTA_SIZE_LIMIT = 256 };

typedef enum { QUERY, KEY, VALUE, GATE, BETA, DECAY, PROJECTION_COUNT } projection;

// Where a projection's rows are stored. Those of a key head's j-th value head start at
// first + key head * key_head_step + j * member_step.
typedef struct {
  const char *module;
  int module_rows;
  int first;
  int key_head_step;
  int member_step;
} stored_rows;

typedef struct {
  stored_rows of[PROJECTION_COUNT];
} row_layout;

static int size_of(const delta_net_spec *spec, projection which) {
  return which <= KEY ? spec->key_size : which <= GATE ? spec->value_size : 1;
}

static int members_of(const delta_net_spec *spec, projection which) {
  return which <= KEY ? 1 : delta_group(spec);
}

// Notes in `out` where a module stores the projections `first` to `last`: one after another, or
// `grouped` by key head.
static void lay_out(const delta_net_spec *spec, const char *name, projection first, projection last,
                    bool grouped, row_layout *out) {
  int per_key_head = 0, before = 0;
  for (projection i = first; i <= last; i++) per_key_head += members_of(spec, i) * size_of(spec, i);
  for (projection i = first; i <= last; i++) {
    int size = size_of(spec, i), own = members_of(spec, i) * size;
    stored_rows *rows = &out->of[i];
    *rows =
        (stored_rows){name, spec->key_heads * per_key_head, before * spec->key_heads, own, size};
    if (grouped) rows->first = before, rows->key_head_step = per_key_head;
    if (spec->tiled_output) rows->key_head_step = size, rows->member_step = spec->key_heads * size;
    before += own;
  }
}

static row_layout find_layout(loader *from, const delta_net_spec *spec) {
  static const struct {
    const char *module;
    projection first, last;
    bool grouped;
  } modules[] = {
      {"linear_attn.in_proj_qkv", QUERY, VALUE, false},
      {"linear_attn.in_proj_z", GATE, GATE, false},
      {"linear_attn.in_proj_b", BETA, BETA, false},
      {"linear_attn.in_proj_a", DECAY, DECAY, false},
      // Where there are any of these, they replace some of the above. First Qwen3-Next's,
      {"linear_attn.in_proj_qkvz", QUERY, GATE, true},
      {"linear_attn.in_proj_ba", BETA, DECAY, true},
      // and then GGUF's.
      {"attn_qkv_gate", QUERY, GATE, false},
      {"ssm_beta_alpha", BETA, DECAY, false},
  };
  row_layout found = {0};
  for (size_t i = 0; i < COUNT_OF(modules); i++) {
    if (found.of[modules[i].first].module && !has_module(from, modules[i].module)) continue;
    lay_out(spec, modules[i].module, modules[i].first, modules[i].last, modules[i].grouped, &found);
  }
  return found;
}

static int stored_row(const row_layout *layout, projection which, int key_head, int member) {
  const stored_rows *rows = &layout->of[which];
  return rows->first + key_head * rows->key_head_step + member * rows->member_step;
}

// The projections from `first` to `last`, grouped by key head. The caller frees its `row_map`.
static part_plan plan_part(const delta_net_spec *spec, const row_layout *layout, projection first,
                           projection last) {
  ARRAY(int32_t) order = {0};
  for (int key_head = 0; key_head < spec->key_heads; key_head++) {
    for (projection which = first; which <= last; which++) {
      int size = size_of(spec, which);
      for (int i = 0; i < members_of(spec, which) * size; i++) {
        ARRAY_PUSH(&order, stored_row(layout, which, key_head, i / size) + i % size);
      }
    }
  }
  const stored_rows *rows = &layout->of[first];
  return (part_plan){rows->module, (int)order.count, rows->module_rows, .row_map = order.items};
}

static matrix *load_pair(loader *from, part_plan first, part_plan second) {
  matrix *both =
      load_matrix(from, (matrix_plan){.parts = {first, second}, .columns = from->model->hidden});
  free((void *)first.row_map);
  free((void *)second.row_map);
  return both;
}

// Each value head gets its own copy of its key head's taps. `layout` has the channels.
static vector *load_convolution(loader *from, const delta_net_spec *spec, const row_layout *layout,
                                const char *bias_name) {
  int rows = layout->of[QUERY].module_rows, group = delta_group(spec);
  float *weights = read_matrix(from, layout->of[QUERY].module, rows, CONVOLUTION_TAPS);
  const float *bias = bias_name ? load_vector(from, bias_name, rows)->values : NULL;
  if (!weights) return NULL;
  int channels = delta_record_of(spec->key_size, spec->value_size).channels;
  vector *taps = new_vector(from, spec->value_heads * (CONVOLUTION_TAPS + 1) * channels);
  for (int head = 0; head < spec->value_heads; head++) {
    float *to = taps->values + head * (CONVOLUTION_TAPS + 1) * channels;
    for (projection which = QUERY; which <= VALUE; which++) {
      int row = stored_row(layout, which, head / group, which == VALUE ? head % group : 0);
      for (int end = row + size_of(spec, which); row < end; row++, to++) {
        for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) {
          to[tap * channels] = weights[row * CONVOLUTION_TAPS + tap];
        }
        if (bias) to[CONVOLUTION_TAPS * channels] = bias[row];
      }
    }
  }
  free(weights);
  return taps;
}

static vector *load_for_each_head(loader *from, const delta_net_spec *spec, const char *name) {
  row_layout layout;
  lay_out(spec, name, DECAY, DECAY, false, &layout);
  vector *own = load_vector(from, name, spec->value_heads);
  if (!own->length) return own;
  float *stored = duplicate(own->values, own->length * sizeof *stored);
  for (int head = 0, group = delta_group(spec); head < own->length; head++) {
    own->values[head] = stored[stored_row(&layout, DECAY, head / group, head % group)];
  }
  free(stored);
  return own;
}

// What a family calls the sizes.
typedef struct {
  const char *key_heads, *value_heads, *key_size, *value_size, *taps, *activation;
} size_keys;

static delta_net_block *add_block(loader *from, layer_description *layer, size_keys keys,
                                  const char *norm) {
  delta_net_block *self = layer_add_block(layer, &delta_net_kind);
  delta_net_spec *spec = &self->spec;
  spec->key_heads = config_size(from, keys.key_heads, HEAD_LIMIT);
  spec->value_heads = config_size(from, keys.value_heads, HEAD_LIMIT);
  spec->key_size = config_size(from, keys.key_size, DELTA_SIZE_LIMIT);
  spec->value_size = config_size(from, keys.value_size, DELTA_SIZE_LIMIT);
  if (spec->value_heads % spec->key_heads) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, keys.key_heads,
                  "is %d, which does not divide the %d heads of %s", spec->key_heads,
                  spec->value_heads, keys.value_heads);
  }
  if (config_size(from, keys.taps, WIDTH_LIMIT) != CONVOLUTION_TAPS) {
    config_refuse(from, STATUS_UNIMPLEMENTED, keys.taps, "must be %d", CONVOLUTION_TAPS);
  }
  config_expect(from, keys.activation, "silu", "swish");
  self->base.state = from->model->state_count++;
  self->base.input_norm = load_norm(from, norm, from->model->hidden);
  return self;
}

static void load_matrices(loader *from, delta_net_block *self, const row_layout *layout,
                          const char *output) {
  const delta_net_spec *spec = &self->spec;
  self->input =
      load_pair(from, plan_part(spec, layout, QUERY, VALUE), plan_part(spec, layout, GATE, GATE));
  self->gates =
      load_pair(from, plan_part(spec, layout, BETA, BETA), plan_part(spec, layout, DECAY, DECAY));
  self->output =
      load_linear(from, output, from->model->hidden, spec->value_heads * spec->value_size, false);
}

// Safetensors hold A_log, and GGUF the rate itself, -exp(A_log).
static vector *load_decay_rate(loader *from, const delta_net_spec *spec, const char *log_name) {
  bool as_log = !has_module(from, "ssm_a");
  vector *rate = load_for_each_head(from, spec, as_log ? log_name : "ssm_a");
  for (int i = 0; as_log && i < rate->length; i++) rate->values[i] = -expf(rate->values[i]);
  return rate;
}

void add_delta_net(loader *from, layer_description *layer, bool tiled) {
  size_keys keys = {"linear_num_key_heads",  "linear_num_value_heads", "linear_key_head_dim",
                    "linear_value_head_dim", "linear_conv_kernel_dim", "hidden_act"};
  delta_net_block *self = add_block(from, layer, keys, "input_layernorm");
  config_expect(from, "output_gate_type", "silu", "swish");
  if (from->result.code != STATUS_OK) return;
  delta_net_spec *spec = &self->spec;
  spec->tiled_output = tiled && delta_group(spec) > 1;
  row_layout layout = find_layout(from, spec);
  load_matrices(from, self, &layout, "linear_attn.out_proj");
  lay_out(spec, "linear_attn.conv1d", QUERY, VALUE, false, &layout);
  spec->convolution = load_convolution(from, spec, &layout, NULL);
  spec->decay_bias = load_for_each_head(from, spec, "linear_attn.dt_bias");
  spec->decay_rate = load_decay_rate(from, spec, "linear_attn.A_log");
  const vector *norm = load_vector(from, "linear_attn.norm", spec->value_size);
  spec->norm = new_vector(from, spec->value_heads * norm->length);
  for (int i = 0; i < spec->norm->length; i++)
    spec->norm->values[i] = norm->values[i % norm->length];
}

// A module that holds each of these projections whole, in this order.
static row_layout lay_out_in_order(const delta_net_spec *spec, const char *name,
                                   const projection *order, int count) {
  row_layout layout = {0};
  int rows = 0;
  for (int i = 0; i < count; i++) {
    lay_out(spec, name, order[i], order[i], false, &layout);
    layout.of[order[i]].first = rows;
    rows += layout.of[order[i]].module_rows;
  }
  for (int i = 0; i < count; i++) layout.of[order[i]].module_rows = rows;
  return layout;
}

void add_mamba(loader *from, layer_description *layer) {
  size_keys keys = {"n_groups",       "mamba_num_heads", "ssm_state_size",
                    "mamba_head_dim", "conv_kernel",     "mamba_hidden_act"};
  delta_net_block *self = add_block(from, layer, keys, "norm");
  if (from->result.code != STATUS_OK) return;
  delta_net_spec *spec = &self->spec;
  spec->mamba = true;
  static const projection order[] = {GATE, VALUE, KEY, QUERY, DECAY};  // z, x, B, C and dt
  row_layout layout = lay_out_in_order(spec, "mixer.in_proj", order, COUNT_OF(order));
  layout.of[BETA] = layout.of[DECAY];
  load_matrices(from, self, &layout, "mixer.out_proj");
  layout = lay_out_in_order(spec, "mixer.conv1d", order + 1, 3);
  spec->convolution = load_convolution(
      from, spec, &layout, config_flag(from, "use_conv_bias") ? "mixer.conv1d.bias" : NULL);
  spec->decay_bias = load_for_each_head(from, spec, "mixer.dt_bias");
  spec->decay_rate = load_decay_rate(from, spec, "mixer.A_log");
  spec->skip = load_for_each_head(from, spec, "mixer.D");
  spec->norm = load_flattened(from, "mixer.norm", spec->value_heads * spec->value_size);
}
