// Reads matrices into panels (see kernels.h).
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "cpu/operations.h"

enum { PANELS_PER_READ = 8, SYSTEM_PAGE_BYTES = 4096 };

// In each plane a part's panels lie one after another, matrix by matrix of the bank. So what a
// product needs next always lies a little further on.
typedef struct {
  int panel_count;                  // of one matrix
  size_t panel_words[PLANE_COUNT];  // 0: no such plane
  uint32_t *planes[PLANE_COUNT];
} placed_part;

struct placed_matrix {
  placed_part parts[MATRIX_PART_LIMIT];
};

static uint32_t *panel_plane(const placed_part *placed, plane which, int expert, int index) {
  if (!placed->panel_words[which]) return NULL;
  return placed->planes[which] +
         ((size_t)expert * placed->panel_count + index) * placed->panel_words[which];
}

panel placed_panel(const matrix *weights, int expert, int part, int index) {
  panel result = {.scheme = &weights->parts[part].encoding, .columns = weights->columns};
  for (plane which = 0; which < PLANE_COUNT; which++) {
    result.words[which] = panel_plane(&weights->placed->parts[part], which, expert, index);
  }
  return result;
}

typedef struct {
  const matrix *weights;
  const matrix_part *part;
  const placed_part *placed;
  int panel_rows;
  int reads;  // for each matrix
  atomic_bool *failed;
  status *first_failure;
} loading;

static void scatter_row(const uint8_t *row, size_t size_bytes, int panel_rows, uint32_t *to) {
  for (; size_bytes >= sizeof *to; size_bytes -= sizeof *to, row += sizeof *to, to += panel_rows) {
    memcpy(to, row, sizeof *to);
  }
  if (size_bytes) memcpy(to, row, size_bytes);
}

static void transpose(const loading *job, planes rows, int row_count, int expert, int first_panel) {
  for (plane which = 0; which < PLANE_COUNT; which++) {
    uint32_t *panels = panel_plane(job->placed, which, expert, first_panel);
    if (!panels) continue;
    size_t panel_words = job->placed->panel_words[which];
    size_t row_bytes = encoding_plane_bytes(&job->part->encoding, which, job->weights->columns);
    memset(panels, 0, DIVIDE_UP(row_count, job->panel_rows) * panel_words * sizeof *panels);
    for (int row = 0; row < row_count; row++) {
      uint32_t *to = panels + row / job->panel_rows * panel_words + row % job->panel_rows;
      scatter_row(rows.bytes[which] + row * row_bytes, row_bytes, job->panel_rows, to);
    }
  }
}

static void load_panels(const void *context, int item) {
  const loading *job = context;
  const matrix_part *part = job->part;
  int expert = item / job->reads;
  int first_panel = item % job->reads * PANELS_PER_READ;
  int first_row = first_panel * job->panel_rows;
  int row_count = MIN(PANELS_PER_READ * job->panel_rows, part->rows - first_row);
  int columns = job->weights->columns;
  uint8_t *buffer = allocate(encoding_layout_bytes(&part->encoding, columns, row_count), 1);
  planes rows = encoding_lay_out(&part->encoding, columns, row_count, buffer);
  status result = part->read(part, expert, first_row, row_count, rows);
  if (result.code == STATUS_OK) {
    transpose(job, rows, row_count, expert, first_panel);
  } else if (!atomic_exchange(job->failed, true)) {
    *job->first_failure = result;
  }
  free(buffer);
}

// Weights are read from end to end for every token, which small pages slow down.
static void prefer_huge_pages(void *memory, size_t size_bytes) {
  size_t lead = (uintptr_t)memory % SYSTEM_PAGE_BYTES;
  madvise((uint8_t *)memory - lead, size_bytes + lead, MADV_HUGEPAGE);
}

static status lay_out(backend *device, const matrix *weights, const matrix_part *part,
                      placed_part *out) {
  int panel_rows = cpu_of(device)->kernels->panel_rows;
  *out = (placed_part){.panel_count = DIVIDE_UP(part->rows, panel_rows)};
  size_t starts[PLANE_COUNT + 1] = {0};
  for (plane which = 0; which < PLANE_COUNT; which++) {
    size_t row_bytes =
        encoding_plane_bytes(&part->encoding, which, ROUND_UP(weights->columns, BLOCK_COLUMNS));
    out->panel_words[which] = DIVIDE_UP(row_bytes, sizeof(uint32_t)) * panel_rows;
    starts[which + 1] = starts[which] + out->panel_words[which] * out->panel_count * weights->bank;
  }
  uint32_t *words;
  TRY(device->allocate(device, starts[PLANE_COUNT] * sizeof *words, (void **)&words));
  prefer_huge_pages(words, starts[PLANE_COUNT] * sizeof *words);
  for (plane which = 0; which < PLANE_COUNT; which++) out->planes[which] = words + starts[which];
  return ok();
}

static status place_part(backend *device, const matrix *weights, const matrix_part *part,
                         placed_part *placed) {
  TRY(lay_out(device, weights, part, placed));
  int panel_rows = cpu_of(device)->kernels->panel_rows;
  atomic_bool failed = false;
  status result = ok();
  int reads = DIVIDE_UP(placed->panel_count, PANELS_PER_READ);
  loading job = {weights, part, placed, panel_rows, reads, &failed, &result};
  team_run(cpu_of(device)->team, weights->bank * reads, load_panels, &job);
  return result;
}

// Linux overcommits memory, and would kill the process once the weights were written.
static status check_room(matrix *const *matrices, int count) {
  size_t needed_bytes = 0;
  for (int i = 0; i < count; i++) {
    const matrix *weights = matrices[i];
    for (const matrix_part *part = weights->parts; part < weights->parts + weights->part_count;
         part++) {
      needed_bytes +=
          encoding_row_bytes(&part->encoding, weights->columns) * part->rows * weights->bank;
    }
  }
  size_t available_bytes = machine_available_bytes();
  if (needed_bytes <= available_bytes) return ok();
  return failure(STATUS_RESOURCE_EXHAUSTED,
                 "the weights take %.3g GB, and %.3g GB of memory are available",
                 1e-9 * needed_bytes, 1e-9 * available_bytes);
}

status cpu_place(backend *device, matrix *const *matrices, int count) {
  TRY(check_room(matrices, count));
  for (int i = 0; i < count; i++) {
    matrix *weights = matrices[i];
    TRY(device->allocate(device, sizeof(placed_matrix), (void **)&weights->placed));
    for (int part = 0; part < weights->part_count; part++) {
      TRY(place_part(device, weights, &weights->parts[part], &weights->placed->parts[part]));
    }
  }
  return ok();
}
