#include "text/value_types.h"

#include <strings.h>

#include "base/memory.h"

value_types type_named(const char *name) {
  static const struct {
    const char *name;
    value_types types;
  } known[] = {
      {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
      {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
      {"object", TYPE_OBJECT}, {"str", TYPE_STRING},  // as schemas made from Python hints have it
  };
  for (size_t i = 0; i < COUNT_OF(known); i++) {
    if (strcasecmp(name, known[i].name) == 0) return known[i].types;
  }
  return 0;
}
