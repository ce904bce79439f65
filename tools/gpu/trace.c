// Times steps of a model, and lists each kind of stage's time beside the bytes that it must read.
//
//     trace MODEL [--draft DRAFTER] [--ranks RANKS [--layers LAYERS]] STEP...
//
// A STEP is STREAMS, for a decode step at a context of 1,024; STREAMSxROWS, for one that verifies
// drafts; tSTREAMS, for one that samples with a top-p of 0.9; dSTREAMSxROWS, for one that verifies
// the drafter's and makes the next; pTOKENS, for a prompt; or iROWSxCOLUMNS, for the vision tower
// on an image of so many tokens. A decode step may end in @CONTEXT. Tokens are random, and the
// context's keys and values are zeros, unless an indexer ranks them. Experts count as evenly
// chosen.
//
// With RANKS it runs the first rank's share, without the collectives. LAYERS then lengthens the
// model by repeating its last layer.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "cuda/cuda.h"
#include "model/drafters/drafters.h"
#include "model/families/towers.h"
#include "model/model.h"
#include "model/run/runner.h"
#include "model/sampling/formulas.h"
#include "tools/gpu/lone_rank.h"
#include "tools/gpu/stage_times.h"

enum { CONTEXT = 1024, PROMPT_LIMIT = 8192, STREAM_LIMIT = 256, WARM_UP = 3 };
enum { TOKEN_LIMIT = 1 << 20 };  // in all contexts together
enum { STATE_PAGES = 1024 };     // the most that one stream's recurrent state may take
static const char USAGE[] =
    "usage: trace MODEL [--draft DRAFTER] [--ranks RANKS [--layers LAYERS]] STEP...";
static const double TIMED_SECONDS = 0.1;

// Each step that drafts moves its streams on by a token, so they need pages for so many more.
enum { TIMED_STEP_LIMIT = 64, DRAFTING_SLACK = 96 };

typedef struct {
  int streams;
  int rows;  // of each
  int position;
  bool top_p;
  bool drafts;
  step_encoding image;  // in place of all that
} step_size;

// Stages that differ only in their layer.
typedef struct {
  char name[64];
  int count;
  double seconds;
  double size_bytes;
} stage_kind;

static backend plain;
static int ranks = 1;
static const any_op *latest_ops;
static int latest_count;

static void run_and_keep(backend *device, const any_op *ops, int count, uint64_t graph_key) {
  plain.run(device, latest_ops = lone_rank_stand_in(ops, count), latest_count = count, graph_key);
}

static status allocate_zeroed(backend *device, size_t size_bytes, void **out) {
  TRY(plain.allocate(device, size_bytes, out));
  device->fill(device, *out, 0, size_bytes);
  return ok();
}

// Gives each stream pages of its own for the positions that it sees.
static void fill_tables(int32_t *tables, const pool_shape *pool, step_size size, int own_pages) {
  for (int stream = 0, next = 0; stream < size.streams; stream++) {
    for (int i = first_page_seen(size.position, pool->window); i < own_pages; i++) {
      tables[stream * own_pages + i] = next++ % pool->page_count;
    }
  }
}

static void submit_image(runner *loaded, step_encoding image) {
  enum { MOST_TOKEN_BYTES = 3 * 48 * 48 };
  int tokens = image.rows * image.columns;
  image.piece_count = image_piece_count(&runner_get_capacity(loaded)->images, tokens);
  image.pixels = allocate(tokens, MOST_TOKEN_BYTES);
  runner_submit(loaded, &(step){.encoding_count = 1, .encodings = &image});
  free((void *)image.pixels);
}

static void submit(runner *loaded, step_size size) {
  if (size.image.rows) {
    submit_image(loaded, size.image);
    return;
  }
  static int32_t pages[POOL_LIMIT][2 * TOKEN_LIMIT / PAGE_TOKENS], tokens[PROMPT_LIMIT];
  static int32_t state_tables[STREAM_LIMIT * STATE_PAGES];
  static step_sequence sequences[STREAM_LIMIT];
  static uint64_t drawn;
  const runner_capacity *capacity = runner_get_capacity(loaded);
  int slack = size.drafts ? DRAFTING_SLACK : 0;
  int own_pages =
      DIVIDE_UP(size.position + slack + size.rows + draft_reach(capacity, size.drafts * size.rows),
                PAGE_TOKENS);
  for (int i = 0; i < capacity->pool_count; i++) {
    fill_tables(pages[i], &capacity->pools[i], size, own_pages);
  }
  for (int i = 0; i < size.streams * size.rows; i++) {
    tokens[i] = (int32_t)(scramble(++drawn) %
                          (capacity->vocabulary / ranks));  // the first rank embeds them
  }
  for (int s = 0; s < size.streams; s++) {
    int32_t *states = state_tables + s * capacity->state_pages;
    for (int i = 0; i < capacity->state_pages; i++) {
      states[i] =
          capacity->pools[capacity->state_pool].page_count - 1 - s * capacity->state_pages - i;
    }
    int outputs = size.rows <= DECODE_ROW_LIMIT && size.position ? size.rows : 1;
    sequences[s] = (step_sequence){
        .slot = s,
        .position = size.position,
        .position_slack = slack,
        .token_count = size.rows,
        .kind = size.drafts ? ROWS_DECODE : ROWS_PREFILL,
        .tokens = tokens + s * size.rows,
        .first_output = size.rows - outputs,
        .output_count = outputs,
        .targets = outputs > 1 && !size.drafts ? tokens : NULL,
        .sampling = {drawn + s, size.top_p ? 1 : 0, 0, size.top_p ? 0.9F : 1,
                     .repetition_penalty = 1},
        .ignores_logprob = true,
        .states = {.from = states, .to = states},
    };
    for (int i = 0; i < POOL_LIMIT; i++) sequences[s].pages[i] = pages[i] + s * own_pages;
  }
  runner_submit(loaded, &(step){size.streams, .sequences = sequences,
                                .draft_count = size.drafts ? size.rows - 1 : 0});
}

// The host stays a step ahead, as in a server.
static status time_steps(runner *loaded, step_size size, double *seconds) {
  const step_output *outputs;
  double start = 0;
  int steps = -WARM_UP;

  // A recurrent state knows its position, so it must really be brought there.
  for (int at = 0; runner_get_capacity(loaded)->state_pages && at < size.position;
       at += PAGE_TOKENS) {
    submit(loaded, (step_size){size.streams, PAGE_TOKENS, .position = at});
    TRY(runner_collect(loaded, &outputs));
  }

  // A step of one row puts the cursors at the context's end.
  submit(loaded, size.drafts ? (step_size){size.streams, 1, .position = size.position} : size);
  for (; steps < 2 || (clock_seconds() < start + TIMED_SECONDS && steps < TIMED_STEP_LIMIT);
       steps++) {
    if (steps == 0) start = clock_seconds();
    submit(loaded, size);
    TRY(runner_collect(loaded, &outputs));
    if (size.streams && outputs->token == TOKEN_FAILED)
      return failure(STATUS_INTERNAL, "a logit is not finite");
  }
  *seconds = (clock_seconds() - start) / steps;
  return runner_collect(loaded, &outputs);
}

static stage_kind describe(const any_op *op, step_size size) {
#define NAME(KIND, name) #name,
  static const char *const names[] = {FOR_EACH_OP(NAME)};
  stage_kind kind = {.count = 1};
  snprintf(kind.name, sizeof kind.name, "%s", names[op->kind]);
  if (op->kind == OP_LINEAR) {
    const matrix *weights = op->linear.matrix;
    const routing_spec *routing = op->linear.routes.routing;
    double unchosen =
        routing ? pow(1 - (double)routing->top_k / routing->experts, op->linear.rows) : 0;
    snprintf(kind.name, sizeof kind.name, "%s %d x %d", routing ? "experts" : "product",
             weights->rows, weights->columns);
    kind.size_bytes = (1 - unchosen) * (double)matrix_bytes(weights);
  } else if (op->kind == OP_ATTEND) {
    const attention_spec *spec = op->attend.spec;
    int keys = MIN(size.position + size.rows, spec->window ? spec->window : INT32_MAX);
    snprintf(kind.name, sizeof kind.name, "attention %d, %s%s", spec->head_size,
             spec->window ? "sliding" : "global", spec->shares_kv ? ", shared" : "");
    kind.size_bytes =
        2.0 * CUDA_OPERAND_BYTES * size.streams * keys * spec->kv_heads * spec->head_size;
  } else if (op->kind == OP_LATENT_ATTEND) {
    const latent_spec *spec = op->latent_attend.layer.spec;
    int keys =
        MIN(size.position + size.rows, spec->indexer.top_k ? spec->indexer.top_k : INT32_MAX);
    kind.size_bytes =
        (double)CUDA_OPERAND_BYTES * size.streams * keys * latent_key_size(spec) / spec->ranks;
  }
  return kind;
}

static stage_kind describe_stage(const stage_time *stage, step_size size) {
  stage_kind kind = describe(stage->op, size);
  size_t others = 0;
  for (; others < COUNT_OF(stage->others) && stage->others[others]; others++) {
    kind.size_bytes += describe(stage->others[others], size).size_bytes;
  }
  size_t length = strlen(kind.name);
  if (others) snprintf(kind.name + length, sizeof kind.name - length, " and %zu more", others);
  return kind;
}

static void print_stages(backend *device, step_size size) {
  stage_time *times = NEW_ARRAY(stage_time, latest_count);
  stage_kind *kinds = NEW_ARRAY(stage_kind, latest_count);
  int stages = time_stages(device, latest_ops, latest_count, times), kind_count = 0;
  for (const stage_time *stage = times; stage < times + stages; stage++) {
    stage_kind own = describe_stage(stage, size), *same = kinds;
    while (same < kinds + kind_count && strcmp(same->name, own.name) != 0) same++;
    if (same == kinds + kind_count) memcpy(kinds[kind_count++].name, own.name, sizeof own.name);
    same->count++;
    same->seconds += stage->seconds;
    same->size_bytes += own.size_bytes;
  }
  for (const stage_kind *kind = kinds; kind < kinds + kind_count; kind++) {
    printf("  %-30s %3d x %8.1f us = %7.3f ms", kind->name, kind->count,
           1e6 * kind->seconds / kind->count, 1e3 * kind->seconds);
    if (kind->size_bytes) {
      printf(" %8.1f MB %5.0f GB/s", 1e-6 * kind->size_bytes / kind->count,
             1e-9 * kind->size_bytes / kind->seconds);
    }
    putchar('\n');
  }
  free(times);
  free(kinds);
}

static status read_size(const char *text, step_size *size) {
  char *rest;
  if (*text == 'i') {
    long rows = strtol(text + 1, &rest, 10),
         columns = *rest == 'x' ? strtol(rest + 1, &rest, 10) : 0;
    *size = (step_size){.image = {(int)rows, .columns = (int)columns}};
    if (!*rest && MIN(rows, columns) > 0 && MAX(rows, columns) <= PROMPT_LIMIT) return ok();
  }
  bool is_prompt = *text == 'p', top_p = *text == 't', drafts = *text == 'd';
  long first = strtol(text + (is_prompt || top_p || drafts), &rest, 10),
       rows = *rest == 'x' ? strtol(rest + 1, &rest, 10) : 1;
  long context = *rest == '@' && !is_prompt ? strtol(rest + 1, &rest, 10) : CONTEXT;
  if (*rest || context < 1 || context > TOKEN_LIMIT / MAX(is_prompt ? 1 : first, 1) || first < 1 ||
      first > (is_prompt ? PROMPT_LIMIT : STREAM_LIMIT) || rows < 1 || rows > DECODE_ROW_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "%s is not a step such as 64, 8x5, d8x5, t1, 1@65536, p8192 or i12x22", text);
  }
  *size = is_prompt ? (step_size){1, (int)first, .position = 0}
                    : (step_size){(int)first, (int)rows, (int)context, top_p, .drafts = drafts};
  return ok();
}

// With zeros an indexer's scores would all be equal, and it would choose neighbouring tokens.
static status randomize_indexed_caches(backend *device, runner *loaded) {
  const step_output *outputs;
  submit(loaded, (step_size){1, 1, .position = 0});
  TRY(runner_collect(loaded, &outputs));
  uint16_t *noise = NULL;
  for (const any_op *op = latest_ops; op < latest_ops + latest_count; op++) {
    if (op->kind != OP_LATENT_INDEX) continue;
    latent_layer layer = op->latent_index.layer;
    size_t count = (size_t)runner_get_capacity(loaded)->pools[layer.pool].page_count *
                   latent_page_slots(layer.spec->ranks) * latent_entry_size(layer.spec);
    if (!noise) {
      TRY(device->allocate_host(device, count * sizeof *noise, (void **)&noise));
      // BF16 of either sign, from 0.5 to 2.
      for (size_t i = 0; i < count; i++) noise[i] = 0x3f00 | (scramble(i) & 0x80ff);
    }
    device->upload(device, layer.cache, noise, count * sizeof *noise);
  }
  return ok();
}

static status run(const char *path, char **steps, int step_count) {
  checkpoint *source;
  model *opened;
  backend *device;
  runner *loaded;
  TRY(checkpoint_open(path, &source));
  TRY(model_open(source, &opened));
  runner_parts parts = {0};
  image_processor images;
  if (image_processor_read(source, NULL, 0, &images).code == STATUS_OK && images.sizing) {
    TRY(tower_open(source, source, &opened->description, &images, &parts.tower));
  }
  for (; step_count > 2 && **steps == '-'; steps += 2, step_count -= 2) {
    int number = (int)strtol(steps[1], NULL, 10);
    if (!strcmp(*steps, "--draft")) {
      TRY(checkpoint_open(steps[1], &source));
      TRY(drafter_open((drafter_source){source, .target = &opened->description}, &parts.drafter));
    } else if (!strcmp(*steps, "--ranks") && number > 1) {
      ranks = number;
    } else if (!strcmp(*steps, "--layers") && number > 0 && ranks > 1) {
      repeat_last_layer(&opened->description, number);
    } else {
      return failure(STATUS_INVALID_ARGUMENT, "%s", USAGE);
    }
  }
  lone_rank first_rank = lone_rank_of(0, ranks);
  if (ranks > 1) parts.peers = &first_rank.peers;
  step_size size = {0};
  int context = PROMPT_LIMIT, kv_tokens = STREAM_LIMIT * (CONTEXT + DRAFTING_SLACK + PAGE_TOKENS);
  for (int i = 0; i < step_count; i++) {
    TRY(read_size(steps[i], &size));
    int length = size.position + DRAFTING_SLACK + PAGE_TOKENS;
    context = MAX(context, length), kv_tokens = MAX(kv_tokens, size.streams * length);
  }
  TRY(cuda_backend_create(0, &device));
  plain = *device;
  device->run = run_and_keep;
  device->allocate = allocate_zeroed;
  runner_options options = {STREAM_LIMIT, context, PROMPT_LIMIT, .kv_tokens = kv_tokens,
                            .forced_gain = parts.drafter ? 1 : 0};
  TRY(runner_create_with(device, &opened->description, &parts, &options, &loaded));
  if (runner_get_capacity(loaded)->state_pages > STATE_PAGES) {
    return failure(STATUS_UNIMPLEMENTED, "the model's recurrent state is too large to trace");
  }
  TRY(randomize_indexed_caches(device, loaded));

  // CUPTI slows all later launches, so every step is timed before any is traced.
  for (int i = 0; i < 2 * step_count; i++) {
    double seconds = 0;
    TRY(read_size(steps[i % step_count], &size));
    if (size.drafts && size.rows > 1 + runner_get_capacity(loaded)->draft_limit) {
      return failure(STATUS_INVALID_ARGUMENT, "%s needs a --draft that makes as many", steps[i]);
    }
    if (size.image.rows * size.image.columns > runner_get_capacity(loaded)->images.token_limit) {
      return failure(STATUS_INVALID_ARGUMENT, "the model takes no image of %s", steps[i]);
    }
    TRY(time_steps(loaded, size, &seconds));
    if (i < step_count) {
      printf("%s: %.3f ms\n", steps[i], 1e3 * seconds);
    } else {
      printf("\n%s, by stage\n", steps[i % step_count]);
      print_stages(device, size);
    }
  }
  return backend_finish(device);
}

int main(int argc, char **argv) {
  status result =
      argc > 2 ? run(argv[1], argv + 2, argc - 2) : failure(STATUS_INVALID_ARGUMENT, "%s", USAGE);
  if (result.code != STATUS_OK) log_error("%s", result.message);
  return result.code != STATUS_OK;
}
