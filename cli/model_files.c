#include "cli/model_files.h"

#include <string.h>

#include "checkpoint/hub/hub.h"
#include "text/files.h"

static char *default_name(const char *operand, const char *path) {
  if (strcmp(operand, path) != 0) return duplicate(operand, strcspn(operand, "@:"));
  char *whole = realpath(path, NULL);
  char *name = format_string("%s", basename(whole ? whole : path));
  free(whole);
  return name;
}

static status check_model(const char *path) {
  checkpoint *source;
  TRY(checkpoint_open(path, &source));
  model *opened = NULL;
  named_files files = {0};
  status result = model_open(source, &opened);
  if (result.code != STATUS_UNIMPLEMENTED) result = text_files_read(source, &files);
  text_files_deinit(&files);
  model_close(opened);
  checkpoint_close(source);
  return result.code == STATUS_UNIMPLEMENTED ? result : ok();
}

static status override_generation(const char *text, checkpoint *source) {
  json_t *overrides;
  TRY(with_context(json_parse_object(text, strlen(text), &overrides),
                   "--override-generation-config"));
  model_override_generation(source, overrides);
  json_decref(overrides);
  return ok();
}

status model_files_open(const settings *asked, model_files *out) {
  *out = (model_files){0};
  char *path;
  TRY(hub_resolve(asked->model, check_model, &path));
  out->name = asked->name ? format_string("%s", asked->name) : default_name(asked->model, path);
  status opened = checkpoint_open(path, &out->checkpoint);
  free(path);
  TRY(opened);
  if (asked->generation) TRY(override_generation(asked->generation, out->checkpoint));
  return model_open(out->checkpoint, &out->model);
}

void model_files_close(model_files *self) {
  model_close(self->model);
  checkpoint_close(self->checkpoint);
  free(self->name);
}
