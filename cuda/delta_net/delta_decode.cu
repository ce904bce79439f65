// All of the gated delta net for a few rows of each sequence, in FP32. A block takes one value head
// of a few sequences in turn, and holds a state in registers.
//
// Its first state is read, brought up to the first row and written back before the kernel waits,
// since that needs nothing of this step. What is left for afterwards touches only a few kilobytes.
//
// With many sequences, reading and writing states is most of the cost. Then a state is written back
// only every few tokens, and the steps between replay the tokens that its record (delta_net.h) has
// kept since. Where there is room, most of the next sequence's state is prefetched to shared
// memory, which saves a seventh of the time on an H200.
#include "cuda/delta_net/arguments.cuh"

namespace {

constexpr int kWarps = DECODE_ROW_LIMIT;  // A warp finishes a row.
constexpr int kThreads = kWarps * kWarp;
constexpr int kTurnLimit = kWarps;  // A warp looks up one of the block's sequences.
constexpr int kStagedRows = 12;     // of a thread's 16: as many as leave room for a second block
constexpr int kChannelQuads = kChannels / 4, kTokenQuads = kTokenFloats / 4;
constexpr int kHistoryQuads = DELTA_HISTORY * kTokenQuads;

struct DecodeArguments : DeltaArguments {
  int pending_limit;  // A record's state may stay behind its last token by so many.
  int staged_at;      // 0, or the quad of shared memory from which the next state is staged
};

// A record's pieces, looked up once.
struct Record {
  float *pieces[kPieceLimit];

  // By a warp, whose loads go out together.
  __device__ void locate(const DeltaArguments &in, int table) {
    constexpr int kRounds = DIVIDE_UP(kPieceLimit, kWarp);
    auto index = [&](int round) {
      return min(round * kWarp + int(lane_index()), in.record_pieces - 1);
    };
    float *found[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; i++) found[i] = in.piece(table, blockIdx.x, index(i));
#pragma unroll
    for (int i = 0; i < kRounds; i++) {
      if (index(i) == i * kWarp + lane_index()) pieces[index(i)] = found[i];
    }
  }

  __device__ float *at(uint32_t index) const {
    return pieces[index / PIECE_FLOATS] + index % PIECE_FLOATS;
  }
};

// One of a block's sequences.
struct Turn {
  Record from, to;
  const batch_states *states;
  int first_row;
  int rows;            // 0 where they are left to the prefill kernels
  int start;           // the first row's position
  int behind;          // the record's tokens that lie between its state and `start`
  uint32_t snapshots;  // those of them after which one is due
  bool is_lost;        // The state can't reach `start`, and so becomes NaN.
  bool stays;          // The state is not written back: the rows join those tokens.

  // By a warp.
  __device__ void find(const DecodeArguments &in, const batch_sequence &own) {
    int lane = lane_index(), row = own.first_row, count = own.row_count, table = own.states.from;
    int to_table = own.states.to, position = in.position_of(row);
    const float *stored = in.stored(table, blockIdx.x, kPositionAt);
    from.locate(in, table);
    int gap = position ? position - __float_as_int(__ldcg(stored)) : 0;
    to.locate(in, to_table);
    bool lost = gap < 0 || gap > DECODE_ROW_LIMIT;
    if (lost) gap = 0;
    uint32_t due = __ballot_sync(
        kAllLanes, lane < gap && snapshot_at(&own.states, position - gap + lane + 1) != NO_TABLE);
    if (lane) return;
    states = &own.states, first_row = row, rows = count > DECODE_ROW_LIMIT ? 0 : count;
    start = position, behind = gap, snapshots = due, is_lost = lost;
    stays = gap && !due && gap + count <= in.pending_limit && from.pieces[0] == to.pieces[0];
  }
};

// A token as the delta rule reads it.
struct Token {
  float4 parts[3][kQuads];  // q, k and v
  float decay, beta;
};

struct Shared {
  float4 taps[CONVOLUTION_TAPS + 1][kChannelQuads];
  float4 norm[kQuads];

  // As in a record: the history, the tokens that the state is behind, and the rows.
  float4 projections[(+DELTA_RECORD_TOKENS + DECODE_ROW_LIMIT) * kTokenQuads];
  Token tokens[DECODE_ROW_LIMIT];  // Each one's o replaces its v.
  Record snapshot;
  Turn turns[kTurnLimit];  // A launch has room only for those that it needs.
};

// A thread has 4 values' numbers for 16 keys, and 8 lanes of a warp cover all keys.
template <bool kMamba>
struct State {
  static_assert(kThreads * 16 * 4 == kSize * kSize);
  int values;
  float4 rows[16];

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

  // Starts to copy most of a later turn's state to this thread's own part of `staged`.
  __device__ void stage(const Turn &turn, float4 *staged) const {
    if (!turn.start || !has_values()) return;
#pragma unroll
    for (int i = 0; i < kStagedRows; i++)
      copy_async(staged + i * kThreads, &place(turn.from, i), true, cache_policy(true));
  }

  // `staged` is NULL, or as for `stage`.
  __device__ void load(const Turn &turn, const float4 *staged) {
    if (turn.start && !turn.is_lost && has_values()) {
#pragma unroll
      for (int i = kStagedRows; i < 16; i++) rows[i] = __ldcs(&place(turn.from, i));
      if (staged) {
        await_copy_groups<0>();
#pragma unroll
        for (int i = 0; i < kStagedRows; i++) rows[i] = staged[i * kThreads];
      } else {
#pragma unroll
        for (int i = 0; i < kStagedRows; i++) rows[i] = __ldcs(&place(turn.from, i));
      }
    } else {
      float all = turn.is_lost ? NAN : 0;
#pragma unroll
      for (float4 &row : rows) row = {all, all, all, all};
    }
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

  // The transposed state times x.
  __device__ float4 multiply(const float4 *x) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float4 own = x[key_quad(i)];
      const float4 *four = rows + 4 * i;
      sum = sum + four[0] * own.x + four[1] * own.y + four[2] * own.z + four[3] * own.w;
    }
    return {lane_sum<4>(sum.x), lane_sum<4>(sum.y), lane_sum<4>(sum.z), lane_sum<4>(sum.w)};
  }

  // u of delta_net.h: the token adds k u' to the state.
  __device__ float4 change(const Token &token) const {
    if constexpr (kMamba) return token.parts[2][value_quad()] * token.beta;
    return (token.parts[2][value_quad()] + multiply(token.parts[1]) * -token.decay) * token.beta;
  }

  // The token's output o, from the state before it.
  __device__ float4 read(const Token &token, float4 u) const {
    float query_dot_key = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      query_dot_key += dot(token.parts[0][key_quad(i)], token.parts[1][key_quad(i)]);
    }
    return multiply(token.parts[0]) * token.decay + u * lane_sum<4>(query_dot_key);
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

// A block's work. Its copies to shared memory run in the background until `await_copies`.
template <bool kMamba>
struct HeadBlock {
  const DecodeArguments &in;
  Shared &shared;
  int head = blockIdx.x, warp = threadIdx.x / kWarp, lane = lane_index();
  delta_columns columns = delta_columns_of(&in.spec, head);
  float decay_rate = in.decay_rate[head], decay_bias = in.decay_bias[head];
  float skip = kMamba ? in.skip[head] : 0;
  State<kMamba> state = {kMamba ? in.spec.value_size : kSize};

  __device__ static void await_copies() {
    close_copy_group();
    await_copy_groups<0>();
    __syncthreads();
  }

  __device__ void fetch_weights() {
    for (int i = threadIdx.x; i < (CONVOLUTION_TAPS + 1) * kChannelQuads; i += kThreads) {
      copy_async(&shared.taps[i / kChannelQuads][i % kChannelQuads], &in.tap(head, 0, 4 * i), true);
    }
    if (!kMamba && warp == 0) copy_async(&shared.norm[lane], &in.norm[head * kQuads + lane], true);
  }

  __device__ void fetch_record(const Turn &turn, const float4 *staged) {
    state.load(turn, staged);
#pragma unroll 1
    for (int i = threadIdx.x; i < kHistoryQuads + turn.behind * kTokenQuads; i += kThreads) {
      copy_async(&shared.projections[i], turn.from.at(4 * i), turn.start > 0);
    }
  }

  __device__ float4 *rows_of(const Turn &turn) const {
    return shared.projections + kHistoryQuads + turn.behind * kTokenQuads;
  }

  __device__ void fetch_rows(const Turn &turn) {
    if (warp >= turn.rows) return;
    size_t row = turn.first_row + warp;
    float4 *to = rows_of(turn) + warp * kTokenQuads;
#pragma unroll
    for (int part = 0; part < 3; part++) {
      int channel = part * kSize + 4 * lane;
      copy_async(to + channel / 4,
                 in.projections + row * in.input_width + column_of(columns, channel),
                 channel < 2 * kSize + state.values);
    }
    if (lane >= 2) return;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                     shared_address(&to[kChannelQuads].x + lane)),
                 "l"(in.gates + (2 * row + lane) * in.spec.value_heads + head)
                 : "memory");
  }

  // Makes `count` tokens from the projections that follow the history at `window`. Pairs of warps
  // take q, k and v, and one warp the gates. It ends with a barrier.
  __device__ void convolve(const float4 *window, int count) {
    int part = warp % 4, quad = part * kQuads + lane;
    if (warp == 3 && lane < count) {
      float4 gates = window[kHistoryQuads + lane * kTokenQuads + kChannelQuads];
      float time_step = softplus(gates.y + decay_bias);
      shared.tokens[lane].decay = expf(decay_rate * time_step);
      shared.tokens[lane].beta = kMamba ? time_step : fast_sigmoid(gates.x);
    }
#pragma unroll 1
    for (int i = warp / 4; part < 3 && i < count; i += kWarps / 4) {
      float4 sum = kMamba ? shared.taps[CONVOLUTION_TAPS][quad] : float4{};
#pragma unroll
      for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) {
        sum = sum + shared.taps[tap][quad] * window[(i + tap) * kTokenQuads + quad];
      }
      shared.tokens[i].parts[part][lane] = set_length<kMamba>(silu(sum), part);
    }
    __syncthreads();
  }

  __device__ void catch_up(const Turn &turn) {
#pragma unroll 1
    for (int i = 0; i < turn.behind; i++) {
      state.apply(shared.tokens[i], state.change(shared.tokens[i]));
      if (!(turn.snapshots >> i & 1)) continue;
      int position = turn.start - turn.behind + i + 1;
      if (warp == 0) shared.snapshot.locate(in, snapshot_at(turn.states, position));
      __syncthreads();
      state.store(shared.snapshot, shared.projections + (i + 1) * kTokenQuads, position);
      __syncthreads();
    }
    if (!turn.stays) state.store(turn.to, rows_of(turn) - kHistoryQuads, turn.start);
  }

  // Leaves each row's o in its token, and its projections in the record. It ends with a barrier.
  __device__ void run_rows(const Turn &turn, Token *tokens) {
#pragma unroll 1
    for (int i = 0; i < turn.rows; i++) {
      Token &token = tokens[i];
      float4 u = state.change(token), o = state.read(token, u);
      if (kMamba) o = o + token.parts[2][state.value_quad()] * skip;
      __syncwarp();  // Only this warp reads these values.
      if (lane < 4) token.parts[2][state.value_quad()] = o;
      if (i + 1 < turn.rows) state.apply(token, u);
    }
    int first = kHistoryQuads + (turn.stays ? turn.behind * kTokenQuads : 0);
#pragma unroll 1
    for (int i = threadIdx.x; i < turn.rows * kTokenQuads; i += kThreads) {
      quad_at(turn.to.at(4 * (first + i))) = rows_of(turn)[i];
    }
    __syncthreads();
  }

  __device__ void finish_rows(const Turn &turn, const Token *tokens, float4 z) const {
    if (warp >= turn.rows) return;
    float4 o = tokens[warp].parts[2][lane];
    bf16 *result = in.result(turn.first_row + warp, columns);
    if (!kMamba) return store_result(in, o, shared.norm[lane], z, result);
    if (4 * lane < state.values) reinterpret_cast<uint2 *>(result)[lane] = pack_quad(o);
  }

  // Each turn's loads go out before the last one's rows are finished. After the first turn the rows
  // are there from the start, and are convolved with the record's tokens if all fit.
  __device__ void run() {
    int turns = DIVIDE_UP(in.work.sequence_count - blockIdx.y, gridDim.y);
    fetch_weights();
    if (warp < turns) shared.turns[warp].find(in, in.work.sequences[blockIdx.y + warp * gridDim.y]);
    __syncthreads();
    Token *tokens = nullptr;
    float4 *staged =
        in.staged_at ? reinterpret_cast<float4 *>(&shared) + in.staged_at + threadIdx.x : nullptr;
    float4 z = {};
#pragma unroll 1
    for (int i = 0;; i++) {
      const Turn &turn = shared.turns[min(i, turns - 1)];
      bool together = i > 0 && turn.behind + turn.rows <= DECODE_ROW_LIMIT;
      if (i < turns) fetch_record(turn, i > 0 ? staged : nullptr);
      if (i < turns && together) fetch_rows(turn);
      if (i > 0) finish_rows(shared.turns[i - 1], tokens, z);
      if (i == turns) break;

      await_copies();
      if (i + 1 < turns && staged) state.stage(shared.turns[i + 1], staged), close_copy_group();
      convolve(shared.projections, turn.behind + (together ? turn.rows : 0));
      catch_up(turn);
      if (!together) await_inputs(), fetch_rows(turn);
      if (!kMamba && warp < turn.rows)
        z = in.projected(turn.first_row + warp, columns.gate + 4 * lane);
      if (!together) await_copies(), convolve(rows_of(turn) - kHistoryQuads, turn.rows);
      tokens = shared.tokens + (together ? turn.behind : 0);
      run_rows(turn, tokens);
    }
  }
};

template <bool kMamba>
__global__ __launch_bounds__(kThreads, 2) void delta_decode_kernel(
    const __grid_constant__ DecodeArguments in) {
  let_next_kernel_start();
  HeadBlock<kMamba>{in, *reinterpret_cast<Shared *>(dynamic_shared())}.run();
}

}  // namespace

// Blocks fill the card in whole waves, and as few as they can.
void delta_net_decode(Planner &planner, const DeltaArguments &common) {
  int heads = common.spec.value_heads, sequences = common.work.sequence_count;
  int at_once = MAX(2 * planner.multiprocessors / heads, 1);
  int blocks = MIN(sequences, at_once * DIVIDE_UP(sequences, at_once * kTurnLimit));
  int turns = DIVIDE_UP(sequences, blocks);
  DecodeArguments in = {common, turns > 1 ? 4 : 0};
  int shared_bytes = ROUND_UP(sizeof(Shared) - (kTurnLimit - turns) * sizeof(Turn), sizeof(float4));
  constexpr int kStagedBytes = kStagedRows * kThreads * sizeof(float4);
  if (turns > 1 && 2 * (shared_bytes + kStagedBytes) < planner.shared_bytes)
    in.staged_at = shared_bytes / sizeof(float4), shared_bytes += kStagedBytes;
  planner.launch(in.spec.mamba ? delta_decode_kernel<true> : delta_decode_kernel<false>,
                 {dim3(heads, blocks), kThreads, shared_bytes}, in);
}
