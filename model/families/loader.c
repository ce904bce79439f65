#include "model/families/loader.h"

#include <float.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "model/formats/plain.h"

void loader_note(loader *self, status result) {
  if (self->result.code == STATUS_OK && result.code != STATUS_OK) self->result = result;
}

void config_refuse(loader *self, status_code code, const char *key, const char *format, ...) {
  char cause[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  loader_note(self, failure(code, "%s: %s %s", self->tensors.source->config.file, key, cause));
}

json_t *config_get(const loader *self, const char *key) {
  json_t *value = json_object_get(self->section, key);
  if (!value || json_is_null(value)) value = json_object_get(self->config, key);
  return json_is_null(value) ? NULL : value;
}

static void refuse_value(loader *self, const char *key, const char *wanted) {
  const json_t *value = config_get(self, key);
  if (!value) {
    config_refuse(self, STATUS_INVALID_ARGUMENT, key, "is missing");
    return;
  }
  char *text = json_dumps(value, JSON_ENCODE_ANY);
  config_refuse(self, STATUS_INVALID_ARGUMENT, key, "must be %s, not %.64s", wanted,
                text ? text : "that");
  free(text);
}

static int whole_number(loader *self, const char *key, int least, int limit) {
  const json_t *stated = config_get(self, key);
  double value = json_is_number(stated) ? json_number_value(stated) : -1;
  if (value >= least && value <= limit && value == (int)value) return (int)value;
  char wanted[48];
  snprintf(wanted, sizeof wanted, "a whole number from %d to %d", least, limit);
  refuse_value(self, key, wanted);
  return least;
}

int config_size(loader *self, const char *key, int limit) {
  return whole_number(self, key, 1, limit);
}

int config_count(loader *self, const char *key, int limit) {
  return config_get(self, key) ? whole_number(self, key, 0, limit) : 0;
}

int config_size_or(loader *self, const char *key, int limit, int absent) {
  return config_get(self, key) ? config_size(self, key, limit) : absent;
}

double config_number(loader *self, const char *key) {
  double value = json_number_value(config_get(self, key));
  if (value >= FLT_MIN && value <= FLT_MAX) return value;
  refuse_value(self, key, "a positive number");
  return 1;
}

double config_number_or(loader *self, const char *key, double absent) {
  return config_get(self, key) ? config_number(self, key) : absent;
}

bool config_flag(loader *self, const char *key) {
  const json_t *value = config_get(self, key);
  if (value && !json_is_boolean(value) && !json_is_number(value))
    refuse_value(self, key, "true or false");
  return json_is_true(value) || json_number_value(value) != 0;
}

const char *config_text_or(loader *self, const char *key, const char *absent) {
  const json_t *value = config_get(self, key);
  if (json_is_string(value)) return json_string_value(value);
  if (value) refuse_value(self, key, "a string");
  return absent;
}

void config_expect(loader *self, const char *key, const char *text, const char *synonym) {
  const char *given = config_text_or(self, key, text);
  if (!strcmp(given, text) || (synonym && !strcmp(given, synonym))) return;
  config_refuse(self, STATUS_UNIMPLEMENTED, key, "is %.64s, but only %s is supported", given, text);
}

static vector *adopt_vector(loader *self, int length, float *values) {
  vector *result = NEW(vector);
  *result = (vector){.length = length, .values = values};
  ARRAY_PUSH(&self->vectors, result);
  return result;
}

vector *new_vector(loader *self, int length) {
  return adopt_vector(self, length, NEW_ARRAY(float, length));
}

static module module_named(loader *self, const char *name, int length) {
  module named = {.tensors = &self->tensors, .rows = length, .columns = 1};
  snprintf(named.path, sizeof named.path, "%s%s", self->scope, name);
  return named;
}

// NULL after a failure.
static float *read_values(loader *self, const char *name, int length) {
  module from = module_named(self, name, length);
  float *values = NULL;
  if (self->result.code == STATUS_OK) self->result = module_read_vector(&from, "weight", &values);
  return values;
}

vector *load_vector(loader *self, const char *name, int length) {
  float *values = read_values(self, name, length);
  return adopt_vector(self, values ? length : 0, values);
}

vector *load_norm(loader *self, const char *name, int length) {
  vector *norm = load_vector(self, name, length);
  for (int i = 0; self->norm_offset != 0 && i < norm->length; i++)
    norm->values[i] += self->norm_offset;
  return norm;
}

float load_scalar(loader *self, const char *name) {
  float *values = read_values(self, name, 1);
  float result = values ? *values : 1;
  free(values);
  return result;
}

static const char *full_scope(const loader *self, const matrix_plan *plan, char out[PATH_BYTES]) {
  snprintf(out, PATH_BYTES, "%s%s", self->scope, plan->scope ? plan->scope : "");
  return out;
}

bool has_matrix(loader *self, matrix_plan plan) {
  char scope[PATH_BYTES];
  plan.scope = full_scope(self, &plan, scope);
  return matrix_exists(&self->tensors, &plan);
}

bool has_module(loader *self, const char *name) {
  return has_matrix(self, (matrix_plan){.parts = {{name}}});
}

matrix *load_matrix(loader *self, matrix_plan plan) {
  char scope[PATH_BYTES];
  plan.scope = full_scope(self, &plan, scope);
  matrix *result = NULL;
  if (self->result.code == STATUS_OK) self->result = matrix_create(&self->tensors, &plan, &result);
  if (result) ARRAY_PUSH(&self->matrices, result);
  return result;
}

matrix *load_linear(loader *self, const char *name, int rows, int columns, bool biased) {
  return load_matrix(self,
                     (matrix_plan){.parts = {{name, rows}}, .columns = columns, .biased = biased});
}

float *read_matrix(loader *self, const char *name, int rows, int columns) {
  matrix *stored = load_linear(self, name, rows, columns, false);
  if (!stored) return NULL;
  self->matrices.count--;
  float *values = NEW_ARRAY(float, (size_t)rows *columns);
  loader_note(self, matrix_read_floats(stored, 0, 0, rows, values));
  matrix_destroy(stored);
  return values;
}

vector *load_flattened(loader *self, const char *name, int length) {
  module from = module_named(self, name, length);
  int rows = module_extent(&from, "weight").rows;
  if (rows == length) return load_vector(self, name, length);
  if (!rows || length % rows) rows = 1;
  float *values = read_matrix(self, name, rows, length / rows);
  return adopt_vector(self, values ? length : 0, values);
}
