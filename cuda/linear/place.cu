// Loading matrices: their memory, then many threads that read, copy and repack rows.
#include <algorithm>
#include <atomic>
#include <future>

#include "cuda/gpu.cuh"
#include "cuda/linear/product_plan.cuh"

namespace {

constexpr size_t kTaskBytes = size_t{4} << 20;
// On a host of 16 cores, this leaves some for loading kernels and hashing the checkpoint meanwhile.
constexpr unsigned kThreadLimit = 12;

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

// Calls visit(part, range) for each part of each matrix in the segment's bank. `range` has no rows.
template <class Visit>
void for_each_part(const matrix &source, const Segment &segment, Visit visit) {
  int first = segment.first_part, end = segment.end_part;
  bool paired = source.gate.kind != GATE_NONE && end - first == 2;
  for (int p = first, start = 0; p < end; start += source.parts[p++].rows) {
    for (int index = 0; index < source.bank; index++) {
      visit(source.parts[p], RowRange{segment.weights, index, start, paired ? p : -1});
    }
  }
}

status allocate_segment(Gpu &gpu, const matrix &source, Segment &segment) {
  Packed &weights = segment.weights;
  const matrix_part &leader = source.parts[segment.first_part];
  size_t tiles = size_t(source.bank) * weights.tiles;
  TRY(allocate_zeroed(gpu, tiles * weights.tile_bytes, &weights.bytes));
  TRY(allocate_zeroed(gpu, weights.is_dense() ? 0 : tiles * kTileRows, &weights.row_scales));
  if (leader.order) {
    size_t count = size_t(source.bank) * source.columns;
    TRY(gpu.allocate_array(count, &weights.order));
    gpu.upload(&gpu, weights.order, leader.order, count * sizeof(int32_t));
  }
  if (!source.bias) return ok();
  std::vector<float> bias(tiles * kTileRows);
  TRY(gpu.allocate_array(bias.size(), &weights.bias));
  for_each_part(source, segment, [&](const matrix_part &part, RowRange range) {
    size_t first = size_t(range.index) * source.rows + segment.first_row + range.part_start;
    for (int i = 0; i < part.rows; i++) bias[range.packed_row(i)] = source.bias[first + i];
  });
  gpu.upload(&gpu, weights.bias, bias.data(), bias.size() * sizeof(float));
  return ok();
}

status allocate_matrix(Gpu &gpu, matrix &source) {
  source.placed = gpu.matrices.emplace_back(std::make_shared<placed_matrix>()).get();
  TRY(plan_segments(source, source.placed));
  for (Segment &segment : source.placed->segments) TRY(allocate_segment(gpu, source, segment));
  return ok();
}

void list_tasks(const matrix &source, std::vector<LoadTask> &tasks) {
  for (const Segment &segment : source.placed->segments) {
    for_each_part(source, segment, [&](const matrix_part &part, RowRange range) {
      int task_rows = MAX(1, kTaskBytes / encoding_row_bytes(&part.encoding, source.columns));
      for (; range.first_row < part.rows; range.first_row += task_rows) {
        range.row_count = MIN(task_rows, part.rows - range.first_row);
        tasks.push_back({&part, segment.kernels, range});
      }
    });
  }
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
                 size_t task_bytes, const std::function<status()> &meanwhile) {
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
  TRY(meanwhile());
  for (auto &worker : workers) TRY(worker.get());
  return ok();
}

}  // namespace

status allocate_matrices(Gpu &gpu, std::span<matrix *const> matrices) {
  for (matrix *each : matrices) TRY(with_context(allocate_matrix(gpu, *each), "%s", each->name));
  return ok();
}

status read_matrices(Gpu &gpu, std::span<matrix *const> matrices,
                     const std::function<status()> &meanwhile) {
  std::vector<LoadTask> tasks;
  for (const matrix *each : matrices) list_tasks(*each, tasks);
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
  return run_tasks(gpu, tasks, threads, all, task_bytes, meanwhile);
}
