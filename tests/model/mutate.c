// Usage: mutate CHECKPOINT FILE ROUNDS SEED
//
// Damages the text or the header of one of a checkpoint's files in many ways, and loads the model
// each time. It prints how many loads succeeded. A crash, or a refusal that names no file, is a
// failure.

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/numbers.h"
#include "tests/model/read_model.h"
#include "tests/support/damage.h"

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
