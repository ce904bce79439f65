// Reads the arguments of an earlier tool call, which are whatever a model once wrote.
#pragma once

#include <jansson.h>

#include "text/span.h"

// Always gives an object. One that is cut short or malformed is closed where it stops being JSON, a
// number or string that jansson cannot hold becomes a string of its characters, and anything else
// is an empty object.
json_t *repair_arguments(span text);
