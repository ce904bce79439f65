#include "cli/settings.h"

#include <ctype.h>
#include <getopt.h>
#include <stdio.h>

#include "cli/options.h"

enum { FIRST_SPEC_CODE = 256 };

static status store(settings *self, const option_spec *spec, const char *text) {
  return spec->read(text, (char *)self + spec->offset);
}

static status give(settings *self, const option_spec *spec, const char *source, const char *text) {
  self->given |= (option_set)1 << (spec - option_specs);
  return with_context(store(self, spec, text), "%s=%.80s", source, text);
}

bool settings_has(const settings *self, const void *field) {
  for (int i = 0; i < option_count; i++) {
    if ((const char *)self + option_specs[i].offset == field && (self->given >> i & 1)) return true;
  }
  return false;
}

static status read_flags(const command *chosen, int argc, char **argv, settings *self) {
  struct option flags[OPTION_LIMIT + 2] = {{"help", no_argument, NULL, 'h'}};
  for (int i = 0, count = 1; i < option_count; i++) {
    if (!(option_specs[i].group & chosen->groups)) continue;
    int argument = option_specs[i].placeholder ? required_argument : no_argument;
    flags[count++] = (struct option){option_specs[i].name, argument, NULL, FIRST_SPEC_CODE + i};
  }
  for (int code; !self->help && (code = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
    const char *last = argv[optind - 1];
    if (code == ':') return failure(STATUS_INVALID_ARGUMENT, "%s needs a value", last);
    if (code == '?' && optopt && optopt < FIRST_SPEC_CODE) {
      return failure(STATUS_INVALID_ARGUMENT, "-%c is not an option; put -- before such an operand",
                     optopt);
    }
    if (code == '?') return failure(STATUS_INVALID_ARGUMENT, "%s is not an option here", last);
    self->help = code == 'h';
    if (self->help) break;
    const option_spec *spec = &option_specs[code - FIRST_SPEC_CODE];
    char flag[64];
    snprintf(flag, sizeof flag, "--%s", spec->name);
    TRY(give(self, spec, flag, spec->placeholder ? optarg : "true"));
  }
  return ok();
}

// Fills in an option that no flag has set.
static status read_variable(settings *self, const option_spec *spec) {
  char variable[64];
  snprintf(variable, sizeof variable, "SHEAF_%s", spec->name);
  for (char *c = variable; *c; c++) *c = *c == '-' ? '_' : toupper(*c);
  const char *text = getenv(variable);
  if (text && *text) return give(self, spec, variable, text);
  return spec->fallback ? store(self, spec, spec->fallback) : ok();
}

static status check_remote(option_set flags_given) {
  for (int i = 0; i < option_count; i++) {
    if ((flags_given >> i & 1) &&
        (option_specs[i].group & (OPTIONS_LOADING | OPTIONS_BATCHING | OPTIONS_TEMPLATE))) {
      return failure(STATUS_INVALID_ARGUMENT,
                     "--%s is for loading a MODEL, not for --server or --url",
                     option_specs[i].name);
    }
  }
  return ok();
}

static status read_operands(const command *chosen, char **operands, settings *self) {
  if (takes_model(chosen) && !self->server && !self->url) {
    self->model = *operands++;
    if (!self->model) return failure(STATUS_INVALID_ARGUMENT, "MODEL is missing");
  }
  if (chosen->input && !self->prompt_ids.count) {
    self->input = *operands++;
    if (!self->input) {
      return failure(STATUS_INVALID_ARGUMENT, "%s or --prompt-ids is missing", chosen->input);
    }
  }
  if (!*operands) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "\"%.80s\" is one argument too many", *operands);
}

status settings_parse(const command *chosen, int argc, char **argv, settings *out) {
  *out = (settings){0};
  TRY(read_flags(chosen, argc, argv, out));
  if (out->help) return ok();
  option_set flags_given = out->given;
  bool server_flag = out->server != NULL, url_flag = out->url != NULL;
  for (int i = 0; i < option_count; i++) {
    if ((option_specs[i].group & chosen->groups) && !(flags_given >> i & 1)) {
      TRY(read_variable(out, &option_specs[i]));
    }
  }
  // A MODEL on the command line wins over SHEAF_SERVER.
  int inputs = chosen->input && !out->prompt_ids.count;
  if (!server_flag && (url_flag || argc - optind > inputs)) out->server = NULL;
  if (!url_flag && (server_flag || argc - optind > inputs)) out->url = NULL;
  if (out->server && (out->url || out->over_http)) {
    return failure(STATUS_INVALID_ARGUMENT, "--server is for gRPC; for HTTP give only --url");
  }
  if (out->server || out->url) TRY(check_remote(flags_given));
  return read_operands(chosen, argv + optind, out);
}

void settings_deinit(settings *self) {
  free(self->prompt_ids.items);
}
