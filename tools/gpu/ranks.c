// Measures on one GPU what each rank of a model would do, and experts left in host memory.
//
//     ranks MODEL shares     each rank of 1, 2, 4 and 8 in turn, with the collectives left out
//     ranks MODEL offload    one rank with half of its experts' bytes on the GPU
//
// Both time one greedy stream after a prompt of 1,024 tokens.
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "cuda/cuda.h"
#include "model/blocks/block.h"
#include "model/model.h"
#include "model/run/runner.h"
#include "model/sampling/formulas.h"
#include "tools/gpu/lone_rank.h"

enum { PROMPT = 1024, WARM_UP = 32, STEPS = 128, CONTEXT = PROMPT + WARM_UP + STEPS };

typedef struct {
  size_t held_bytes;
  _Atomic size_t read_bytes;
  lone_rank rank;        // with the collectives of one step
  size_t fetched_bytes;  // in the timed steps
  double step_seconds;
  step_output outputs[STEPS];
} figures;

// The hooks below count into this.
static figures found;

typedef struct {
  matrix_part part;
  int columns;
} counted_source;

static status read_counted(const matrix_part *part, int index, int first_row, int row_count,
                           planes out) {
  counted_source from = *(const counted_source *)part->source;
  from.part.window = part->window;
  int columns = part->window.count ? part->window.count : from.columns;
  found.read_bytes += row_count * encoding_row_bytes(&part->encoding, columns);
  return from.part.read(&from.part, index, first_row, row_count, out);
}

static void count_reads(const model_description *whole) {
  for (int i = 0; i < whole->matrix_count; i++) {
    matrix *weights = whole->matrices[i];
    for (matrix_part *part = weights->parts; part < weights->parts + weights->part_count; part++) {
      part->source = duplicate(&(counted_source){*part, weights->columns}, sizeof(counted_source));
      part->read = read_counted;
    }
  }
}

static backend plain;

static status place_counted(backend *device, matrix *const *matrices, int count) {
  TRY(plain.place(device, matrices, count));
  found.held_bytes = device->used_bytes(device);
  return ok();
}

static void run_alone(backend *device, const any_op *ops, int count, uint64_t graph_key) {
  plain.run(device, lone_rank_stand_in(ops, count), count, graph_key);
}

// No all-gather fills in the other ranks' sampling candidates, so they must start as numbers.
static status allocate_zeroed(backend *device, size_t size_bytes, void **out) {
  TRY(plain.allocate(device, size_bytes, out));
  device->fill(device, *out, 0, size_bytes);
  return ok();
}

// Tokens come from the middle of the rank's own rows, since no other rank embeds the rest.
static void submit(runner *share, int position, int count, index_range own_tokens) {
  static int32_t pages[CONTEXT / PAGE_TOKENS];
  int32_t tokens[PROMPT];
  for (int i = 0; i < CONTEXT / PAGE_TOKENS; i++) pages[i] = i;
  for (int i = 0; i < count; i++) {
    tokens[i] =
        own_tokens.first + own_tokens.count / 4 + scramble(position + i) % (own_tokens.count / 2);
  }
  step_sequence stream = {
      .position = position,
      .token_count = count,
      .tokens = tokens,
      .pages = {pages, pages},
      .first_output = count - 1,
      .output_count = 1,
      .sampling = {.top_p = 1, .repetition_penalty = 1},
  };
  runner_submit(share, &(step){1, .sequences = &stream});
}

static status time_steps(backend *device, runner *share, index_range own_tokens) {
  const step_output *output;
  submit(share, 0, PROMPT, own_tokens);
  TRY(runner_collect(share, &output));
  found.rank.calls = found.rank.traded_bytes = 0;  // A step is recorded once, and then replayed.
  for (int i = 0; i < WARM_UP; i++) {
    submit(share, PROMPT + i, 1, own_tokens);
    TRY(runner_collect(share, &output));
  }
  size_t fetched_bytes = cuda_fetched_bytes(device);
  double start = clock_seconds();
  for (int i = 0; i <= STEPS; i++) {
    if (i < STEPS) submit(share, PROMPT + WARM_UP + i, 1, own_tokens);
    if (i == 0) continue;
    TRY(runner_collect(share, &output));
    found.outputs[i - 1] = *output;
  }
  found.step_seconds = (clock_seconds() - start) / STEPS;
  found.fetched_bytes = cuda_fetched_bytes(device) - fetched_bytes;
  return ok();
}

static status measure(model_description *whole, int rank, int ranks, size_t expert_bytes) {
  backend *device;
  TRY(cuda_backend_create(0, &device));
  plain = *device;
  device->place = place_counted;
  device->allocate = allocate_zeroed;
  device->run = run_alone;
  found = (figures){.rank = lone_rank_of(rank, ranks)};
  runner_options options = {1, CONTEXT, PROMPT, .expert_bytes = expert_bytes};
  runner *share;
  TRY(runner_create_with(device, whole,
                         &(runner_parts){.peers = ranks > 1 ? &found.rank.peers : NULL}, &options,
                         &share));
  int tokens = whole->vocabulary / ranks;
  TRY(time_steps(device, share, (index_range){rank * tokens, tokens}));
  runner_destroy(share);
  device->destroy(device);
  return ok();
}

static status measure_shares(model_description *whole) {
  puts("ranks  rank  held GB  read GB  step ms  calls  traded kB");
  for (int ranks = 1; ranks <= 8; ranks *= 2) {
    for (int rank = 0; rank < ranks; rank++) {
      TRY(measure(whole, rank, ranks, 0));
      printf("%5d %5d %8.3f %8.3f %8.3f %6zu %10.1f\n", ranks, rank, 1e-9 * found.held_bytes,
             1e-9 * found.read_bytes, 1e3 * found.step_seconds, found.rank.calls,
             1e-3 * found.rank.traded_bytes);
      fflush(stdout);
    }
  }
  return ok();
}

// In bytes a second, from pinned memory to the GPU.
static status measure_bus(double *speed) {
  enum { SIZE_BYTES = 1 << 28, COPIES = 8 };
  backend *device;
  void *from, *to;
  TRY(cuda_backend_create(0, &device));
  TRY(device->allocate_host(device, SIZE_BYTES, &from));
  TRY(device->allocate(device, SIZE_BYTES, &to));
  for (int i = 0; i < COPIES; i++) {
    double start = clock_seconds();
    device->upload(device, to, from, SIZE_BYTES);
    TRY(backend_finish(device));
    *speed = fmax(*speed, SIZE_BYTES / (clock_seconds() - start));
  }
  device->destroy(device);
  return ok();
}

static size_t bank_bytes(const model_description *whole) {
  size_t total = 0;
  block_matrix_list all = list_block_matrices(whole);
  for (size_t i = 0; i < all.count; i++) {
    if (all.items[i].is_bank) total += matrix_bytes(all.items[i].weights);
  }
  free(all.items);
  return total;
}

static status measure_offload(model_description *whole) {
  double bus_speed = 0;
  TRY(measure_bus(&bus_speed));
  TRY(measure(whole, 0, 1, 0));
  figures resident = found;
  TRY(measure(whole, 0, 1, bank_bytes(whole) / 2));
  double token_bytes = (double)found.fetched_bytes / STEPS;
  printf("all %.2f GB of experts on the GPU: %.3f ms a token\n", 1e-9 * bank_bytes(whole),
         1e3 * resident.step_seconds);
  printf("half of them: %.3f ms, fetching %.1f MB\n", 1e3 * found.step_seconds, 1e-6 * token_bytes);
  printf("the bus, at %.1f GB/s, needs %.3f ms for that\n", 1e-9 * bus_speed,
         1e3 * token_bytes / bus_speed);
  for (int i = 0; i < STEPS; i++) {
    step_output a = found.outputs[i], b = resident.outputs[i];
    if (a.token == b.token && a.logprob == b.logprob) continue;
    return failure(STATUS_INTERNAL, "the results differ at step %d", i);
  }
  puts("the results are the same");
  return ok();
}

static status run(const char *path, const char *mode) {
  checkpoint *source;
  model *opened;
  TRY(checkpoint_open(path, &source));
  TRY(model_open(source, &opened));
  count_reads(&opened->description);
  return (strcmp(mode, "offload") == 0 ? measure_offload : measure_shares)(&opened->description);
}

int main(int argc, char **argv) {
  bool has_mode = argc == 3 && (!strcmp(argv[2], "shares") || !strcmp(argv[2], "offload"));
  status result = has_mode ? run(argv[1], argv[2])
                           : failure(STATUS_INVALID_ARGUMENT, "usage: ranks MODEL shares|offload");
  if (result.code != STATUS_OK) log_error("%s", result.message);
  return result.code != STATUS_OK;
}
