// Cuts the host tier into blocks (host_layout.h) that suit a runner's pools.
#pragma once

#include "model/state/kv_plan.h"

host_layout host_plan(const runner_capacity *capacity, size_t size_bytes);

// The size of a block on a rank with these pools.
size_t host_block_bytes(const runner_capacity *capacity, const host_layout *layout);

// Leaves no more blocks than another rank has room for.
void host_layout_narrow(host_layout *self, const runner_capacity *other);

// About how many tokens of long sessions the tier holds.
uint64_t host_tokens(const runner_capacity *capacity);
