#include "cli/model_files.h"

#include <string.h>

#include "checkpoint/hub/hub.h"

static char *default_name(const char *operand, const char *path) {
  if (strcmp(operand, path) != 0) return duplicate(operand, strcspn(operand, "@:"));
  char *whole = realpath(path, NULL);
  char *name = format_string("%s", basename(whole ? whole : path));
  free(whole);
  return name;
}

status model_files_open(const settings *asked, model_files *out) {
  *out = (model_files){0};
  char *path;
  TRY(hub_resolve(asked->model, &path));
  out->name = asked->name ? format_string("%s", asked->name) : default_name(asked->model, path);
  status opened = checkpoint_open(path, &out->checkpoint);
  free(path);
  TRY(opened);
  return model_open(out->checkpoint, &out->model);
}

void model_files_close(model_files *self) {
  model_close(self->model);
  checkpoint_close(self->checkpoint);
  free(self->name);
}
