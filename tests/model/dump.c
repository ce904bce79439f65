// Usage: dump CHECKPOINT [FILE]
//
// Loads a model as a backend would, and prints what it found as JSON. FILE gets each part's decoded
// weights as F32 [bank][rows][columns], in the order of the JSON's "parts".

#include "checkpoint/fingerprint.h"
#include "model/blocks/attention.h"
#include "tests/model/check_slices.h"
#include "tests/model/read_model.h"

static const char *const activation_names[] = {"unquantized", "per token", "per group"};

static json_t *list_parts(const model_description *shape) {
  json_t *list = json_array();
  for (int i = 0; i < shape->matrix_count; i++) {
    const matrix *whole = shape->matrices[i];
    for (int j = 0; j < whole->part_count; j++) {
      const matrix_part *part = &whole->parts[j];
      json_array_append_new(
          list, json_pack("{ss si s[iii] ss sI ss}", "matrix", whole->name, "part", j, "shape",
                          whole->bank, part->rows, whole->columns, "encoding",
                          encoding_describe(&part->encoding).text, "row_bytes",
                          (json_int_t)encoding_row_bytes(&part->encoding, whole->columns),
                          "activations", activation_names[part->activations]));
    }
  }
  return list;
}

static json_t *list_values(const vector *from) {
  json_t *list = json_array();
  for (int i = 0; i < from->length; i++) json_array_append_new(list, json_real(from->values[i]));
  return list;
}

static json_t *list_layers(const model_description *shape) {
  json_t *layers = json_array();
  for (int i = 0; i < shape->layer_count; i++) {
    if (shape->layers[i].blocks[0]->kind != &attention_kind) continue;
    const attention_spec *spec = &((attention_block *)shape->layers[i].blocks[0])->spec;
    json_array_append_new(
        layers, json_pack("{si sf so}", "window", spec->window, "rope_scale", spec->rope.scale,
                          "frequencies", list_values(spec->rope.frequencies)));
  }
  return layers;
}

static json_t *list_usage(const model *loaded) {
  json_t *list = json_array();
  int count;
  weight_usage *usage = model_list_usage(loaded, &count);
  for (int i = 0; i < count; i++) {
    json_array_append_new(
        list, json_pack("[ssII]", usage[i].role, usage[i].format, (json_int_t)usage[i].size_bytes,
                        (json_int_t)usage[i].token_bytes));
  }
  free(usage);
  return list;
}

static json_t *summarize(const checkpoint *source, const model *loaded) {
  const sampling *rules = &loaded->default_sampling;
  json_t *ends = json_array();
  for (int i = 0; i < loaded->end_token_count; i++)
    json_array_append_new(ends, json_integer(loaded->end_tokens[i]));
  return json_pack("{ss ss si s{sf si sf sf sf} so so so so so}", "family", loaded->family,
                   "fingerprint", fingerprint_of(checkpoint_hash_share(source, 0, 1)).text,
                   "context", loaded->description.context, "sampling", "temperature",
                   rules->temperature, "top_k", rules->top_k, "top_p", rules->top_p, "min_p",
                   rules->min_p, "repetition_penalty", rules->repetition_penalty, "end_tokens",
                   ends, "layers", list_layers(&loaded->description), "usage", list_usage(loaded),
                   "parts", list_parts(&loaded->description), "final_norm",
                   list_values(loaded->description.final_norm));
}

static status dump(const checkpoint *source, const model *loaded, const char *path) {
  FILE *out = path ? fopen(path, "wb") : NULL;
  if (path && !out) return failure_from_errno("%s", path);
  json_t *summary = summarize(source, loaded);
  status result = read_model(&loaded->description, out);
  if (result.code == STATUS_OK && out) result = check_slices(&loaded->description);
  if (result.code == STATUS_OK) json_dumpf(summary, stdout, 0);
  json_decref(summary);
  if (out) fclose(out);
  return result;
}

int main(int count, char **arguments) {
  if (count < 2) return 2;
  checkpoint *source = NULL;
  model *loaded = NULL;
  status result = checkpoint_open(arguments[1], &source);
  if (result.code == STATUS_OK) result = model_open(source, &loaded);
  if (result.code == STATUS_OK) result = dump(source, loaded, arguments[2]);
  model_close(loaded);
  checkpoint_close(source);
  if (result.code == STATUS_OK) return 0;
  fprintf(stderr, "%s: %s\n", status_code_name(result.code), result.message);
  return 3;  // unlike the sanitizers' 1
}
