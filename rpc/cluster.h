// The methods of sheaf.v1.Cluster, by which a coordinator learns of its workers.
//
// It then makes stateless calls (rpc/inference.h) on their Inference service, with a fingerprint as
// `model` and the tenant in a header.
#pragma once

#include "proto/sheaf/v1/cluster.pb-c.h"
#include "rpc/call.h"

typedef Sheaf__V1__Report worker_report;
typedef Sheaf__V1__WatchResponse watch_reply;
typedef Sheaf__V1__DescribeResponse describe_reply;
typedef Sheaf__V1__StatusResponse status_reply;

#define WORKER_STATE(name) SHEAF__V1__WORKER_STATE__WORKER_STATE_##name

#define REPORT_SECONDS 0.2

extern const method cluster_watch, cluster_describe, cluster_status;

// All of them, then NULL.
extern const method *const cluster_methods[];
