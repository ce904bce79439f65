// The output head's plans (docs/head.md): which copy replaces the stored head, and in which steps.
#pragma once

#include "model/description.h"
#include "model/ops/ops.h"

typedef struct head head;

// Makes `head_model(*out)`, a description whose head follows the plan. `stored` must outlive it.
// HEAD_AUTO adds a narrow copy only if it takes at most `scan_bytes`.
MUST_USE status head_create(const model_description *stored, head_plan plan, size_t scan_bytes,
                            head **out);
void head_destroy(head *self);
model_description *head_model(head *self);

// Whether a step should scan the 8-bit copy and refine. Call it once for each step.
bool head_choose(head *self, const batch *work);

// Tells how many rows such a step refined.
void head_report(head *self, int refined_rows);
