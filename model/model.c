#include "model/model.h"

#include "model/blocks/activations.h"
#include "model/families/describe.h"
#include "model/generation.h"

status model_open(checkpoint *source, model **out) {
  model *self = NEW(model);
  status result = describe_model(source, &self->family, &self->description);
  if (result.code == STATUS_OK) result = read_generation(source, self);
  if (result.code == STATUS_OK) {
    choose_activations(&self->description, ACTIVATIONS_AS_DECLARED);
    *out = self;
  } else {
    model_close(self);
  }
  return result;
}

void model_close(model *self) {
  if (!self) return;
  description_deinit(&self->description);
  free(self->suppressed_tokens.items);
  free(self);
}
