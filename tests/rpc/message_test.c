#include "rpc/message.h"

#include "base/memory.h"
#include "tests/rpc/fake_engine.h"
#include "tests/rpc/probe.h"
#include "tests/support/check.h"

static status parse_decode(byte_string packed, decode_request **out) {
  return message_parse(inference_decode.request_type, packed, (message **)out);
}

TEST(text_keeps_its_nul) {
  decode_request *request;
  assert_ok(parse_decode(BYTES("\x1a\x05\x12\x03x\0y"), &request));
  assert_int_equal(request->prompt->text.len, 3);
  assert_memory_equal(request->prompt->text.data, "x\0y", 3);
  message_free(&request->base);
}

TEST(a_cut_message_is_refused) {
  decode_request *request;
  assert_status(parse_decode(BYTES("\x1a\x05\x12"), &request), STATUS_INVALID_ARGUMENT,
                "DecodeRequest is malformed");
}

static status parse_repeated(byte_string field, size_t count) {
  ARRAY(uint8_t) packed = {0};
  while (count--) ARRAY_APPEND(&packed, field.data, field.len);
  decode_request *request;
  status result = parse_decode((byte_string){packed.count, packed.items}, &request);
  message_free((message *)request);
  free(packed.items);
  return result;
}

TEST(a_message_that_would_swell_is_refused) {
  byte_string empty_stop = BYTES("\x3a\x00"),
              one_token_prompt = BYTES("\x1a\x05\x0a\x03\x0a\x01\x07");
  assert_ok(parse_repeated(empty_stop, 100));
  assert_status(parse_repeated(empty_stop, 2 << 20), STATUS_INVALID_ARGUMENT, "too many fields");
  assert_status(parse_repeated(one_token_prompt, 20000), STATUS_INVALID_ARGUMENT,
                "too many fields");
}

TEST(the_densest_prompt_fits_the_budget) {
  enum { COUNT = 4 << 20 };
  int32_t *zeros = NEW_ARRAY(int32_t, COUNT);
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT, *parsed;
  request.prompt = TOKEN_PROMPT(zeros, COUNT);
  byte_string packed = message_pack(&request.base);
  assert_ok(parse_decode(packed, &parsed));
  assert_int_equal(parsed->prompt->tokens->n_ids, COUNT);
  message_free(&parsed->base);
  free(packed.data);
  free(zeros);
}

// Frees the original first, so that the sanitizer sees anything that the copy has only borrowed.
static void assert_copy_packs_to(message *original, byte_string expected) {
  message *copy = message_copy(original);
  message_free(original);
  byte_string actual = message_pack(copy);
  assert_int_equal(actual.len, expected.len);
  assert_memory_equal(actual.data, expected.data, actual.len);
  free(actual.data);
  message_free(copy);
}

TEST(a_copy_is_equal_and_deep) {
  Sheaf__V1__Sampling sampling = SHEAF__V1__SAMPLING__INIT;
  sampling.optional_seed_case = SHEAF__V1__SAMPLING__OPTIONAL_SEED_SEED;
  sampling.seed = UINT64_MAX;
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  request.model = BYTES("model");
  request.prompt = TOKEN_PROMPT(IDS(1, 300, 70000));
  request.sampling = &sampling;
  request.stop = (byte_string[]){BYTES("a"), BYTES(""), BYTES("bc")};
  request.n_stop = 3;
  for (int kind = 0; kind < 2; kind++) {
    if (kind == 1) *request.prompt = *TEXT_PROMPT(BYTES("text"));
    byte_string packed = message_pack(&request.base);
    decode_request *parsed;
    assert_ok(parse_decode(packed, &parsed));
    assert_copy_packs_to(&parsed->base, packed);
    free(packed.data);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(text_keeps_its_nul),
      cmocka_unit_test(a_cut_message_is_refused),
      cmocka_unit_test(a_message_that_would_swell_is_refused),
      cmocka_unit_test(the_densest_prompt_fits_the_budget),
      cmocka_unit_test(a_copy_is_equal_and_deep),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
