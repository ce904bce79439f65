// Loading matrices: their memory, then many threads that read, copy and repack rows.
#include <algorithm>
#include <atomic>
#include <future>

#include "cuda/gpu.cuh"
#include "cuda/linear/product_plan.cuh"

namespace {

constexpr size_t kTaskBytes = size_t{4} << 20;
constexpr unsigned kThreadLimit = 16;  // enough to fill the bus from the page cache

struct LoadTask {
  const matrix_part *part;
  const Kernels *kernels;
  RowRange range;

  size_t bytes() const {
    return encoding_layout_bytes(&part->encoding, range.to.columns, range.row_count);
  }
};

template <class Item>
status allocate_zeroed(Gpu &gpu, size_t count, Item **out) {
  if (count == 0) return ok();
  TRY(gpu.allocate_array(count, out));
  gpu.fill(&gpu, *out, 0, count * sizeof(Item));
  return ok();
}

// Gives a segment its memory, and lists the tasks that will fill it.
status add_segment(Gpu &gpu, const matrix &source, Segment &segment, std::vector<LoadTask> &tasks) {
  auto &[weights, kernels, first_row, first, end] = segment;
  const matrix_part &leader = source.parts[first];
  size_t tiles = size_t(source.bank) * weights.tiles;
  TRY(allocate_zeroed(gpu, tiles * weights.tile_bytes, &weights.bytes));
  TRY(allocate_zeroed(gpu, weights.is_dense() ? 0 : tiles * kTileRows, &weights.row_scales));
  if (leader.order) {
    size_t count = size_t(source.bank) * source.columns;
    TRY(gpu.allocate_array(count, &weights.order));
    gpu.upload(&gpu, weights.order, leader.order, count * sizeof(int32_t));
  }
  std::vector<float> bias(source.bias ? tiles * kTileRows : 0);
  TRY(allocate_zeroed(gpu, bias.size(), &weights.bias));

  bool paired = source.gate.kind != GATE_NONE && end - first == 2;
  for (int p = first, start = 0; p < end; start += source.parts[p++].rows) {
    const matrix_part &part = source.parts[p];
    int task_rows = MAX(1, kTaskBytes / encoding_row_bytes(&part.encoding, source.columns));
    for (int index = 0; index < source.bank; index++) {
      RowRange range = {weights, index, start, paired ? p : -1};
      for (int i = 0; source.bias && i < part.rows; i++) {
        bias[range.packed_row(i)] =
            source.bias[size_t(index) * source.rows + first_row + start + i];
      }
      for (; range.first_row < part.rows; range.first_row += task_rows) {
        range.row_count = MIN(task_rows, part.rows - range.first_row);
        tasks.push_back({&part, kernels, range});
      }
    }
  }
  if (source.bias) gpu.upload(&gpu, weights.bias, bias.data(), bias.size() * sizeof(float));
  return ok();
}

status add_matrix(Gpu &gpu, matrix &source, std::vector<LoadTask> &tasks) {
  source.placed = gpu.matrices.emplace_back(std::make_shared<placed_matrix>()).get();
  TRY(plan_segments(source, source.placed));
  for (Segment &segment : source.placed->segments) TRY(add_segment(gpu, source, segment, tasks));
  return ok();
}

// One thread's two buffers: the rows of one task, in pinned memory and on the GPU.
struct Staging {
  uint8_t *host;
  uint8_t *device;
};

status run_task(const LoadTask &task, Staging staging) {
  const RowRange &range = task.range;
  auto planes_in = [&](uint8_t *buffer) {
    return encoding_lay_out(&task.part->encoding, range.to.columns, range.row_count, buffer);
  };
  TRY(task.part->read(task.part, range.index, range.first_row, range.row_count,
                      planes_in(staging.host)));
  cudaMemcpyAsync(staging.device, staging.host, task.bytes(), cudaMemcpyHostToDevice,
                  cudaStreamPerThread);
  repack(range, task.part->encoding, *task.kernels, planes_in(staging.device), cudaStreamPerThread);
  cudaStreamSynchronize(cudaStreamPerThread);
  return cuda_status(cudaGetLastError(), "copying weights");
}

status run_tasks(Gpu &gpu, const std::vector<LoadTask> &tasks, unsigned threads, Staging all,
                 size_t task_bytes) {
  std::atomic<size_t> next = 0;
  auto work = [&](size_t offset) {
    status result = cuda_status(cudaSetDevice(gpu.ordinal), "selecting the device");
    for (size_t i; result.code == STATUS_OK && (i = next++) < tasks.size();) {
      result = run_task(tasks[i], {all.host + offset, all.device + offset});
    }
    next = tasks.size();
    return result;
  };
  std::vector<std::future<status>> workers;
  for (size_t i = 0; i < threads; i++) {
    workers.push_back(std::async(std::launch::async, work, i * task_bytes));
  }
  for (auto &worker : workers) TRY(worker.get());
  return ok();
}

status add_matrices(Gpu &gpu, matrix *const *matrices, int count, std::vector<LoadTask> &tasks) {
  for (int i = 0; i < count; i++) {
    TRY(with_context(add_matrix(gpu, *matrices[i], tasks), "%s", matrices[i]->name));
  }
  return ok();
}

}  // namespace

status allocate_matrices(Gpu &gpu, matrix *const *matrices, int count) {
  std::vector<LoadTask> never_run;
  return add_matrices(gpu, matrices, count, never_run);
}

status place_matrices(Gpu &gpu, matrix *const *matrices, int count) {
  std::vector<LoadTask> tasks;
  TRY(add_matrices(gpu, matrices, count, tasks));
  TRY(cuda_status(cudaStreamSynchronize(gpu.stream), "clearing memory"));

  size_t task_bytes = 256;
  for (const LoadTask &task : tasks) task_bytes = MAX(task_bytes, ROUND_UP(task.bytes(), 256));
  unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, kThreadLimit);
  threads = MIN(threads, tasks.size() / 4 + 1);
  Staging all;
  TRY(cuda_status(cudaMallocHost(&all.host, threads * task_bytes), "pinning host memory"));
  std::unique_ptr<void, decltype(&cudaFreeHost)> host_owner(all.host, cudaFreeHost);
  TRY(cuda_status(cudaMalloc(&all.device, threads * task_bytes), "taking staging memory"));
  std::unique_ptr<void, decltype(&cudaFree)> device_owner(all.device, cudaFree);
  return run_tasks(gpu, tasks, threads, all, task_bytes);
}
