// Named wrappers for the asynchronous instructions: `mbarrier`, TMA and `wgmma`. Barriers work on
// any card, and the rest only where kHopper holds.
#pragma once

#include <cuda.h>

#include "cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHopper = true;
#else
constexpr bool kHopper = false;
#endif

constexpr int kWarpGroup = 4 * kWarp;

// An `mbarrier`. A phase ends when all expected arrivals, and all expected bytes, have come. The
// next then begins.
struct Barrier {
  uint64_t state;

  // Other threads may use it after a __syncthreads or __syncwarp.
  __device__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
    if constexpr (kHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // Before its memory is put to another use. Hopper may otherwise write it back later.
  __device__ void invalidate() {
    asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{.reg .b64 t; mbarrier.arrive.shared.b64 t, [%0];}" ::"r"(shared_address(this))
                 : "memory");
  }

  // Predicated, since after a branch the compiler can't assume that the warp has converged.
  __device__ void arrive_if(bool wanted) {
    asm volatile(
        "{.reg .pred p; .reg .b64 t; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 t, "
        "[%0];}" ::"r"(shared_address(this)),
        "r"(uint32_t{wanted})
        : "memory");
  }

  // Arrives once this thread's earlier `copy_async`s have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Has the phase wait for this thread's earlier `copy_async`s too, with no arrival.
  __device__ void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Arrives, and has the phase wait for bulk copies of so many bytes.
  __device__ void arrive_expecting(uint32_t size_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(size_bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier counts phase 1 as ended.
  __device__ void await(uint32_t parity) {
    for (uint32_t ended = 0; !ended;) {
      asm volatile(
          "{.reg .pred p; mbarrier."
#if __CUDA_ARCH__ >= 900
          "try_wait"
#else
          "test_wait"
#endif
          ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(ended)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    }
  }
};

// A place in a ring of slots, with the parity of its lap.
struct RingPlace {
  int slot = 0;
  uint32_t parity = 0;

  __device__ void advance(int slots, int steps = 1) {
    slot += steps;
    if (slot >= slots) slot -= slots, parity ^= 1;
  }
};

// A barrier for all threads of a cluster of blocks.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes to another block of the cluster, at the address that `to_shared` has in this one, and
// counts the bytes on that block's `landed`.
__device__ inline void send_to_block(uint32_t block, float2 *to_shared, float2 value,
                                     Barrier &landed) {
  asm volatile(
      "{.reg .u32 to, landed; mapa.shared::cluster.u32 to, %1, %0;"
      "mapa.shared::cluster.u32 landed, %2, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, "
      "[landed];}" ::"r"(block),
      "r"(shared_address(to_shared)), "r"(shared_address(&landed)), "f"(value.x), "f"(value.y)
      : "memory");
}

// True in one lane of a whole warp. The compiler then knows that what follows runs once.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// The L2 policy for bytes that are read once, or else the usual one. Under the usual one an H200
// streams 10 to 15% slower.
__device__ inline uint64_t cache_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

// As in ptx.cuh, with a `cache_policy`. It works on any card.
__device__ inline void copy_async(void *to_shared, const void *from, bool real, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address(to_shared)),
               "l"(from), "r"(real ? 16 : 0), "l"(policy)
               : "memory");
}

constexpr int kLineBytes = 128;  // of the L2 cache

// TMA moves a multiple of 16 bytes, and counts them on `landed`. Both addresses should be equally
// far into a line, or it splits each line's request, and an H200 reads 10 to 20% less.
__device__ inline void copy_bulk(void *to_shared, const void *from, uint32_t size_bytes,
                                 Barrier &landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to_shared)),
      "l"(from), "r"(size_bytes), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

// The same for the box of a tensor that starts at `corner`. What lies outside arrives as zeros.
__device__ inline void copy_box(void *to_shared, const CUtensorMap &map, int3 corner,
                                Barrier &landed, uint64_t policy = cache_policy(false)) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to_shared)),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(&landed)),
      "l"(policy)
      : "memory");
}

// Makes this thread's writes to shared memory visible to `wgmma` and TMA.
__device__ inline void publish_shared() {
  if constexpr (kHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier for some whole warps of a block. `name` is 1 to 15.
__device__ inline void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Counts towards such a barrier, and goes on.
__device__ inline void arrive_threads(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// A warp group gives registers to its block, or takes them.
template <int kRegisters>
__device__ inline void shrink_registers() {
  if constexpr (kHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  if constexpr (kHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The `wgmma` descriptor of rows of 128 bytes in shared memory, with the 128-byte swizzle: a row's
// 16-byte chunk c lies at c ^ row % 8. Row 0 is at a multiple of 1,024 bytes. Adding 2 to the
// descriptor moves on by 16 columns.
__device__ inline uint64_t describe_swizzled(const void *rows_shared, uint32_t leading_bytes = 16) {
  constexpr uint64_t kEightRows = 1024 / 16, kSwizzle128 = 1;
  return (shared_address(rows_shared) & 0x3ffff) / 16 | leading_bytes / 16 << 16 |
         kEightRows << 32 | kSwizzle128 << 62;
}

// A warp group's products come between `begin_products` and `close_products`, and run in the
// background until `await_products`. Until then their registers are not to be touched.
__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void close_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillOpen>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillOpen) : "memory");
}

// Keeps the compiler from moving these registers' uses across this point.
template <int kTiles>
__device__ inline void pin(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; i++) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int kSteps>
__device__ inline void pin(uint32_t (&pairs)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; i++) asm volatile("" : "+r"(pairs[i / 4][i % 4])::"memory");
}

// clang-format off
#define SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 1)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 2)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 4)
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 8)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 8)
#define NAMES_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define NAMES_32 NAMES_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define NAMES_64 NAMES_32 ",%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37"
#define NAMES_80 NAMES_64 ",%38,%39,%40,%41,%42,%43,%44,%45"
#define NAMES_96 NAMES_80 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define NAMES_128 NAMES_96 ",%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69"
// Inputs are listed as outputs, and first, so that their numbers are the same at any width.
#define WGMMA(n, transposed)                                                                     \
  if constexpr (kColumns == n && kTransposed == transposed)                                      \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"                                          \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n "}, "    \
                 "{%0,%1,%2,%3}, %4, p, 1, 1, " #transposed ";}"                                 \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b),                      \
                   "+r"(adds), SUMS_##n(0))
// clang-format on

// sums[64 x kColumns] (+)= a[64 x 16] b[16 x kColumns]. Each warp holds 16 rows of `a` and of the
// sums, as for `mma`. The rows that `b` describes are its columns, unless kTransposed.
template <int kColumns, int kTransposed = 0, int kTiles>
__device__ inline void wgmma(float (&sums)[kTiles][4], uint32_t (&a)[4], uint64_t b,
                             uint32_t adds = 1) {
  static_assert(kColumns <= 8 * kTiles);
  WGMMA(16, 0);
  else WGMMA(32, 0);
  else WGMMA(64, 0);
  else WGMMA(128, 0);
  else WGMMA(64, 1);
  else WGMMA(80, 1);
  else WGMMA(128, 1);
  else static_assert(kColumns == 0, "no such product");
}

// clang-format off
#define WGMMA_SHARED(n)                                                                          \
  if constexpr (kColumns == n)                                                                   \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"                                          \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n "}, "    \
                 "%3, %4, p, 1, 1, 0, 0;}"                                                       \
                 : "=r"(unused[0]), "=r"(unused[1]), "=r"(unused[2]), "+l"(a), "+l"(b),          \
                   "+r"(adds), SUMS_##n(0))
// clang-format on

// The same, with both operands in shared memory.
template <int kColumns>
__device__ inline void wgmma_shared(float (&sums)[kColumns / 8][4], uint64_t a, uint64_t b,
                                    uint32_t adds) {
  uint32_t unused[3];
  WGMMA_SHARED(32);
  else WGMMA_SHARED(64);
  else WGMMA_SHARED(128);
  else static_assert(kColumns == 0, "no such product");
}
