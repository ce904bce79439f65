// A service whose calls go to any server of the OpenAI API, for measuring it.
//
// It answers ListModels, and a Decode of token ids through /v1/completions. That API returns no
// token ids, so a reply has a 0 for each token. Create and destroy it from a thread other than the
// event loop's.
#pragma once

#include "rpc/inference.h"

// The strings must outlive the client. All but the first may be NULL.
typedef struct {
  const char *url;  // with or without its "/v1"
  const char *api_key;
  const char *authority, *certificate, *private_key;  // PEM texts, for TLS
} openai_options;

service *openai_client_create(loop *owner, const openai_options *options);

// Once its callers have seen every call end.
void openai_client_destroy(service *base);
