// Loading matrices: their memory, then many threads that read, copy and repack rows.
#include <algorithm>
#include <atomic>
#include <future>

#include "cuda/linear/plan.cuh"

namespace {

constexpr size_t kJobBytes = size_t{4} << 20;
constexpr unsigned kThreadLimit = 16;  // enough to fill the bus from the page cache

struct Job {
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

// Gives a segment its memory, and lists the jobs that will fill it.
status add_segment(Gpu &gpu, const matrix &source, Segment &segment, std::vector<Job> &jobs) {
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
    int job_rows = MAX(1, kJobBytes / encoding_row_bytes(&part.encoding, source.columns));
    for (int index = 0; index < source.bank; index++) {
      RowRange range = {weights, index, start, paired ? p : -1};
      for (int i = 0; source.bias && i < part.rows; i++) {
        bias[range.packed_row(i)] =
            source.bias[size_t(index) * source.rows + first_row + start + i];
      }
      for (; range.first_row < part.rows; range.first_row += job_rows) {
        range.row_count = MIN(job_rows, part.rows - range.first_row);
        jobs.push_back({&part, kernels, range});
      }
    }
  }
  if (source.bias) gpu.upload(&gpu, weights.bias, bias.data(), bias.size() * sizeof(float));
  return ok();
}

status add_matrix(Gpu &gpu, matrix &source, std::vector<Job> &jobs) {
  source.placed = gpu.matrices.emplace_back(std::make_shared<placed_matrix>()).get();
  TRY(plan_segments(source, source.placed));
  for (Segment &segment : source.placed->segments) TRY(add_segment(gpu, source, segment, jobs));
  return ok();
}

// One thread's two buffers: the rows of one job, in pinned memory and on the GPU.
struct Staging {
  uint8_t *host;
  uint8_t *device;
};

status run_job(const Job &job, Staging staging) {
  const RowRange &range = job.range;
  auto planes_in = [&](uint8_t *buffer) {
    return encoding_lay_out(&job.part->encoding, range.to.columns, range.row_count, buffer);
  };
  TRY(job.part->read(job.part, range.index, range.first_row, range.row_count,
                     planes_in(staging.host)));
  cudaMemcpyAsync(staging.device, staging.host, job.bytes(), cudaMemcpyHostToDevice,
                  cudaStreamPerThread);
  repack(range, job.part->encoding, *job.kernels, planes_in(staging.device), cudaStreamPerThread);
  cudaStreamSynchronize(cudaStreamPerThread);
  return cuda_status(cudaGetLastError(), "copying weights");
}

status run_jobs(Gpu &gpu, const std::vector<Job> &jobs, unsigned threads, Staging all,
                size_t job_bytes) {
  std::atomic<size_t> next = 0;
  auto work = [&](size_t offset) {
    status result = cuda_status(cudaSetDevice(gpu.ordinal), "selecting the device");
    for (size_t i; result.code == STATUS_OK && (i = next++) < jobs.size();) {
      result = run_job(jobs[i], {all.host + offset, all.device + offset});
    }
    next = jobs.size();
    return result;
  };
  std::vector<std::future<status>> workers;
  for (size_t i = 0; i < threads; i++) {
    workers.push_back(std::async(std::launch::async, work, i * job_bytes));
  }
  for (auto &worker : workers) TRY(worker.get());
  return ok();
}

}  // namespace

status place_matrices(Gpu &gpu, matrix *const *matrices, int count) {
  std::vector<Job> jobs;
  for (int i = 0; i < count; i++) {
    TRY(with_context(add_matrix(gpu, *matrices[i], jobs), "%s", matrices[i]->name));
  }
  TRY(cuda_status(cudaStreamSynchronize(gpu.stream), "clearing memory"));

  size_t job_bytes = 256;
  for (const Job &job : jobs) job_bytes = MAX(job_bytes, ROUND_UP(job.bytes(), 256));
  unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, kThreadLimit);
  threads = MIN(threads, jobs.size() / 4 + 1);
  Staging all;
  TRY(cuda_status(cudaMallocHost(&all.host, threads * job_bytes), "pinning host memory"));
  std::unique_ptr<void, decltype(&cudaFreeHost)> host_owner(all.host, cudaFreeHost);
  TRY(cuda_status(cudaMalloc(&all.device, threads * job_bytes), "taking staging memory"));
  std::unique_ptr<void, decltype(&cudaFree)> device_owner(all.device, cudaFree);
  return run_jobs(gpu, jobs, threads, all, job_bytes);
}
