#include "cli/values.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "cli/settings.h"
#include "model/state/kv_plan.h"

// Far above real use, and low enough that sums of two counts fit an int.
enum { COUNT_LIMIT = 1 << 24 };

static status expected(const char *what) {
  return failure(STATUS_INVALID_ARGUMENT, "expected %s", what);
}

// Reads digits and moves past them.
static bool scan_whole(const char **text, uint64_t limit, uint64_t *out) {
  if (!isdigit((unsigned char)**text)) return false;
  errno = 0;
  *out = strtoull(*text, (char **)text, 10);
  return errno == 0 && *out <= limit;
}

static bool is_whole(const char *text, uint64_t limit, uint64_t *out) {
  return scan_whole(&text, limit, out) && !*text;
}

static status read_int(const char *text, int least, int *field) {
  uint64_t value;
  if (!is_whole(text, COUNT_LIMIT, &value) || (int)value < least) {
    return failure(STATUS_INVALID_ARGUMENT, "expected a whole number from %d to %d", least,
                   COUNT_LIMIT);
  }
  *field = value;
  return ok();
}

status read_switch(const char *text, void *field) {
  bool on = !strcmp(text, "1") || !strcasecmp(text, "true");
  if (!on && strcmp(text, "0") != 0 && strcasecmp(text, "false") != 0) {
    return expected("true, false, 1 or 0");
  }
  *(bool *)field = on;
  return ok();
}

status read_count(const char *text, void *field) {
  return read_int(text, 0, field);
}

status read_positive(const char *text, void *field) {
  return read_int(text, 1, field);
}

status read_seed(const char *text, void *field) {
  return is_whole(text, UINT64_MAX, field) ? ok() : expected("a whole number below 2^64");
}

status read_real(const char *text, void *field) {
  char *end;
  *(double *)field = strtod(text, &end);
  return end > text && !*end && isfinite(*(double *)field) ? ok() : expected("a number");
}

status read_seconds(const char *text, void *field) {
  double *seconds = field;
  bool valid = read_real(text, seconds).code == STATUS_OK && *seconds >= 0 && *seconds <= 1e9;
  return valid ? ok() : expected("a number of seconds, such as 30 or 0.5");
}

status read_timeout(const char *text, void *field) {
  TRY(read_seconds(text, field));
  return *(double *)field > 0 ? ok() : expected("more than 0 seconds");
}

status read_rate(const char *text, void *field) {
  return read_timeout(text, field).code == STATUS_OK ? ok() : expected("a number above 0");
}

status read_size(const char *text, void *field) {
  static const struct {
    const char *name;
    double bytes;
  } units[] = {{"MB", 1e6}, {"GB", 1e9}, {"MiB", 0x1p20}, {"GiB", 0x1p30}};
  char *unit;
  double amount = strtod(text, &unit);
  for (size_t i = 0; i < COUNT_OF(units); i++) {
    double bytes = amount * units[i].bytes;
    if (strcasecmp(unit, units[i].name) != 0 || !(bytes >= 1 && bytes < 0x1p60)) continue;
    *(size_t *)field = bytes;
    return ok();
  }
  return expected("a size in MB, GB, MiB or GiB, such as 24GB");
}

status read_size_or_0(const char *text, void *field) {
  *(size_t *)field = 0;
  return strcmp(text, "0") == 0 ? ok() : read_size(text, field);
}

status read_text(const char *text, void *field) {
  *(const char **)field = text;
  return *text ? ok() : expected("some text");
}

status read_address(const char *text, void *field) {
  const char *colon = strrchr(text, ':');
  uint64_t port;
  if (!colon || colon == text || !is_whole(colon + 1, UINT16_MAX, &port)) {
    return expected("HOST:PORT, such as 127.0.0.1:50051");
  }
  return read_text(text, field);
}

// Sets `index` to that of the name, or fails with their `listing`.
static status read_named(const char *text, const char *const *names, size_t count,
                         const char *listing, int *index) {
  for (*index = 0; *index < (int)count; ++*index) {
    if (strcmp(text, names[*index]) == 0) return ok();
  }
  return expected(listing);
}

status read_activations(const char *text, void *field) {
  static const char *const names[] = {
      [ACTIVATIONS_AS_DECLARED] = "auto", [ACTIVATIONS_16_BIT] = "16", [ACTIVATIONS_FP8] = "fp8"};
  return read_named(text, names, COUNT_OF(names), "auto, 16 or fp8", field);
}

status read_head(const char *text, void *field) {
  static const char *const names[] = {
      [HEAD_AUTO] = "auto",           [HEAD_STORED] = "stored",
      [HEAD_REFINED] = "refined",     [HEAD_FP8_ROW] = "fp8-row",
      [HEAD_FP8_BLOCK] = "fp8-block", [HEAD_FP8_RESIDUAL] = "fp8-residual",
  };
  return read_named(text, names, COUNT_OF(names),
                    "auto, stored, refined, fp8-row, fp8-block or fp8-residual", field);
}

// Reads one of two words, and stores whether it is the second.
static status read_either(const char *text, const char *usual, const char *other, bool *is_other) {
  *is_other = strcmp(text, other) == 0;
  if (*is_other || strcmp(text, usual) == 0) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "expected %s or %s", usual, other);
}

status read_kv_type(const char *text, void *field) {
  return read_either(text, "full", "fp8", field);
}

status read_log_format(const char *text, void *field) {
  return read_either(text, "text", "json", field);
}

status read_devices(const char *text, void *field) {
  device_list *list = field;
  *list = (device_list){.all = !strcmp(text, "all")};
  if (list->all) return ok();
  bool on_cpu = !strncmp(text, "cpu", 3);
  for (uint64_t gpu = 0; list->count < DEVICE_LIMIT;) {
    if (on_cpu ? strncmp(text, "cpu", 3) != 0 : !scan_whole(&text, COUNT_LIMIT, &gpu)) break;
    if (on_cpu) text += 3;
    list->items[list->count++] = on_cpu ? DEVICE_CPU : (int)gpu;
    if (!*text) return ok();
    if (*text++ != ',') break;
  }
  return failure(STATUS_INVALID_ARGUMENT,
                 "expected all, or up to %d devices of one kind, such as 0,1 or cpu,cpu",
                 DEVICE_LIMIT);
}

status read_join(const char *text, void *field) {
  return (strcmp(text, "-") == 0 ? read_text : read_address)(text, field);
}

status read_ids(const char *text, void *field) {
  id_list *ids = field;
  ids->count = 0;
  for (uint64_t id; scan_whole(&text, INT32_MAX, &id);) {
    ARRAY_PUSH(ids, id);
    if (!*text) return ok();
    if (*text++ != ',') break;
    text += strspn(text, " ");
  }
  return expected("token ids, such as 1,2,3");
}
