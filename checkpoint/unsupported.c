#include "checkpoint/unsupported.h"

#include <fnmatch.h>

#include "base/memory.h"

#define LATENT "multi-head latent attention (MLA)"
#define SPARSE LATENT " with a sparse-attention indexer"

// The first that matches applies.
static const struct {
  const char *pattern;
  const char *cause;
} families[] = {
    {"deepseek2", "DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash need " LATENT},
    {"deepseek_v2", "DeepSeek V2 needs " LATENT},
    {"deepseek_v3", "DeepSeek V3 and R1 need " LATENT},
    {"deepseek*32", "DeepSeek V3.2 needs " SPARSE},
    {"deepseek*4*", "DeepSeek V4 needs compressed attention and several residual streams"},
    {"glm4_moe_lite", "GLM-4.7-Flash needs " LATENT},
    {"glm*dsa", "GLM-5 needs " SPARSE},
    {"glm5[-_]next*", "GLM-5.3-Flash needs " SPARSE ", and several residual streams"},
    {"kimi_k2*", "Kimi K2 needs " LATENT},
    {"kimi[-_]*", "Kimi Linear and K3 need " LATENT},
    {"mistral4", "Mistral Small 4 needs " LATENT},
};

const char *unsupported_family_cause(const char *name) {
  for (size_t i = 0; i < COUNT_OF(families); i++) {
    if (!fnmatch(families[i].pattern, name, 0)) return families[i].cause;
  }
  return NULL;
}
