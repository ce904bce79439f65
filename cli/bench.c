#include <inttypes.h>
#include <math.h>
#include <sys/random.h>

#include "base/log.h"
#include "base/numbers.h"
#include "cli/access.h"
#include "cli/calls.h"
#include "cli/load_test.h"
#include "cli/openai_client.h"
#include "cli/options.h"
#include "cli/stack.h"
#include "coordinator/http/server.h"
#include "rpc/secret_file.h"
#include "rpc/server.h"

enum { REQUESTS_PER_STREAM = 4, WARM_UP_TOKENS = 16 };

typedef struct {
  const settings *asked;
  const stack_facts *local;  // NULL with --server or --url
  const Sheaf__V1__Model *model;
  load_plan plan;
  load_result result;
} bench;

static int compare_doubles(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

typedef struct {
  double median, p99;
} spread;

// By nearest rank, times `scale`. NaN if there are no samples.
static spread spread_of(sample_list *samples, double scale) {
  if (samples->count == 0) return (spread){NAN, NAN};
  qsort(samples->items, samples->count, sizeof(double), compare_doubles);
  return (spread){scale * samples->items[DIVIDE_UP(samples->count, 2) - 1],
                  scale * samples->items[DIVIDE_UP(samples->count * 99, 100) - 1]};
}

typedef struct {
  spread first_token_ms, between_tokens_ms;
  double stream_rate, total_rate, prefill_rate;
} figures;

static figures figures_of(load_result *result) {
  return (figures){
      .first_token_ms = spread_of(&result->first_token_seconds, 1e3),
      .between_tokens_ms = spread_of(&result->between_tokens_seconds, 1e3),
      .stream_rate = spread_of(&result->stream_rates, 1).median,
      .total_rate = result->generated_tokens / result->seconds,
      .prefill_rate = (result->prompt_tokens - result->cached_tokens) / result->prefill_seconds,
  };
}

static void print_table(const bench *self, const figures *found) {
  printf("%.*s: %d calls, %d at a time, of %d tokens in and %d out, in %.2f s\n\n",
         (int)self->plan.model.len, self->plan.model.data, self->plan.requests,
         self->asked->streams, self->asked->prompt_tokens, self->plan.max_tokens,
         self->result.seconds);
  printf("                        median        p99\n");
  printf("first token         %10.2f %10.2f ms\n", found->first_token_ms.median,
         found->first_token_ms.p99);
  printf("between tokens      %10.2f %10.2f ms\n\n", found->between_tokens_ms.median,
         found->between_tokens_ms.p99);
  printf("decode, each stream %10.1f tokens/s\n", found->stream_rate);
  printf("output, all streams %10.1f tokens/s\n", found->total_rate);
  printf("prefill             %10.1f tokens/s (%" PRId64 " tokens were cached)\n",
         found->prefill_rate, self->result.cached_tokens);
}

static json_t *spread_json(spread value) {
  return json_pack("{s:o?, s:o?}", "median", json_real(value.median), "p99", json_real(value.p99));
}

// A NULL value, as jansson makes of a NaN, is written as null.
static void put(json_t *object, const char *key, json_t *value) {
  json_object_set_new(object, key, value ? value : json_null());
}

static void print_as_json(const bench *self, const figures *found) {
  json_t *out = json_object();
  put(out, "model", json_stringn((const char *)self->plan.model.data, self->plan.model.len));
  if (self->local) {
    put(out, "device", json_string(self->local->device));
    put(out, "load_seconds", json_real(self->local->load_seconds));
  }
  put(out, "streams", json_integer(self->asked->streams));
  put(out, "requests", json_integer(self->plan.requests));
  put(out, "prompt_tokens", json_integer(self->asked->prompt_tokens));
  put(out, "max_tokens", json_integer(self->plan.max_tokens));
  put(out, "seed", seed_json(self->plan.seed));
  put(out, "seconds", json_real(self->result.seconds));
  put(out, "generated_tokens", json_integer(self->result.generated_tokens));
  put(out, "cached_tokens", json_integer(self->result.cached_tokens));
  put(out, "first_token_ms", spread_json(found->first_token_ms));
  put(out, "between_tokens_ms", spread_json(found->between_tokens_ms));
  put(out, "stream_tokens_per_second", json_real(found->stream_rate));
  put(out, "output_tokens_per_second", json_real(found->total_rate));
  put(out, "prefill_tokens_per_second", json_real(found->prefill_rate));
  print_json(out);
}

static uint32_t random_seed(void) {
  uint32_t seed = 0;
  return getrandom(&seed, sizeof seed, 0) > 0 ? seed : 0;
}

// Lets the connection, the device's clocks and its recorded graphs settle.
static status warm_up(const bench *self, service *client) {
  load_plan plan = self->plan;
  plan.requests = MIN(plan.requests, self->asked->streams);
  plan.max_tokens = MIN(plan.max_tokens, WARM_UP_TOKENS);
  plan.seed = random_seed();
  log_info("warming up");
  load_result unused;
  status result = load_test_run(client, self->asked, plan, &unused);
  load_result_deinit(&unused);
  return result;
}

static status measure(bench *self, service *client) {
  const settings *asked = self->asked;
  if ((uint32_t)(asked->prompt_tokens + asked->max_tokens) > self->model->context_length) {
    return failure(STATUS_OUT_OF_RANGE,
                   "--prompt-tokens %d and --max-tokens %d are more than the context of %u",
                   asked->prompt_tokens, asked->max_tokens, self->model->context_length);
  }
  self->plan = (load_plan){
      .requests = asked->requests ? asked->requests : REQUESTS_PER_STREAM * asked->streams,
      .max_tokens = asked->max_tokens,
      .model = asked->remote_model ? byte_string_of(asked->remote_model) : self->model->name,
      .vocabulary_size = self->model->vocabulary_size,
      .seed = settings_has(asked, &asked->seed) ? asked->seed : random_seed(),
  };
  TRY(warm_up(self, client));
  log_info("measuring, with --seed %" PRIu64, self->plan.seed);
  TRY(load_test_run(client, asked, self->plan, &self->result));
  figures found = figures_of(&self->result);
  (asked->json ? print_as_json : print_table)(self, &found);
  return ok();
}

static status bench_first_model(bench *self, service *client) {
  list_models_request request = SHEAF__V1__LIST_MODELS_REQUEST__INIT;
  message *received;
  TRY(call_unary(client, &inference_list_models, &request.base, &received));
  const list_models_reply *reply = (const list_models_reply *)received;
  self->model = reply->n_models ? reply->models[0] : NULL;
  status result = self->model && self->model->vocabulary_size
                      ? measure(self, client)
                      : failure(STATUS_NOT_FOUND, "the server has no model");
  message_free(received);
  return result;
}

static status bench_server(const settings *asked, const char *address, const stack_facts *local) {
  loop *client_loop = loop_create();
  service *client = NULL;
  status result = open_client(local ? &(settings){0} : asked, client_loop, address, &client);
  bench self = {.asked = asked, .local = local};
  if (result.code == STATUS_OK) result = bench_first_model(&self, client);
  load_result_deinit(&self.result);
  client_destroy(client);
  loop_destroy(client_loop);
  return result;
}

static status read_key(const char *path, char **out) {
  secret_file file = {.path = path};
  TRY(secret_file_read(&file));
  const char *start = file.text + strspn(file.text, " \t\r\n");
  *out = duplicate(start, strcspn(start, " \t\r\n"));
  secret_file_deinit(&file);
  return ok();
}

static status bench_url(const settings *asked, const char *url, const stack_facts *local) {
  char *key = NULL;
  if (asked->api_key_file) TRY(read_key(asked->api_key_file, &key));
  openai_options options = {url, key, asked->tls_ca, asked->tls_client_cert, asked->tls_client_key};
  loop *client_loop = loop_create();
  service *client = openai_client_create(client_loop, &options);
  bench self = {.asked = asked, .local = local};
  status result = bench_first_model(&self, client);
  load_result_deinit(&self.result);
  openai_client_destroy(client);
  loop_destroy(client_loop);
  free(key);
  return result;
}

static status bench_through_http(const settings *asked, const stack_facts *facts, service *top) {
  http_options options = {.address = "127.0.0.1:0", .stall_seconds = SERVER_STALL_SECONDS};
  TRY(guard_create(&(guard_options){0}, &options.guard));
  http_server *local = NULL;
  status result = http_server_create(&options, top, &local);
  if (result.code == STATUS_OK) {
    char *url = format_string("http://127.0.0.1:%d", http_server_port(local));
    result = bench_url(asked, url, facts);
    free(url);
  }
  http_server_destroy(local);
  guard_destroy(options.guard);
  return result;
}

static status bench_through_loopback(const settings *asked, stack *loaded, loop *server_loop) {
  service *top;
  TRY(stack_start(loaded, server_loop, &top));
  if (asked->over_http) return bench_through_http(asked, stack_get_facts(loaded), top);
  server *local;
  TRY(server_create(
      &(server_options){.address = "127.0.0.1:0", .stall_seconds = SERVER_STALL_SECONDS}, top,
      &local));
  char *address = format_string("127.0.0.1:%d", server_port(local));
  status result = bench_server(asked, address, stack_get_facts(loaded));
  free(address);
  server_destroy(local, 0);
  return result;
}

static status run_bench(const settings *given) {
  if (given->url) return bench_url(given, given->url, NULL);
  if (given->server) return bench_server(given, given->server, NULL);
  settings asked = *given;
  if (!settings_has(given, &given->max_streams)) {
    asked.max_streams = MAX(asked.max_streams, asked.streams);
  }
  loop *server_loop = loop_create();
  stack *loaded;
  status result =
      stack_open(&asked, (stack_options){.tokenizer = true, .fingerprint = true}, &loaded);
  if (result.code == STATUS_OK) result = bench_through_loopback(&asked, loaded, server_loop);
  stack_destroy(loaded);
  loop_destroy(server_loop);
  return result;
}

const command bench_command = {
    .name = "bench",
    .summary = "Measure latency and throughput at a client, over gRPC or HTTP",
    .example = EXAMPLE_MODEL " --streams 8 --prompt-tokens 128 --max-tokens 64",
    .groups =
        OPTIONS_LOADING | OPTIONS_BATCHING | OPTIONS_CLIENT | OPTIONS_SAMPLING | OPTIONS_BENCH,
    .run = run_bench,
};
