#include "model/formats/matrix.h"

#include <stdio.h>

#include "model/formats/integers.h"
#include "model/formats/part.h"
#include "model/formats/plain.h"

static module module_of(tensor_index *tensors, const matrix_plan *plan, int part, int index) {
  const part_plan *wanted = &plan->parts[part];
  bool stacked = plan->layout == BANK_STACKED || plan->layout == BANK_TRANSPOSED;
  module result = {
      .tensors = tensors,
      .rows = wanted->module_rows ? wanted->module_rows : wanted->rows,
      .columns = plan->columns,
      .bank = stacked ? plan->experts : 0,
      .index = index,
      .transposed = plan->layout == BANK_TRANSPOSED,
  };
  char expert[16] = "";
  if (plan->layout == BANK_PER_EXPERT) snprintf(expert, sizeof expert, "%d.", index);
  snprintf(result.path, sizeof result.path, "%s%s%s", plan->scope, expert, wanted->module);
  return result;
}

bool matrix_exists(tensor_index *tensors, const matrix_plan *plan) {
  module first = module_of(tensors, plan, 0, 0);
  return format_finds_weights(&first);
}

static status check_alike(const stored_matrix *first, const stored_matrix *other) {
  if (encoding_equal(&first->encoding, &other->encoding)) return ok();
  return tensor_context(
      other->codes.from,
      failure(STATUS_UNIMPLEMENTED, "it is held as %s, and the first expert as %s",
              encoding_describe(&other->encoding).text, encoding_describe(&first->encoding).text));
}

static status bind_part(tensor_index *tensors, const matrix_plan *plan, int part, matrix *self) {
  const part_plan *wanted = &plan->parts[part];
  part_source *source = allocate(1, sizeof(part_source) + self->bank * sizeof(stored_matrix));
  source->first_row = wanted->first_row;
  source->row_step = wanted->module_rows ? wanted->row_step : 1;
  if (wanted->row_map) source->row_map = duplicate(wanted->row_map, wanted->rows * sizeof(int32_t));
  matrix_part *out = &self->parts[self->part_count++];
  *out = (matrix_part){.rows = wanted->rows, .read = part_read, .source = source};
  self->rows += wanted->rows;

  for (int index = 0; index < self->bank; index++) {
    module from = module_of(tensors, plan, part, index);
    TRY(format_bind(&from, &source->bank[index]));
    TRY(check_alike(&source->bank[0], &source->bank[index]));
  }
  out->encoding = source->bank[0].encoding;
  out->activations = activation_schemes_find(&tensors->activations, &out->encoding);
  return find_column_order(source->bank, self->bank, &out->order);
}

static status read_bias(tensor_index *tensors, const matrix_plan *plan, matrix *self) {
  float *bias = NEW_ARRAY(float, (size_t)self->bank * self->rows);
  self->bias = bias;
  for (int index = 0; index < self->bank; index++) {
    for (int part = 0; part < self->part_count; part++) {
      module from = module_of(tensors, plan, part, index);
      float *stored = NULL;
      TRY(module_read_vector(&from, "bias", &stored));
      for (int row = 0; row < self->parts[part].rows; row++) {
        *bias++ = stored[part_stored_row(self->parts[part].source, row)];
      }
      free(stored);
    }
  }
  return ok();
}

static status bind(tensor_index *tensors, const matrix_plan *plan, matrix *self) {
  for (int part = 0; part < MATRIX_PART_LIMIT && plan->parts[part].module; part++) {
    TRY(bind_part(tensors, plan, part, self));
  }
  return plan->biased ? read_bias(tensors, plan, self) : ok();
}

status matrix_create(tensor_index *tensors, const matrix_plan *plan, matrix **out) {
  matrix *self = NEW(matrix);
  *self = (matrix){
      .name = format_string("%s%s", plan->scope, plan->parts[0].module),
      .bank = plan->layout == BANK_NONE ? 1 : plan->experts,
      .columns = plan->columns,
      .gate = plan->gate,
  };
  status result = bind(tensors, plan, self);
  if (result.code == STATUS_OK) {
    *out = self;
  } else {
    matrix_destroy(self);
  }
  return result;
}

void matrix_destroy(matrix *self) {
  for (int part = 0; part < self->part_count; part++) {
    matrix *origin = plain_part_origin(&self->parts[part]);
    if (origin) {
      matrix_destroy(origin);
    } else {
      free(((const part_source *)self->parts[part].source)->row_map);
    }
    free((void *)self->parts[part].source);
    free((void *)self->parts[part].order);
  }
  free((void *)self->bias);
  free((void *)self->name);
  free(self);
}

const char *matrix_part_format(const matrix_part *part) {
  const matrix *origin = plain_part_origin(part);
  return ((const part_source *)(origin ? origin->parts : part)->source)->bank[0].format;
}
