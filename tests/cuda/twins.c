#include "tests/cuda/twins.h"

#include <math.h>

#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "tests/backend/run_op.h"
#include "tests/support/check.h"

backend *gpu_backend(void) {
  backend *device;
  assert_ok(cuda_backend_create(0, &device));
  return device;
}

void *rig_bytes(rig *self, const void *bytes, size_t size_bytes) {
  void *copy;
  assert_ok(self->device->allocate(self->device, size_bytes, &copy));
  self->device->upload(self->device, copy, bytes, size_bytes);
  return copy;
}

void rig_start(rig *self) {
  model_description *model = &self->model;
  random_weights_list(self->made, model);
  for (int i = 0; i < model->vector_count; i++) {
    vector *weights = model->vectors[i];
    weights->placed = rig_bytes(self, weights->values, weights->length * sizeof(float));
  }
  assert_ok(backend_load(self->device, model->matrices, model->matrix_count));
}

float *rig_random_sums(rig *self, size_t count, float spread) {
  return rig_bytes(self, random_floats(self->made, count, 0, spread), count * sizeof(float));
}

operand *rig_random_operands(rig *self, size_t count) {
  float *values = random_floats(self->made, count, 0, 1);
  uint16_t *halves = random_weights_hold(self->made, count, sizeof(uint16_t));
  for (size_t i = 0; i < count; i++) {
    memcpy(&halves[i], (uint8_t *)&values[i] + sizeof(uint16_t), sizeof(uint16_t));
  }
  encoding_widen(NUMBER_BF16, (uint8_t *)halves, (int)count, values);
  size_t item_bytes = self->device->operand_bytes;
  return rig_bytes(self, item_bytes == sizeof(float) ? (void *)values : halves, count * item_bytes);
}

batch rig_batch(rig *self, const step *plan, const runner_capacity *capacity) {
  size_t size_bytes = batch_bytes_limit(capacity);
  uint8_t *host = random_weights_hold(self->made, size_bytes, 1);
  uint8_t *placed = rig_bytes(self, host, size_bytes);
  batch work;
  self->device->upload(self->device, placed, host, batch_pack(plan, capacity, host, placed, &work));
  return work;
}

void *rig_output(rig *self, size_t count) {
  void *output;
  assert_ok(self->device->allocate(self->device, count * sizeof(float), &output));
  self->device->fill(self->device, output, 0xff, count * sizeof(float));
  return output;
}

void rig_show(rig *self, const void *output, element_kind kind, size_t count, tolerance allowed) {
  backend *device = self->device;
  size_t item_bytes = kind == OPERANDS ? device->operand_bytes : sizeof(float);
  int32_t *raw = NEW_ARRAY(int32_t, count);
  float *values = NEW_ARRAY(float, count);
  copy_out(device, raw, output, count * item_bytes);
  encoding_widen(item_bytes == sizeof(float) ? NUMBER_F32 : NUMBER_BF16, (uint8_t *)raw, (int)count,
                 values);
  for (size_t i = 0; i < count; i++) {
    float value = kind == INTEGERS ? (float)raw[i] : values[i];
    ARRAY_PUSH(&self->shown, (shown_value){value, allowed, self->output_count});
  }
  self->output_count++;
  free(raw);
  free(values);
}

static void compare(const rig *cpu, const rig *gpu, const char *name) {
  assert_true(cpu->shown.count > 0);
  assert_int_equal(cpu->shown.count, gpu->shown.count);
  for (size_t i = 0, start = 0; i < cpu->shown.count; i++) {
    shown_value expected = cpu->shown.items[i];
    float got = gpu->shown.items[i].value;
    if (expected.output != cpu->shown.items[start].output) start = i;
    float allowed = expected.allowed.absolute + expected.allowed.relative * fabsf(expected.value);
    if (isnan(expected.value) ? isnan(got) : fabsf(got - expected.value) <= allowed) continue;
    fail_msg("%s: output %d, element %zu is %g, not within %g of %g", name, expected.output,
             i - start, got, allowed, expected.value);
  }
}

void assert_twins_agree(void (*scene)(rig *self, const void *details), const void *details,
                        const char *name) {
  if (cuda_device_count() == 0) skip();
  rig twins[2] = {{.device = cpu_backend_create()}, {.device = gpu_backend()}};
  for (rig *twin = twins; twin < twins + 2; twin++) {
    twin->made = random_weights_create(1);
    scene(twin, details);
    twin->device->destroy(twin->device);
    random_weights_destroy(twin->made);
  }
  compare(&twins[0], &twins[1], name);
  free(twins[0].shown.items);
  free(twins[1].shown.items);
}
