// The loads that `sheaf bench` runs: a warm-up, then one load or a search over rates.
#pragma once

#include "cli/bench/report.h"

// Refuses options that do not go together.
MUST_USE status bench_check_options(const settings *asked);

// `out` starts zeroed, and borrows from `asked` and `model`. Its trials need freeing either way.
MUST_USE status bench_measure(service *client, const settings *asked, const Sheaf__V1__Model *model,
                              bench_report *out);
