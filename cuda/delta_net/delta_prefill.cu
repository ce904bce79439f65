// The gated delta net for long runs of rows, a chunk at a time on the tensor cores. States and sums
// are FP32, and the factors of each product are rounded to BF16.
//
// A chunk is a sequence's rows within one page's positions, so snapshots fall between chunks. With
// G the running sum of g in it, D[t,s] = exp(G[t] - G[s]) and S the state before it:
//
//     U = T (V - e^G K S)      where T = D * (I + beta K K' below the diagonal)^-1 beta
//     O = e^G Q S + P U        where P = D * (Q K' up to the diagonal)
//     S = e^G[last] S + K' (D[last] U)
//
// For Mamba-2, U = V: beta goes into P and D[last], and `skip` onto the diagonal of P.
//
// `prepare` makes Q, K, V, T and P for all chunks at once, `scan` takes each sequence's in order,
// and `finish` applies the norm and the gate.
#include "cuda/delta_net/arguments.cuh"

namespace {

constexpr int kChunk = PAGE_TOKENS;
static_assert(kChunk == kWarp);

// One row of one value head's chunk. Its size also keeps `ldmatrix` clear of bank conflicts.
struct alignas(16) ChunkRow {
  bf16 t[kChunk];
  bf16 p[kChunk];
  float decay;        // e^G
  float tail_decay;   // D[last]
  float chunk_decay;  // e^G[last]
};
static_assert(sizeof(ChunkRow) == 9 * 16);

struct PrefillArguments : DeltaArguments {
  bf16 *mixed;  // q, k and v after step 2, in the columns of their projections
  int mixed_width;
  ChunkRow *chunk_rows;  // [rows][value_heads]

  __device__ const batch_sequence &sequence_of(int row) const {
    return work.sequences[work.tokens[row].sequence];
  }
};

// Each row's q, then its k.
using QueriesAndKeys = bf16[kChunk][2 * kSize + 8];

// The row and the column that a lane names to load 16 by 16 numbers: the first eight rows' two
// halves, then the others'.
__device__ inline int fragment_row() {
  return lane_index() / 16 * 8 + lane_index() % 8;
}
__device__ inline int fragment_column() {
  return lane_index() / 8 % 2 * 8;
}

// Two tiles of sums += a B', for the 16 by 16 numbers of B that `named` is in.
__device__ inline void multiply_by_rows(float (*sums)[4], const uint32_t (&a)[4],
                                        const bf16 *named) {
  uint32_t b[4];
  load_matrices<false>(b, named);
  mma(sums[0], a, b[0], b[1]);
  mma(sums[1], a, b[2], b[3]);
}

// Four of a head's channels, from one of the sequence's rows or from the history before them.
__device__ float4 projection_at(const PrefillArguments &in, const batch_sequence &own, int head,
                                int row, int channel) {
  int early = own.first_row - row;
  if (early <= 0) return in.channels(row, delta_columns_of(&in.spec, head), channel);
  return quad_at(in.stored(own.states.to, head, (DELTA_HISTORY - early) * kTokenFloats + channel));
}

// ---- Prepare: a block takes one key head of the chunks that start among 32 rows

constexpr int kPrepareWarps = 8;
constexpr int kWarpRows = kChunk / kPrepareWarps;

struct Chunk {
  const batch_sequence &sequence;
  int first_row;
  int rows;
};

// A warp's rows of one part: q, k or v.
template <bool kMamba>
__device__ void convolve_part(const PrefillArguments &in, const Chunk &chunk, int head, int part,
                              QueriesAndKeys &shared) {
  int first = threadIdx.x / kWarp * kWarpRows, channel = part * kSize + 4 * lane_index();
  float4 window[DELTA_HISTORY + kWarpRows], taps[CONVOLUTION_TAPS + 1];
#pragma unroll
  for (int i = 0; i < DELTA_HISTORY + kWarpRows; i++) {
    int row = min(first + i - DELTA_HISTORY, chunk.rows - 1);
    window[i] = projection_at(in, chunk.sequence, head, chunk.first_row + row, channel);
  }
#pragma unroll
  for (int i = 0; i < CONVOLUTION_TAPS + int{kMamba}; i++) taps[i] = in.tap(head, i, channel);
  bf16 *to = in.mixed + size_t(chunk.first_row + first) * in.mixed_width +
             column_of(delta_columns_of(&in.spec, head), channel);
#pragma unroll
  for (int i = 0; i < kWarpRows; i++, to += in.mixed_width) {
    float4 sum = kMamba ? taps[CONVOLUTION_TAPS] : float4{};
#pragma unroll
    for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) sum = sum + taps[tap] * window[i + tap];
    uint2 mixed = pack_quad(set_length<kMamba>(silu(sum), part));
    bool real = first + i < chunk.rows;
    if (real && channel < 2 * kSize + in.spec.value_size) *reinterpret_cast<uint2 *>(to) = mixed;
    if (part < 2) *reinterpret_cast<uint2 *>(&shared[first + i][channel]) = real ? mixed : uint2{};
  }
}

// Q K', then K K'.
using DotProducts = float[2][kChunk][kChunk + 4];

// A warp takes a quarter of one of them.
__device__ void multiply_by_keys(const QueriesAndKeys &shared, DotProducts &dots) {
  int warp = threadIdx.x / kWarp, which = warp / 4, top = warp / 2 % 2 * 16, left = warp % 2 * 16;
  float sums[2][4] = {};
#pragma unroll
  for (int k = fragment_column(); k < kSize; k += 16) {
    uint32_t rows[4];
    load_matrices<false>(rows, &shared[top + fragment_row()][which * kSize + k]);
    multiply_by_rows(sums, {rows[0], rows[2], rows[1], rows[3]},
                     &shared[left + fragment_row()][kSize + k]);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) {
    dots[which][top + lane_index() / 4 + i / 2 % 2 * 8]
        [left + i / 4 * 8 + lane_index() % 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }
}

// A warp makes T for one value head's chunk rows, or else all the rest of them. Lane s has token
// s's gates, and column s of T or P.
template <bool kMamba>
__device__ void solve(const PrefillArguments &in, const Chunk &chunk, int head, bool inverts,
                      const DotProducts &dots) {
  int lane = lane_index();
  float2 gates = in.gates_of(chunk.first_row + min(lane, chunk.rows - 1), head);
  bool real = lane < chunk.rows;
  float time_step = real ? softplus(gates.y + in.decay_bias[head]) : 0;
  float beta = real ? fast_sigmoid(gates.x) : 0, total = in.decay_rate[head] * time_step;
  float weight = kMamba ? time_step : 1, skip = kMamba ? in.skip[head] : 0;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    float earlier = __shfl_up_sync(kAllLanes, total, step);
    if (lane >= step) total += earlier;
  }
  float last = __shfl_sync(kAllLanes, total, kWarp - 1);
  int heads = in.spec.value_heads;
  ChunkRow *out = in.chunk_rows + size_t(chunk.first_row) * heads + head;
  auto decay_to = [&](int t) {
    float gap = __shfl_sync(kAllLanes, total, t) - total;
    return lane <= t ? weight * __expf(gap) : 0;
  };
  if (!inverts) {
    if (real)
      quad_at(&out[lane * heads].decay) = {expf(total), weight * expf(last - total), expf(last)};
#pragma unroll 8
    for (int t = 0; t < kChunk; t++) {
      store_if(t < chunk.rows, &out[t * heads].p[lane],
               decay_to(t) * dots[0][t][lane] + (t == lane ? skip : 0));
    }
    return;
  }

  float inverse[kChunk];
#pragma unroll
  for (int t = 0; t < kChunk; t++) {
    float sum = t == lane;
#pragma unroll
    for (int s = 0; s < t; s++) sum -= dots[1][t][s] * inverse[s];
    inverse[t] = __shfl_sync(kAllLanes, beta, t) * sum;
    store_if(t < chunk.rows, &out[t * heads].t[lane], decay_to(t) * inverse[t]);
  }
}

// It never lets the next kernel start early, so that the scan's few blocks find an idle card and
// spread over its multiprocessors.
template <bool kMamba>
__global__ __launch_bounds__(kPrepareWarps *kWarp, 3) void delta_prepare_kernel(
    const __grid_constant__ PrefillArguments in) {
  __shared__ __align__(16) QueriesAndKeys shared;
  __shared__ __align__(16) DotProducts dots;
  int first_row = in.work.decode_count + blockIdx.y * kChunk, row = first_row + lane_index();
  int group = delta_group(&in.spec), first_head = blockIdx.x * group;
  bool starts = row < in.work.token_count && in.sequence_of(row).row_count > DECODE_ROW_LIMIT &&
                (row == in.sequence_of(row).first_row || in.position_of(row) % kChunk == 0);
  await_inputs();
  for (uint32_t left = __ballot_sync(kAllLanes, starts); left; left &= left - 1) {
    row = first_row + __ffs(left) - 1;
    const batch_sequence &own = in.sequence_of(row);
    Chunk chunk = {own, row,
                   min(kChunk - in.position_of(row) % kChunk, own.first_row + own.row_count - row)};
    if (threadIdx.x < chunk.rows) {  // Without a prefetch, q, k and v each wait for memory.
      int width = delta_key_head_width(&in.spec);
      prefetch_bytes(
          in.projections + size_t(row + threadIdx.x) * in.input_width + blockIdx.x * width,
          width * sizeof(float));
    }
    for (int i = 0; i < 2 + group; i++) {
      convolve_part<kMamba>(in, chunk, first_head + max(i - 2, 0), min(i, 2), shared);
    }
    __syncthreads();
    multiply_by_keys(shared, dots);
    __syncthreads();
    for (int i = threadIdx.x / kWarp; i < (kMamba ? 1 : 2) * group; i += kPrepareWarps) {
      solve<kMamba>(in, chunk, first_head + i % group, !kMamba && i >= group, dots);
    }
  }
}

// ---- Scan: a block takes some values of one head of one sequence
//
// Each of two warps keeps S' for 16 values in its sums, and so works on the transposes of all the
// formulas. Sums then have the layout of the next product's first factor. The chunks wait for these
// warps alone, so each passes S' and U' to a partner, which makes O'. Two more warps fetch chunks.

constexpr int kScanPairs = 2, kScanValues = 16 * kScanPairs;
constexpr int kFetchers = 2 * kWarp, kScanThreads = 2 * kScanPairs * kWarp + kFetchers;
constexpr int kStages = 3;

__device__ inline int scan_pair() {
  return threadIdx.x / kWarp % kScanPairs;
}

struct Stage {
  QueriesAndKeys queries_and_keys;
  bf16 values[kChunk][kScanValues + 8];
  ChunkRow rows[kChunk];

  // The token of a lane's i-th sum in a tile.
  __device__ const ChunkRow &token(int tile, int i) const {
    return rows[8 * tile + lane_index() % 4 * 2 + i % 2];
  }
};

// A warp's first factors for its partner, as each lane holds them.
template <int kSteps, int kFirstBarrier>
struct Handoff {
  uint4 factors[kSteps][kWarp];

  __device__ void put(int step, const uint32_t (&a)[4]) {
    factors[step][lane_index()] = {a[0], a[1], a[2], a[3]};
  }
  __device__ void send() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + scan_pair()), "n"(2 * kWarp)
                 : "memory");
  }
  __device__ void await() const {
    sync_threads(kFirstBarrier + scan_pair(), 2 * kWarp);
  }
  __device__ void take(int step, uint32_t (&a)[4]) const {
    uint4 own = factors[step][lane_index()];
    a[0] = own.x, a[1] = own.y, a[2] = own.z, a[3] = own.w;
  }
};

struct Handoffs {
  Handoff<kSize / 16, 2> state;
  Handoff<kChunk / 16, 2 + kScanPairs> changes;
};

struct ScanShared {
  Stage stages[kStages];
  Handoffs pairs[kScanPairs];
};

// Copies kWidth times 16 bytes of each of a chunk's rows, and zeros for those that it lacks.
template <int kWidth, class To, class From>
__device__ void fetch_rows(To *to, const From *from, size_t from_stride, int rows) {
#pragma unroll
  for (int first = 0; first < kChunk * kWidth; first += kFetchers) {
    int i = first + threadIdx.x % kFetchers, row = i / kWidth;
    if (row >= kChunk) break;
    copy_async(
        reinterpret_cast<uint4 *>(to + row) + i % kWidth,
        reinterpret_cast<const uint4 *>(from + (row < rows ? row : 0) * from_stride) + i % kWidth,
        row < rows);
  }
}

// Two tiles of sums as a first factor.
__device__ inline void pack_tiles(uint32_t (&a)[4], const float (*tiles)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    a[i] = pack_pair(tiles[i / 2][i % 2 * 2], tiles[i / 2][i % 2 * 2 + 1]);
}

__device__ inline uint32_t transposed(uint32_t tile) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(tile));
  return tile;
}

__device__ inline int scan_head() {
  return blockIdx.x;
}

// Of a pair of warps.
__device__ inline int first_value() {
  return blockIdx.y * kScanValues + scan_pair() * 16;
}

struct ScanState {
  float tiles[kSize / 8][4];

  // Calls visit(a number of the state, its place in the record).
  template <class Visit>
  __device__ void for_each(const PrefillArguments &in, int table, Visit visit) {
    int values = opaque(in.spec.value_size);  // or all the addresses would be kept through the scan
    int first = kStateAt + lane_index() % 4 * 2 * values + first_value() + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kSize / 4; i++) {
      float *own = in.stored(table, scan_head(), first + (i / 2 * 8 + i % 2) * values);
      visit(tiles[i / 2][i % 2], own[0]);
      visit(tiles[i / 2][i % 2 + 2], own[8]);
    }
  }

  // Moves past a chunk.
  template <bool kMamba>
  __device__ void advance(const Stage &stage, Handoffs &partner) {
    constexpr int kTiles = kChunk / 8;
    int row = fragment_row(), column = fragment_column();
    uint32_t a[4], state[kSize / 16][4];
#pragma unroll
    for (int k = 0; k < kSize / 16; k++)
      pack_tiles(state[k], tiles + 2 * k), partner.state.put(k, state[k]);
    partner.state.send();
    float rest[kTiles][4] = {}, u[kTiles][4] = {};
#pragma unroll
    for (int k = 0; k < kSize && !kMamba; k += 16) {
#pragma unroll
      for (int t = 0; t < kChunk; t += 16) {
        multiply_by_rows(rest + t / 8, state[k / 16],
                         &stage.queries_and_keys[t + row][kSize + k + column]);
      }
    }
    float chunk_decay = stage.rows[0].chunk_decay;
#pragma unroll
    for (int i = 0; i < kSize / 2; i++) tiles[i / 4][i % 4] *= chunk_decay;
#pragma unroll
    for (int s = 0; s < kChunk; s += 16) {
      load_matrices<true>(a, &stage.values[s + row][scan_pair() * 16 + column]);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        int tile = s / 8 + i / 4;
        float value = one_of(a[i / 2], i % 2);
        if (kMamba) u[tile][i % 4] = value;
        rest[tile][i % 4] = value - stage.token(tile, i).decay * rest[tile][i % 4];
      }
      if (kMamba) continue;
      pack_tiles(a, rest + s / 8);
#pragma unroll
      for (int t = s; t < kChunk; t += 16) {
        multiply_by_rows(u + t / 8, a, &stage.rows[t + row].t[s + column]);
      }
    }
#pragma unroll
    for (int s = 0; s < kChunk / 16; s++) pack_tiles(a, u + 2 * s), partner.changes.put(s, a);
    partner.changes.send();
#pragma unroll
    for (int s = 0; s < kChunk; s += 16) {
#pragma unroll
      for (int i = 0; i < 8; i++)
        u[s / 8 + i / 4][i % 4] *= stage.token(s / 8 + i / 4, i).tail_decay;
      pack_tiles(a, u + s / 8);
#pragma unroll
      for (int k = 0; k < kSize; k += 16) {
        uint32_t b[4];
        load_matrices<true>(b, &stage.queries_and_keys[s + row][kSize + k + column]);
        mma(tiles[k / 8], a, b[0], b[2]);
        mma(tiles[k / 8 + 1], a, b[1], b[3]);
      }
    }
  }
};

// Leaves a chunk's O' in `out`, which starts as zeros.
__device__ void read_out(const Stage &stage, const Handoffs &partner, float (&out)[kChunk / 8][4]) {
  int row = fragment_row(), column = fragment_column();
  uint32_t a[4];
  partner.state.await();
#pragma unroll
  for (int k = 0; k < kSize; k += 16) {
    partner.state.take(k / 16, a);
#pragma unroll
    for (int t = 0; t < kChunk; t += 16) {
      multiply_by_rows(out + t / 8, a, &stage.queries_and_keys[t + row][k + column]);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk / 2; i++) out[i / 4][i % 4] *= stage.token(i / 4, i).decay;
  partner.changes.await();
#pragma unroll
  for (int s = 0; s < kChunk; s += 16) {
    partner.changes.take(s / 16, a);
#pragma unroll
    for (int t = s; t < kChunk; t += 16) {
      multiply_by_rows(out + t / 8, a, &stage.rows[t + row].p[s + column]);
    }
  }
}

// A sequence's rows, in chunks.
struct ChunkRun {
  const batch_sequence &own;
  int start;  // its first position
  int rows;

  __device__ int count() const {
    return DIVIDE_UP(start % kChunk + rows, kChunk);
  }
  __device__ int rows_before(int chunk) const {
    return min(max(chunk * kChunk - start % kChunk, 0), rows);
  }

  // Calls store(table) for each record that is due after a chunk.
  template <class Store>
  __device__ void store_records(int chunk, Store store) const {
#pragma unroll 1
    for (int last = 0; last <= (chunk + 1 == count()); last++) {
      int table = last ? own.states.to : snapshot_at(&own.states, start + rows_before(chunk + 1));
      if (table != NO_TABLE) store(table);
    }
  }
};

// A barrier for the block. After it, a chunk has arrived, and the stage of the one before is free.
__device__ inline void hand_over() {
  asm volatile("bar.sync 1, %0;" ::"n"(kScanThreads) : "memory");
}

// The history and the position of a record whose state is past so many rows.
__device__ void store_history(const PrefillArguments &in, const ChunkRun &run, int table,
                              int rows) {
  int head = opaque(scan_head()), first_row = run.own.first_row + rows - DELTA_HISTORY;
#pragma unroll 1
  for (int i = threadIdx.x % kFetchers; i < DELTA_HISTORY * kChannels / 4; i += kFetchers) {
    int token = i / (kChannels / 4), channel = i % (kChannels / 4) * 4;
    quad_at(in.stored(table, head, token * kTokenFloats + channel)) =
        projection_at(in, run.own, head, first_row + token, channel);
  }
  if (threadIdx.x % kFetchers == 0)
    *in.stored(table, head, kPositionAt) = __int_as_float(run.start + rows);
}

__device__ void fetch_chunks(const PrefillArguments &in, const ChunkRun &run, Stage *stages) {
  delta_columns at = delta_columns_of(&in.spec, scan_head());
  int heads = in.spec.value_heads;
  for (int chunk = 1 - kStages; chunk < run.count(); chunk++) {
    if (chunk >= 0) await_copy_groups<kStages - 2>(), hand_over();
    int next = chunk + kStages - 1;
    if (int rows = run.rows_before(next + 1) - run.rows_before(next)) {
      Stage &stage = stages[next % kStages];
      size_t row = run.own.first_row + run.rows_before(next);
      const bf16 *mixed = in.mixed + row * in.mixed_width;
      fetch_rows<2 * kSize / 8>(stage.queries_and_keys, mixed + at.query, in.mixed_width, rows);
      fetch_rows<kScanValues / 8>(stage.values, mixed + at.value + blockIdx.y * kScanValues,
                                  in.mixed_width, rows);
      fetch_rows<sizeof(ChunkRow) / 16>(stage.rows, in.chunk_rows + row * heads + scan_head(),
                                        heads, rows);
    }
    close_copy_group();
    if (chunk < 0 || blockIdx.y > 0) continue;
    run.store_records(
        chunk, [&](int table) { store_history(in, run, table, run.rows_before(chunk + 1)); });
  }
}

template <bool kMamba>
__device__ void scan_chunks(const PrefillArguments &in, const ChunkRun &run, ScanShared &shared) {
  ScanState state;
  state.for_each(in, run.own.states.to, [](float &own, float &stored) { own = stored; });
  for (int chunk = 0; chunk < run.count(); chunk++) {
    hand_over();
    state.advance<kMamba>(shared.stages[chunk % kStages], shared.pairs[scan_pair()]);
    run.store_records(chunk, [&](int table) {
      state.for_each(in, table, [](float &own, float &stored) { stored = own; });
    });
  }
}

__device__ void write_chunks(const PrefillArguments &in, const ChunkRun &run,
                             const ScanShared &shared) {
  bf16 *results = in.result(run.own.first_row, delta_columns_of(&in.spec, scan_head())) +
                  first_value() + lane_index() % 4 * 2;
  size_t width = in.spec.value_heads * in.spec.value_size;
  for (int chunk = 0; chunk < run.count(); chunk++) {
    hand_over();
    float out[kChunk / 8][4] = {};
    read_out(shared.stages[chunk % kStages], shared.pairs[scan_pair()], out);
#pragma unroll
    for (int i = 0; i < kChunk / 4; i++) {
      uint32_t pair = transposed(pack_pair(out[i / 2][i % 2 * 2], out[i / 2][i % 2 * 2 + 1]));
      int row = run.rows_before(chunk) + i / 2 * 8 + lane_index() / 4;
      if (row < run.rows_before(chunk + 1))
        *reinterpret_cast<uint32_t *>(results + row * width + i % 2 * 8) = pair;
    }
  }
}

template <bool kMamba>
__global__ __launch_bounds__(kScanThreads, 2) void delta_scan_kernel(
    const __grid_constant__ PrefillArguments in) {
  __shared__ batch_sequence own;
  ScanShared &shared = *reinterpret_cast<ScanShared *>(dynamic_shared());
  let_next_kernel_start();
  int first_row = in.work.query_blocks[blockIdx.z].first;
  if (threadIdx.x == 0) own = in.sequence_of(first_row);
  __syncthreads();
  ChunkRun run = {own, in.position_of(first_row), own.row_count};
  await_inputs();
  if (own.first_row != first_row || run.rows <= DECODE_ROW_LIMIT) return;
  // In this order the warps with the states have their schedulers to themselves.
  int role = warp_index() / kScanPairs;
  if (role == 2) {
    fetch_chunks(in, run, shared.stages);
  } else if (first_value() >= in.spec.value_size) {
    for (int chunk = 0; chunk < run.count(); chunk++) hand_over();
  } else if (role == 1) {
    scan_chunks<kMamba>(in, run, shared);
  } else {
    write_chunks(in, run, shared);
  }
}

// ---- Finish: a warp takes one value head of one row

constexpr int kFinishWarps = 8;

__global__ __launch_bounds__(kFinishWarps *kWarp) void delta_finish_kernel(
    const __grid_constant__ PrefillArguments in) {
  let_next_kernel_start();
  int row = in.work.decode_count + blockIdx.x, lane = lane_index();
  int head = blockIdx.y * kFinishWarps + threadIdx.x / kWarp;
  bool scanned = head < in.spec.value_heads && in.sequence_of(row).row_count > DECODE_ROW_LIMIT;
  await_inputs();
  if (!scanned) return;
  delta_columns at = delta_columns_of(&in.spec, head);
  uint2 o = reinterpret_cast<const uint2 *>(in.result(row, at))[lane];
  store_result(in, widen_quad(o), in.norm[head * kQuads + lane],
               in.projected(row, at.gate + 4 * lane), in.result(row, at));
}

}  // namespace

void delta_net_prefill(Planner &planner, const DeltaArguments &common) {
  const delta_net_spec &spec = common.spec;
  const batch &work = common.work;
  size_t rows = work.token_count;
  int width = spec.key_heads * delta_key_head_width(&spec);
  int prefill_rows = work.token_count - work.decode_count;
  // The scan fetches whole slices of values, even past the last head.
  PrefillArguments in = {common, planner.buffer<bf16>(Buffer::kQueries, rows * width + kScanValues),
                         width,
                         planner.buffer<ChunkRow>(Buffer::kChunkRows, rows * spec.value_heads)};
  planner.launch(
      spec.mamba ? delta_prepare_kernel<true> : delta_prepare_kernel<false>,
      {dim3(spec.key_heads, DIVIDE_UP(prefill_rows, kChunk)), kPrepareWarps * kWarp, 0, false}, in);
  planner.launch(
      spec.mamba ? delta_scan_kernel<true> : delta_scan_kernel<false>,
      {dim3(spec.value_heads, DIVIDE_UP(spec.value_size, kScanValues), work.query_block_count),
       kScanThreads, sizeof(ScanShared), false},
      in);
  if (spec.mamba) return;
  planner.launch(delta_finish_kernel,
                 {dim3(prefill_rows, DIVIDE_UP(spec.value_heads, kFinishWarps)),
                  kFinishWarps * kWarp, 0, false},
                 in);
}
