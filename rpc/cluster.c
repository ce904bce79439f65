#include "rpc/cluster.h"

static void merge_watch_replies(message *waiting, message *next) {
  watch_reply *into = (watch_reply *)waiting, *from = (watch_reply *)next;
  MOVE_ITEMS(into, from, tags);
  MOVE_ITEMS(into, from, sizes);
  byte_string_append(&into->replies, from->replies);
  if (!from->report) return;
  message_free((message *)into->report);
  into->report = from->report;
  from->report = NULL;
}

#define CLUSTER_METHOD(Name, name)                                                              \
  .path = "/sheaf.v1.Cluster/" #Name, .request_type = &sheaf__v1__##name##_request__descriptor, \
  .reply_type = &sheaf__v1__##name##_response__descriptor

const method cluster_watch = {CLUSTER_METHOD(Watch, watch), .kind = METHOD_STREAM,
                              .merge = merge_watch_replies, .read_eagerly = true};
const method cluster_describe = {CLUSTER_METHOD(Describe, describe)};
const method cluster_status = {CLUSTER_METHOD(Status, status)};

const method *const cluster_methods[] = {&cluster_watch, &cluster_describe, &cluster_status, NULL};
