// Usage: resolve MODEL. Prints the model's path, or the failure's code and message.
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/hub/hub.h"

static status take_any(const char *path) {
  (void)path;
  return ok();
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  char *path;
  status result = hub_resolve(argv[1], take_any, &path);
  if (result.code != STATUS_OK) {
    printf("%s: %s", status_code_name(result.code), result.message);
    return 3;
  }
  fputs(path, stdout);
  free(path);
  return 0;
}
