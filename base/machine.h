// What this process may use of the machine, within its affinity and its control groups' limits.
#pragma once

#include <stddef.h>

int machine_cores(void);

// The memory that could be taken now without swapping. The page cache counts as available.
size_t machine_available_bytes(void);
