// Times a product with a 1 GB matrix of each encoding, and prints a Markdown table.
//
// The matrix is twenty times the L2 cache, so its weights are always cold.
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "cuda/cuda.h"
#include "tests/backend/random_weights.h"

enum { COLUMNS = 8192, PATTERN_ROWS = 256, INPUT_LIMIT = 2048, ROUNDS = 5, REPEAT_LIMIT = 20 };
static const int INPUT_COUNTS[] = {1, 8, 64, INPUT_LIMIT};

// The matrix repeats a few random rows, which are quicker to make.
static status read_repeated(const matrix_part *part, int index, int first_row, int row_count,
                            planes out) {
  const matrix_part *pattern = part->source;
  for (int i = 0; i < row_count; i++) {
    TRY(pattern->read(pattern, index, (first_row + i) % PATTERN_ROWS, 1,
                      encoding_skip_rows(&part->encoding, COLUMNS, out, i)));
  }
  return ok();
}

// The median of some rounds.
static status time_product(backend *device, linear_op op, double *seconds) {
  int repeats = op.rows < INPUT_LIMIT ? REPEAT_LIMIT : 2;
  any_op ops[REPEAT_LIMIT];
  for (int i = 0; i < repeats; i++) ops[i] = op_linear(op);
  TRY(device->reserve(device, ops, repeats));
  double times[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    double start = clock_seconds();
    device->run(device, ops, repeats, NO_GRAPH);
    TRY(backend_finish(device));
    times[round] = (clock_seconds() - start) / repeats;
  }
  qsort(times, ROUNDS, sizeof *times, compare_doubles);
  *seconds = times[ROUNDS / 2];
  return ok();
}

static status print_row(backend *device, random_weights *made, const encoding *scheme,
                        activation_kind activations) {
  size_t row_bytes = encoding_row_bytes(scheme, COLUMNS);
  int rows = ROUND_UP(1000000000 / row_bytes, PATTERN_ROWS);
  matrix_recipe recipe = {.columns = COLUMNS, .parts = {{PATTERN_ROWS, *scheme}}};
  matrix_part part = {*scheme, rows, .read = read_repeated,
                      .source = random_matrix(made, &recipe)->parts};
  part.activations = activations;
  matrix *weights = &(matrix){"weights", 1, rows, COLUMNS, 1, {part}, .bias = NULL};
  TRY(backend_load(device, &weights, 1));

  size_t input_count = (size_t)INPUT_LIMIT * COLUMNS;
  uint16_t *values = random_weights_hold(made, input_count, sizeof *values);
  for (size_t i = 0; i < input_count; i++) values[i] = 0x3e00 | (i * 2654435761U >> 11 & 0x81ff);
  void *input, *output;
  TRY(device->allocate(device, input_count * sizeof *values, &input));
  TRY(device->allocate(device, sizeof(float) * INPUT_LIMIT * rows, &output));
  device->upload(device, input, values, input_count * sizeof *values);

  printf("| %s%s | %.2f |", encoding_describe(scheme).text, activations ? ", FP8 inputs" : "",
         8.0 * row_bytes / COLUMNS);
  for (size_t i = 0; i < COUNT_OF(INPUT_COUNTS); i++) {
    double seconds;
    TRY(time_product(device, (linear_op){INPUT_COUNTS[i], weights, input, .output = output},
                     &seconds));
    bool by_bytes = INPUT_COUNTS[i] < INPUT_LIMIT;
    double row_work = by_bytes ? 1e-9 * row_bytes : 2e-12 * COLUMNS * INPUT_LIMIT;
    printf(" %.0f |", rows * row_work / seconds);
  }
  printf("\n");
  return ok();
}

static status measure(const encoding *scheme, activation_kind activations) {
  backend *device;
  TRY(cuda_backend_create(0, &device));
  random_weights *made = random_weights_create(1);
  status result = print_row(device, made, scheme, activations);
  random_weights_destroy(made);
  device->destroy(device);
  return result;
}

int main(void) {
  puts("| encoding | bits | 1 row, GB/s | 8 rows, GB/s | 64 rows, GB/s | 2,048 rows, TFLOP/s |");
  puts("|---|---|---|---|---|---|");
  for (int i = 0; i < SAMPLE_ENCODING_COUNT; i++) {
    if (i == LIKE_F16 || i == LIKE_F32) continue;  // A GPU holds them as BF16.
    const encoding *scheme = &SAMPLE_ENCODINGS[i];
    activation_kind fp8 =
        i == LIKE_FP8_BLOCKS ? ACTIVATIONS_FP8_PER_GROUP : ACTIVATIONS_FP8_PER_TOKEN;
    status result = measure(scheme, ACTIVATIONS_UNQUANTIZED);
    if (result.code == STATUS_OK && activations_suit(fp8, scheme)) result = measure(scheme, fp8);
    if (result.code == STATUS_OK) continue;
    log_error("%s", result.message);
    return 1;
  }
  return 0;
}
