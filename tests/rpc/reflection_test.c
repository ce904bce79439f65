#include "proto/grpc/reflection/v1/reflection.pb-c.h"
#include "tests/rpc/fake_engine.h"
#include "tests/rpc/loopback.h"
#include "tests/rpc/probe.h"

typedef Grpc__Reflection__V1__ServerReflectionRequest question;
typedef Grpc__Reflection__V1__ServerReflectionResponse answer;

// The numbers of the question's fields, in gRPC's standard.
enum { BY_FILENAME = 3, BY_SYMBOL = 4, LIST_SERVICES = 7 };

static service *client;
static method info = {
    .request_type = &grpc__reflection__v1__server_reflection_request__descriptor,
    .reply_type = &grpc__reflection__v1__server_reflection_response__descriptor,
};

// Fails unless the packed answer holds `words`.
static void assert_answer(int field, const char *about, const char *words) {
  question asked = GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__INIT;
  asked.message_request_case = field;
  asked.file_by_filename = byte_string_of(about);  // all three share its place
  probe *caller = probe_start(client, &info, &asked, 0);
  answer reply = *(const answer *)probe_next(caller);
  assert_int_equal(reply.original_request->message_request_case, field);
  reply.original_request = NULL;
  byte_string packed = message_pack(&reply.base);
  assert_non_null(memmem(packed.data, packed.len, words, strlen(words)));
  free(packed.data);
  assert_ok(probe_end(caller));
}

TEST(services_symbols_and_files_are_found) {
  assert_answer(LIST_SERVICES, "", "sheaf.v1.Inference");
  assert_answer(LIST_SERVICES, "", "grpc.health.v1.Health");
  assert_answer(BY_SYMBOL, "sheaf.v1.Inference.Decode", "sheaf/v1/inference.proto");
  assert_answer(BY_SYMBOL, "sheaf.v1.FinishReason", "sheaf/v1/inference.proto");
  assert_answer(BY_SYMBOL, "grpc.health.v1.HealthCheckRequest", "grpc/health/v1/health.proto");
  assert_answer(BY_FILENAME, "sheaf/v1/inference.proto", "DecodeResponse");
}

TEST(what_is_unknown_gets_an_error_in_the_answer) {
  assert_answer(BY_SYMBOL, "sheaf.v1.Inferences", "no such");
  assert_answer(BY_FILENAME, "", "no such");
  assert_answer(0, "", "asks nothing");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(services_symbols_and_files_are_found),
      cmocka_unit_test(what_is_unknown_gets_an_error_in_the_answer),
  };
  fake_engine *engine = fake_engine_create();
  server *listener;
  service *unused = fake_engine_service(engine);
  client = loopback_open(unused, SERVER_STALL_SECONDS, unused->loop, &listener);
  info.path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
  int failures = cmocka_run_group_tests_name("v1", tests, NULL, NULL);
  info.path = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
  failures += cmocka_run_group_tests_name("v1alpha", tests, NULL, NULL);
  client_destroy(client);
  server_destroy(listener, 0);
  fake_engine_destroy(engine);
  return failures;
}
