#include "cli/bench/report.h"

#include <inttypes.h>
#include <math.h>

#include "base/numbers.h"
#include "cli/bench/conversation.h"
#include "cli/calls.h"

// The median and the 99th percentile by nearest rank, times `scale`.
static spread spread_of(sample_list *samples, double scale) {
  if (samples->count == 0) return (spread){NAN, NAN};
  qsort(samples->items, samples->count, sizeof(double), compare_doubles);
  return (spread){scale * samples->items[DIVIDE_UP(samples->count, 2) - 1],
                  scale * samples->items[DIVIDE_UP(samples->count * 99, 100) - 1]};
}

static double rate_of(int64_t tokens, double seconds) {
  return seconds > 0 ? tokens / seconds : NAN;
}

load_figures load_figures_of(load_plan plan, load_result *result) {
  return (load_figures){
      .plan = plan,
      .seconds = result->seconds,
      .generated_tokens = result->generated_tokens,
      .cached_tokens = result->cached_tokens,
      .computed_tokens = result->prompt_tokens - result->cached_tokens,
      .first_token_ms = spread_of(&result->first_token_seconds, 1e3),
      .between_tokens_ms = spread_of(&result->between_tokens_seconds, 1e3),
      .stream_rate = spread_of(&result->stream_rates, 1).median,
      .decode_rate = rate_of(result->steady_tokens, result->steady_seconds),
      .output_rate = rate_of(result->generated_tokens, result->seconds),
      .prefill_rate =
          rate_of(result->prompt_tokens - result->cached_tokens, result->prefill_seconds),
  };
}

static void print_spread(const char *name, spread ms) {
  if (!isnan(ms.median)) printf("%-19s %10.2f %10.2f ms\n", name, ms.median, ms.p99);
}

static void print_rate(const char *name, double rate) {
  if (!isnan(rate)) printf("%-19s %10.1f tokens/s\n", name, rate);
}

static void print_load(const load_plan *plan) {
  if (plan->agents.turns) {
    printf("%d agents take %d turns each, up to %" PRId64 " tokens", plan->streams,
           plan->agents.turns, conversation_final_length(plan));
    return;
  }
  printf("%d calls, ", plan->requests);
  if (plan->streams) printf("%d at a time", plan->streams);
  if (plan->rate) printf("%.4g a second", plan->rate);
  printf(", of %d tokens in and %d out", plan->prompt_tokens, plan->max_tokens);
}

void bench_report_print(const bench_report *self) {
  const load_figures *found = &self->figures;
  const load_plan *plan = &found->plan;
  if (self->trials.count) {
    printf("The highest rate within the limits is %.4g calls a second.\n\n", plan->rate);
  }
  printf("%.*s: ", (int)plan->model.len, plan->model.data);
  print_load(plan);
  printf(", in %.2f s\n\n", found->seconds);
  printf("%30s %10s\n", "median", "p99");
  print_spread("first token", found->first_token_ms);
  print_spread("between tokens", found->between_tokens_ms);
  putchar('\n');
  if (plan->agents.turns) {
    printf("%-19s %10.2f a second\n", "turns", plan->requests / found->seconds);
  }
  print_rate("decode, each stream", found->stream_rate);
  print_rate("decode, all streams", found->decode_rate);
  print_rate("output, whole run", found->output_rate);
  print_rate("prefill", found->prefill_rate);
  if (!isnan(self->gain)) printf("%-19s %10.2f tokens a step\n", "gain", self->gain);
  printf("%-19s %10" PRId64 " prompt tokens\n", "cached", found->cached_tokens);
  printf("%-19s %10" PRId64 " prompt tokens\n", "computed", found->computed_tokens);
}

static json_t *spread_json(spread value) {
  return json_pack("{s:o?, s:o?}", "median", json_real(value.median), "p99", json_real(value.p99));
}

// A NULL value, as jansson makes of a NaN, is written as null.
static void put(json_t *object, const char *key, json_t *value) {
  json_object_set_new(object, key, value ? value : json_null());
}

static json_t *figures_json(const load_figures *found) {
  const load_plan *plan = &found->plan;
  json_t *out = json_object();
  put(out, "model", json_stringn((const char *)plan->model.data, plan->model.len));
  put(out, "streams", plan->streams ? json_integer(plan->streams) : NULL);
  put(out, "rate", plan->rate ? json_real(plan->rate) : NULL);
  put(out, "requests", json_integer(plan->requests));
  put(out, "prompt_tokens", json_integer(plan->prompt_tokens));
  put(out, "max_tokens", json_integer(plan->max_tokens));
  put(out, "seed", seed_json(plan->seed));
  put(out, "seconds", json_real(found->seconds));
  put(out, "generated_tokens", json_integer(found->generated_tokens));
  put(out, "cached_tokens", json_integer(found->cached_tokens));
  put(out, "computed_tokens", json_integer(found->computed_tokens));
  if (plan->agents.turns) {
    put(out, "turns_per_second", json_real(plan->requests / found->seconds));
    put(out, "session_tokens", json_integer(conversation_final_length(plan)));
  }
  put(out, "first_token_ms", spread_json(found->first_token_ms));
  put(out, "between_tokens_ms", spread_json(found->between_tokens_ms));
  put(out, "stream_tokens_per_second", json_real(found->stream_rate));
  put(out, "decode_tokens_per_second", json_real(found->decode_rate));
  put(out, "output_tokens_per_second", json_real(found->output_rate));
  put(out, "prefill_tokens_per_second", json_real(found->prefill_rate));
  return out;
}

json_t *bench_report_json(const bench_report *self) {
  json_t *out = figures_json(&self->figures);
  put(out, "gain", json_real(self->gain));
  if (self->trials.count == 0) return out;
  json_t *trials = json_array();
  for (size_t i = 0; i < self->trials.count; i++) {
    json_t *trial = figures_json(&self->trials.items[i].figures);
    put(trial, "met", json_boolean(self->trials.items[i].met));
    json_array_append_new(trials, trial);
  }
  put(out, "trials", trials);
  return out;
}
