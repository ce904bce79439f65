// Usage: mutate CHECKPOINT FILE ROUNDS SEED
//
// Damages the text or the header of one of a checkpoint's files in many ways, and loads the model
// each time. It prints how many loads succeeded. A crash, or a refusal that names no file, is a
// failure.

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/numbers.h"
#include "tests/model/read_model.h"
#include "tests/support/check.h"

// Numbers that sit on the edges of limits and of types.
static uint64_t awkward_number(uint64_t *seed) {
  uint64_t power = UINT64_C(1) << random_below(seed, random_below(seed, 2) ? 10 : 64);
  return random_below(seed, 2) ? (uint64_t)random_below(seed, 42) : power - random_below(seed, 2);
}

// Keeps the length, so that a change of one number or name leaves the rest readable.
static void mutate(uint8_t *bytes, int size, uint64_t *seed) {
  int at = random_below(seed, size);
  int other = random_below(seed, size);
  int kind = random_below(seed, 8);
  if (kind == 0) {
    bytes[at] ^= 1 << random_below(seed, 8);
  } else if (kind == 1) {
    memmove(bytes + at, bytes + other, 1 + random_below(seed, MIN(24, size - MAX(at, other))));
  } else if (kind < 5) {
    while (at + 1 < size && !isdigit(bytes[at]) && !iscntrl(bytes[at])) at++;
    int digit = random_below(seed, 12);
    bytes[at] = isdigit(bytes[at]) ? (uint8_t)"0123456789-e"[digit] : (uint8_t)awkward_number(seed);
  } else if (kind < 7) {
    uint64_t number = awkward_number(seed);
    memcpy(bytes + at, &number, MIN(kind == 5 ? 4 : 8, size - at));
  } else {
    bytes[at] = 'a' + random_below(seed, 26);
  }
}

static status load(const char *path) {
  checkpoint *source = NULL;
  model *loaded = NULL;
  status result = checkpoint_open(path, &source);
  if (result.code == STATUS_OK) result = model_open(source, &loaded);
  if (result.code == STATUS_OK) result = read_model(&loaded->description, NULL);
  model_close(loaded);
  checkpoint_close(source);
  return result;
}

// All that comes before the file's first tensor.
static int header_bytes(const char *checkpoint_path, const char *path, size_t size_bytes) {
  checkpoint *source = NULL;
  assert_ok(checkpoint_open(checkpoint_path, &source));
  for (size_t i = 0; source && i < source->files.count; i++) {
    const mapped_file *file = &source->files.items[i];
    for (size_t j = 0; j < source->tensors.count && !strcmp(file->path, path); j++) {
      const tensor *next = &source->tensors.items[j];
      if (next->file == file->path)
        size_bytes = MIN(size_bytes, (size_t)(next->bytes - file->bytes));
    }
  }
  checkpoint_close(source);
  return (int)size_bytes;
}

int main(int count, char **arguments) {
  if (count != 5) return 2;
  mapped_file file = {0};
  assert_ok(file_map(arguments[2], &file));
  size_t size_bytes = file.size_bytes;
  uint8_t *original = duplicate(file.bytes, size_bytes);
  uint8_t *damaged = duplicate(file.bytes, size_bytes);
  file_unmap(&file);
  int header = header_bytes(arguments[1], arguments[2], size_bytes);
  int descriptor = open(arguments[2], O_WRONLY);
  uint64_t seed = strtoull(arguments[4], NULL, 10);

  int loaded = 0;
  for (long round = strtol(arguments[3], NULL, 10); round > 0; round--) {
    for (int i = random_below(&seed, 3) / 2; i >= 0; i--) mutate(damaged, header, &seed);
    size_t kept =
        round % 64 ? size_bytes : (size_t)random_below(&seed, MIN(2 * header, (int)size_bytes));
    assert_true(pwrite(descriptor, damaged, header, 0) == header && !ftruncate(descriptor, kept));
    status result = load(arguments[1]);
    loaded += result.code == STATUS_OK;
    if (result.code != STATUS_OK && !strstr(result.message, arguments[1]))
      fail_msg("%s", result.message);

    memcpy(damaged, original, header);
    assert_true(pwrite(descriptor, original, kept < size_bytes ? size_bytes : (size_t)header, 0) >
                0);
  }
  printf("%d\n", loaded);
  close(descriptor);
  free(original);
  free(damaged);
}
