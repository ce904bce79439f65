// One call to the engine: turns its request into the scheduler's, and reports into its replies.
#pragma once

#include <sys/queue.h>

#include "base/memory.h"
#include "rpc/call_record.h"
#include "rpc/inference.h"
#include "worker/guide.h"
#include "worker/scheduler/scheduler.h"

typedef struct job {
  call *call;
  sequence *sequence;
  call_record record;
  ARRAY(float) scores, top_scores;
  ARRAY(int32_t) top_tokens;
  int top_count;
  ARRAY(token_bias) biases;
  guide *guide;  // NULL without a grammar
  TAILQ_ENTRY(job) link;
} job;

job *job_create(call *incoming);

// Ends the call and frees the job.
void job_finish(job *self, status result);

// Borrows from the call.
sequence_request job_request(job *self);

// Sends the reply that a report completes, if it does.
void job_reply(job *self, const sequence_report *report);
