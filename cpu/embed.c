#include <string.h>

#include "cpu/operations.h"

typedef struct {
  const embed_op *op;
  const kernels *kernels;
} embedding;

static void embed_token(const void *context, int index) {
  const embedding *job = context;
  const embed_op *op = job->op;
  const matrix *table = op->table;
  int row = op->batch->tokens[index].id - op->first_token;
  float *hidden = op->hidden + (size_t)index * table->columns;
  if (!op->adds) memset(hidden, 0, table->columns * sizeof *hidden);
  if (row < 0 || row >= table->rows) return;
  int part = 0;
  while (row >= table->parts[part].rows) row -= table->parts[part++].rows;

  int panel_rows = job->kernels->panel_rows;
  int lane = row % panel_rows;
  panel weights = placed_panel(table, 0, part, row / panel_rows);
  float row_scale = 1;
  if (weights.words[PLANE_ROW_SCALES]) {
    memcpy(&row_scale, weights.words[PLANE_ROW_SCALES] + lane, sizeof row_scale);
  }

  const int32_t *order = table->parts[part].order;
  float block[BLOCK_COLUMNS * PANEL_ROW_LIMIT];
  for (int k = 0; k < table->columns; k++) {
    if (k % BLOCK_COLUMNS == 0) job->kernels->widen(&weights, k, BLOCK_COLUMNS, block);
    float weight = block[k % BLOCK_COLUMNS * panel_rows + lane] * row_scale;
    hidden[order ? order[k] : k] += op->scale * weight;
  }
}

void cpu_embed(backend *device, const embed_op *op) {
  cpu_backend *self = cpu_of(device);
  team_run(self->team, op->batch->token_count, embed_token, &(embedding){op, self->kernels});
}
