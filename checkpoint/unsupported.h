// Well-known families that Sheaf cannot run, so that a refusal can say what is missing.
#pragma once

// For a model_type or a GGUF architecture, a clause such as "DeepSeek V2 needs ...", or else NULL.
const char *unsupported_family_cause(const char *name);
