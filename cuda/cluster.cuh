// How the blocks of a cluster share what TMA brings (Hopper only).
#pragma once

#include "cuda/hopper.cuh"

// As `copy_box`, but multicast to the same address in each of the cluster's `blocks`. Each counts
// the bytes on its own `landed`.
__device__ inline void multicast_box(void *to_shared, const CUtensorMap &map, int3 corner,
                                     Barrier &landed, int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to_shared)),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(&landed)),
      "h"(uint16_t((1 << blocks) - 1))
      : "memory");
}

// As `Barrier::arrive_if`, on the barrier at the same place in a block of the cluster.
__device__ inline void arrive_in_block_if(bool wanted, uint32_t block, Barrier &barrier) {
  asm volatile(
      "{.reg .pred p; .reg .u32 to; setp.ne.u32 p, %2, 0; mapa.shared::cluster.u32 to, %0, %1;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [to];}" ::"r"(shared_address(&barrier)),
      "r"(block), "r"(uint32_t{wanted})
      : "memory");
}
