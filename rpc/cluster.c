#include "rpc/cluster.h"

#define CLUSTER_METHOD(Name, name)                                                              \
  .path = "/sheaf.v1.Cluster/" #Name, .request_type = &sheaf__v1__##name##_request__descriptor, \
  .reply_type = &sheaf__v1__##name##_response__descriptor

const method cluster_watch = {CLUSTER_METHOD(Watch, watch), .kind = METHOD_STREAM};
const method cluster_describe = {CLUSTER_METHOD(Describe, describe)};
const method cluster_status = {CLUSTER_METHOD(Status, status)};

const method *const cluster_methods[] = {&cluster_watch, &cluster_describe, &cluster_status, NULL};
