#include "checkpoint/unsupported.h"

#include <fnmatch.h>

#include "base/memory.h"

// The first that matches applies.
static const struct {
  const char *pattern;
  const char *cause;
} families[] = {
    {"deepseek_v2", "DeepSeek V2 needs a softmax router with groups"},
    {"deepseek*4*", "DeepSeek V4 needs compressed attention and several residual streams"},
    {"glm5[-_]next*",
     "GLM-5.3-Flash needs several residual streams, and a delta rule that decays by channel"},
    {"kimi[-_]*", "Kimi Linear and K3 need a delta rule that decays by channel"},
    {"mistral4", "Mistral Small 4 needs a softmax router beside latent attention"},
};

const char *unsupported_family_cause(const char *name) {
  for (size_t i = 0; i < COUNT_OF(families); i++) {
    if (!fnmatch(families[i].pattern, name, 0)) return families[i].cause;
  }
  return NULL;
}
