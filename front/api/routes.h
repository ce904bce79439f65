// The paths of the HTTP port: OpenAI's API, Anthropic's, and vLLM's additions.
#pragma once

#include "front/http/exchange.h"

extern const http_route api_routes[];
