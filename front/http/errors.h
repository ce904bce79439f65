// A status as the OpenAI API reports it.
#pragma once

#include <jansson.h>

#include "base/status.h"

unsigned error_http_code(status_code code);

// {"error": {"message", "type", "param", "code"}}
json_t *error_json(const status *reason);
