// Authenticates and routes a request, from its head alone. Answers /health and CORS preflights.
#include <event2/bufferevent_ssl.h>
#include <strings.h>

#include "front/http/internals.h"

#define HEALTH_PATH "/health"
#define PREFLIGHT_SECONDS "7200"  // the longest that Chrome keeps one

static const char *header(const struct evkeyvalq *headers, const char *name) {
  const char *value = evhttp_find_header(headers, name);
  return value ? value : "";
}

static status identify(exchange *request, const struct evkeyvalq *headers) {
  connection *peer = request->peer;
  if (!peer->client_chain) {
    bool is_secure = request->server->keys.context;
    peer->client_chain =
        tls_client_chain(is_secure ? bufferevent_openssl_get_ssl(peer->socket) : NULL);
  }
  // Anthropic's clients send their key in a header of its own.
  const char *authorization = header(headers, "Authorization"), *key = header(headers, "x-api-key");
  char *bearer = !*authorization && *key ? format_string("Bearer %s", key) : NULL;
  call_proof proof = {
      .authorization = byte_string_of(bearer ? bearer : authorization),
      .client_chain = byte_string_of(peer->client_chain),
      .request_id = byte_string_of(header(headers, REQUEST_ID_HEADER)),
      .traceparent = byte_string_of(header(headers, TRACE_HEADER)),
  };
  status result = guard_identify(request->server->options.guard, &proof, &request->origin);
  free(bearer);
  return result;
}

static status check_page(const exchange *request, const struct evkeyvalq *headers) {
  const http_server *server = request->server;
  if (!guard_asks_for_proof(server->options.guard)) {
    TRY(origin_check_keyless(&server->origins, headers));
  }
  // Any web page can make a browser send a form here, but not JSON.
  if (*header(headers, "Origin") && !request->web_origin &&
      strncasecmp(header(headers, "Content-Type"), "application/json", 16) != 0) {
    return failure(STATUS_PERMISSION_DENIED, "a web page's Origin must be in --allowed-origins");
  }
  return ok();
}

static bool matches(const http_route *route, const char *path) {
  size_t size = strlen(route->path);
  return strncmp(path, route->path, size) == 0 && (!path[size] || path[size - 1] == '/');
}

static bool is_preflight(const exchange *request, const char *verb) {
  return request->web_origin && strcmp(verb, "OPTIONS") == 0;
}

void exchange_admit(exchange *request, const char *verb, const char *path,
                    const struct evkeyvalq *headers) {
  const http_route *route = request->server->options.routes;
  while (route->path && !matches(route, path)) route++;
  request->route = route;
  const char *origin = evhttp_find_header(headers, "Origin");
  if (origin_is_allowed(&request->server->origins, origin)) {
    request->web_origin = format_string("%s", origin);
  }
  if (strcmp(path, HEALTH_PATH) == 0 || is_preflight(request, verb)) return;

  status allowed = identify(request, headers);
  if (allowed.code == STATUS_OK) allowed = check_page(request, headers);
  if (allowed.code != STATUS_OK) {
    exchange_cancel(request, allowed);
  } else if (!route->path) {
    exchange_cancel(request, failure(STATUS_NOT_FOUND, "there is nothing at %.100s", path));
  } else if (strcmp(verb, route->verb) != 0) {
    exchange_refuse(request, HTTP_BADMETHOD,
                    failure(STATUS_INVALID_ARGUMENT, "%s takes %s", route->path, route->verb));
  } else if (request->server->draining) {
    exchange_cancel(request, failure(STATUS_UNAVAILABLE, "the server is stopping"));
  } else {
    request->path_rest = format_string("%s", path + strlen(route->path));
  }
}

static void answer_health(exchange *request) {
  bool is_healthy = request->server->healthy && !request->server->draining;
  byte_array body = {0};
  if (is_healthy) {
    append_span(&body, SPAN("{\"status\":\"ok\"}"));
  } else {
    status reason = failure(STATUS_UNAVAILABLE, "the server is not ready");
    request->route->write_error(&body, &reason);
  }
  exchange_respond(request, is_healthy ? HTTP_OK : HTTP_SERVUNAVAIL, &body);
}

static void answer_preflight(exchange *request) {
  const struct evkeyvalq *asked = evhttp_request_get_input_headers(request->request);
  struct evkeyvalq *headers = evhttp_request_get_output_headers(request->request);
  evhttp_add_header(headers, "Access-Control-Allow-Methods", "GET, POST");
  evhttp_add_header(headers, "Access-Control-Allow-Headers",
                    header(asked, "Access-Control-Request-Headers"));
  evhttp_add_header(headers, "Access-Control-Max-Age", PREFLIGHT_SECONDS);
  exchange_respond(request, HTTP_NOCONTENT, &(byte_array){0});
}

void exchange_serve(exchange *request, const char *verb, const char *path) {
  if (is_preflight(request, verb)) {
    answer_preflight(request);
  } else if (strcmp(path, HEALTH_PATH) == 0) {
    answer_health(request);
  } else {
    exchange_start(request);
  }
}
