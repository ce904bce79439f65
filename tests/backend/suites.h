// Tests that every backend must pass. Each suite returns its number of failures.
#pragma once

#include "collectives/collectives.h"
#include "model/backend.h"

typedef backend *backend_factory(void);

// The sample operation, against model/sampling/sampling.h worked out in double precision.
int run_sampling_suite(backend_factory *create);

// A small model under a runner. With `exact`, a sequence's bits must not depend on its batch.
int run_runner_suite(backend_factory *create, bool exact);
int run_draft_suite(backend_factory *create, bool exact);

// The host tier's copies.
int run_host_suite(backend_factory *create);

// Each plan for the head, against the stored head.
int run_head_suite(backend_factory *create);

// One of that suite's tests, which several ranks can run together. `peers` may be NULL.
void check_refined_head(backend_factory *create, collectives *peers);
