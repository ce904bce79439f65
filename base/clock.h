// The monotonic clock.
#pragma once

// Seconds since an arbitrary moment.
double clock_seconds(void);
