#include "text/json_pointer.h"

#include <ctype.h>
#include <stdlib.h>

#include "text/span.h"

json_t *json_pointer_step(const json_t *from, const char **pointer) {
  byte_array name = {0};
  const char *at = *pointer + 1;
  for (; *at && *at != '/'; at++) {
    char byte = *at;
    if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
      byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
      at += 2;
    } else if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
      byte = *++at == '0' ? '~' : '/';
    }
    ARRAY_PUSH(&name, byte);
  }
  ARRAY_PUSH(&name, '\0');
  *pointer = at;
  json_t *found = json_object_get(from, name.items);
  if (!found && *name.items && !name.items[strspn(name.items, "0123456789")]) {
    found = json_array_get(from, strtoul(name.items, NULL, 10));
  }
  free(name.items);
  return found;
}
