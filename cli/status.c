#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "cli/access.h"
#include "cli/calls.h"
#include "cli/command.h"
#include "rpc/cluster.h"

enum { SHORT_FINGERPRINT_BYTES = 8 };

static const char *state_of(const Sheaf__V1__Member *member) {
  if (!member->report) return "down";
  if (member->report->state == WORKER_STATE(DRAINING)) return "draining";
  if (member->report->state != WORKER_STATE(READY)) return "broken";
  return member->problem.len ? "unused" : "ready";
}

// What a server sent, made safe for a terminal and for JSON.
static json_t *printable(byte_string text) {
  char *copy = duplicate(text.data, text.len);
  for (size_t i = 0; i < text.len; i++) copy[i] = iscntrl((unsigned char)copy[i]) ? '?' : copy[i];
  json_t *value = json_string(copy);
  free(copy);
  return value ? value : json_string("?");
}

static json_t *member_json(const Sheaf__V1__Member *member, const char *server) {
  static const worker_report nothing = SHEAF__V1__REPORT__INIT;
  const worker_report *report = member->report ? member->report : &nothing;
  return json_pack(
      "{so ss so so sI sI sI sI sf sI sI sf so}", "address",
      printable(member->address.len ? member->address : byte_string_of(server)), "state",
      state_of(member), "model", printable(report->model), "fingerprint",
      printable(report->fingerprint), "context", (json_int_t)report->context_length, "running",
      (json_int_t)report->running, "max_streams", (json_int_t)report->max_streams, "waiting",
      (json_int_t)report->waiting, "kv_usage", (double)report->kv_usage, "cache_tokens",
      (json_int_t)report->cache_tokens, "host_cache_tokens", (json_int_t)report->host_cache_tokens,
      "prefill_tokens_per_second", isfinite(report->prefill_rate) ? report->prefill_rate : 0.0,
      "problem", printable(member->problem));
}

static const char *text_at(const json_t *row, const char *key) {
  return json_string_value(json_object_get(row, key));
}

static double number_at(const json_t *row, const char *key) {
  return json_number_value(json_object_get(row, key));
}

static int column_width(const json_t *rows, const char *key) {
  size_t width = strlen(key), index;
  const json_t *row;
  json_array_foreach(rows, index, row) width = MAX(width, strlen(text_at(row, key)));
  return (int)width;
}

static void print_table(const json_t *rows, const status_reply *reply) {
  int address_width = column_width(rows, "address"), model_width = column_width(rows, "model");
  printf("%-*s  STATE     %-*s  WEIGHTS     RUNNING  WAITING    KV\n", address_width, "WORKER",
         model_width, "MODEL");
  size_t index, ready = 0;
  const json_t *row;
  json_array_foreach(rows, index, row) {
    printf("%-*s  %-8s", address_width, text_at(row, "address"), text_at(row, "state"));
    if (reply->members[index]->report) {
      printf("  %-*s  %-8.*s  %4.0f/%-4.0f  %7.0f  %3.0f%%", model_width, text_at(row, "model"),
             SHORT_FINGERPRINT_BYTES, text_at(row, "fingerprint"), number_at(row, "running"),
             number_at(row, "max_streams"), number_at(row, "waiting"),
             100 * number_at(row, "kv_usage"));
    }
    const char *problem = text_at(row, "problem");
    printf("%s%s\n", *problem ? "  " : "", problem);
    ready += strcmp(text_at(row, "state"), "ready") == 0;
  }
  printf("\nready: %zu of %zu   streams waiting to move: %u   failovers: %" PRIu64 "\n", ready,
         reply->n_members, reply->moving_streams, reply->failovers);
}

static status show(const settings *asked, service *client) {
  Sheaf__V1__StatusRequest request = SHEAF__V1__STATUS_REQUEST__INIT;
  message *received;
  TRY(with_context(call_unary(client, &cluster_status, &request.base, &received), "%s",
                   asked->server));
  const status_reply *reply = (status_reply *)received;
  json_t *rows = json_array();
  for (size_t i = 0; i < reply->n_members; i++) {
    json_array_append_new(rows, member_json(reply->members[i], asked->server));
  }
  if (asked->json) {
    print_json(json_pack("{sO sI sI}", "workers", rows, "moving_streams",
                         (json_int_t)reply->moving_streams, "failovers",
                         (json_int_t)reply->failovers));
  } else {
    print_table(rows, reply);
  }
  json_decref(rows);
  message_free(received);
  return ok();
}

static status run_status(const settings *asked) {
  loop *owner = loop_create();
  service *client = NULL;
  status result = open_client(asked, owner, asked->server, &client);
  if (result.code == STATUS_OK) result = show(asked, client);
  client_destroy(client);
  loop_destroy(owner);
  return result;
}

const command status_command = {
    .name = "status",
    .summary = "Show a coordinator's workers and their load",
    .example = "--server 127.0.0.1:50051",
    .groups = OPTIONS_STATUS,
    .run = run_status,
};
