#include "cli/model_role.h"

#include "base/log.h"
#include "cli/daemon.h"
#include "cli/stack.h"
#include "worker/engine.h"
#include "worker/reporter.h"

typedef struct {
  role base;
  stack *stack;
  service *reporter;
} model_role;

static status start(role *base, const settings *asked, session_keeper *keeper, service **top) {
  model_role *self = (model_role *)base;
  stack_options options = {.tokenizer = !base->is_worker, .fingerprint = true, .keeper = keeper};
  TRY(stack_open(asked, options, &self->stack));
  service *sessions;
  TRY(stack_start(self->stack, keeper->loop, &sessions));
  const stack_facts *facts = stack_get_facts(self->stack);
  base->takes_text = facts->has_tokenizer;
  reporter_options reported = {&facts->served, facts->text_files, facts->engine, base->is_worker};
  *top = self->reporter = reporter_create(&reported, sessions);
  return ok();
}

static role_health check(role *base) {
  static const role_health healths[] = {
      [ENGINE_WORKING] = ROLE_READY, [ENGINE_STALLED] = ROLE_STALLED, [ENGINE_LOST] = ROLE_LOST};
  status ranks = stack_check_ranks(((model_role *)base)->stack);
  if (ranks.code != STATUS_OK) {
    log_error("%s", ranks.message);
    return ROLE_LOST;
  }
  return healths[engine_get_load(stack_get_facts(((model_role *)base)->stack)->engine).health];
}

static void drain(role *base) {
  reporter_drain(((model_role *)base)->reporter);
}

static void stop(role *base) {
  model_role *self = (model_role *)base;
  reporter_destroy(self->reporter);
  stack_destroy(self->stack);
}

status serve_model(const settings *asked, bool is_worker) {
  model_role self = {
      .base = {
          .is_worker = is_worker, .start = start, .check = check, .drain = drain, .stop = stop}};
  return daemon_run(asked, &self.base);
}
