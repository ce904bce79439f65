#include "cli/model_files.h"

#include <string.h>

#include "base/log.h"
#include "checkpoint/hub/hub.h"
#include "text/files.h"

static char *default_name(const char *given, const char *path) {
  if (strcmp(given, path) != 0) return duplicate(given, strcspn(given, "@:"));
  char *whole = realpath(path, NULL);
  char *name = format_string("%s", basename(whole ? whole : path));
  free(whole);
  return name;
}

// A `model_check`: fails only for a model or a tokenizer that Sheaf does not support, or for a file
// that can't be opened.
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

static status accept_any(const char *path) {
  (void)path;
  return ok();
}

static status open_drafter(const char *choice, model_files *self) {
  const model_description *target = &self->model->description;
  if (!strcmp(choice, "none")) return ok();
  if (!strcmp(choice, "auto") && drafter_is_built_in(self->checkpoint)) {
    status result =
        drafter_open((drafter_source){self->checkpoint, .target = target}, &self->drafter);
    if (result.code == STATUS_OK) return ok();
    log_warning("drafting by lookup, as the checkpoint's MTP layer is of no use: %s",
                result.message);
  }
  if (!strcmp(choice, "auto") || !strcmp(choice, "lookup")) {
    self->drafter = lookup_create(target);
    return ok();
  }
  char *path;
  TRY(hub_resolve(choice, accept_any, &path));
  status opened = checkpoint_open(path, &self->draft_checkpoint);
  free(path);
  TRY(opened);
  return drafter_open((drafter_source){self->draft_checkpoint, .target = target}, &self->drafter);
}

static status open_tower(const settings *asked, model_files *self) {
  char *found = NULL;
  if (!asked->mmproj) {
    TRY(with_context(checkpoint_find_tower(self->checkpoint, &found), "--mmproj is needed"));
  }
  const char *path = found ? found : asked->mmproj;
  status opened = path ? checkpoint_open_tower(path, &self->tower_checkpoint) : ok();
  if (found && opened.code == STATUS_OK) log_info("the vision tower is %s", found);
  free(found);
  TRY(opened);
  const checkpoint *mmproj = self->tower_checkpoint;
  TRY(image_processor_read(self->checkpoint, mmproj, asked->image_tokens, &self->images));
  if (!self->images.sizing) return ok();
  return tower_open(mmproj ? mmproj : self->checkpoint, self->checkpoint, &self->model->description,
                    &self->images, &self->tower);
}

// A checkpoint whose images Sheaf can't take still serves text, unless an option asks for them.
static status open_images(const settings *asked, model_files *self) {
  status result = asked->no_images ? ok() : open_tower(asked, self);
  if (result.code == STATUS_OK) return ok();
  if (asked->mmproj) return with_context(result, "--mmproj");
  if (asked->image_tokens) return with_context(result, "--image-tokens");
  log_warning("the model takes no images: %s", result.message);
  self->images = (image_processor){0};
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
  TRY(model_open(out->checkpoint, &out->model));
  TRY(open_images(asked, out));
  return with_context(open_drafter(asked->draft, out), "--draft");
}

void model_files_close(model_files *self) {
  drafter_destroy(self->drafter);
  checkpoint_close(self->draft_checkpoint);
  tower_close(self->tower);
  checkpoint_close(self->tower_checkpoint);
  model_close(self->model);
  checkpoint_close(self->checkpoint);
  free(self->name);
}
