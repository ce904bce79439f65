// All of the gated delta net for a few rows of each sequence, in FP32. A block takes one value head
// of one sequence, and holds its state in registers.
//
// The state is read, brought up to the first row and written back before the kernel waits, since
// that needs nothing of this step. What is left for afterwards touches only a few kilobytes.
//
// With many sequences the states' traffic is the cost. Then a state is written back only every few
// tokens, and the steps between apply its record's tokens again.
#include "cuda/delta_net/arguments.cuh"
#include "cuda/hopper.cuh"

namespace {

constexpr int kWarps = DECODE_ROW_LIMIT;  // Outside the delta rule, a warp takes a token.
constexpr int kThreads = kWarps * kWarp;
constexpr int kTokenQuads = kTokenFloats / 4;
constexpr int kHistoryQuads = DELTA_HISTORY * kTokenQuads;

struct DecodeArguments : DeltaArguments {
  int pending_limit;    // A record's state may stay behind its last token by so many.
  int resident_blocks;  // of the card, at one time
};

// A record's pieces, looked up once.
struct Record {
  float *pieces[kPieceLimit];

  // A barrier must follow.
  __device__ void locate(const DeltaArguments &in, int table) {
    if (threadIdx.x < in.record_pieces)
      pieces[threadIdx.x] = in.piece(table, blockIdx.x, threadIdx.x);
  }

  __device__ float *at(uint32_t index) const {
    return pieces[index / PIECE_FLOATS] + index % PIECE_FLOATS;
  }
};

// A token as the delta rule reads it.
struct Token {
  float4 parts[3][kQuads];  // q, k and v
  float decay, beta, query_dot_key;
};

struct Shared {
  float4 taps[CONVOLUTION_TAPS + 1][kChannels / 4];
  float4 projections[DELTA_RECORD_TOKENS * kTokenQuads];  // as in a record
  Token tokens[DECODE_ROW_LIMIT];                         // Each one's o replaces its v.
  Record from, to, snapshot;
};

// A thread has 4 values' numbers for 16 keys, and 8 lanes of a warp cover all keys.
template <bool kMamba>
struct State {
  static_assert(kThreads * 16 * 4 == kSize * kSize);
  int values;
  float4 rows[16] = {};

  __device__ static int value_quad() {
    return threadIdx.x / kWarp * 4 + threadIdx.x % 4;
  }
  __device__ static int key_quad(int index) {
    return lane_index() / 4 + 8 * index;
  }
  __device__ bool has_values() const {
    return !kMamba || 4 * value_quad() < values;
  }
  __device__ float4 &place(const Record &record, int row) const {
    return quad_at(
        record.at(kStateAt + (4 * key_quad(row / 4) + row % 4) * values + 4 * value_quad()));
  }

  __device__ void load(const Record &record) {
    if (!has_values()) return;
#pragma unroll
    for (int i = 0; i < 16; i++) rows[i] = __ldcs(&place(record, i));
  }

  __device__ void store(const Record &record, const float4 *history, int position) const {
    for (int i = threadIdx.x; i < kHistoryQuads; i += kThreads) {
      quad_at(record.at(4 * i)) = history[i];
    }
    if (threadIdx.x == 0) *record.at(kPositionAt) = __int_as_float(position);
    if (!has_values()) return;
#pragma unroll
    for (int i = 0; i < 16; i++) __stcs(&place(record, i), rows[i]);
  }

  // S'x
  __device__ float4 multiply(const float4 *x) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float4 own = x[key_quad(i)];
      const float4 *four = rows + 4 * i;
      sum = sum + (four[0] * own.x + four[1] * own.y + four[2] * own.z + four[3] * own.w);
    }
    return {lane_sum<4>(sum.x), lane_sum<4>(sum.y), lane_sum<4>(sum.z), lane_sum<4>(sum.w)};
  }

  // u
  __device__ float4 change(const Token &token) const {
    if constexpr (kMamba) return token.parts[2][value_quad()] * token.beta;
    return (token.parts[2][value_quad()] + multiply(token.parts[1]) * -token.decay) * token.beta;
  }

  __device__ void apply(const Token &token, float4 u) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float4 key = token.parts[1][key_quad(i)];
      const float keys[] = {key.x, key.y, key.z, key.w};
#pragma unroll
      for (int j = 0; j < 4; j++) rows[4 * i + j] = rows[4 * i + j] * token.decay + u * keys[j];
    }
  }
};

// Makes the first `count` tokens from their projections. It has a barrier on each side.
template <bool kMamba>
__device__ void convolve(Shared &shared, int count, float decay_rate, float decay_bias) {
  int warp = threadIdx.x / kWarp, lane = lane_index();
  __syncthreads();
  if (warp < count) {
    const float4 *window = shared.projections + warp * kTokenQuads;
    Token &token = shared.tokens[warp];
    float4 parts[3];
#pragma unroll
    for (int part = 0; part < 3; part++) {
      int quad = part * kQuads + lane;
      float4 sum = shared.taps[CONVOLUTION_TAPS][quad];
#pragma unroll
      for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) {
        sum = sum + shared.taps[tap][quad] * window[tap * kTokenQuads + quad];
      }
      token.parts[part][lane] = parts[part] = set_length<kMamba>(silu(sum), part);
    }
    float4 gates = window[kHistoryQuads + kChannels / 4];
    float query_dot_key = warp_dot(parts[0], parts[1]);
    float time_step = softplus(gates.y + decay_bias), decay = expf(decay_rate * time_step);
    if (lane == 0) {
      token.decay = decay;
      token.beta = kMamba ? time_step : fast_sigmoid(gates.x);
      token.query_dot_key = query_dot_key;
    }
  }
  __syncthreads();
}

// Loads the state and the projections that it has yet to apply, and returns how many those are. A
// state that can't reach `start` becomes NaN.
template <bool kMamba>
__device__ int load_record(Shared &shared, State<kMamba> &state, int start) {
  int behind = 0;
  if (start > 0) {
    behind = start - __float_as_int(__ldcg(shared.from.at(kPositionAt)));
    state.load(shared.from);
  }
  if (behind < 0 || behind > DECODE_ROW_LIMIT) state.rows[0].x = NAN, behind = 0;
  for (int i = threadIdx.x; i < kHistoryQuads + behind * kTokenQuads; i += kThreads) {
    shared.projections[i] = start ? __ldcg(&quad_at(shared.from.at(4 * i))) : float4{};
  }
  return behind;
}

// Moves the history that follows `behind` tokens to the front.
__device__ void shift_history(Shared &shared, int behind) {
  static_assert(kTokenQuads <= kThreads);
  __syncthreads();
  if (threadIdx.x < kTokenQuads) {
    for (int i = threadIdx.x; i < kHistoryQuads; i += kTokenQuads) {
      shared.projections[i] = shared.projections[behind * kTokenQuads + i];
    }
  }
  __syncthreads();
}

// Asks L2 for the record of the block that will start as this one ends, so that memory stays busy
// while blocks compute. The upper half of the threads take a piece each.
__device__ void prefetch_next_record(const DecodeArguments &in) {
  static_assert(kPieceLimit <= kThreads / 2);
  uint32_t next = blockIdx.y * gridDim.x + blockIdx.x + in.resident_blocks;
  uint32_t piece = threadIdx.x - kThreads / 2, sequence = next / gridDim.x;
  if (piece >= in.record_pieces || sequence >= gridDim.y) return;
  if constexpr (kHopper) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     in.piece(in.work.sequences[sequence].states.from, next % gridDim.x, piece)),
                 "n"(int{PIECE_BYTES}));
  }
}

template <bool kMamba>
__global__ __launch_bounds__(kThreads, 2) void delta_decode_kernel(
    const __grid_constant__ DecodeArguments in) {
  __shared__ Shared shared;
  let_next_kernel_start();
  int head = blockIdx.x, warp = threadIdx.x / kWarp, lane = lane_index();
  const batch_sequence *own = &in.work.sequences[blockIdx.y];
  int first_row = own->first_row, rows = own->row_count, start = in.position_of(first_row);
  shared.from.locate(in, own->states.from);
  shared.to.locate(in, own->states.to);
  prefetch_next_record(in);
  for (int i = threadIdx.x; i < (CONVOLUTION_TAPS + 1) * kChannels / 4; i += kThreads) {
    shared.taps[i / (kChannels / 4)][i % (kChannels / 4)] = in.tap(head, 0, 4 * i);
  }
  float decay_rate = in.decay_rate[head], decay_bias = in.decay_bias[head];
  __syncthreads();

  State<kMamba> state = {kMamba ? in.spec.value_size : kSize};
  int behind = load_record(shared, state, start);
  bool stays = behind > 0 && behind + rows <= in.pending_limit &&
               shared.from.pieces[0] == shared.to.pieces[0];
  convolve<kMamba>(shared, behind, decay_rate, decay_bias);
  for (int i = 0; i < behind; i++) {
    state.apply(shared.tokens[i], state.change(shared.tokens[i]));
    int position = start - behind + i + 1, table = snapshot_at(&own->states, position);
    if (table == NO_TABLE) continue;
    stays = false;  // or the next step would write the snapshot again
    shared.snapshot.locate(in, table);
    __syncthreads();
    state.store(shared.snapshot, shared.projections + (i + 1) * kTokenQuads, position);
    __syncthreads();
  }
  shift_history(shared, behind);
  if (!stays) state.store(shared.to, shared.projections, start);
  int kept_quads = stays ? behind * kTokenQuads : 0;

  delta_columns at = delta_columns_of(&in.spec, head);
  float4 norm = kMamba ? float4{} : in.norm[head * kQuads + lane], z = {};
  float skip = kMamba ? in.skip[head] : 0;
  await_inputs();
  if (rows > DECODE_ROW_LIMIT) return;
  if (warp < rows) {
    int row = first_row + warp, first_quad = (DELTA_HISTORY + warp) * kTokenQuads;
    float2 gates = in.gates_of(row, head);
    float4 parts[4];
#pragma unroll
    for (int i = 0; i < 3; i++) parts[i] = in.channels(row, at, i * kSize + 4 * lane);
    if (!kMamba) z = in.projected(row, at.gate + 4 * lane);
    parts[3] = {gates.x, gates.y};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int quad = first_quad + i * kQuads + lane;
      if (i == 3 && lane > 0) break;
      shared.projections[quad] = quad_at(shared.to.at(4 * (kept_quads + quad))) = parts[i];
    }
  }
  convolve<kMamba>(shared, rows, decay_rate, decay_bias);
  for (int i = 0; i < rows; i++) {
    Token &token = shared.tokens[i];
    float4 u = state.change(token);
    float4 o = state.multiply(token.parts[0]) * token.decay + u * token.query_dot_key;
    if (kMamba) o = o + token.parts[2][state.value_quad()] * skip;
    __syncwarp();  // Only this warp reads these values.
    if (lane < 4) token.parts[2][state.value_quad()] = o;
    if (i + 1 < rows) state.apply(token, u);
  }
  __syncthreads();
  if (warp >= rows) return;
  float4 o = shared.tokens[warp].parts[2][lane];
  bf16 *result = in.result(first_row + warp, at);
  if (!kMamba) return store_result(in, o, norm, z, result);
  if (4 * lane < state.values) reinterpret_cast<uint2 *>(result)[lane] = pack_quad(o);
}

}  // namespace

void delta_net_decode(Planner &planner, const DeltaArguments &common) {
  int blocks = common.spec.value_heads * common.work.sequence_count;
  DecodeArguments in = {common, 0, 2 * planner.multiprocessors};
  if (blocks > in.resident_blocks) in.pending_limit = 4;
  if (const char *x = getenv("X_PENDING")) in.pending_limit = atoi(x);
  if (const char *x = getenv("X_AHEAD")) in.resident_blocks = atoi(x);
  planner.launch(in.spec.mamba ? delta_decode_kernel<true> : delta_decode_kernel<false>,
                 {dim3(in.spec.value_heads, in.work.sequence_count), kThreads}, in);
}
