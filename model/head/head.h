// The output head's plans: what stands in for the stored head, and in which steps.
#pragma once

#include "model/backend.h"
#include "model/state/kv_plan.h"

typedef struct head head;

// Makes `head_model(*out)`, a description whose head follows the plan. `stored` must outlive it.
MUST_USE status head_create(const model_description *stored, head_plan plan, const backend *device,
                            head **out);
void head_destroy(head *self);
model_description *head_model(head *self);

// Whether a step is to scan and refine. Call it once for each step.
bool head_choose(head *self, const batch *work);

// Tells how many rows such a step refined.
void head_report(head *self, int refined_rows);
