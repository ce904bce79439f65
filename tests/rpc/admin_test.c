#include "front/admin/admin.h"

#include <arpa/inet.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/metrics.h"
#include "tests/support/check.h"

COUNTER(test_total, "A counter.");
GAUGE(test_ratio, "A gauge.");
HISTOGRAM(test_seconds, "A histogram.");

static admin *port;

static int set_up(void **state) {
  (void)state;
  return admin_create("127.0.0.1:0", NULL, &port).code;
}

static int tear_down(void **state) {
  (void)state;
  admin_destroy(port);
  return 0;
}

static void assert_response(const char *request_line, int header_bytes, const char *expected) {
  int peer = socket(AF_INET, SOCK_STREAM, 0);
  struct sockaddr_in address = {AF_INET, htons(admin_port(port)), {htonl(INADDR_LOOPBACK)}, {0}};
  if (peer < 0 || connect(peer, (struct sockaddr *)&address, sizeof address) != 0) abort();
  char *request = format_string("%s HTTP/1.0\r\nPad: %0*d\r\n\r\n", request_line, header_bytes, 0);
  send(peer, request, strlen(request), MSG_NOSIGNAL);
  free(request);
  char response[8192] = "";
  recv(peer, response, sizeof response - 1, MSG_WAITALL);
  close(peer);
  if (!strstr(response, expected)) fail_msg("no \"%s\" in:\n%s", expected, response);
}

TEST(it_is_live_before_it_is_ready) {
  assert_response("GET /livez", 1, " 200 OK");
  assert_response("GET /readyz", 1, " 503 ");
  admin_set_ready(port, true);
  assert_response("GET /readyz?verbose", 1, " 200 OK");
}

TEST(it_serves_nothing_else) {
  assert_response("GET /", 1, " 404 ");
  assert_response("POST /livez", 1, " 501 ");
  assert_response("GET /livez", 9000, " 400 ");
}

TEST(metrics_are_prometheus_text) {
  metric_add(&test_total, 2);
  metric_add(&test_total, 123456789010);
  metric_set(&test_ratio, 0.25);
  metric_observe(&test_seconds, 0.5);
  metric_observe(&test_seconds, 0.75);
  metric_observe(&test_seconds, 1000);
  const char *expected[] = {
      "# HELP sheaf_test_total A counter.\n# TYPE sheaf_test_total counter\n",
      "\nsheaf_test_total 123456789012\n",
      "# TYPE sheaf_test_ratio gauge\nsheaf_test_ratio 0.25\n",
      "{le=\"0.25\"} 0\nsheaf_test_seconds_bucket{le=\"0.5\"} 1\n",
      "{le=\"100\"} 2\nsheaf_test_seconds_bucket{le=\"+Inf\"} 3\n",
      "\nsheaf_test_seconds_sum 1001.25\nsheaf_test_seconds_count 3\n",
  };
  for (size_t i = 0; i < COUNT_OF(expected); i++) assert_response("GET /metrics", 1, expected[i]);
}

TEST(a_port_in_use_is_refused) {
  char *busy = format_string("127.0.0.1:%d", admin_port(port));
  admin *second;
  status result = admin_create(busy, NULL, &second);
  assert_int_not_equal(result.code, STATUS_OK);
  assert_non_null(strstr(result.message, "already in use"));
  free(busy);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(it_is_live_before_it_is_ready),
      cmocka_unit_test(it_serves_nothing_else),
      cmocka_unit_test(metrics_are_prometheus_text),
      cmocka_unit_test(a_port_in_use_is_refused),
  };
  return cmocka_run_group_tests(tests, set_up, tear_down);
}
