// One call to the engine: turns its request into a `sequence_request`, and the scheduler's reports
// into its replies.
#pragma once

#include <sys/queue.h>

#include "base/memory.h"
#include "rpc/call_record.h"
#include "rpc/inference.h"
#include "session/request_fields.h"
#include "worker/guide.h"
#include "worker/scheduler/scheduler.h"

// What is the same for all of an engine's jobs.
typedef struct {
  const char *weights, *cache_type;  // as in `scope_parts`
  const int32_t *end_tokens;
  int end_token_count;
  ARRAY(token_bias) suppressions;  // the biases of a job that has none of its own
} job_options;

typedef struct job {
  call *call;
  sequence *sequence;  // NULL while the scheduler does not have it
  call_record record;
  media_list media;
  ARRAY(float) scores, top_scores;
  ARRAY(int32_t) tokens, top_tokens;
  int top_count;
  ARRAY(token_bias) biases;
  TAILQ_ENTRY(job) link;

  guide *guide;     // NULL without a grammar
  service *engine;  // for the guide's callback
  bool guide_is_working;
  double mask_due_at, mask_made_at;
  status guide_result;
  TAILQ_ENTRY(job) guided_link;

  // The loads of its images read its call, so the call ends only after the last of them.
  int loading_images;
  bool is_ending;
  status ending;
} job;

job *job_create(call *incoming);

// Ends the call and frees the job.
void job_finish(job *self, status result);

// Borrows from the job, its call and the options.
sequence_request job_request(job *self, const job_options *shared);

// Sends a Decode's new tokens at once. A Prefill's scores are collected, and sent with its last
// report.
void job_reply(job *self, const sequence_report *report);
