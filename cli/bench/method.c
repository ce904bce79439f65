#include "cli/bench/method.h"

#include <inttypes.h>
#include <math.h>

#include "base/log.h"
#include "base/numbers.h"
#include "base/random.h"
#include "cli/bench/conversation.h"

enum { REQUESTS_PER_STREAM = 4, ARRIVAL_LIMIT = 1 << 24 };

// The warm-up's prompt tokens over all streams, and the tokens that each generates.
enum { WARM_UP_PROMPT_TOKENS = 8192, WARM_UP_TOKENS = 16 };

// A search ends once the lowest rate that missed the limits is within this factor of the highest
// that met them.
static const double SEARCH_PRECISION = 1.1;

static status check_agent_options(const settings *asked, bool open) {
  if (asked->agents &&
      (open || settings_has(asked, &asked->streams) || asked->requests || asked->prefilled)) {
    return failure(
        STATUS_INVALID_ARGUMENT,
        "--agents is a load of its own, with no --streams, --requests, --prefilled or rate");
  }
  const void *fields[] = {&asked->turns, &asked->turn_tokens, &asked->shared_tokens, &asked->pause};
  for (size_t i = 0; !asked->agents && i < COUNT_OF(fields); i++) {
    if (!settings_has(asked, fields[i])) continue;
    return failure(STATUS_INVALID_ARGUMENT,
                   "--turns, --turn-tokens, --shared-tokens and --pause need --agents");
  }
  if ((int64_t)asked->agents * asked->turns <= ARRIVAL_LIMIT) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "--agents times --turns may be at most %d",
                 ARRIVAL_LIMIT);
}

status bench_check_options(const settings *asked) {
  bool open = asked->rate || asked->first_token_ms;
  TRY(check_agent_options(asked, open));
  if (open && (settings_has(asked, &asked->streams) || asked->requests || asked->prefilled)) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "--streams, --requests and --prefilled are not for a rate; use --duration");
  }
  if (!open && settings_has(asked, &asked->duration)) {
    return failure(STATUS_INVALID_ARGUMENT, "--duration needs --rate or --first-token-ms");
  }
  if (asked->between_tokens_ms && !asked->first_token_ms) {
    return failure(STATUS_INVALID_ARGUMENT, "--between-tokens-ms needs --first-token-ms");
  }
  if (asked->forced_gain && !asked->model) {
    return failure(STATUS_INVALID_ARGUMENT, "--forced-gain needs MODEL: no server can force one");
  }
  if (asked->prefilled && asked->requests) {
    return failure(STATUS_INVALID_ARGUMENT, "--prefilled makes one call a stream: drop --requests");
  }
  return ok();
}

static status run(service *client, const settings *asked, load_plan plan, load_figures *out) {
  load_result result;
  status outcome = load_run(client, asked, plan, &result);
  *out = load_figures_of(plan, &result);
  load_result_deinit(&result);
  return outcome;
}

// Lets the connection, the device's clocks and its recorded graphs settle.
static status warm_up(service *client, const settings *asked, load_plan plan) {
  plan.requests = plan.streams;
  plan.prompt_tokens = MIN(plan.prompt_tokens, DIVIDE_UP(WARM_UP_PROMPT_TOKENS, plan.streams));
  plan.max_tokens = MIN(plan.max_tokens, WARM_UP_TOKENS);
  plan.seed = secret_bits();
  log_info("warming up");
  return run(client, asked, plan, &(load_figures){0});
}

static status prefill(service *client, const settings *asked, load_plan plan) {
  plan.max_tokens = 1;
  log_info("prefilling");
  return run(client, asked, plan, &(load_figures){0});
}

// The server first computes each session's opening prompt, which is not measured.
static status run_agents(service *client, const settings *asked, load_plan plan, uint32_t context,
                         load_figures *out) {
  plan.agents = (agent_plan){asked->turns, asked->shared_tokens, asked->turn_tokens, asked->pause};
  if (conversation_final_length(&plan) > context) {
    return failure(STATUS_OUT_OF_RANGE,
                   "each session would reach %" PRId64 " tokens, more than the context of %u",
                   conversation_final_length(&plan), context);
  }
  load_plan opening = plan;
  opening.agents = (agent_plan){.turns = 1, .shared_tokens = asked->shared_tokens};
  TRY(prefill(client, asked, opening));
  log_info("measuring, with --seed %" PRIu64, plan.seed);
  plan.requests *= asked->turns;
  return run(client, asked, plan, out);
}

static load_plan at_rate(load_plan plan, double rate, double seconds) {
  plan.streams = 0;
  plan.rate = rate;
  plan.requests = MIN(ceil(rate * seconds), ARRIVAL_LIMIT);
  return plan;
}

static bool within_limits(const settings *asked, const load_figures *found) {
  return found->first_token_ms.p99 <= asked->first_token_ms &&
         !(asked->between_tokens_ms && found->between_tokens_ms.p99 > asked->between_tokens_ms);
}

// A full queue is a miss, not a failure.
static status try_rate(service *client, const settings *asked, load_plan plan, rate_trial *out) {
  plan.patience_seconds = 1e-3 * asked->first_token_ms;
  status result = run(client, asked, plan, &out->figures);
  if (result.code != STATUS_RESOURCE_EXHAUSTED) TRY(result);
  out->met = result.code == STATUS_OK && within_limits(asked, &out->figures);
  log_info("%.4g calls a second %s: p99 of %.1f ms to the first token, %.1f ms between tokens",
           plan.rate, out->met ? "met the limits" : "missed", out->figures.first_token_ms.p99,
           out->figures.between_tokens_ms.p99);
  return ok();
}

// Doubles or halves the rate until one meets the limits and another misses them, then bisects.
static status search(service *client, const settings *asked, load_plan plan, bench_report *out) {
  double rate = asked->rate, met = 0, missed = INFINITY;
  if (!rate) {
    TRY(run(client, asked, plan, &out->figures));
    rate = plan.requests / out->figures.seconds;
  }
  while (missed > met * SEARCH_PRECISION) {
    plan.seed++;
    rate_trial trial;
    TRY(try_rate(client, asked, at_rate(plan, rate, asked->duration), &trial));
    ARRAY_PUSH(&out->trials, trial);
    if (trial.met) {
      met = rate;
      out->figures = trial.figures;
    } else if (!met && trial.figures.plan.requests == 1) {
      return failure(STATUS_FAILED_PRECONDITION, "even a lone call misses the limits");
    } else {
      missed = rate;
    }
    rate = isinf(missed) ? 2 * met : (met + missed) / 2;
  }
  return ok();
}

status bench_measure(service *client, const settings *asked, const Sheaf__V1__Model *model,
                     bench_report *out) {
  if ((uint32_t)(asked->prompt_tokens + asked->max_tokens) > model->context_length) {
    return failure(STATUS_OUT_OF_RANGE,
                   "--prompt-tokens %d and --max-tokens %d are more than the context of %u",
                   asked->prompt_tokens, asked->max_tokens, model->context_length);
  }
  int requests = asked->requests;
  if (!requests) requests = (asked->prefilled ? 1 : REQUESTS_PER_STREAM) * asked->streams;
  load_plan plan = {
      .streams = MIN(asked->streams, requests),
      .requests = requests,
      .prompt_tokens = asked->prompt_tokens,
      .max_tokens = asked->max_tokens,
      .model = asked->remote_model ? byte_string_of(asked->remote_model) : model->name,
      .vocabulary_size = model->vocabulary_size,
      .seed = settings_has(asked, &asked->seed) ? asked->seed : (uint32_t)secret_bits(),
  };
  if (asked->agents) plan.streams = plan.requests = asked->agents;
  TRY(warm_up(client, asked, plan));
  if (asked->agents) return run_agents(client, asked, plan, model->context_length, &out->figures);
  if (asked->prefilled) TRY(prefill(client, asked, plan));
  log_info("measuring, with --seed %" PRIu64, plan.seed);
  if (asked->first_token_ms) return search(client, asked, plan, out);
  if (asked->rate) plan = at_rate(plan, asked->rate, asked->duration);
  return run(client, asked, plan, &out->figures);
}
