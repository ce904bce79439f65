// What a family reads its config and its tensors with.
//
// A loader keeps its first failure, so a family is a plain list of what the model has. After a
// failure each call still returns something harmless: a size of 1, an empty vector, no matrix.
#pragma once

#include "model/description.h"
#include "model/formats/matrix.h"

// Far above any published model, and low enough that a product of two sizes fits an int.
enum {
  LAYER_LIMIT = 1 << 10,
  HEAD_LIMIT = 1 << 10,
  HEAD_SIZE_LIMIT = 1 << 10,
  EXPERT_LIMIT = 1 << 12,
  WIDTH_LIMIT = 1 << 18,
  VOCABULARY_LIMIT = 1 << 22,
  CONTEXT_LIMIT = 1 << 28,
};

// The value of a key that the config leaves out. A flag is 0 or 1.
typedef struct {
  const char *key;  // NULL after the last
  double value;
} config_default;

typedef struct {
  status result;
  tensor_index tensors;
  model_description *model;
  json_t *config;               // the text model's, with the family's defaults
  const json_t *section;        // NULL, or keys that override the config's
  float norm_offset;            // added to each norm's stored weights
  bool partial_rope;            // RoPE covers only partial_rotary_factor of each head.
  const char *embedding_name;   // NULL: embed_tokens
  const char *final_norm_name;  // NULL: norm
  int layer_input_size;         // 0, or that of the per-layer embeddings
  int shared_kv_layers;         // how many of the last layers read earlier layers' KV
  char scope[64];               // the prefix of each tensor's name
  ARRAY(vector *) vectors;
  ARRAY(matrix *) matrices;
} loader;

// Records a failure, unless there is one already.
void loader_note(loader *self, status result);

// Records that a key of the config is at fault.
void config_refuse(loader *self, status_code code, const char *key, const char *format, ...)
    PRINTF_LIKE(4);

// A key's value; NULL if it is absent or null.
json_t *config_get(const loader *self, const char *key);

int config_size(loader *self, const char *key, int limit);  // from 1 to the limit
int config_size_or(loader *self, const char *key, int limit, int absent);
int config_count(loader *self, const char *key, int limit);  // from 0 to the limit; 0 if absent
double config_number(loader *self, const char *key);         // positive, and finite as a float
double config_number_or(loader *self, const char *key, double absent);
bool config_flag(loader *self, const char *key);  // false if absent
const char *config_text_or(loader *self, const char *key, const char *absent);

// Refuses any value but `text` or `synonym`, which may be NULL. The key may be absent.
void config_expect(loader *self, const char *key, const char *text, const char *synonym);

// A vector of zeros, which the model owns.
vector *new_vector(loader *self, int length);

// The tensor NAME.weight, or NAME.
vector *load_vector(loader *self, const char *name, int length);
vector *load_norm(loader *self, const char *name, int length);
float load_scalar(loader *self, const char *name);

// The weights of a small module in any format, which the caller frees; NULL after a failure.
float *read_matrix(loader *self, const char *name, int rows, int columns);

// A vector that may be stored as a matrix, one row after another.
vector *load_flattened(loader *self, const char *name, int length);

// Whether the checkpoint has weights under this name, in any format.
bool has_module(loader *self, const char *name);

// The plan's scope is appended to the loader's.
bool has_matrix(loader *self, matrix_plan plan);
matrix *load_matrix(loader *self, matrix_plan plan);
matrix *load_linear(loader *self, const char *name, int rows, int columns, bool biased);
