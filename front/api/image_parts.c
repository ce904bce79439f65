#include "front/api/image_parts.h"

#include <strings.h>

#include "front/text/spans.h"
#include "text/base64.h"

bool is_image_part(const fields *part) {
  const json_t *type = any_field(part, "type");
  return is_word(type, "image_url") || is_word(type, "input_image") || is_word(type, "image");
}

static status decode_base64(span text, byte_string *out) {
  byte_array bytes = {0};
  if (append_base64_bytes(&bytes, text)) {
    *out = (byte_string){bytes.count, (uint8_t *)bytes.items};
    return ok();
  }
  free(bytes.items);
  return failure(STATUS_INVALID_ARGUMENT, "its data is empty, or is not base64");
}

// The media type is not read, as clients often give the wrong one.
static status read_url(const json_t *url, byte_string *out) {
  static const char scheme[] = "data:", encoding[] = ";base64";
  const char *text = json_is_string(url) ? json_string_value(url) : "", *comma = strchr(text, ',');
  if (!strncasecmp(text, scheme, strlen(scheme)) && comma &&
      (size_t)(comma - text) >= strlen(encoding) &&
      !strncasecmp(comma - strlen(encoding), encoding, strlen(encoding))) {
    return decode_base64((span){comma + 1, text + json_string_length(url) - comma - 1}, out);
  }
  return failure(STATUS_INVALID_ARGUMENT,
                 "Sheaf fetches no URL and opens no file: send the image itself, as a URL of the "
                 "form data:image/png;base64,... or as a source of type \"base64\"");
}

status read_image_part(const fields *part, byte_string *out) {
  const json_t *source = any_field(part, "source"), *url = any_field(part, "image_url");
  if (is_word(json_object_get(source, "type"), "base64")) {
    return decode_base64(span_of_bytes(view_string(json_object_get(source, "data"))), out);
  }
  return read_url(json_is_string(url) ? url : json_object_get(url ? url : source, "url"), out);
}
