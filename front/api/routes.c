#include "front/api/routes.h"

#include "front/api/apis.h"
#include "front/api/errors.h"

#define GENERATION generation_read, generation_start_route
#define LOOKUP lookup_read, lookup_start_route

const http_route api_routes[] = {
    {"POST", "/v1/chat/completions", "chat", GENERATION, write_openai_error, &chat_api},
    {"POST", "/v1/completions", "completions", GENERATION, write_openai_error, &completions_api},
    {"POST", "/v1/responses", "responses", GENERATION, write_openai_error, &responses_api},
    {"POST", "/v1/messages", "messages", GENERATION, write_anthropic_error, &messages_api},
    {"POST", "/v1/messages/count_tokens", "count_tokens", LOOKUP, write_anthropic_error,
     &count_tokens_api},
    {"GET", "/v1/models", "models", LOOKUP, write_openai_error, &models_api},
    {"GET", "/v1/models/", "models", LOOKUP, write_openai_error, &models_api},
    {"POST", "/tokenize", "tokenize", LOOKUP, write_openai_error, &tokenize_api},
    {"POST", "/detokenize", "detokenize", LOOKUP, write_openai_error, &detokenize_api},
    {.api = "unknown", .write_error = write_openai_error},
};
