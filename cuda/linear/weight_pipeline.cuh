// A warp's own supply of weights: a ring of stages in shared memory, filled in the background.
//
// The warp's work is a list of runs, each some consecutive units of a tile or two. The pipeline
// stays a ring's length ahead of the warp, from one run into the next.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/linear/codec.cuh"
#include "cuda/routing.cuh"

template <class Codec>
constexpr int kSlotUnits = kIsDense<Codec> ? DenseCodec::kUnits : kStageUnits;

// A slot's barrier comes before its stages, with room to shift them as `copy_bulk` wants. A kernel
// that is bound by arithmetic may do without that room.
constexpr int kSlotHeadBytes = kLineBytes;
constexpr int kShortHeadBytes = 16;

// Whether every stage starts a line of the cache, so that none needs shifting.
template <class Codec>
constexpr bool kFillsLines =
    kIsDense<Codec> || requires { requires Codec::Scales::kBytes % kLineBytes == 0; };

// The rings of a block's warps, in its shared memory.
struct Rings {
  uint32_t start;
  uint32_t slot_bytes;
  uint32_t ring_bytes;
  bool read_once;  // no other block reads the same weights
};

struct WeightSource {
  CUtensorMap dense_map;  // on Hopper: columns, pairs of rows, and halves
  Packed weights;
  RowList list;  // of dense weights: their rows are these, if it has any
};

struct Run {
  uint32_t row;  // the tile's first, in the bank
  int unit;
  int end_unit;
};

// A slot holds up to kSlotUnits units of kTiles consecutive tiles, or two stages of one. next_run()
// gives one run after another, and then an empty one.
template <class Codec, int kTiles, class NextRun, int kHeadBytes = kSlotHeadBytes>
class WeightPipeline {
 public:
  __device__ WeightPipeline(const WeightSource &source, const Rings &rings, uint8_t *shared,
                            NextRun next_run)
      : source_(source),
        rings_(rings),
        ring_(shared + rings.start + warp_index() * rings.ring_bytes),
        next_run_(next_run) {
    uint32_t own = lane_index() * rings.slot_bytes;
    if (own < rings.ring_bytes) landed(own).init(copies_in_bulk() ? 1 : kWarp);
    __syncwarp();
  }

  // Starts the first stages one by one. Loads queue behind each other all over the GPU, so more at
  // once would hold up the kernel that this one waits for.
  __device__ void trickle(uint32_t ring_bytes) {
    begin_run();
#pragma unroll 1
    for (; at_ < ring_bytes && left_ > 0; at_ += rings_.slot_bytes) {
      if (at_ > 0) landed(at_ - rings_.slot_bytes).await(0);
      fetch();
    }
  }

  // Starts all that the ring has room for. It comes between `trickle` and the first `await`.
  __device__ void fill() {
#pragma unroll 1
    for (; at_ < rings_.ring_bytes && left_ > 0; at_ += rings_.slot_bytes) fetch();
    at_ = 0;
  }

  // Awaits the next slot. It stays until `refill`.
  __device__ void await() {
    landed(at_).await(parity_);
    if (kShifts) head_bytes_ = head(at_).size_bytes;
  }

  __device__ Codec open(int tile = 0, int later_stages = 0) const {
    return Codec(source_.weights,
                 stage(tile, head_bytes_) + later_stages * source_.weights.stage_bytes());
  }

  __device__ void refill() {
    __syncwarp();
    if (left_ > 0) fetch();
    at_ += rings_.slot_bytes;
    if (at_ == rings_.ring_bytes) at_ = 0, parity_ ^= 1;
  }

  // Frees the ring's memory, once all runs are done.
  __device__ void close() {
    uint32_t own = lane_index() * rings_.slot_bytes;
    if (own < rings_.ring_bytes) landed(own).invalidate();
  }

 private:
  static constexpr bool kDense = kIsDense<Codec>;
  static constexpr bool kShifts = kHopper && kHeadBytes == kLineBytes && !kFillsLines<Codec>;

  struct alignas(kShortHeadBytes) Head {
    Barrier landed;
    uint32_t size_bytes;  // with kShifts: up to the stages
  };

  __device__ bool copies_in_bulk() const {
    return kHopper && !(kDense && source_.list.rows);
  }

  __device__ Head &head(uint32_t at) const {
    return *reinterpret_cast<Head *>(ring_ + at);
  }

  __device__ Barrier &landed(uint32_t at) const {
    return head(at).landed;
  }

  __device__ uint32_t stage_bytes() const {
    return (rings_.slot_bytes - kHeadBytes) / kTiles;
  }

  __device__ uint8_t *stage(int tile, uint32_t head_bytes = kHeadBytes) const {
    return ring_ + at_ + head_bytes + tile * stage_bytes();
  }

  __device__ void begin_run() {
    const Packed &weights = source_.weights;
    run_ = next_run_();
    uint32_t units = left_ = run_.end_unit - run_.unit;
    if constexpr (!kDense) {
      from_ = weights.stage_of(run_.row, run_.unit * kUnitColumns);
      left_ = DIVIDE_UP(units, kStageUnits) * weights.scale_bytes + units * Codec::kUnitBytes;
    }
  }

  __device__ void fetch() {
    uint32_t amount = min(left_, kDense ? DenseCodec::kUnits : stage_bytes());
    if (copies_in_bulk()) {
      copy_in_bulk(amount);
    } else {
      for (int tile = 0; tile < kTiles; tile++) copy_by_lanes(tile, amount);
      landed(at_).arrive_after_copies();
    }
    from_ += amount;
    left_ -= amount;
    if (left_ == 0) begin_run();
  }

  __device__ void copy_in_bulk(uint32_t amount) const {
    if constexpr (kHopper) {
      if (!is_elected()) return;
      uint64_t policy = cache_policy(rings_.read_once);
      Barrier &own = landed(at_);
      uint32_t head_bytes = kHeadBytes;
      if (kShifts) {
        head_bytes -= (shared_address(&own) - uintptr_t(from_)) % kLineBytes;
        head(at_).size_bytes = head_bytes;
      }
      own.arrive_expecting(kTiles * amount * (kDense ? DenseCodec::kUnitBytes : 1));
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++) {
        if (!kDense)
          copy_bulk(stage(tile, head_bytes), from_ + tile * source_.weights.tile_bytes, amount, own,
                    policy);
#pragma unroll
        for (int unit = 0; kDense && unit < DenseCodec::kUnits && unit < amount; unit++) {
          int3 corner = {(run_.end_unit - left_ + unit) * kUnitColumns,
                         int(run_.row / 2) + tile * kRowPairs, 0};
          copy_box(stage(tile) + unit * DenseCodec::kUnitBytes, source_.dense_map, corner, own,
                   policy);
        }
      }
    }
  }

  __device__ void copy_by_lanes(int tile, uint32_t amount) const {
    const Packed &weights = source_.weights;
    int rows =
        kDense ? source_.list.row_at(run_.row + tile * kTileRows + lane_index() % kTileRows) : 0;
#pragma unroll 4
    for (uint32_t at = 16 * lane_index(); at < amount * (kDense ? DenseCodec::kUnitBytes : 1);
         at += 16 * kWarp) {
      if constexpr (kDense) {
        uint32_t place = at / DenseCodec::kRowBytes;
        size_t row = __shfl_sync(kAllLanes, rows, place % 8 * 2 + place / 8 % 2);
        size_t unit = row * weights.units + run_.end_unit - left_ + place / kTileRows;
        copy_async(DenseCodec::swizzle(stage(tile) + at),
                   weights.bytes + unit * DenseCodec::kRowBytes + at % DenseCodec::kRowBytes, true);
      } else {
        copy_async(stage(tile) + at, from_ + tile * weights.tile_bytes + at, true);
      }
    }
  }

  const WeightSource &source_;
  const Rings &rings_;
  uint8_t *ring_;
  NextRun next_run_;
  Run run_;
  const uint8_t *from_ = nullptr;  // of packed weights
  int left_;                       // of the run: bytes of a packed tile, or dense units
  uint32_t at_ = 0;
  uint32_t parity_ = 0;
  uint32_t head_bytes_ = kHeadBytes;  // of the awaited slot
};
