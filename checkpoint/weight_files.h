// Which safetensors files of a folder hold its weights. The reader and the downloader must agree.
#pragma once

#include <jansson.h>

// A pattern for their names, given config.json. The index counts only where no file matches it.
// MLX never reads the index, so its conversions are published with stale ones.
static inline const char *weight_files_pattern(const json_t *config) {
  return json_is_object(json_object_get(config, "quantization")) ? "model*.safetensors"
                                                                 : "model.safetensors";
}
