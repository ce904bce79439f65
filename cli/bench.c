// Connects `sheaf bench` to what it measures: a server, a URL, or a model loaded here.

#include <math.h>

#include "base/numbers.h"
#include "cli/access.h"
#include "cli/bench/method.h"
#include "cli/bench/openai_client.h"
#include "cli/calls.h"
#include "cli/command.h"
#include "cli/stack.h"
#include "front/api/routes.h"
#include "front/http/server.h"
#include "model/state/kv_plan.h"
#include "rpc/auth/pem.h"
#include "rpc/grpc/server.h"
#include "worker/engine.h"

static status measure(const settings *asked, service *client, const Sheaf__V1__Model *model,
                      const stack_facts *local) {
  bench_report report = {0};
  collective_time timed = local ? local->collectives : (collective_time){0};
  status result = bench_measure(client, asked, model, &report);
  report.gain = local ? engine_get_load(local->engine).gain : NAN;
  if (result.code == STATUS_OK && asked->json) {
    json_t *out = bench_report_json(&report);
    if (local) {
      json_object_set_new(out, "device", json_string(local->device));
      json_object_set_new(out, "load_seconds", json_real(local->load_seconds));
    }
    if (timed.calls) {
      json_object_set_new(out, "collectives",
                          json_pack("{si sf}", "calls", timed.calls, "ms", 1e3 * timed.seconds));
    }
    print_json(out);
  } else if (result.code == STATUS_OK) {
    bench_report_print(&report);
    if (timed.calls) {
      printf("%-19s %10.3f ms in one stream's step, for %d calls\n", "collectives",
             1e3 * timed.seconds, timed.calls);
    }
  }
  free(report.trials.items);
  return result;
}

// The model that --model names, or else the first: a server may accept a name that it does not
// list.
static const Sheaf__V1__Model *choose_model(const settings *asked, const list_models_reply *list) {
  for (size_t i = 0; asked->remote_model && i < list->n_models; i++) {
    if (byte_string_equals(list->models[i]->name, asked->remote_model)) return list->models[i];
  }
  return list->n_models ? list->models[0] : NULL;
}

// `local` is NULL with --server or --url.
static status bench_model(const settings *asked, service *client, const stack_facts *local) {
  list_models_request request = SHEAF__V1__LIST_MODELS_REQUEST__INIT;
  message *received;
  TRY(call_unary(client, &inference_list_models, &request.base, &received));
  const Sheaf__V1__Model *model = choose_model(asked, (const list_models_reply *)received);
  status result = model && model->vocabulary_size
                      ? measure(asked, client, model, local)
                      : failure(STATUS_NOT_FOUND, "the server has no model");
  message_free(received);
  return result;
}

static status bench_server(const settings *asked, const char *address, const stack_facts *local) {
  loop *client_loop = loop_create();
  service *client = NULL;
  status result = open_client(local ? &(settings){0} : asked, client_loop, address, &client);
  if (result.code == STATUS_OK) result = bench_model(asked, client, local);
  client_destroy(client);
  loop_destroy(client_loop);
  return result;
}

enum { AUTHORITY, CERTIFICATE, PRIVATE_KEY, PEM_COUNT };

static status read_secrets(const settings *asked, secret_file pems[PEM_COUNT], char **key) {
  for (int i = 0; i < PEM_COUNT; i++) TRY(secret_file_read(&pems[i]));
  TRY(pem_check_authority(&pems[AUTHORITY]));
  TRY(pem_check_pair(&pems[CERTIFICATE], &pems[PRIVATE_KEY]));
  return asked->api_key_file ? secret_read_value(asked->api_key_file, key) : ok();
}

static status bench_url(const settings *asked, const char *url, const stack_facts *local) {
  secret_file pems[PEM_COUNT] = {
      {.path = asked->tls_ca}, {.path = asked->tls_client_cert}, {.path = asked->tls_client_key}};
  char *key = NULL;
  status result = read_secrets(asked, pems, &key);
  if (result.code == STATUS_OK) {
    openai_options options = {url, key, pems[AUTHORITY].text, pems[CERTIFICATE].text,
                              pems[PRIVATE_KEY].text};
    loop *client_loop = loop_create();
    service *client = openai_client_create(client_loop, &options);
    result = bench_model(asked, client, local);
    openai_client_destroy(client);
    loop_destroy(client_loop);
  }
  for (int i = 0; i < PEM_COUNT; i++) secret_file_deinit(&pems[i]);
  free(key);
  return result;
}

static status bench_through_http(const settings *asked, const stack_facts *facts, service *top) {
  http_options options = {
      .address = "127.0.0.1:0", .stall_seconds = SERVER_STALL_SECONDS, .routes = api_routes};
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
  int streams = MAX(asked.streams, asked.agents);
  if (!asked.max_streams && streams > LEAST_USUAL_SLOTS) asked.max_streams = streams;
  loop *server_loop = loop_create();
  stack *loaded;
  status result = stack_open(
      &asked, (stack_options){.tokenizer = true, .fingerprint = true, .times_collectives = true},
      &loaded);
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
    .check = bench_check_options,
    .run = run_bench,
};
